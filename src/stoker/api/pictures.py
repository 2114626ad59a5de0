"""The wait for a conversation's images, which holds no thread, between parsing and admission."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api.chat_prompt import Conversation
from stoker.api.service import Service
from stoker.api.wire import while_connected
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.request import Options
from stoker.engine.tenant import current_tenant
from stoker.errors import RequestError
from stoker.media.memory import Share
from stoker.media.parts import ImageUrl, take_images
from stoker.media.prompt import Illustrator, illustrate

if TYPE_CHECKING:
    from stoker.media.images import Images


def after_images(
    service: Service,
    admission: Admission,
    conversation: Conversation,
    options: Options,
    finish: Callable[[Illustrator | None], ASGIApp],
) -> ASGIApp:
    """The reply that `finish` makes, off the event loop, once there are images to give it."""
    images = service.images
    if images is None or not (urls := take_images(conversation.messages)):
        return finish(None)
    check_processor_kwargs(service, conversation)
    checks.within("n", options.n, 1, service.config.limits.choices)

    async def reply(scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Share(images.held)) as share:
            kwargs, max_len = conversation.mm_processor_kwargs, admission.facts.max_len
            preparing = prepare(images, urls, kwargs, share, options, max_len)
            illustrator = await while_connected(preparing, receive)
            app = await service.engine.off_loop(lambda: finish(illustrator))
            await app(scope, receive, send)

    return reply


def check_processor_kwargs(service: Service, conversation: Conversation) -> None:
    if conversation.mm_processor_kwargs and not service.config.media.trust_request_kwargs:
        raise RequestError(
            "This server does not take mm_processor_kwargs in a request.",
            "Its operator can allow that with --trust-request-mm-kwargs.",
            param="mm_processor_kwargs",
        )


async def prepare(
    images: "Images",
    urls: list[ImageUrl],
    kwargs: dict[str, Any],
    share: Share,
    options: Options,
    max_len: int,
) -> Illustrator:
    def check_tokens(count: int) -> None:
        if count > max_len and options.truncate_prompt_tokens is None:
            checks.prompt_too_long("messages", max_len, count, at_least=True)

    cuts = await images.prepare(urls, kwargs, share, options.n, check_tokens, current_tenant.get())
    return lambda text: illustrate(text, cuts, images.processor.token, images.processor.marker)

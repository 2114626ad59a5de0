"""Waits for a request's images between parsing its body and processing it, holding no thread."""

from collections.abc import Callable
from contextlib import closing

from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api.service import Service
from stoker.api.wire import while_connected
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.chat.renderer import Conversation
from stoker.engine.images import prepare_images
from stoker.engine.request import Options
from stoker.errors import RequestError
from stoker.media.memory import Share
from stoker.media.parts import take_images
from stoker.media.prompt import Illustrator


def after_images(
    context: Service,
    input_processor: Admission,
    conversation: Conversation,
    fields: Options,
    make_response: Callable[[Illustrator | None], ASGIApp],
) -> ASGIApp:
    """A response that loads the conversation's images, and then runs that of `make_response`.

    `make_response` is called off the event loop: at once, with None, if there are no images.
    """
    pipeline = context.images
    if pipeline is None or not (urls := take_images(conversation.messages)):
        return make_response(None)
    kwargs = conversation.mm_processor_kwargs
    check_mm_processor_kwargs(context, kwargs)
    checks.within("n", fields.n, 1, context.config.limits.choices)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Share(pipeline.held)) as reservation:
            max_model_len = input_processor.facts.max_len
            preparing = prepare_images(pipeline, urls, kwargs, reservation, fields, max_model_len)
            insert_images = await while_connected(preparing, receive)
            response = await context.engine.off_loop(lambda: make_response(insert_images))
            await response(scope, receive, send)

    return respond


def check_mm_processor_kwargs(context: Service, kwargs: dict[str, object]) -> None:
    """Refuse a request's `mm_processor_kwargs`, unless the operator trusts them."""
    if kwargs and not context.config.media.trust_request_kwargs:
        raise RequestError(
            "This server does not take mm_processor_kwargs in a request.",
            "Its operator can allow that with --trust-request-mm-kwargs.",
            param="mm_processor_kwargs",
        )

"""Waits for a request's images between parsing its body and processing it, holding no thread."""

from collections.abc import Callable
from contextlib import closing

from starlette.types import ASGIApp, Receive, Scope, Send

from stoker import checks
from stoker.api.context import ServingContext
from stoker.api.wire import while_connected
from stoker.engine.chat.renderer import Conversation
from stoker.engine.images import prepare_images
from stoker.engine.input_processor import InputProcessor
from stoker.engine.request import SamplingFields
from stoker.errors import RequestError
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageInserter


def respond_after_images(
    context: ServingContext,
    input_processor: InputProcessor,
    conversation: Conversation,
    fields: SamplingFields,
    make_response: Callable[[ImageInserter | None], ASGIApp],
) -> ASGIApp:
    """A response that loads the conversation's images, and then runs that of `make_response`.

    `make_response` is called off the event loop: at once, with None, if there are no images.
    """
    pipeline = context.images
    urls = context.multimodal.extract_images(conversation.messages)
    if pipeline is None or not urls:
        return make_response(None)
    kwargs = conversation.mm_processor_kwargs
    check_mm_processor_kwargs(context, kwargs)
    checks.require_range("n", fields.n, 1, context.config.limits.max_n_sequences)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Reservation(pipeline.budget)) as reservation:
            max_model_len = input_processor.model_info.max_model_len
            preparing = prepare_images(pipeline, urls, kwargs, reservation, fields, max_model_len)
            insert_images = await while_connected(preparing, receive)
            response = await context.engine.run_in_thread(lambda: make_response(insert_images))
            await response(scope, receive, send)

    return respond


def check_mm_processor_kwargs(context: ServingContext, kwargs: dict[str, object]) -> None:
    """Refuse a request's `mm_processor_kwargs`, unless the operator trusts them."""
    if kwargs and not context.config.multimodal.trust_request_mm_kwargs:
        raise RequestError(
            "This server does not take mm_processor_kwargs in a request.",
            "Its operator can allow that with --trust-request-mm-kwargs.",
            param="mm_processor_kwargs",
        )

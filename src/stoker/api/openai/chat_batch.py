"""POST /v1/chat/completions/batch: one choice for each of several conversations."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker import checks
from stoker.api import wire
from stoker.api.context import ServingContext
from stoker.api.images import check_mm_processor_kwargs
from stoker.api.openai.chat import ChatCompletionResponse, ChatFields, make_chat_response
from stoker.api.openai.writer import ResponseWriter
from stoker.api.wire import Json
from stoker.engine.client_input import convert
from stoker.engine.input_processor import (
    MAX_REQUEST_TOKENS,
    InputProcessor,
    check_total_sampling_size,
)
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.engine.request_stream import RequestStream, Usage
from stoker.engine.tenant import current_tenant
from stoker.errors import RequestError, TooLarge
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageInserter, ImageUrl
from stoker.text.template import Message

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline

MAX_SHARED_BYTES = 8 << 20  # The size of the fields other than messages, times the conversations.


class BatchChatCompletionRequest(ChatFields, kw_only=True):
    """A request to continue several conversations, all with the same other fields."""

    messages: list[list[Message]] = []


def create_batch_chat_completion(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    """Handle a batch of chat completions, and return the response that runs them."""
    body = convert(fields, BatchChatCompletionRequest)
    adapter = context.check_model(body.model)
    body.validate(headers)
    shared_fields = {name: value for name, value in fields.items() if name != "messages"}
    _check_batch(context, body, len(wire.encode(shared_fields)))
    max_model_len = input_processor.model_info.max_model_len

    def make_response(inserters: Sequence[ImageInserter | None]) -> BatchChatCompletionResponse:
        responses: list[ChatCompletionResponse] = []
        num_tokens = 0
        for index, messages in enumerate(body.messages):
            conversation = body.to_conversation(messages)
            with _prefix_errors(index):
                response = make_chat_response(
                    context, input_processor, body, conversation, headers, adapter, inserters[index]
                )
            if not responses:
                check_total_sampling_size(
                    response.request.sampling_per_prompt[0], len(body.messages)
                )
            responses.append(response)
            num_tokens += len(response.request.prompts[0])
            if num_tokens > (limit := max(MAX_REQUEST_TOKENS, max_model_len)):
                raise RequestError(
                    f"messages has {num_tokens:,} tokens or more in all, "
                    f"and the limit is {limit:,}.",
                    "Split the batch.",
                    param="messages",
                )
        return BatchChatCompletionResponse(context, body, responses, headers)

    pipeline = context.images
    urls = [context.multimodal.extract_images(messages) for messages in body.messages]
    if pipeline is None or not any(urls):
        return make_response([None] * len(body.messages))
    check_mm_processor_kwargs(context, body.mm_processor_kwargs)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Reservation(pipeline.budget)) as reservation:
            inserters = await _prepare_batch_images(
                pipeline, urls, body, reservation, max_model_len
            )
            response = await context.engine.run_in_thread(lambda: make_response(inserters))
            await response(scope, receive, send)

    return respond


def _check_batch(
    context: ServingContext, body: BatchChatCompletionRequest, shared_bytes: int
) -> None:
    limits = context.config.limits
    if not body.messages:
        raise RequestError("messages is empty.", "Send a list of conversations.", param="messages")
    checks.require_at_most(
        "messages",
        body.messages,
        min(limits.max_completion_prompts, limits.max_n_sequences),
        "conversations",
    )
    unsupported = {
        "stream": body.stream,
        "tools": body.tools,  # As in vLLM. Their grammar would be built for each conversation.
        "functions": body.functions,
        "n": body.n != 1,
        "kv_transfer_params": body.kv_transfer_params is not None,
        "prompt_logprobs": body.prompt_logprobs is not None,
    }
    for field, is_set in unsupported.items():
        if is_set:
            raise RequestError(
                f"{field} is not supported in a batch.", "Use /v1/chat/completions.", param=field
            )
    # The shared fields are rendered and checked again for each conversation.
    if shared_bytes * len(body.messages) > MAX_SHARED_BYTES:
        raise TooLarge(
            f"The fields beside messages count once for each of {len(body.messages):,} "
            f"conversations, which is more than the limit of {MAX_SHARED_BYTES >> 20} MiB.",
            "Split the batch.",
        )


@contextmanager
def _prefix_errors(index: int) -> Iterator[None]:
    """Put the conversation's index in front of an error about its messages."""
    try:
        yield
    except RequestError as error:
        if error.param == "messages":
            error.args = (f"In messages[{index}]: {error}",)
        raise


async def _prepare_batch_images(
    pipeline: "ImagePipeline",
    urls: list[list[ImageUrl]],
    body: BatchChatCompletionRequest,
    reservation: Reservation,
    max_model_len: int,
) -> list[ImageInserter | None]:
    """For each conversation with images, a function that inserts them into its prompt.

    All images are loaded together, so that the limits of one request hold for the whole batch.
    """
    num_with_images = sum(1 for each in urls if each)

    def check_num_tokens(num_tokens: int) -> None:
        mean = num_tokens // num_with_images
        if mean > max_model_len and body.truncate_prompt_tokens is None:
            checks.raise_prompt_too_long("messages", max_model_len, mean, at_least=True)

    all_urls = [url for each in urls for url in each]
    images = await pipeline.prepare(
        all_urls, body.mm_processor_kwargs, reservation, 1, check_num_tokens, current_tenant.get()
    )
    remaining = iter(images)
    groups = [list(islice(remaining, len(each))) for each in urls]
    return [pipeline.make_inserter(group) if group else None for group in groups]


class _MergedRequest(NamedTuple):
    """A request with a prompt for each of the conversations at `indexes`."""

    request: ProcessedRequest
    indexes: list[int]


def _merge_requests(requests: Sequence[ProcessedRequest]) -> list[_MergedRequest]:
    """Merge the requests that differ only in their prompts, which is nearly always all of them.

    A request handles the text of all its choices alike, but a template may begin some replies
    inside their reasoning and others after it.
    """
    distinct: list[ProcessedRequest] = []
    groups: list[list[int]] = []
    for index, request in enumerate(requests):
        without_prompt = structs.replace(
            request,
            prompts=[],
            sampling_per_prompt=[],
            digests=[],
            mm_items=[],
            find_schema_checks=None,
        )
        if without_prompt not in distinct:
            distinct.append(without_prompt)
            groups.append([])
        groups[distinct.index(without_prompt)].append(index)
    merged = []
    for indexes in groups:
        request = structs.replace(
            requests[indexes[0]],
            prompts=[requests[index].prompts[0] for index in indexes],
            sampling_per_prompt=[requests[index].sampling_per_prompt[0] for index in indexes],
            digests=[requests[index].digests[0] for index in indexes],
            mm_items=[requests[index].mm_items[0] for index in indexes],
        )
        merged.append(_MergedRequest(request, indexes))
    return merged


class BatchChatCompletionResponse(ResponseWriter):
    """Runs the conversations as one request, and has each one's own response write its choice."""

    id_prefix = ChatCompletionResponse.id_prefix
    body_object = ChatCompletionResponse.body_object

    def __init__(
        self,
        context: ServingContext,
        body: ChatFields,
        responses: list[ChatCompletionResponse],
        headers: Headers,
    ) -> None:
        self._responses = responses
        self._merged = _merge_requests([response.request for response in responses])
        super().__init__(context, body, self._merged[0].request, headers)

    async def build_body(self, stream: RequestStream) -> bytes:
        choices: list[list[ChoiceDelta]] = [[] for _ in self._responses]
        usages = []

        async def collect(running: RequestStream, indexes: list[int]) -> None:
            for delta in await self.read_all(running):
                index = indexes[delta.index]
                choices[index].append(structs.replace(delta, index=index))
            usages.append(running.usage)

        await collect(stream, self._merged[0].indexes)
        for request, indexes in self._merged[1:]:
            self._log.log_request(request)
            with self.context.engine.add_request(request, continued=stream) as running:
                await collect(running, indexes)

        def build() -> bytes:
            encoded = list(map(self.encode_choice, choices))
            usage = Usage(*map(sum, zip(*usages, strict=True)))
            reply = self._envelope(self.body_object, encoded)
            reply |= {"service_tier": None, "system_fingerprint": self.fingerprint}
            reply |= self.context.label_reply(stream.weight_version)
            return wire.encode(reply | {"usage": self._usage(usage)})

        return await self.run_formatter([delta for deltas in choices for delta in deltas], build)

    def body_choice(self, deltas: list[ChoiceDelta]) -> Json:
        index = deltas[0].index
        as_only_choice = [structs.replace(delta, index=0) for delta in deltas]
        return self._responses[index].body_choice(as_only_choice) | {"index": index}

    def chunk_choices(self, deltas: list[ChoiceDelta], is_first: bool) -> list[Json]:
        raise AssertionError("A batch is never streamed.")

    def completion_details(self) -> Json | None:
        details = [response.completion_details() for response in self._responses]
        counts = [each["reasoning_tokens"] for each in details if each]
        return {"reasoning_tokens": sum(counts)} if counts else None

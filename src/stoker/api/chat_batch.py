"""POST /v1/chat/completions/batch: one choice for each of several conversations."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import Raw, structs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api import wire
from stoker.api.body import convert
from stoker.api.chat import Body, ChatReply, make_reply
from stoker.api.chat_prompt import Conversation
from stoker.api.pictures import check_processor_kwargs
from stoker.api.reply import Reply
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine import checks
from stoker.engine.admission import MAX_REQUEST_TOKENS, Admission, check_copies
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta, Job
from stoker.engine.tenant import current_tenant
from stoker.errors import RequestError, TooLarge
from stoker.media.memory import Share
from stoker.media.parts import ImageUrl, take_images
from stoker.media.prompt import Illustrator, illustrate
from stoker.text.template import Message

if TYPE_CHECKING:
    from stoker.media.images import Images

MAX_SHARED_BYTES = 8 << 20  # Of the fields beside messages, times the conversations.


def admit(service: Service, admission: Admission, fields: Json, headers: Headers) -> ASGIApp:
    histories = convert(fields.pop("messages", []), list[list[Message]], "messages")
    body, shared = convert(fields, Body), convert(fields | {"messages": []}, Conversation)
    service.check_model(body.model)
    body.check(headers)
    _check_batch(service, body, shared, histories, len(wire.encode(fields)))
    conversations = [structs.replace(shared, messages=messages) for messages in histories]

    def finish(illustrators: Sequence[Illustrator | None]) -> BatchReply:
        replies: list[ChatReply] = []
        tokens = 0
        for index, conversation in enumerate(conversations):
            with _naming(index):
                illustrator = illustrators[index]
                reply = make_reply(service, admission, body, conversation, headers, illustrator)
            if not replies:
                check_copies(reply.job.samplings[0], len(conversations))
            replies.append(reply)
            tokens += len(reply.job.prompts[0])
            if tokens > (limit := max(MAX_REQUEST_TOKENS, admission.facts.max_len)):
                raise RequestError(
                    f"messages has {tokens:,} tokens or more in all, and the limit is {limit:,}.",
                    "Split the batch.",
                    param="messages",
                )
        return BatchReply(service, body, replies, headers)

    images = service.images
    urls = [take_images(messages) for messages in histories] if images else []
    if images is None or not any(urls):
        return finish([None] * len(conversations))
    check_processor_kwargs(service, shared)

    async def after_images(scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Share(images.held)) as share:
            illustrators = await _prepare(images, urls, shared, body, share, admission)
            reply = await service.engine.off_loop(lambda: finish(illustrators))
            await reply(scope, receive, send)

    return after_images


def _check_batch(
    service: Service,
    body: Body,
    shared: Conversation,
    histories: list[list[Message]],
    shared_bytes: int,
) -> None:
    limits = service.config.limits
    if not histories:
        raise RequestError("messages is empty.", "Send a list of conversations.", param="messages")
    checks.at_most("messages", histories, min(limits.prompts, limits.choices), "conversations")
    unsupported = {
        "stream": body.stream,
        "tools": shared.tools,  # As in vLLM. Their grammar would be built for each conversation.
        "functions": shared.functions,
        "n": body.n != 1,
        "prompt_logprobs": body.prompt_logprobs is not None,
    }
    for field, given in unsupported.items():
        if given:
            raise RequestError(
                f"{field} is not supported in a batch.", "Use /v1/chat/completions.", param=field
            )
    # Every conversation is rendered and checked with the other fields.
    if shared_bytes * len(histories) > MAX_SHARED_BYTES:
        raise TooLarge(
            f"The fields beside messages count once for each of {len(histories):,} conversations, "
            f"which is more than the limit of {MAX_SHARED_BYTES >> 20} MiB.",
            "Split the batch.",
        )


@contextmanager
def _naming(index: int) -> Iterator[None]:
    """An error in a conversation says which one it is."""
    try:
        yield
    except RequestError as error:
        if error.param == "messages":
            error.args = (f"In messages[{index}]: {error}",)
        raise


async def _prepare(
    images: "Images",
    urls: list[list[ImageUrl]],
    shared: Conversation,
    body: Body,
    share: Share,
    admission: Admission,
) -> list[Illustrator | None]:
    """All images go together, so that the limits of one request hold for the whole batch."""
    max_len, illustrated = admission.facts.max_len, sum(map(bool, urls))

    def check_tokens(count: int) -> None:
        if count // illustrated > max_len and body.truncate_prompt_tokens is None:
            checks.prompt_too_long("messages", max_len, count // illustrated, at_least=True)

    every_url = [url for own in urls for url in own]
    kwargs, tenant = shared.mm_processor_kwargs, current_tenant.get()
    cuts = iter(await images.prepare(every_url, kwargs, share, 1, check_tokens, tenant))
    place = partial(illustrate, token=images.processor.token, marker=images.processor.marker)
    return [partial(place, cuts=list(islice(cuts, len(own)))) if own else None for own in urls]


def _merge(jobs: Sequence[Job]) -> list[tuple[Job, list[int]]]:
    """Jobs of many prompts, each with the indexes of the jobs that it stands for.

    That is nearly always one. But a job reads all its choices alike, and a template may begin some
    replies inside their reasoning and others after it.
    """
    kinds: list[Job] = []
    members: list[list[int]] = []
    for index, job in enumerate(jobs):
        kind = structs.replace(
            job, prompts=[], samplings=[], digests=[], pictures=[], validations=None
        )
        if kind not in kinds:
            kinds.append(kind)
            members.append([])
        members[kinds.index(kind)].append(index)
    merged = []
    for indexes in members:
        job = structs.replace(
            jobs[indexes[0]],
            prompts=[jobs[index].prompts[0] for index in indexes],
            samplings=[jobs[index].samplings[0] for index in indexes],
            digests=[jobs[index].digests[0] for index in indexes],
            pictures=[jobs[index].pictures[0] for index in indexes],
        )
        merged.append((job, indexes))
    return merged


class BatchReply(Reply):
    """Runs the conversations as one request, and has each one's own reply write its choice."""

    id_prefix = ChatReply.id_prefix
    whole_object = ChatReply.whole_object

    def __init__(
        self, service: Service, body: Body, replies: list[ChatReply], headers: Headers
    ) -> None:
        self._replies, self._jobs = replies, _merge([reply.job for reply in replies])
        super().__init__(service, body, self._jobs[0][0], headers)

    async def whole(self, generation: Generation) -> bytes:
        choices: list[list[Delta]] = [[] for _ in self._replies]
        usages = []

        async def collect(running: Generation, indexes: list[int]) -> None:
            for delta in await self.read_all(running):
                index = indexes[delta.index]
                choices[index].append(structs.replace(delta, index=index))
            usages.append(running.usage)

        await collect(generation, self._jobs[0][1])
        for job, indexes in self._jobs[1:]:
            self._log.request(job)
            with self.service.engine.start(job) as running:
                await collect(running, indexes)

        def build() -> bytes:
            written = [Raw(wire.encode(self.whole_choice(deltas))) for deltas in choices]
            usage = Usage(*map(sum, zip(*usages, strict=True)))
            whole = self._envelope(self.whole_object, written)
            whole |= {"service_tier": None, "system_fingerprint": self.service.fingerprint}
            return wire.encode(whole | {"usage": self._usage(usage)})

        return await self.format([delta for deltas in choices for delta in deltas], build)

    def whole_choice(self, deltas: list[Delta]) -> Json:
        index = deltas[0].index
        own = [structs.replace(delta, index=0) for delta in deltas]
        return self._replies[index].whole_choice(own) | {"index": index}

    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        raise AssertionError("A batch is never streamed.")

    def completion_details(self) -> Json | None:
        details = [reply.completion_details() for reply in self._replies]
        counts = [each["reasoning_tokens"] for each in details if each]
        return {"reasoning_tokens": sum(counts)} if counts else None

"""Stoker's side: runs the prompts through a real engine, as `stoker serve` would."""

import asyncio
import json
from contextlib import closing
from typing import Any, NamedTuple

from stoker.config import Config
from stoker.engine.chat.renderer import Conversation
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.engine_thread import EngineThread
from stoker.engine.images import prepare_images
from stoker.engine.request import ChoiceDelta, GenerationRequest, ProcessedRequest, SamplingFields
from stoker.errors import ContextExceeded, RequestError, UsageError
from stoker.ipc.engine_messages import Logprobs
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageInserter, ImageUrl, extract_images
from stoker.text.template import Message
from stoker.verify.prompts import Prompt, make_long_text

NUM_GENERATED = 16
NUM_TOP_LOGPROBS = 5
LONG = "long"
CACHED = "cached"  # The long prompt again, from the prefix cache.
_MIN_PROMPT_TOKENS = 8


class Sample(NamedTuple):
    """What Stoker made of one prompt."""

    prompt: Prompt
    text: str | None  # As it was tokenized. None if the prompt was given as ids.
    # For a conversation with tools, the text without any instructions that Stoker adds.
    template_text: str | None
    prompt_ids: list[int]
    generated_ids: list[int]
    logprobs: list[Logprobs]  # Of the last tokens: the generated ones, and the prompt's if known.

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.generated_ids

    @property
    def first_position(self) -> int:
        """The position of the first token that has logprobs."""
        return len(self.token_ids) - len(self.logprobs)

    def ending_at(self, token: int | None) -> "Sample":
        """The sample without what was generated after this token."""
        if token is None or token not in self.generated_ids[:-1]:
            return self
        return self._without_last(len(self.generated_ids) - self.generated_ids.index(token) - 1)

    def on_one_side_of(self, threshold: int | None) -> "Sample":
        """The sample without the tokens that were generated after it had grown past this length.

        Those have LongRoPE's long factors, and one pass of transformers cannot have both.
        """
        if threshold is None or not len(self.prompt_ids) <= threshold < len(self.token_ids) - 1:
            return self
        return self._without_last(len(self.token_ids) - 1 - threshold)

    def _without_last(self, extra: int) -> "Sample":
        return self._replace(
            generated_ids=self.generated_ids[:-extra], logprobs=self.logprobs[:-extra]
        )


class EngineResult(NamedTuple):
    """The samples of one engine, and the prompts that it did not run."""

    samples: list[Sample]
    refusals: dict[str, str]  # The error's message, by the prompt's name.
    notes: list[str]
    max_model_len: int


class _Request(NamedTuple):
    """A prompt that is ready to run."""

    prompt: Prompt
    processed: ProcessedRequest
    text: str | None = None
    template_text: str | None = None


def run_engine(config: Config, prompts: list[Prompt], long_tokens: int) -> EngineResult:
    """Start an engine, run the prompts and a long one of up to `long_tokens`, and stop it."""
    with closing(EngineThread(config)) as thread:
        max_model_len = thread.input_processor.model_info.max_model_len
        long_ids = _make_long_ids(thread, min(long_tokens, max_model_len - NUM_GENERATED))
        requests = []
        refusals = {}
        notes = []
        for prompt in prompts:
            try:
                requests.append(_prepare(thread, prompt))
            except ContextExceeded:
                notes.append(f"The {prompt.name} prompt does not fit in the context.")
            except RequestError as error:
                refusals[prompt.name] = str(error)
        requests.append(_Request(Prompt(LONG), _process(thread, long_ids, _fields(True))))
        samples = thread.submit(_run_batch(thread, requests)).result()
        if config.cache.enable_prefix_caching:
            # The prompt's logprobs would come from the cache too, and have been compared.
            cached = _Request(Prompt(CACHED), _process(thread, long_ids, _fields(False)))
            samples += thread.submit(_run_batch(thread, [cached])).result()
    return EngineResult(samples, refusals, notes, max_model_len)


def _make_long_ids(thread: EngineThread, num_tokens: int) -> list[int]:
    if num_tokens < _MIN_PROMPT_TOKENS:
        raise UsageError(
            "The context is too short to compare anything.",
            f"Pass a --max-model-len of at least {_MIN_PROMPT_TOKENS + NUM_GENERATED}.",
        )
    tokenizer = thread.input_processor.require_tokenizer("prompt")
    return tokenizer.encode(make_long_text(num_tokens), special=True)[:num_tokens]


def _fields(with_prompt_logprobs: bool) -> SamplingFields:
    return SamplingFields(
        temperature=0,
        max_tokens=NUM_GENERATED,
        ignore_eos=True,
        prompt_logprobs=NUM_TOP_LOGPROBS if with_prompt_logprobs else None,
    )


def _process(
    thread: EngineThread, prompt: str | list[int], fields: SamplingFields
) -> ProcessedRequest:
    request = GenerationRequest(
        prompts=[prompt], sampling_fields=fields, add_special_tokens=True, logprobs=NUM_TOP_LOGPROBS
    )
    return thread.input_processor.process(request)


def _prepare(thread: EngineThread, prompt: Prompt) -> _Request:
    """Render and tokenize a prompt, with the code that does so for a client's request."""
    fields = _fields(with_prompt_logprobs=not prompt.image)
    if not prompt.messages:
        return _Request(prompt, _process(thread, prompt.text, fields), prompt.text)
    messages = list(map(_as_a_client_sends, prompt.messages))
    insert_images = None
    if prompt.image:
        insert_images = thread.submit(
            _add_image(thread, messages[0], prompt.image, fields)
        ).result()
    tools = list(prompt.tools)
    turn = ChatTurn(
        thread.context,
        thread.input_processor,
        Conversation(messages=messages, tools=tools),
        fields,
        insert_images,
        logprobs=NUM_TOP_LOGPROBS,
    )
    template_text = None
    if tools:
        no_calls = Conversation(messages=messages, tools=tools, tool_choice="none")
        template_text = thread.context.renderer.render(no_calls)
    return _Request(prompt, turn.request, turn.prompt_text, template_text)


def _as_a_client_sends(message: Message) -> Message:
    """A copy of the message with its calls' arguments as JSON text, as in OpenAI's protocol."""

    def encode(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    if "tool_calls" not in message:
        return dict(message)
    return message | {"tool_calls": list(map(encode, message["tool_calls"]))}


async def _add_image(
    thread: EngineThread, message: Message, png: bytes, fields: SamplingFields
) -> ImageInserter:
    """Put an image before a message's text, and preprocess it."""
    pipeline = thread.context.images
    assert pipeline
    message["content"] = [
        {"type": "image_url", "image_url": ImageUrl(png, "The image")},
        {"type": "text", "text": message["content"]},
    ]
    urls = extract_images([message], follows_markers=pipeline.processor.follows_markers)
    max_model_len = thread.input_processor.model_info.max_model_len
    with closing(Reservation(pipeline.budget)) as reservation:
        return await prepare_images(pipeline, urls, {}, reservation, fields, max_model_len)


async def _run_batch(thread: EngineThread, requests: list[_Request]) -> list[Sample]:
    return await asyncio.gather(*(_run(thread, request) for request in requests))


async def _run(thread: EngineThread, request: _Request) -> Sample:
    deltas: list[ChoiceDelta] = []
    with thread.context.engine.add_request(request.processed) as stream:
        while not stream.is_finished:
            deltas += await stream.read()
    return Sample(
        request.prompt,
        request.text,
        request.template_text,
        prompt_ids=request.processed.prompts[0],
        generated_ids=[delta.token for delta in deltas if delta.token is not None],
        logprobs=[
            *(deltas[0].prompt_logprobs or ()),
            *(delta.logprobs for delta in deltas if delta.logprobs),
        ],
    )

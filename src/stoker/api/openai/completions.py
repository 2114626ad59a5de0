"""POST /v1/completions."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

from starlette.datastructures import Headers

from stoker import checks
from stoker.api.context import ServingContext
from stoker.api.openai.fields import GenerateFields
from stoker.api.openai.logprobs import TokenLogprobs
from stoker.api.openai.text_offsets import TextOffsets
from stoker.api.openai.writer import ResponseWriter
from stoker.api.wire import Json, encode
from stoker.engine.client_input import convert
from stoker.engine.input_processor import InputProcessor
from stoker.engine.request import ChoiceDelta, GenerationRequest, ProcessedRequest, Prompt
from stoker.engine.truncation import Affixes, tokenizer_affixes
from stoker.errors import MalformedRequest, RequestError

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerateFields, kw_only=True):
    """A request to continue a prompt. `prompt` is text, token ids, or a list of either."""

    supported_fields: ClassVar[tuple[str, ...]] = ("suffix",)

    prompt: Any = None
    suffix: str | None = None
    logprobs: bool | int | None = None
    add_special_tokens: bool = True


def create_completion(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ResponseWriter:
    """Handle a completion, and return the response that runs it."""
    body = convert(fields, CompletionRequest)
    adapter = context.check_model(body.model)
    body.validate(headers)
    if body.echo and body.suffix:
        raise RequestError("echo does not work with suffix.", "Send one of them.", param="suffix")
    logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    sampling_fields = body.to_sampling_fields()
    if body.max_tokens is None:
        sampling_fields.max_tokens = min(
            DEFAULT_MAX_TOKENS, input_processor.model_info.max_model_len
        )
    if body.echo and body.prompt_logprobs is None:
        sampling_fields.prompt_logprobs = logprobs
    prompts = _parse_prompts(body.prompt)
    request = GenerationRequest(
        prompts=prompts,
        sampling_fields=sampling_fields,
        add_special_tokens=body.add_special_tokens,
        logprobs=logprobs,
        constraint=body.get_constraint(),
        allow_zero_max_tokens=body.echo,
        suffix=body.suffix,
        adapter=adapter,
    )
    return CompletionResponse(context, body, input_processor.process(request), headers, prompts)


def _parse_prompts(prompt: object) -> list[Prompt]:
    if prompt is None:
        raise MalformedRequest("prompt is missing.", param="prompt")
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt", strict=True)]
    return list(convert(prompt, list[str | list[int]], "prompt", strict=True))


class _Echo(NamedTuple):
    """A prompt as `echo` repeats it in front of a completion."""

    text: str = ""
    offsets: Sequence[int] = ()  # Where each token begins in the text, if there are logprobs.


class _PendingLogprobs:
    """The logprobs of a choice that have not been sent, with their tokens' offsets in its text."""

    def __init__(self, text_offsets: TextOffsets | None, text_length: int) -> None:
        self.tokens: list[TokenLogprobs] = []
        self.offsets: list[int] = []
        self._text_offsets = text_offsets
        self._text_length = text_length

    def advance(self, deltas: list[ChoiceDelta]) -> tuple[list[TokenLogprobs], list[int]]:
        """Add the deltas' tokens, and return those that can be sent, with their offsets.

        A token waits while any text before it is held back, since a stop string may remove that.
        """
        for delta in deltas:
            self._text_length += len(delta.text)
            if delta.token is not None:
                self.tokens.append((delta.token, delta.logprobs))
                offset = self._text_offsets.push(delta.token) if self._text_offsets else 0
                self.offsets.append(offset)
        is_last = deltas[-1].finish_reason is not None
        count = len(self.offsets) if is_last else bisect_right(self.offsets, self._text_length)
        tokens = self.tokens[:count]
        offsets = [min(offset, self._text_length) for offset in self.offsets[:count]]
        del self.tokens[:count], self.offsets[:count]
        return tokens, offsets


class CompletionResponse(ResponseWriter):
    """Writes the choices of a completion, which look the same in a stream and outside one."""

    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"

    def __init__(
        self,
        context: ServingContext,
        body: CompletionRequest,
        request: ProcessedRequest,
        headers: Headers,
        prompts: list[Prompt],
    ) -> None:
        """`prompts` are as the client sent them."""
        super().__init__(context, body, request, headers)
        self._fields = body
        self._pending_logprobs: dict[int, _PendingLogprobs] = {}  # By choice.
        self._echoes: list[_Echo] = []  # By prompt.
        if body.echo:
            num_bytes = 0
            for prompt, token_ids in zip(prompts, request.prompts, strict=True):
                self._echoes.append(self._build_echo(prompt, token_ids))
                num_bytes += body.n * len(encode(self._echoes[-1].text))
                checks.require_reply_size("echo", num_bytes)

    def body_choice(self, deltas: list[ChoiceDelta]) -> Json:
        choice = self._build_choice(deltas, is_first=True)
        return choice | {"prompt_logprobs": self.prompt_logprobs(deltas[0])}

    def chunk_choices(self, deltas: list[ChoiceDelta], is_first: bool) -> list[Json]:
        return [self._build_choice(deltas, is_first)]

    def _build_choice(self, deltas: list[ChoiceDelta], is_first: bool) -> Json:
        index = deltas[0].index
        echo = self._echoes[index // self.request.n] if is_first and self._echoes else _Echo()
        wants_logprobs = self.request.sampling_per_prompt[0].logprobs is not None
        wants_prompt_ids = is_first and self._fields.return_token_ids
        return {
            "index": index,
            "text": echo.text + "".join(delta.text for delta in deltas),
            "logprobs": self._build_logprobs(deltas, is_first, echo) if wants_logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
            "stop_reason": deltas[-1].stop_reason,
            "token_ids": self.token_ids(deltas),
            "prompt_token_ids": self.prompt_of(deltas[0]) if wants_prompt_ids else None,
        }

    def _build_logprobs(self, deltas: list[ChoiceDelta], is_first: bool, echo: _Echo) -> Json:
        first = deltas[0]
        if is_first:
            prompt = self.prompt_of(first)
            text_offsets = None
            if tokenizer := self.context.engine.tokenizer:
                skip_special = self._fields.skip_special_tokens
                text_offsets = TextOffsets(tokenizer, prompt, skip_special, len(echo.text))
            pending = _PendingLogprobs(text_offsets, len(echo.text))
            if self._fields.echo:
                # A choice that was aborted in its prefill has none.
                pending.tokens += zip_longest(prompt, [None, *(first.prompt_logprobs or ())])
                pending.offsets += echo.offsets
            self._pending_logprobs[first.index] = pending
        return self.logprob_writer.format_completion(
            *self._pending_logprobs[first.index].advance(deltas)
        )

    def _build_echo(self, prompt: Prompt, token_ids: list[int]) -> _Echo:
        """Echo a text as it was sent. Token ids, and a text that may be truncated, are decoded."""
        tokenizer = self.context.engine.tokenizer
        if tokenizer is None:
            return _Echo("", [0] * len(token_ids))
        add_special = self._fields.add_special_tokens
        wants_logprobs = self.request.sampling_per_prompt[0].logprobs is not None
        if isinstance(prompt, str) and self._fields.truncate_prompt_tokens is None:
            offsets = tokenizer.offsets(prompt, special=add_special) if wants_logprobs else []
            return _Echo(prompt, offsets)
        # The special tokens that the tokenizer added are not part of the text.
        has_affixes = isinstance(prompt, str) and add_special
        prefix, suffix = tokenizer_affixes(tokenizer) if has_affixes else Affixes()
        text_ids = token_ids[len(prefix) : len(token_ids) - len(suffix)]
        text = tokenizer.decode(text_ids)
        if not wants_logprobs:
            return _Echo(text)
        text_offsets = TextOffsets(tokenizer, (), skip_special=False)
        offsets = (
            [0] * len(prefix) + [*map(text_offsets.push, text_ids)] + [len(text)] * len(suffix)
        )
        return _Echo(text, offsets[: len(token_ids)])

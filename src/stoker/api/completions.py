"""POST /v1/completions."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers

from stoker.api.body import convert
from stoker.api.fields import Generate
from stoker.api.logprobs import Scored
from stoker.api.reply import Reply
from stoker.api.service import Service
from stoker.api.text_offsets import TextOffsets
from stoker.api.wire import Json, encode
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.request import Delta, Job, Prompt, Request
from stoker.engine.truncation import Affixes, added_tokens
from stoker.errors import MalformedRequest

DEFAULT_MAX_TOKENS = 16


class Body(Generate, kw_only=True):
    prompt: Any = None
    logprobs: bool | int | None = None
    add_special_tokens: bool = True


def admit(service: Service, admission: Admission, fields: Json, headers: Headers) -> Reply:
    body = convert(fields, Body)
    service.check_model(body.model)
    body.check(headers)
    logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    options = msgspec.structs.replace(body)
    if options.max_tokens is None:
        options.max_tokens = min(DEFAULT_MAX_TOKENS, admission.facts.max_len)
    if body.echo and options.prompt_logprobs is None:
        options.prompt_logprobs = logprobs
    request = Request(
        prompts=_prompts(body.prompt),
        options=options,
        add_special_tokens=body.add_special_tokens,
        logprobs=logprobs,
        constraint=body.constraint(),
        may_only_score=body.echo,
    )
    return CompletionReply(service, body, admission.admit(request), headers, request.prompts)


def _prompts(prompt: object) -> list[Prompt]:
    if prompt is None:
        raise MalformedRequest("prompt is missing.", param="prompt")
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt", strict=True)]
    return list(convert(prompt, list[str | list[int]], "prompt", strict=True))


class _Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()  # Of the prompt's tokens, if there are logprobs.


class _Unreported:
    """A choice's scored tokens that have not been sent, with their offsets in its text."""

    def __init__(self, offsets: TextOffsets | None, length: int) -> None:
        self._offsets, self._length = offsets, length
        self.scored: list[Scored] = []
        self.starts: list[int] = []

    def advance(self, deltas: list[Delta]) -> tuple[list[Scored], list[int]]:
        """A token waits while the text before it does: a stop string may yet take that away."""
        for delta in deltas:
            self._length += len(delta.text)
            if delta.token is not None:
                self.scored.append((delta.token, delta.logprobs))
                self.starts.append(self._offsets.push(delta.token) if self._offsets else 0)
        last = deltas[-1].finish_reason is not None
        count = len(self.starts) if last else bisect_right(self.starts, self._length)
        ready = self.scored[:count], [min(start, self._length) for start in self.starts[:count]]
        del self.scored[:count], self.starts[:count]
        return ready


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, service: Service, body: Body, job: Job, headers: Headers, given: list[Prompt]
    ) -> None:
        super().__init__(service, body, job, headers)
        self.body = body
        self._echoes: list[_Echo] = []
        size = 0
        for prompt, ids in zip(given, job.prompts, strict=True) if body.echo else ():
            self._echoes.append(self._echo(prompt, ids))
            size += body.n * len(encode(self._echoes[-1].text))
            checks.reply_text("echo", size)
        self._unreported: dict[int, _Unreported] = {}  # By choice.

    def whole_choice(self, deltas: list[Delta]) -> Json:
        return self._choice(deltas, True) | {"prompt_logprobs": self.prompt_logprobs(deltas[0])}

    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        return [self._choice(deltas, first)]

    def _choice(self, deltas: list[Delta], first: bool) -> Json:
        index, last, prompt = deltas[0].index, deltas[-1], self.prompt_of(deltas[0])
        echo = self._echoes[index // self.job.options.n] if first and self._echoes else _Echo()
        wants_logprobs = self.job.samplings[0].logprobs is not None
        return {
            "index": index,
            "text": echo.text + "".join(delta.text for delta in deltas),
            "logprobs": self._logprobs(deltas, first, echo) if wants_logprobs else None,
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
            "token_ids": self.token_ids(deltas),
            "prompt_token_ids": prompt if first and self.body.return_token_ids else None,
        }

    def _logprobs(self, deltas: list[Delta], first: bool, echo: _Echo) -> Json:
        head, tokenizer = deltas[0], self.service.engine.tokenizer
        if first:
            prompt, skip = self.prompt_of(head), self.body.skip_special_tokens
            offsets = TextOffsets(tokenizer, prompt, skip, len(echo.text)) if tokenizer else None
            self._unreported[head.index] = unreported = _Unreported(offsets, len(echo.text))
            if self.body.echo:
                unreported.scored += zip(prompt, [None, *(head.prompt_logprobs or ())], strict=True)
                unreported.starts += echo.offsets
        return self.logprobs.completion(*self._unreported[head.index].advance(deltas))

    def _echo(self, given: Prompt, ids: list[int]) -> _Echo:
        tokenizer, special = self.service.engine.tokenizer, self.body.add_special_tokens
        if tokenizer is None:
            return _Echo("", [0] * len(ids))
        scored, limit = self.job.samplings[0].logprobs is not None, self.body.truncate_prompt_tokens
        if isinstance(given, str) and limit is None:
            return _Echo(given, tokenizer.offsets(given, special=special) if scored else [])
        # What the tokenizer added is no part of a text, truncated or not.
        before, after = added_tokens(tokenizer) if isinstance(given, str) and special else Affixes()
        own = ids[len(before) : len(ids) - len(after)]
        text = tokenizer.decode(own)
        if not scored:
            return _Echo(text)
        offsets = TextOffsets(tokenizer, (), skip_special=False)
        starts = [0] * len(before) + [*map(offsets.push, own)] + [len(text)] * len(after)
        return _Echo(text, starts[: len(ids)])

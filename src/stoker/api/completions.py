"""POST /v1/completions."""

from typing import Any

import msgspec
from starlette.datastructures import Headers

from stoker.api.body import convert, parse
from stoker.api.fields import Generate
from stoker.api.logprobs import Scored
from stoker.api.reply import Reply
from stoker.api.service import Service
from stoker.api.wire import Json, encode
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.request import Delta, Job, Prompt, Request
from stoker.errors import MalformedRequest

DEFAULT_MAX_TOKENS = 16


class Body(Generate, kw_only=True):
    prompt: Any = None
    logprobs: bool | int | None = None
    add_special_tokens: bool = True


def admit(service: Service, admission: Admission, data: bytes, headers: Headers) -> Reply:
    body = parse(data, Body)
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


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, service: Service, body: Body, job: Job, headers: Headers, given: list[Prompt]
    ) -> None:
        super().__init__(service, body, job, headers)
        self.body = body
        self._echoes: list[str] = []
        size = 0
        for prompt, ids in zip(given, job.prompts, strict=True) if body.echo else ():
            self._echoes.append(self._echo(prompt, ids))
            size += body.n * len(encode(self._echoes[-1]))
            checks.reply_text("echo", size)
        self._offsets: dict[int, int] = {}

    def whole_choice(self, deltas: list[Delta]) -> Json:
        return self._choice(deltas, True) | {"prompt_logprobs": self.prompt_logprobs(deltas[0])}

    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        return [self._choice(deltas, first)]

    def _choice(self, deltas: list[Delta], first: bool) -> Json:
        index, last, prompt = deltas[0].index, deltas[-1], self.prompt_of(deltas[0])
        echo = self._echoes[index // self.job.options.n] if first and self._echoes else ""
        wants_logprobs = self.job.samplings[0].logprobs is not None
        return {
            "index": index,
            "text": echo + "".join(delta.text for delta in deltas),
            "logprobs": self._logprobs(deltas, first) if wants_logprobs else None,
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
            "token_ids": self.token_ids(deltas),
            "prompt_token_ids": prompt if first and self.body.return_token_ids else None,
        }

    def _logprobs(self, deltas: list[Delta], first: bool) -> Json:
        head = deltas[0]
        scored: list[Scored] = []
        if first and self.body.echo:
            scored += zip(self.prompt_of(head), [None, *(head.prompt_logprobs or ())], strict=True)
        scored += [(delta.token, delta.logprobs) for delta in deltas if delta.token is not None]
        offset = self._offsets.get(head.index, 0)
        logprobs = self.logprobs.completion(scored, offset)
        self._offsets[head.index] = offset + sum(map(len, logprobs["tokens"]))
        return logprobs

    def _echo(self, given: Prompt, ids: list[int]) -> str:
        tokenizer = self.service.engine.tokenizer
        if isinstance(given, str) and self.body.truncate_prompt_tokens is None:
            return given
        return tokenizer.decode(ids) if tokenizer else ""

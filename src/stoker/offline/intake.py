"""From a program's prompts and parameters to admitted calls, by way of the server's own checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.api import front
from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.engine.request import ClientInput, Options, Prompt, Request
from stoker.errors import RequestError
from stoker.offline import pictures
from stoker.offline.call import Call
from stoker.offline.host import Host
from stoker.offline.params import RequestOutputKind, SamplingParams, plain, request_fields
from stoker.text.conversation import ContentFormat
from stoker.text.placeholders import without_placeholders
from stoker.text.template import without_surrogates

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "type",
    "multi_modal_data",
    "mm_processor_kwargs",
)


class CallOptions(Options, kw_only=True):
    logprobs: int | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    add_special_tokens: bool | None = None


class _TemplateChoice(ClientInput):
    template: str | None
    content_format: ContentFormat


class Intake:
    """Its methods tokenize, so keep them off an event loop."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def default_params(self) -> SamplingParams:
        defaults = self._host.admission.defaults
        params = SamplingParams(**msgspec.structs.asdict(defaults.knobs))
        params.max_tokens = defaults.max_tokens or params.max_tokens
        return params

    def forget_prefixes(self) -> None:
        self._host.admission.reset_prefix_cache()

    def options(self, params: object, tokenization: Mapping[str, Any] | None) -> CallOptions:
        if not isinstance(params := params or self.default_params(), SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {type(params).__name__}.")
        options = convert(request_fields(params) | _tokenization(tokenization or {}), CallOptions)
        max_len = self._host.admission.facts.max_len
        if options.max_tokens is None or options.max_tokens > max_len:
            options.max_tokens = max_len
        return options

    def text(self, request_id: str, prompt: object, options: CallOptions, priority: object) -> Call:
        text, content, salt = _read_prompt(prompt)
        if isinstance(prompt, Mapping) and (data := prompt.get("multi_modal_data")):
            if not isinstance(content, str):
                raise RequestError("A prompt with images must be text, and not token ids.")
            content, urls = pictures.from_prompt(self._host, content, data)
            given = plain(prompt.get("mm_processor_kwargs") or {}, "mm_processor_kwargs")
            kwargs = convert(given, dict[str, Any], "mm_processor_kwargs")
            content = pictures.illustrator(self._host, urls, kwargs, options)(content)
        request = Request(
            prompts=[content],
            options=self._own(options, priority, salt),
            add_special_tokens=options.add_special_tokens is not False,
            logprobs=options.logprobs,
        )
        job = self._host.admission.admit(request)
        return Call(self._host, request_id, text, job, options.detokenize)

    def chat(
        self,
        request_id: str,
        fields: dict[str, Any],
        options: CallOptions,
        priority: object,
        service: Service,
    ) -> Call:
        messages, urls = pictures.from_messages(fields["messages"])
        fields = fields | {"messages": messages}
        given = {name: plain(value, name) for name, value in fields.items() if value is not None}
        conversation = convert(given, Conversation)
        kwargs = conversation.mm_processor_kwargs
        turn = Turn(
            service,
            self._host.admission,
            conversation,
            self._own(options, priority, None),
            pictures.illustrator(self._host, urls, kwargs, options) if urls else None,
            add_special_tokens=bool(options.add_special_tokens),
            logprobs=options.logprobs,
        )
        return Call(
            self._host,
            request_id,
            without_placeholders(turn.prompt.text),
            turn.job,
            options.detokenize,
        )

    def service_with(self, template: str | None, content_format: str) -> Service:
        """The program is the operator, so its template is trusted like --chat-template."""
        service, chat = self._host.service, self._host.config.chat
        folder = self._host.start.tokenizer_folder
        if not folder or (template is None and content_format in ("auto", chat.content_format)):
            return service
        given = {"template": template or chat.template, "content_format": content_format}
        choice = convert(given, _TemplateChoice, "chat_template")
        chat = msgspec.structs.replace(chat, template=choice.template)
        if choice.content_format != "auto":
            chat = msgspec.structs.replace(chat, content_format=choice.content_format)
        prompter = front.load_prompter(chat, folder, service.engine.tokenizer)
        return dataclasses.replace(service, prompter=prompter)

    def _own(self, options: CallOptions, priority: object, salt: str | None) -> CallOptions:
        priority = convert(plain(priority, "priority"), int, "priority")
        return msgspec.structs.replace(options, priority=priority, cache_salt=salt)


def _tokenization(given: Mapping[str, Any]) -> dict[str, Any]:
    known = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
    if unknown := given.keys() - {*known, "truncation", "max_length"}:
        raise RequestError(f"tokenization_kwargs does not support {', '.join(sorted(unknown))}.")
    fields = {name: given[name] for name in known if given.get(name) is not None}
    if given.get("truncation"):  # As a tokenizer does it.
        cut = {"truncate_prompt_tokens": given.get("max_length") or -1, "truncation_side": "right"}
        return cut | fields
    return fields


def _read_prompt(prompt: object) -> tuple[str | None, Prompt, str | None]:
    """Its text if it has one, what the model is to read, and its salt."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key, value in prompt.items():
        empty = value is None or (isinstance(value, dict) and not value)
        if key not in _PROMPT_KEYS and not empty:
            remedy = "For messages, use chat." if key in ("role", "content") else ""
            raise RequestError(f"A prompt with {key} is not supported.", remedy)
    text, ids, salt = map(prompt.get, _PROMPT_KEYS[:3])
    if not isinstance(text, str | None) or not isinstance(salt, str | None):
        raise RequestError("A prompt's text and its cache_salt must be strings.")
    if ids is not None:
        return text, convert(plain(ids, "prompt"), list[int], "prompt", strict=True), salt
    if text is None:
        raise RequestError("A prompt is text or token ids, and this has neither.")
    return text, without_surrogates(text), salt

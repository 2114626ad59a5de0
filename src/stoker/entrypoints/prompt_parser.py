"""Turns a program's prompts and `SamplingParams` into requests, with the server's own checks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.engine.chat.renderer import Conversation
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.context import EngineContext, load_chat_renderer
from stoker.engine.engine_thread import EngineThread
from stoker.engine.pooling.scoring import find_score_task
from stoker.engine.request import GenerationRequest, ProcessedRequest, Prompt, SamplingFields
from stoker.entrypoints import images
from stoker.entrypoints.lora import ResolvedLora
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.entrypoints.sampling_mask import SamplingMaskCollector, count_logprobs_for_mask
from stoker.errors import RequestError
from stoker.ipc.model_info import PoolingInfo
from stoker.sampling_params import RequestOutputKind, SamplingParams, check_supported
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


class ParsedParams(SamplingFields, kw_only=True):
    """`SamplingParams` and `tokenization_kwargs`, converted like the fields of a request body."""

    logprobs: int | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    add_special_tokens: bool | None = None


class _TemplateArguments(ClientInput):
    """The `chat_template` and `chat_template_content_format` arguments of `LLM.chat`."""

    template: str | None
    content_format: ContentFormat


class PromptParser:
    """Processes the Python API's arguments. Its methods tokenize, so keep them off event loops."""

    def __init__(self, engine_thread: EngineThread, returns_masks: bool = False) -> None:
        self._engine_thread = engine_thread
        self._returns_masks = returns_masks

    def get_default_params(self) -> SamplingParams:
        """The `SamplingParams` that the model's generation config recommends."""
        defaults = self._engine_thread.input_processor.defaults
        params = SamplingParams(**msgspec.structs.asdict(defaults.sampling))
        params.max_tokens = defaults.max_tokens or params.max_tokens
        return params

    def parse_params(
        self, params: object, tokenization_kwargs: Mapping[str, Any] | None
    ) -> ParsedParams:
        """Convert `SamplingParams`, or the model's defaults for None."""
        if pooling := self._engine_thread.input_processor.model_info.pooling:
            methods = " or ".join(f"LLM.{name}" for name in list_pooling_methods(pooling))
            raise RequestError(
                "This is a pooling model, which generates no text.",
                f"Call {methods}, or AsyncLLM.encode.",
            )
        params = params or self.get_default_params()
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {type(params).__name__}.")
        fields = _params_to_fields(params) | tokenization_to_fields(tokenization_kwargs or {})
        parsed = convert(fields, ParsedParams)
        max_model_len = self._engine_thread.input_processor.model_info.max_model_len
        if parsed.max_tokens is None or parsed.max_tokens > max_model_len:
            parsed.max_tokens = max_model_len
        return parsed

    def process_prompt(
        self,
        request_id: str,
        prompt: object,
        params: ParsedParams,
        priority: object,
        lora: ResolvedLora | None,
    ) -> RequestOutputCollector:
        """Check and tokenize a `PromptType`. The request runs once the collector is started."""
        text, content, cache_salt = parse_prompt(prompt)
        if isinstance(prompt, Mapping) and (multi_modal_data := prompt.get("multi_modal_data")):
            if not isinstance(content, str):
                raise RequestError("A prompt with images must be text, and not token ids.")
            content, urls = images.extract_from_prompt(
                self._engine_thread, content, multi_modal_data
            )
            kwargs = to_builtins(prompt.get("mm_processor_kwargs") or {}, "mm_processor_kwargs")
            kwargs = convert(kwargs, dict[str, Any], "mm_processor_kwargs")
            insert_images = images.prepare(self._engine_thread, urls, kwargs, params)
            content = insert_images(content)
        request = GenerationRequest(
            prompts=[content],
            sampling_fields=_with_priority_and_salt(params, priority, cache_salt),
            add_special_tokens=params.add_special_tokens is not False,
            logprobs=self._count_logprobs(params),
            adapter=lora.adapter if lora else None,
        )
        processed = self._engine_thread.input_processor.process(request)
        return self._make_collector(request_id, text, processed, params, lora)

    def process_chat(
        self,
        request_id: str,
        fields: dict[str, Any],
        params: ParsedParams,
        priority: object,
        lora: ResolvedLora | None,
        context: EngineContext,
    ) -> RequestOutputCollector:
        """Like `process_prompt`, for the fields of a `Conversation`."""
        messages, urls = images.extract_from_messages(context, fields["messages"])
        fields = fields | {"messages": messages}
        given = {name: to_builtins(v, name) for name, v in fields.items() if v is not None}
        conversation = convert(given, Conversation)
        sampling_fields = _with_priority_and_salt(params, priority, None)
        insert_images = None
        if urls:
            kwargs = conversation.mm_processor_kwargs
            insert_images = images.prepare(self._engine_thread, urls, kwargs, params)
        turn = ChatTurn(
            context,
            self._engine_thread.input_processor,
            conversation,
            sampling_fields,
            insert_images,
            add_special_tokens=bool(params.add_special_tokens),
            logprobs=self._count_logprobs(params),
            adapter=lora.adapter if lora else None,
        )
        text = without_placeholders(turn.prompt.text)
        return self._make_collector(request_id, text, turn.request, params, lora)

    def context_with_template(self, template: str | None, content_format: str) -> EngineContext:
        """The engine's context, with a renderer for this template if it is not the engine's own.

        The program is the operator, so its template is trusted like --chat-template.
        """
        context = self._engine_thread.context
        config = self._engine_thread.config.chat
        tokenizer_dir = self._engine_thread.startup_info.tokenizer_dir
        is_default = template is None and content_format in (
            "auto",
            config.chat_template_content_format,
        )
        if is_default or not tokenizer_dir:
            return context
        given = {"template": template or config.chat_template, "content_format": content_format}
        arguments = convert(given, _TemplateArguments, "chat_template")
        config = msgspec.structs.replace(config, chat_template=arguments.template)
        if arguments.content_format != "auto":
            config = msgspec.structs.replace(
                config, chat_template_content_format=arguments.content_format
            )
        generates = self._engine_thread.input_processor.model_info.pooling is None
        renderer = load_chat_renderer(
            config, tokenizer_dir, context.engine.tokenizer, generates=generates
        )
        return dataclasses.replace(context, renderer=renderer)

    def _count_logprobs(self, params: ParsedParams) -> int | None:
        """How many logprobs to ask the engine for."""
        if not self._returns_masks:
            return params.logprobs
        vocab_size = self._engine_thread.input_processor.model_info.output_vocab_size
        return count_logprobs_for_mask(params, params.logprobs, vocab_size)

    def _make_collector(
        self,
        request_id: str,
        text: str | None,
        request: ProcessedRequest,
        params: ParsedParams,
        lora: ResolvedLora | None,
    ) -> RequestOutputCollector:
        arguments = self._engine_thread, request_id, text, request, params.detokenize, lora
        if self._returns_masks:
            return SamplingMaskCollector(*arguments, num_logprobs=params.logprobs)
        return RequestOutputCollector(*arguments)


def list_pooling_methods(info: PoolingInfo) -> list[str]:
    """The methods of `LLM` that a pooling model can serve."""
    methods: list[str] = [name for name in ("embed", "classify") if name in info.tasks]
    if find_score_task(info):
        methods.append("score")
    return [*methods, "encode"]


def _with_priority_and_salt(
    params: SamplingFields, priority: object, cache_salt: str | None
) -> SamplingFields:
    priority = convert(to_builtins(priority, "priority"), int, "priority")
    return msgspec.structs.replace(params, priority=priority, cache_salt=cache_salt)


def _params_to_fields(params: SamplingParams) -> dict[str, Any]:
    """The parameters as a request body would hold them."""
    check_supported(params)  # Again, because the program may have changed them.
    fields = {
        each.name: getattr(params, each.name) for each in dataclasses.fields(params) if each.repr
    }
    if params.logprobs is None and params.logprob_token_ids is not None:
        fields["logprobs"] = 0
    fields["structured_outputs"] = fields.pop("guided_decoding") or params.structured_outputs
    return {name: to_builtins(value, name) for name, value in fields.items() if value is not None}


def tokenization_to_fields(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`tokenization_kwargs` as a request body would hold them."""
    field_names = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
    if unknown := kwargs.keys() - {*field_names, "truncation", "max_length"}:
        raise RequestError(f"tokenization_kwargs does not support {', '.join(sorted(unknown))}.")
    fields: dict[str, Any] = {}
    if kwargs.get("truncation"):  # It cuts on the right, as a transformers tokenizer does.
        fields["truncate_prompt_tokens"] = kwargs.get("max_length") or -1
        fields["truncation_side"] = "right"
    return fields | {name: kwargs[name] for name in field_names if kwargs.get(name) is not None}


def parse_prompt(prompt: object) -> tuple[str | None, Prompt, str | None]:
    """A prompt's text for the output, its text or token ids for the model, and its cache salt."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key, value in prompt.items():
        is_empty = value is None or (isinstance(value, dict) and not value)
        if key not in _PROMPT_KEYS and not is_empty:
            remedy = "For messages, use chat." if key in ("role", "content") else ""
            raise RequestError(f"A prompt with {key} is not supported.", remedy)
    text = prompt.get("prompt")
    cache_salt = prompt.get("cache_salt")
    if not isinstance(text, str | None) or not isinstance(cache_salt, str | None):
        raise RequestError("A prompt's text and its cache_salt must be strings.")
    if (ids := prompt.get("prompt_token_ids")) is not None:
        token_ids = convert(to_builtins(ids, "prompt"), list[int], "prompt", strict=True)
        return text, token_ids, cache_salt
    if text is None:
        raise RequestError("A prompt is text or token ids, and this has neither.")
    return text, without_surrogates(text), cache_salt


def to_builtins(value: object, name: str) -> Any:
    """Reduce an argument to JSON's types. It may hold arrays, tensors and pydantic models."""

    def unwrap(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        if isinstance(item, type) and hasattr(item, "model_json_schema"):
            return item.model_json_schema()
        if hasattr(item, "model_dump"):
            return item.model_dump(exclude_none=True)
        if isinstance(item, str):
            return str.__str__(item)
        if isinstance(item, range):
            return list(item)
        raise TypeError(f"a {type(item).__name__} cannot be used there")

    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=unwrap)
    except (TypeError, RecursionError) as error:
        raise RequestError(f"Invalid {name}: {error}.") from None

"""The request fields of the OpenAI protocols, with vLLM's additions."""

from typing import Annotated, Any, NoReturn

from msgspec import Meta, Struct
from starlette.datastructures import Headers

from stoker.api.body import convert
from stoker.engine import checks
from stoker.engine.request import Options
from stoker.errors import RequestError

# These would change the reply, so ignoring them would be a wrong answer.
_STRUCTURED = "Structured output is not built yet."
_UNBUILT = {
    **dict.fromkeys(
        (
            "structured_outputs",
            "structural_tag",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
        ),
        _STRUCTURED,
    ),
    "thinking_token_budget": "Reasoning parsers are not built yet.",
    "use_beam_search": "Beam search is not built yet.",
    "repetition_detection": "Repetition detection is not built yet.",
    "logits_processors": "Stoker loads no plugins.",
    "kv_transfer_params": "KV transfer is not built yet.",
    "prompt_embeds": "Send text or token ids.",
    "suffix": "Fill-in-the-middle is not built yet.",
    "lora_request": "LoRA adapters are not built yet.",
}


def refuse(field: str, reason: str) -> NoReturn:
    raise RequestError(f"{field} is not supported.", reason, param=field)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generate(Options, kw_only=True):
    """What completions and chat have in common."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    echo: bool = False
    request_id: Annotated[str, Meta(max_length=256)] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    response_format: dict[str, Any] = {}

    structured_outputs: Any = None
    structural_tag: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    thinking_token_budget: Any = None
    use_beam_search: Any = None
    repetition_detection: Any = None
    logits_processors: Any = None
    kv_transfer_params: Any = None
    prompt_embeds: Any = None
    suffix: Any = None
    lora_request: Any = None

    def check(self, headers: Headers) -> None:
        if priority := headers.get("x-vllm-priority"):
            self.priority = convert(priority, int, "X-Vllm-Priority")
        for field, reason in _UNBUILT.items():
            if not _is_neutral(field, getattr(self, field)):
                refuse(field, reason)
        if (kind := self.response_format.get("type") or "text") != "text":
            raise RequestError(
                f"response_format of type {checks.shown(kind)} is not supported.",
                _STRUCTURED,
                param="response_format",
            )
        if self.stream_options not in (None, StreamOptions()) and not self.stream:
            raise RequestError("stream_options needs stream to be true.", param="stream_options")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", param="prompt_logprobs")


def _is_neutral(field: str, value: object) -> bool:
    if field == "thinking_token_budget":
        return value in (None, -1)
    if field.startswith(("guided_", "struct")):  # Even an empty schema or list constrains.
        return value is None
    return not value

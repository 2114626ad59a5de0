"""The request fields of the OpenAI protocols, with vLLM's additions."""

from typing import Annotated, Any, NoReturn

from msgspec import Meta
from starlette.datastructures import Headers

from stoker.api.body import convert
from stoker.engine import checks
from stoker.engine.request import ClientInput, Constraint, Options, StructuredOutputs
from stoker.errors import RequestError

# These would change the reply, so ignoring them would be a wrong answer.
_UNBUILT = {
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


class StreamOptions(ClientInput):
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
    structural_tag: Any = None
    # The old spellings of structured_outputs.
    guided_json: str | dict[str, Any] | bool | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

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
            if getattr(self, field):
                refuse(field, reason)
        if self.guided_whitespace_pattern is not None:
            self.structured_outputs = self.structured_outputs or StructuredOutputs()
            self.structured_outputs.whitespace_pattern = self.guided_whitespace_pattern
        if self.stream_options not in (None, StreamOptions()) and not self.stream:
            raise RequestError("stream_options needs stream to be true.", param="stream_options")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", param="prompt_logprobs")

    def _constraints(self) -> list[Constraint]:
        old = StructuredOutputs(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
            structural_tag=self.structural_tag,
        )
        return formats(self.response_format) + super()._constraints() + old.constraints("guided_")


class OneChoice(Generate, kw_only=True):
    """For a protocol whose reply has no place for a second choice, or for a prompt's scores."""

    def check(self, headers: Headers) -> None:
        super().check(headers)
        checks.within("n", self.n, 1, 1)
        if self.prompt_logprobs is not None:
            refuse("prompt_logprobs", "Use /v1/chat/completions.")


def formats(given: dict[str, Any], field: str = "response_format") -> list[Constraint]:
    kind = given.get("type") or "text"
    if kind == "text":
        return []
    if kind == "json_object":
        return [Constraint("json_object", None, field)]
    if kind != "json_schema":
        raise RequestError(
            f"{field} of type {checks.shown(kind)} is not supported.",
            "The types are text, json_object and json_schema.",
            param=field,
        )
    named = given.get("json_schema")
    if not isinstance(named, dict) or named.get("schema") is None:
        raise RequestError(f"{field} of type json_schema needs json_schema.schema.", param=field)
    return [Constraint("json", named["schema"], field)]

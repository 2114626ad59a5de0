"""The request fields that the OpenAI protocols share, with vLLM's additions."""

from typing import Annotated, Any, ClassVar, NoReturn

from msgspec import Meta
from starlette.datastructures import Headers

from stoker import checks
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.request import Constraint, SamplingFields, StructuredOutputs
from stoker.errors import RequestError

# These fields are refused: they would change the reply, so ignoring them would give a wrong one.
_UNSUPPORTED_FIELDS = {
    "use_beam_search": "Beam search is not implemented.",
    "repetition_detection": "Repetition detection is not implemented.",
    "logits_processors": "Stoker loads no plugins.",
    "prompt_embeds": "Send text or token ids.",
    "suffix": "Send fill-in-the-middle requests to /v1/completions.",
    "lora_request": "Name the adapter as the model.",
}


def raise_unsupported(field: str, remedy: str) -> NoReturn:
    raise RequestError(f"{field} is not supported.", remedy, param=field)


class StreamOptions(ClientInput):
    """Which chunks of a stream report token usage: the last, or every one."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateFields(SamplingFields, kw_only=True):
    """The fields that every generating route takes."""

    supported_fields: ClassVar[tuple[str, ...]] = ()  # Those that only the other routes refuse.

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
    # vLLM's older names for the fields of structured_outputs.
    guided_json: str | dict[str, Any] | bool | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    # Declared only so that they can be refused.
    use_beam_search: Any = None
    repetition_detection: Any = None
    logits_processors: Any = None
    prompt_embeds: Any = None
    suffix: Any = None
    lora_request: Any = None

    def validate(self, headers: Headers) -> None:
        """Refuse unsupported and conflicting fields, and fold in the priority header."""
        if priority := headers.get("x-vllm-priority"):
            self.priority = convert(priority, int, "X-Vllm-Priority")
        for field, remedy in _UNSUPPORTED_FIELDS.items():
            if getattr(self, field) and field not in self.supported_fields:
                raise_unsupported(field, remedy)
        if self.guided_whitespace_pattern is not None:
            self.structured_outputs = self.structured_outputs or StructuredOutputs()
            self.structured_outputs.whitespace_pattern = self.guided_whitespace_pattern
        if self.stream_options not in (None, StreamOptions()) and not self.stream:
            raise RequestError("stream_options needs stream to be true.", param="stream_options")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", param="prompt_logprobs")

    def to_sampling_fields(self) -> SamplingFields:
        """The part of the body that the engine takes. Pass `get_constraint()` along with it."""
        return SamplingFields(
            **{name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        )

    def _list_constraints(self) -> list[Constraint]:
        guided = StructuredOutputs(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
            structural_tag=self.structural_tag,
        )
        return [
            *parse_response_format(self.response_format),
            *super()._list_constraints(),
            *guided.list_constraints("guided_"),
        ]


class SingleChoiceFields(GenerateFields, kw_only=True):
    """The fields of a protocol whose reply holds only one choice, and no prompt logprobs."""

    def validate(self, headers: Headers) -> None:
        super().validate(headers)
        checks.require_range("n", self.n, 1, 1)
        if self.prompt_logprobs is not None:
            raise_unsupported("prompt_logprobs", "Use /v1/chat/completions.")


def parse_response_format(
    response_format: dict[str, Any], field: str = "response_format"
) -> list[Constraint]:
    """The constraint that a response format asks for, or an empty list for plain text."""
    kind = response_format.get("type") or "text"
    if kind == "text":
        return []
    if kind == "json_object":
        return [Constraint("json_object", None, field)]
    if kind != "json_schema":
        raise RequestError(
            f"{field} of type {checks.short_repr(kind)} is not supported.",
            "The types are text, json_object and json_schema.",
            param=field,
        )
    json_schema = response_format.get("json_schema")
    if not isinstance(json_schema, dict) or json_schema.get("schema") is None:
        raise RequestError(f"{field} of type json_schema needs json_schema.schema.", param=field)
    return [Constraint("json", json_schema["schema"], field)]

"""What a program passes to the engine, under vLLM's names."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, NotRequired, TypedDict

import msgspec

from stoker.engine.defaults import Knobs
from stoker.errors import RequestError, StokerError, Unavailable, UsageError


class InvalidArgument(StokerError, ValueError):
    """Programs written for vLLM catch ValueError."""


@contextmanager
def as_arguments(place: str = "") -> Iterator[None]:
    """What the server would blame on a request or a flag is here the fault of an argument."""
    try:
        yield
    except Unavailable:
        raise
    except (RequestError, UsageError) as error:
        # A notebook keeps its last exception, and those frames would keep admission's processes.
        raise InvalidArgument(f"{place}{error.with_traceback(None)}") from None


def unbuilt(name: str, remedy: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is not supported.", remedy)


def plain(value: object, name: str) -> Any:
    """As JSON would carry it. Programs pass arrays, tensors and pydantic models too."""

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


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


@dataclass
class LoRARequest:
    """Here so that programs which may use adapters can be imported. Passing one is refused."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """One of the first five constrains the answer. The rest say how JSON is laid out."""

    json: Any = None  # A schema, as a dict, as text or as a pydantic class.
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """The older name. There is one backend, whichever is asked for."""

    backend: str | None = None
    disable_fallback: bool = False


@dataclass(slots=True)
class SamplingParams:
    """The defaults are neutral: the model's own apply only where no such object is passed."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None fills the context.
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # Accepted, as over HTTP. They change no token.
    spaces_between_special_tokens: bool = field(default=True, repr=False)
    extra_args: dict[str, Any] | None = field(default=None, repr=False)
    flat_logprobs: bool = field(default=False, repr=False)
    skip_reading_prefix_cache: bool | None = field(default=None, repr=False)
    stream_interval: int | None = field(default=None, repr=False)
    # Refused.
    best_of: int | None = field(default=None, repr=False)
    logits_processors: Any = field(default=None, repr=False)
    repetition_detection: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        knobs = {name: getattr(self, name) for name in Knobs.__struct_fields__}
        with as_arguments():
            Knobs(**{name: value for name, value in knobs.items() if value is not None}).check()
        self._check()

    @classmethod
    def from_optional(cls, **values: Any) -> "SamplingParams":
        """None takes the default, except that for max_tokens it fills the context."""
        return cls(**{k: v for k, v in values.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _check(self) -> None:
        if self.best_of not in (None, self.n):
            raise unbuilt("best_of", "Ask for n outputs, and choose by cumulative_logprob.")
        if self.logits_processors:
            raise unbuilt("logits_processors", "Use logit_bias or structured_outputs.")
        if self.repetition_detection:
            raise unbuilt("repetition_detection", "Leave it out.")
        if self.structured_outputs and self.guided_decoding:
            raise InvalidArgument("Pass structured_outputs or guided_decoding, not both.")
        if self.stop and not self.detokenize:
            raise InvalidArgument("stop needs detokenize to be true.")


def request_fields(params: SamplingParams) -> dict[str, Any]:
    """As a request's body would hold them. A program may have changed any since it made them."""
    params._check()
    given = {each.name: getattr(params, each.name) for each in fields(params) if each.repr}
    if params.logprobs is None and params.logprob_token_ids is not None:
        given["logprobs"] = 0
    given["structured_outputs"] = given.pop("guided_decoding") or params.structured_outputs
    return {name: plain(value, name) for name, value in given.items() if value is not None}

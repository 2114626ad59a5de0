"""`SamplingParams`, and the one table of the sampling fields' defaults and ranges."""

import copy
import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import msgspec

from stoker import checks
from stoker.errors import InvalidArgument, as_invalid_argument

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]


class Range(NamedTuple):
    """The values that a sampling field may take."""

    low: float
    high: float = math.inf
    exclude_low: bool = False


class SamplingDefaults(msgspec.Struct, frozen=True, omit_defaults=True):
    """The sampling fields that a generation config may set, with their ranges and neutral values.

    `SamplingParams`, the request bodies and the worker's messages list the same fields, and a test
    holds them to this table. The names are hashed into `system_fingerprint`.
    """

    temperature: Annotated[float, Range(0, 2)] = 1.0
    top_p: Annotated[float, Range(0, 1, exclude_low=True)] = 1.0
    top_k: Annotated[int, Range(-1, checks.INT64_RANGE[1])] = 0
    min_p: Annotated[float, Range(0, 1)] = 0.0
    repetition_penalty: Annotated[float, Range(0, exclude_low=True)] = 1.0
    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0

    def overridden_by(self, params: object) -> "SamplingDefaults":
        """A copy with each field replaced by the same attribute of `params`, unless it is None."""
        values = {name: getattr(params, name) for name in SAMPLING_RANGES}
        given = {name: value for name, value in values.items() if value is not None}
        return msgspec.structs.replace(self, **given)

    def check_ranges(self) -> None:
        """Raise a `RequestError` that names the first field that is out of range."""
        for name, (low, high, exclude_low) in SAMPLING_RANGES.items():
            checks.require_range(name, getattr(self, name), low, high, exclude_low=exclude_low)


SAMPLING_RANGES: dict[str, Range] = {
    name: get_args(annotation)[1]
    for name, annotation in get_type_hints(SamplingDefaults, include_extras=True).items()
    if name in SamplingDefaults.__struct_fields__
}
_NEUTRAL = SamplingDefaults()


class RequestOutputKind(Enum):
    """What each `RequestOutput` of a stream holds."""

    CUMULATIVE = 0  # Everything so far.
    DELTA = 1  # What is new since the previous output.
    FINAL_ONLY = 2  # There is one output, at the end.


@dataclass
class StructuredOutputsParams:
    """A constraint on the output. Set one of the first five fields; the rest format JSON."""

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
    """vLLM's older name for `StructuredOutputsParams`. `backend` is ignored: there is only one."""

    backend: str | None = None
    disable_fallback: bool = False


@dataclass(slots=True)
class SamplingParams:
    """How to sample a request's tokens and when to stop, under vLLM's names.

    The defaults are neutral. The model's own defaults apply only if no `SamplingParams` is passed.
    """

    n: int = 1
    presence_penalty: float = _NEUTRAL.presence_penalty
    frequency_penalty: float = _NEUTRAL.frequency_penalty
    repetition_penalty: float = _NEUTRAL.repetition_penalty
    temperature: float = _NEUTRAL.temperature
    top_p: float = _NEUTRAL.top_p
    top_k: int = _NEUTRAL.top_k
    min_p: float = _NEUTRAL.min_p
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
    # Fields with repr=False never reach the engine. These are accepted and ignored, as over HTTP.
    spaces_between_special_tokens: bool = field(default=True, repr=False)
    extra_args: dict[str, Any] | None = field(default=None, repr=False)
    flat_logprobs: bool = field(default=False, repr=False)
    skip_reading_prefix_cache: bool | None = field(default=None, repr=False)
    stream_interval: int | None = field(default=None, repr=False)
    # These are refused.
    best_of: int | None = field(default=None, repr=False)
    logits_processors: Any = field(default=None, repr=False)
    repetition_detection: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        elif not self.stop:
            self.stop = []
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        with as_invalid_argument():
            _NEUTRAL.overridden_by(self).check_ranges()
        check_supported(self)

    @classmethod
    def from_optional(cls, **values: Any) -> "SamplingParams":
        """Like the constructor, but None means the default. `max_tokens=None` fills the context."""
        return cls(**{k: v for k, v in values.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


def check_supported(params: SamplingParams) -> None:
    """Raise `InvalidArgument` for fields that Stoker refuses, or that conflict."""
    if params.best_of not in (None, params.n):
        raise InvalidArgument(
            "best_of is not supported.", "Ask for n outputs, and choose by cumulative_logprob."
        )
    if params.logits_processors:
        raise InvalidArgument(
            "logits_processors is not supported.", "Use logit_bias or structured_outputs."
        )
    if params.repetition_detection:
        raise InvalidArgument("repetition_detection is not supported.", "Leave it out.")
    if params.structured_outputs and params.guided_decoding:
        raise InvalidArgument("Pass structured_outputs or guided_decoding, not both.")
    if params.stop and not params.detokenize:
        raise InvalidArgument("stop needs detokenize to be true.")

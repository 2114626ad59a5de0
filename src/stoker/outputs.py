"""The outputs that the Python API returns, with vLLM's fields."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

from stoker.logprobs import PromptLogprobs, SampleLogprobs
from stoker.lora.request import LoRARequest

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
    "WeightVersionSpan",
]

OutputT = TypeVar("OutputT")


@dataclass
class WeightVersionSpan:
    """The weights labelled `version` made the output tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass
class SamplingMask:
    """For each output token, the ids that were left to sample from after all filters."""

    token_ids: list[list[int]]


@dataclass
class CompletionOutput:
    """One of the `n` completions of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    _: KW_ONLY
    finish_reason: str | None = None  # "stop", "length", "abort" or "error".
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    weight_versions: list[WeightVersionSpan] | None = None  # Set once it has finished.
    sampling_mask: SamplingMask | None = None  # Set if the engine has return_sampling_mask.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    _: KW_ONLY
    num_cached_tokens: int = 0
    metrics: None = None
    lora_request: LoRARequest | None = None
    kv_transfer_params: None = None


@dataclass(eq=False)
class PoolingOutput:
    """A float32 torch tensor: a vector, or for a token task a row for each token."""

    data: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and bool(self.data.equal(other.data))


@dataclass
class EmbeddingOutput:
    """A prompt's embedding."""

    embedding: list[float] = field(repr=False)

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    """A prompt's probability for each label, or its logits if the activation is off."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    """A document's score for a query."""

    score: float


@dataclass
class PoolingRequestOutput(Generic[OutputT]):
    """A prompt, and what a pooling model made of it."""

    request_id: str
    outputs: OutputT
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    _: KW_ONLY
    error: None = None  # A failure is raised, so that no empty result passes for a real one.


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """An output of `LLM.embed`."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """An output of `LLM.classify`."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """An output of `LLM.score`."""

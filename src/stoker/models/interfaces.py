"""The protocols through which a worker uses a model, whatever its family."""

import math
from collections.abc import Generator
from typing import NamedTuple, Protocol

from torch import Tensor

from stoker.ipc.engine_messages import MultiModalItem
from stoker.ops.interface import ForwardBatch, Ops
from stoker.weights.sharding import ParallelState
from stoker.weights.spec import Weight


class MultiModalEncoder(Protocol):
    """Turns one preprocessed image into embeddings that replace its placeholder tokens."""

    max_item_tokens: int  # The most positions of a prompt that one item spans.
    bidirectional: bool  # Whether the tokens of a run of placeholders all attend to each other.
    uses_mrope: bool = False  # Whether an item's grid decides RoPE positions.
    # With DeepStack, an embedding is followed by one more for each of this many first layers.
    num_deepstack_levels: int = 0

    @property
    def activation_bytes(self) -> int:
        """The peak memory of encoding one image, for the memory plan."""

    def encode(self, item: MultiModalItem) -> Generator[None, None, Tensor]:
        """Encode an item's arrays, and return its embeddings with a row for each placeholder.

        The generator yields between layers, so that the caller can run steps meanwhile.
        """


class ContextLimit(NamedTuple):
    """A context length past which Stoker would not compute what the model does."""

    num_tokens: int
    reason: str  # A clause that "past so many tokens" completes.
    alternative: str = ""  # What else the user can pass, besides a shorter length.

    @classmethod
    def of_dynamic_rope(cls, num_tokens: int) -> "ContextLimit":
        reason = "Stoker lacks the dynamic rope scaling that the model has"
        return cls(num_tokens, reason, "--rope-scaling with the rope_type yarn")


class Implementation(NamedTuple):
    """Which code computes a model."""

    description: str  # For the start-up log.
    versions: list[int | str]  # Two builds with the same versions give the same bits.


class LMHeadParts(NamedTuple):
    """What a decoder that pools must know of its LM head, to do without it."""

    matrix: Weight
    own_weights: list[Weight]  # Those that nothing else uses, so not a tied matrix.
    is_plain: bool = True  # Whether the logits are just the final norm's result times the matrix.


class Model(Protocol):
    """One rank's part of a language model.

    Building a model only declares its weights and caches. The sizes can be read at once, for the
    memory plan; the methods work when the weights are loaded and the KV cache is allocated.
    """

    ops: Ops
    implementation: Implementation
    parallel_state: ParallelState
    vocab_size: int
    hidden_size: int
    max_model_len: int  # The context length that the model's config supports.
    context_limit: ContextLimit | None  # If set, no option allows a longer context.
    # If set, every token of a sequence with more tokens than this is computed in another way, as
    # with LongRoPE's long factors. `ForwardBatch.is_long` tells the model which tokens those are.
    long_sequence_threshold: int | None = None
    activation_width: int  # The most activations that one token has at a time.
    mm_encoder: MultiModalEncoder | None

    @property
    def weight_usage(self) -> dict[Weight, float]:
        """For each matrix of the decoder layers, the probability that a token passes through it."""

    @property
    def lm_head_parts(self) -> LMHeadParts: ...

    @property
    def active_parameters(self) -> float:
        """The expected number of decoder-layer parameters that one token uses."""
        return sum(math.prod(weight.shape) * share for weight, share in self.weight_usage.items())

    @property
    def routed_share(self) -> float:
        """The fraction of a token's parameters that another token is not expected to use."""
        usage = self.weight_usage.items()
        routed = sum(math.prod(weight.shape) * share * (1 - share) for weight, share in usage)
        return routed / self.active_parameters

    def embed(self, batch: ForwardBatch) -> Tensor:
        """The input embeddings of the batch's tokens, with its multimodal embeddings merged in."""

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """The forward pass: run this pipeline stage's layers on the hidden states `x`."""

    def apply_final_norm(self, x: Tensor) -> Tensor:
        """Turn the last layer's hidden states into transformers' `last_hidden_state`."""

    def compute_logits(self, x: Tensor) -> Tensor:
        """Compute logits over the whole vocabulary from the last layer's hidden states."""

    def run_dummy_batch(self) -> None:
        """Run a dummy batch: serve other data-parallel replicas with this rank's experts."""

    def allocate_hidden_states(self, num_tokens: int) -> Tensor:
        """Allocate zeroed hidden states for this many tokens, in the dtype that the layers use."""

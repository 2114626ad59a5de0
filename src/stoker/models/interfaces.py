"""The protocols through which a worker uses a model, whatever its family."""

from collections.abc import Generator
from typing import Protocol

from torch import Tensor

from stoker.ops.interface import Batch, Ops
from stoker.weights.blueprint import Weight
from stoker.weights.share import Share


class MultiModalEncoder(Protocol):
    """Turns one preprocessed image into embeddings that replace its placeholder tokens."""

    tokens: int  # The embeddings that each image becomes.
    whole: bool  # Whether an image's tokens attend to each other in both directions.

    @property
    def activation_bytes(self) -> int:
        """The peak memory of encoding one image, for the memory plan."""

    def encode(self, pixels: bytes) -> Generator[None, None, Tensor]:
        """Encode a square RGB image, and return its embeddings as [tokens, hidden size].

        The generator yields between layers, so that the caller can run steps meanwhile.
        """


class Model(Protocol):
    """One rank's part of a language model.

    Building a model only declares its weights and caches. The sizes can be read at once, for the
    memory plan; the methods work when the weights are loaded and the KV cache is allocated.
    """

    ops: Ops
    share: Share
    vocab_size: int
    width: int
    max_len: int  # The context length that the model's config supports.
    has_dynamic_rope: bool  # If so, longer contexts are refused: that scaling is not implemented.
    vision: MultiModalEncoder | None

    @property
    def use(self) -> dict[Weight, float]:
        """For each matrix of the decoder layers, the probability that a token passes through it."""

    @property
    def active_parameters(self) -> float:
        """The expected number of decoder-layer parameters that one token uses."""

    def embed(self, batch: Batch) -> Tensor:
        """The input embeddings of the batch's tokens, with its multimodal embeddings merged in."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """The forward pass: run this pipeline stage's layers on the hidden states `x`."""

    def logits(self, x: Tensor) -> Tensor:
        """Compute logits over the whole vocabulary from the last layer's hidden states."""

    def lend_experts(self) -> None:
        """Run a dummy batch: serve other data-parallel replicas with this rank's experts."""

    def blank(self, num_tokens: int) -> Tensor:
        """Allocate zeroed hidden states for this many tokens, in the dtype that the layers use."""

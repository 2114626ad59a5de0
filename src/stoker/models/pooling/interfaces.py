"""The protocols through which a worker uses a pooling model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from stoker.ipc.engine_messages import Array, ResolvedPooling
from stoker.ipc.model_info import PoolingInfo
from stoker.ops.interface import EncoderBatch


class Pooler(Protocol):
    """Turns the last layer's hidden states into embeddings or scores. It has any final norm."""

    info: PoolingInfo

    def reads_only_last_token(self, params: ResolvedPooling) -> bool:
        """If so, a decoder may pass that row alone, and take the others from the prefix cache."""

    def __call__(
        self, hidden_states: Tensor, lengths: Sequence[int], params: Sequence[ResolvedPooling]
    ) -> list[Array]:
        """Pool each run of rows, of these lengths. A result's bits depend on its own run alone."""


class TextEncoder(Protocol):
    """A bidirectional model, which computes each input whole and keeps no KV cache."""

    pooler: Pooler

    def encode(self, batch: EncoderBatch) -> Tensor:
        """The last layer's hidden states, with a row for each token."""

"""LoRA: slots for low-rank updates, and the operations that give each row its own slot's."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import Dtype
from stoker.ops.interface.base import BaseOps

LoraHandle = Any  # Opaque: each back end has its own layout.


class LoraFormat(NamedTuple):
    """The slots of one layer, which is one or more projections of the same input."""

    in_features: int  # For embeddings, the tokens of this rank's shard.
    out_features: tuple[int, ...]  # Of each projection.
    num_slots: int
    max_rank: int
    dtype: Dtype

    @property
    def part_offsets(self) -> list[int]:
        """Each projection's first output, and then the number of outputs."""
        return list(accumulate(self.out_features, initial=0))


@dataclass(slots=True)
class LoraRows:
    """Which slot each row of a batch uses."""

    slots: Tensor  # int32, and negative for a row without an adapter.
    sorted_rows: Any = None  # A back end may keep them here, for the later layers of one pass.


class LoraOps(BaseOps):
    """Operations on LoRA slots. They leave the bits of a row without an update as they are."""

    @abstractmethod
    def lora_bytes(self, lora_format: LoraFormat) -> int: ...

    @abstractmethod
    def allocate_loras(self, formats: Sequence[LoraFormat]) -> list[LoraHandle]:
        """Allocate each layer's slots, empty. All layers have the same number."""

    @abstractmethod
    def load_lora(
        self, lora: LoraHandle, slot: int, part: int, a: Tensor, b: Tensor, scaling: float
    ) -> None:
        """Set one projection's update, from host tensors of (rank, inputs) and (outputs, rank)."""

    @abstractmethod
    def clear_lora(self, lora: LoraHandle, slot: int) -> None:
        """Remove a slot's updates of all the projections."""

    @abstractmethod
    def add_lora(self, out: Tensor, x: Tensor, lora: LoraHandle, rows: LoraRows) -> None:
        """Add `scaling * B(A(x))` to `out`, in place."""

    @abstractmethod
    def add_lora_embeddings(
        self, out: Tensor, input_ids: Tensor, vocab_start: int, lora: LoraHandle, rows: LoraRows
    ) -> None:
        """`add_lora` of one-hot rows, for the shard from `vocab_start`."""

    @abstractmethod
    def copy_slot_rows(self, out: Tensor, source: Tensor, rows: LoraRows, slot: int) -> None:
        """Overwrite the rows of `out` that use this slot."""

"""The kinds of cache that a layer may have, and a step's places in them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops.interface.base import BaseOps

Cache = Any  # Each device lays it out as it likes, and only it looks inside.


class PagedKV(NamedTuple):
    """A key and a value for each token and head."""

    heads: int
    head_dim: int
    window: int | None = None  # A token sees this many keys, its own included.


class LatentRows(NamedTuple):
    """For each token, `rank` values that are key and value at once, and `rope` more of the key."""

    rank: int
    rope: int


class IndexKeys(NamedTuple):
    """For each token, one key and no value. Rounded to fp8, these would choose other tokens."""

    head_dim: int


class DeltaState(NamedTuple):
    """For each sequence, in float32: its last inputs, and a matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


CacheKind = PagedKV | LatentRows | IndexKeys | DeltaState


class BlockTable(NamedTuple):
    blocks: Tensor  # Those of a sequence are consecutive. Any behind its window are meaningless.
    starts: Tensor


class StateTable(NamedTuple):
    """A negative slot is none."""

    sources: Tensor  # For each sequence, the slot that holds its state before this step.
    targets: Tensor  # For each row, the slot that is to hold the state after it.


@dataclass(slots=True)
class Batch:
    """A step's inputs, as int32. The rows of a sequence are consecutive."""

    ids: Tensor
    positions: Tensor
    horizons: Tensor  # The last position that each row sees: its own, unless it is in a picture.
    starts: Tensor  # Each sequence's first row, and then the number of rows.
    tables: dict[int, BlockTable]  # By the number of the pool.
    spans: Sequence[range] = ()  # Each sequence's positions, for a step that is not replayed.
    longest: int = 0  # No position reaches this, in any replay either.
    states: StateTable | None = None
    features: Sequence[tuple[int, Tensor]] = ()  # Embeddings of pictures, by their first rows.
    shared: dict[str, Tensor] = field(default_factory=dict)  # What a layer leaves for later ones.

    @property
    def owners(self) -> Tensor:
        """Each row's sequence."""
        if "owners" not in self.shared:
            rows = torch.arange(len(self.ids), dtype=torch.int32, device=self.ids.device)
            found = torch.searchsorted(self.starts[1:], rows, right=True, out_int32=True)
            self.shared["owners"] = found
        return self.shared["owners"]


class CacheOps(BaseOps):
    @abstractmethod
    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> Cache:
        """Room for this many blocks, or slots of state, which one of a batch's tables names."""

    @abstractmethod
    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        """For one token, or for one slot of state."""

    @abstractmethod
    def cache_units(self, cache: Cache) -> Tensor:
        """Its memory as int32, with a row for each block or slot. A row may go in any place."""


def stored_as(kind: CacheKind, dtype: CacheDtype) -> CacheDtype:
    if isinstance(kind, DeltaState):
        return "float32"
    return "bfloat16" if isinstance(kind, IndexKeys) and dtype == "fp8" else dtype

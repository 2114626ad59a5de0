"""Norms, rotations, caches and attention."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops.interface.base import BaseOps

Cache = Any  # Each device lays it out as it likes, and only it looks inside.


class Batch(NamedTuple):
    """A step's inputs, as int32. The rows of a sequence are consecutive, and so are its blocks."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # Where each token's key goes: block * block size + offset.
    starts: Tensor  # Each sequence's first row, and then the number of rows.
    blocks: Tensor
    block_starts: Tensor


class PagedKV(NamedTuple):
    """A layer's demand on the cache: a key and a value for each token and head."""

    heads: int
    head_dim: int
    window: int | None = None  # A token sees this many keys, its own included.


class LayerOps(BaseOps):
    @abstractmethod
    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> Cache: ...

    @abstractmethod
    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        """For one token."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each run of `len(gain)` values by itself: a whole row, or each head."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """For each position, its scaled cosines and then its sines."""

    @abstractmethod
    def rotate(self, x: Tensor, head_dim: int, angles: Tensor, interleaved: bool) -> Tensor:
        """Turn the first pairs of each head. `x` may be overwritten."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, batch: Batch, scale: float
    ) -> Tensor:
        """Store the keys and values, then attend causally to what the cache holds."""

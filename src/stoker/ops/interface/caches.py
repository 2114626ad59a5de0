"""KV cache specs: what each kind of layer caches, and how a back end allocates it."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops.interface.base import BaseOps

Cache = Any  # Opaque: each back end has its own layout.


class PagedKV(NamedTuple):
    """Ordinary attention's cache: a key and a value for each token and KV head."""

    heads: int
    head_dim: int
    window: int | None = None  # The keys that a token attends to, its own included.


class LatentRows(NamedTuple):
    """The cache of multi-head latent attention (MLA): one row for each token.

    A row has `kv_lora_rank` values that serve as both key and value, and then `rope_dim` more of
    the key.
    """

    rank: int
    rope: int


class IndexKeys(NamedTuple):
    """The cache of a sparse attention indexer: one key and no value for each token.

    It is never FP8, since that rounding would change which tokens the indexer selects.
    """

    head_dim: int


class DeltaState(NamedTuple):
    """The state of a gated delta net, in float32, with one slot for each sequence.

    A slot holds the convolution's last inputs, and a matrix for each value head.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """The channels of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


CacheKind = PagedKV | LatentRows | IndexKeys | DeltaState


class CacheOps(BaseOps):
    """Allocating one layer's cache, and exposing its memory for KV transfer."""

    @abstractmethod
    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> Cache:
        """Allocate one layer's cache, with this many blocks or recurrent state slots.

        `group_id` is its KV cache group, which selects its block table in a batch.
        """

    @abstractmethod
    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        """The bytes that one token takes, or one slot of a recurrent state."""

    @abstractmethod
    def cache_units(self, cache: Cache) -> Tensor:
        """The cache's memory as int32, with a row for each block or slot.

        A row is self-contained, so it may be copied to any other row.
        """


def stored_as(spec: CacheKind, dtype: CacheDtype) -> CacheDtype:
    """The type in which a cache is stored, given the one that was asked for."""
    if isinstance(spec, DeltaState):
        return "float32"
    if isinstance(spec, IndexKeys) and dtype == "fp8":
        return "bfloat16"
    return dtype

"""KV cache specs: what each kind of layer caches, and how a back end allocates it."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops.interface.base import BaseOps

CacheHandle = Any  # Opaque: each back end has its own layout.


class KVSpec(NamedTuple):
    """Ordinary attention's cache: a key and a value for each token and KV head."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None = None  # The keys that a token attends to, its own included.
    # Chunked local attention, as in Llama 4: the window starts at a multiple of its size.
    is_chunked: bool = False


class MLASpec(NamedTuple):
    """The cache of multi-head latent attention (MLA): one row for each token.

    A row has `kv_lora_rank` values that serve as both key and value, and then `rope_dim` more of
    the key.
    """

    kv_lora_rank: int
    rope_dim: int


class IndexSpec(NamedTuple):
    """The cache of a sparse attention indexer: one key and no value for each token.

    It is never FP8, since that rounding would change which tokens the indexer selects.
    """

    head_dim: int


class RecurrentSpec(NamedTuple):
    """The state of a gated delta net, in float32, with one slot for each sequence.

    A slot holds the convolution's last inputs, and a matrix for each value head.
    """

    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int

    @property
    def conv_dim(self) -> int:
        """The channels of the convolution: all queries, keys and values."""
        return 2 * self.num_k_heads * self.head_k_dim + self.num_v_heads * self.head_v_dim


class ConvSpec(NamedTuple):
    """The state of a causal convolution, in float32: each sequence's last inputs."""

    channels: int
    kernel_size: int  # At least 2.


class LinearAttentionSpec(NamedTuple):
    """The state of `linear_attention`, in float32: a matrix for each sequence and value head."""

    num_k_heads: int
    num_v_heads: int  # Consecutive value heads share a key head.
    head_k_dim: int
    head_v_dim: int


StateSpec = RecurrentSpec | ConvSpec | LinearAttentionSpec  # These have slots, and not blocks.
CacheSpec = KVSpec | MLASpec | IndexSpec | StateSpec


class CacheOps(BaseOps):
    """Allocating one layer's cache, and exposing its memory for KV transfer."""

    def allocate_cache(
        self, spec: CacheSpec, group_id: int, num_blocks: int, block_size: int, dtype: CacheDtype
    ) -> CacheHandle:
        """Allocate one layer's cache, with this many blocks or recurrent state slots.

        `group_id` is its KV cache group, which selects its block table in a batch.
        """
        memory = self.device.allocate(self.layer_cache_bytes(spec, num_blocks, block_size, dtype))
        return self.view_cache(memory, spec, group_id, block_size, dtype)

    def layer_cache_bytes(
        self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: CacheDtype
    ) -> int:
        """The memory of one layer's cache, with this many blocks or recurrent state slots."""
        count = num_blocks if isinstance(spec, StateSpec) else num_blocks * block_size
        return count * self.cache_bytes(spec, dtype)

    @abstractmethod
    def view_cache(
        self, memory: Tensor, spec: CacheSpec, group_id: int, block_size: int, dtype: CacheDtype
    ) -> CacheHandle:
        """One layer's cache in `layer_cache_bytes` of memory, whose contents stay as they are."""

    @abstractmethod
    def cache_bytes(self, spec: CacheSpec, dtype: CacheDtype) -> int:
        """The bytes that one token takes, or one slot of a recurrent state."""

    @abstractmethod
    def cache_blocks(self, cache: CacheHandle) -> Tensor:
        """The cache's memory as int32, with a row for each block or slot.

        A row is self-contained, so it may be copied to any other row.
        """


def storage_dtype(spec: CacheSpec, dtype: CacheDtype) -> CacheDtype:
    """The type in which a cache is stored, given the one that was asked for."""
    if isinstance(spec, StateSpec):
        return "float32"
    if isinstance(spec, IndexSpec) and dtype == "fp8":
        return "bfloat16"
    return dtype

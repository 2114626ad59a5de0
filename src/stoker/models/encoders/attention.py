"""Bidirectional attention for a vision encoder, over images of any size, in linear memory."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from stoker.config import PAGE_TOKENS, Dtype
from stoker.intmath import ceil_div
from stoker.ops.interface import BlockTable, CacheHandle, ForwardBatch, KVSpec, Ops


class EncoderAttention:
    """Paged attention on a scratch KV cache of `num_blocks` pages, which each layer overwrites.

    A short sequence takes one call of `attend_within`. A long one takes two passes, a chunk of
    rows at a time, so that no call is long: `store` for all its keys, and then `attend_to_stored`.
    The bits are the same either way.
    """

    def __init__(self, ops: Ops, spec: KVSpec, dtype: Dtype, num_blocks: int) -> None:
        self._ops = ops
        self._spec = spec
        self._dtype = dtype
        self._num_blocks = num_blocks
        self._scale = spec.head_dim**-0.5

    @property
    def num_bytes(self) -> int:
        return self._num_blocks * PAGE_TOKENS * self._ops.cache_bytes(self._spec, self._dtype)

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], first_block: int = 0
    ) -> Tensor:
        """Attention within each run of rows, such as a window. The runs have these lengths."""
        sizes = torch.tensor(lengths)
        starts = torch.tensor([*accumulate(lengths, initial=0)])
        positions = torch.arange(len(q)) - starts[:-1].repeat_interleave(sizes)
        num_blocks = (ceil_div(length, PAGE_TOKENS) for length in lengths[:-1])
        first_blocks = [*accumulate(num_blocks, initial=first_block)]
        last_visible = (sizes - 1).repeat_interleave(sizes)
        return self._attend(q, k, v, positions, last_visible, [*map(range, lengths)], first_blocks)

    def store(self, k: Tensor, v: Tensor, start: int) -> None:
        """Store a sequence's keys and values from `start` on, which must begin a page.

        The operation that writes them also attends. That costs little within a single page.
        """
        lengths = [min(PAGE_TOKENS, len(k) - first) for first in range(0, len(k), PAGE_TOKENS)]
        self.attend_within(k, k, v, lengths, start // PAGE_TOKENS)

    def attend_to_stored(self, q: Tensor, num_keys: int) -> Tensor:
        """Attention over the first `num_keys` stored keys. The cache needs room for `q` too.

        The operation writes a key and a value for each query. Those go where no query looks.
        """
        spare = range(num_keys, num_keys + len(q))
        positions = torch.arange(spare.start, spare.stop)
        last_visible = torch.full_like(positions, num_keys - 1)
        return self._attend(q, q, q, positions, last_visible, [spare], [0])

    @cached_property
    def _cache(self) -> CacheHandle:
        return self._ops.allocate_cache(self._spec, 0, self._num_blocks, PAGE_TOKENS, self._dtype)

    @cached_property
    def _block_ids(self) -> Tensor:
        return self._upload(torch.arange(self._num_blocks))

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        last_visible: Tensor,
        ranges: list[range],
        first_blocks: list[int],
    ) -> Tensor:
        if first_blocks[-1] + ceil_div(ranges[-1].stop, PAGE_TOKENS) > self._num_blocks:
            raise ValueError("The encoder's scratch KV cache is too small.")
        positions = self._upload(positions)
        batch = ForwardBatch(
            input_ids=positions,  # Attention reads only their number.
            positions=positions,
            last_visible=self._upload(last_visible),
            query_start_loc=self._upload(torch.tensor([*accumulate(map(len, ranges), initial=0)])),
            block_tables={0: BlockTable(self._block_ids, self._upload(torch.tensor(first_blocks)))},
            position_ranges=ranges,
            max_seq_len=max(each.stop for each in ranges),
        )
        return self._ops.attention(q, k, v, self._cache, batch, self._scale)

    def _upload(self, values: Tensor) -> Tensor:
        return self._ops.device.upload(values.int())

"""A rank's KV cache memory: one allocation, which the process that keeps the weights can keep."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker import system
from stoker.intmath import round_up
from stoker.ipc.model_info import MemoryPlan
from stoker.ops.interface import Ops
from stoker.weights.spec import LayerCache


@dataclass(slots=True)
class _Region:
    """The bytes of one layer's cache."""

    layer: LayerCache
    start: int
    stop: int
    huge_pages_stop: int  # Up to here, `commit` has asked for huge pages.


class KVCacheMemory:
    """The KV cache of a rank's layers. Every process that makes one finds the same offsets.

    On a CPU it is shared with every later fork, and committed as it is used. On an accelerator it
    is shared as the weights are, if it is made within `export_ipc` or `import_ipc`.
    """

    def __init__(self, ops: Ops, layers: Sequence[LayerCache], plan: MemoryPlan) -> None:
        self._ops = ops
        self._plan = plan
        self._regions: list[_Region] = []
        total = 0
        for layer in layers:
            num_blocks = plan.kv_cache_groups[layer.group_id].num_blocks
            num_bytes = ops.layer_cache_bytes(
                layer.spec, num_blocks, plan.block_size, plan.cache_dtype
            )
            self._regions.append(_Region(layer, total, total + num_bytes, total))
            total += round_up(num_bytes, system.HUGE_PAGE_BYTES)
        self._num_committed_blocks: list[int] = []
        self._bytes: Tensor
        if ops.device.is_host:
            self._host_memory = system.reserve_shared_memory(total)
            system.advise_huge_pages(self._host_memory)
            self._bytes = torch.frombuffer(self._host_memory, dtype=torch.uint8)
        else:
            self._bytes = ops.device.allocate_shared(max(total, 1))

    def bind_layers(self) -> None:
        """Give each layer its cache."""
        plan = self._plan
        for region in self._regions:
            layer = region.layer
            layer.value = self._ops.view_cache(
                self._bytes[region.start : region.stop],
                layer.spec,
                layer.group_id,
                plan.block_size,
                plan.cache_dtype,
            )

    def commit(self, num_blocks: list[int]) -> None:
        """Put the first blocks of each KV cache group on huge pages, before a step uses them.

        By default Linux gives shared memory none. On small pages, a killed worker's exit and its
        successor's page faults take over a tenth of a second for each GiB.
        """
        if not num_blocks or num_blocks == self._num_committed_blocks:
            return
        self._num_committed_blocks = num_blocks
        if not self._ops.device.is_host:
            return
        for region in self._regions:
            group_id = region.layer.group_id
            share = num_blocks[group_id] / self._plan.kv_cache_groups[group_id].num_blocks
            stop = region.start + share * (region.stop - region.start)
            while region.huge_pages_stop < stop:
                system.make_huge_page(self._host_memory, region.huge_pages_stop)
                region.huge_pages_stop += system.HUGE_PAGE_BYTES

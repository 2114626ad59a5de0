"""Which rank's bytes lie under which name in the store, and copying them out and in."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config import Place
from stoker.messages import MemoryPlan
from stoker.ops.interface import Copy, IndexKeys, LatentRows
from stoker.replica.orders import Install
from stoker.store.protocol import Shelf
from stoker.weights.blueprint import Blueprint
from stoker.weights.caches import LayerCache
from stoker.weights.digest import digest_of

# Raise it when the same cached values give an entry with other bytes.
LAYOUT_VERSION = 1


class Part(NamedTuple):
    shelf: Shelf
    stage: int
    shard: int | None  # None: the same on all of the stage's ranks, and saved by its first.
    caches: list[LayerCache]

    def is_on(self, stage: int, shard: int) -> bool:
        return self.stage == stage and self.shard in (None, shard)


class Shelves:
    """Every rank of a replica makes the same table. A second blueprint is the leader's draft."""

    def __init__(
        self, blueprints: list[Blueprint], plan: MemoryPlan, place: Place, digests: list[bytes]
    ) -> None:
        self._ops, self.place = blueprints[0].ops, place
        groups: dict[tuple[int, int, int | None], list[LayerCache]] = defaultdict(list)
        for blueprint in blueprints:
            for cache in blueprint.caches:
                shards: list[int | None] = [0]
                if blueprint is blueprints[0]:
                    common = isinstance(cache.kind, LatentRows | IndexKeys)
                    shards = [None] if common else list(range(place.layout.tensor))
                for shard in shards:
                    groups[cache.pool, cache.stage, shard].append(cache)
        self.parts: list[list[Part]] = [[] for _ in plan.pools]
        for (pool, stage, shard), caches in groups.items():
            label = digest_of([[digest.hex() for digest in digests], pool, stage, shard])
            size = sum(self._ops.cache_bytes(cache.kind, plan.cache_dtype) for cache in caches)
            size *= 1 if plan.pools[pool].recurrent else plan.block_size
            self.parts[pool].append(Part(Shelf(label, size), stage, shard, caches))

    def of(self, pool: int) -> list[Shelf]:
        return [part.shelf for part in self.parts[pool]]

    def saved_here(self, pool: int) -> list[Part]:
        here = self.place.stage, self.place.shard
        return [part for part in self.parts[pool] if (part.stage, part.shard or 0) == here]

    def copy_out(self, part: Part, units: list[int]) -> Copy[bytes]:
        """As they are after the steps that have been launched."""
        card = self._ops.card
        if card.is_host:  # One copy, where a gather would make two.
            memories = [memory.numpy() for memory in self._memories(part)]
            return Copy.done(b"".join([memory[unit].data for unit in units for memory in memories]))
        index = card.upload(torch.tensor(units))
        rows = torch.cat([memory.index_select(0, index) for memory in self._memories(part)], dim=1)
        ready, wait = card.download_aside(rows)
        return Copy(ready, lambda: wait().numpy().tobytes())

    def copy_in(self, order: Install) -> None:
        card = self._ops.card
        index = card.upload(torch.tensor(order.units))
        for number, data in order.parts.items():
            part = self.parts[order.pool][number]
            if part.is_on(self.place.stage, self.place.shard):
                rows = torch.frombuffer(data, dtype=torch.int32).view(-1, part.shelf.size // 4)
                rows = card.upload_aside(rows if len(rows) == len(order.rows) else rows[order.rows])
                for memory in self._memories(part):
                    memory.index_copy_(0, index, rows[:, : memory.shape[1]])
                    rows = rows[:, memory.shape[1] :]

    def _memories(self, part: Part) -> list[Tensor]:
        return [self._ops.cache_units(cache.value) for cache in part.caches]

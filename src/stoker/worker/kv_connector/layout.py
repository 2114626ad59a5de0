"""Maps each rank's shard of a KV block to a store key, and copies shards to and from the device."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config import RankInfo
from stoker.ipc.model_info import MemoryPlan
from stoker.kv_store.protocol import ShardNamespace
from stoker.ops.interface import IndexSpec, MLASpec, PendingCopy
from stoker.weights.digest import json_digest
from stoker.weights.spec import LayerCache, ModelSpec
from stoker.worker.ranks import LoadBlocks

# Raise this when the same cached values are stored as different bytes.
LAYOUT_VERSION = 1


class BlockShard(NamedTuple):
    """The part of a KV cache group's blocks that one rank holds, and stores as one entry."""

    namespace: ShardNamespace
    pp_rank: int
    tp_rank: int | None  # None if all the stage's ranks hold the same bytes. The first saves them.
    layers: list[LayerCache]

    def is_on(self, pp_rank: int, tp_rank: int) -> bool:
        return self.pp_rank == pp_rank and self.tp_rank in (None, tp_rank)


class StoreLayout:
    """The shards of each KV cache group. Every rank of a replica builds the same layout."""

    def __init__(
        self, specs: list[ModelSpec], plan: MemoryPlan, rank_info: RankInfo, identities: list[bytes]
    ) -> None:
        """`specs` are the model's and any draft model's. `identities` are those of all ranks."""
        self.rank_info = rank_info
        self._ops = specs[0].ops
        layers_by_shard: dict[tuple[int, int, int | None], list[LayerCache]] = defaultdict(list)
        for spec in specs:
            for layer in spec.caches:
                tp_ranks: list[int | None]
                if spec is not specs[0]:
                    tp_ranks = [0]  # The draft model runs on the driver alone.
                elif isinstance(layer.spec, MLASpec | IndexSpec):
                    tp_ranks = [None]
                else:
                    tp_ranks = list(range(rank_info.parallel_config.tensor_parallel_size))
                for tp_rank in tp_ranks:
                    layers_by_shard[layer.group_id, layer.pp_rank, tp_rank].append(layer)
        self.shards: list[list[BlockShard]] = [
            [] for _ in plan.kv_cache_groups
        ]  # By KV cache group.
        for (group_id, pp_rank, tp_rank), layers in layers_by_shard.items():
            label = json_digest([[each.hex() for each in identities], group_id, pp_rank, tp_rank])
            num_bytes = sum(self._ops.cache_bytes(layer.spec, plan.cache_dtype) for layer in layers)
            if not plan.kv_cache_groups[group_id].is_recurrent:
                num_bytes *= plan.block_size
            shard = BlockShard(ShardNamespace(label, num_bytes), pp_rank, tp_rank, layers)
            self.shards[group_id].append(shard)

    def namespaces(self, group_id: int) -> list[ShardNamespace]:
        return [shard.namespace for shard in self.shards[group_id]]

    def shards_saved_here(self, group_id: int) -> list[BlockShard]:
        """The shards of a group that this rank sends to the store."""
        here = self.rank_info.pp_rank, self.rank_info.tp_rank
        return [each for each in self.shards[group_id] if (each.pp_rank, each.tp_rank or 0) == here]

    def copy_out(self, shard: BlockShard, block_ids: list[int]) -> PendingCopy[bytes]:
        """Start copying blocks to the host, as they will be after the steps launched so far."""
        device = self._ops.device
        if device.is_host:  # One copy, where a gather would make two.
            arrays = [tensor.numpy() for tensor in self._cache_tensors(shard)]
            return PendingCopy.completed(
                b"".join([each[block].data for block in block_ids for each in arrays])
            )
        index = device.upload(torch.tensor(block_ids))
        rows = torch.cat(
            [tensor.index_select(0, index) for tensor in self._cache_tensors(shard)], dim=1
        )
        is_ready, wait = device.download_on_copy_stream(rows)
        return PendingCopy(is_ready, lambda: wait().numpy().tobytes())

    def copy_in(self, command: LoadBlocks) -> None:
        """Copy this rank's shards of loaded blocks into the KV cache."""
        device = self._ops.device
        index = device.upload(torch.tensor(command.block_ids))
        for shard_index, data in command.shards.items():
            shard = self.shards[command.group_id][shard_index]
            if not shard.is_on(self.rank_info.pp_rank, self.rank_info.tp_rank):
                continue
            rows = torch.frombuffer(data, dtype=torch.int32).view(
                -1, shard.namespace.block_bytes // 4
            )
            if len(rows) != len(command.indices):
                rows = rows[command.indices]
            rows = device.upload_on_copy_stream(rows)
            for tensor in self._cache_tensors(shard):
                tensor.index_copy_(0, index, rows[:, : tensor.shape[1]])
                rows = rows[:, tensor.shape[1] :]

    def _cache_tensors(self, shard: BlockShard) -> list[Tensor]:
        """The KV cache of each of the shard's layers, with a row for each block."""
        return [self._ops.cache_blocks(layer.value) for layer in shard.layers]

"""Tensor and expert parallelism: which shard of each tensor a rank holds, and its collectives."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config import RankInfo
from stoker.errors import UsageError
from stoker.intmath import round_up
from stoker.ops.interface.communicator import Communicator
from stoker.ops.interface.quantization import (
    IN_FEATURES_MULTIPLE,
    NVFP4,
    PANEL,
    QUANT_BLOCK,
    Packing,
    QuantizedTensor,
    QuantSpec,
)

Shape = tuple[int, ...]
MAX_SUGGESTED_TP_SIZE = 64


class ShardSpec(NamedTuple):
    """One rank's shard of a stored tensor: ranges of its rows, or one range of its columns."""

    axis: int
    ranges: tuple[range, ...]

    def shape(self, stored_shape: Shape) -> Shape:
        """The shape of this shard of a tensor."""
        size = sum(map(len, self.ranges))
        return (*stored_shape[: self.axis], size, *stored_shape[self.axis + 1 :])


def row_shard(heads: range, *head_sizes: int, total_heads: int = 0) -> ShardSpec:
    """The rows of some heads, for a column-parallel layer. Without a size, a head is one row.

    Several sizes describe a fused tensor, which has a section of `total_heads` heads for each.
    """
    ranges = []
    section_start = 0
    for size in head_sizes or (1,):
        ranges.append(range(section_start + heads.start * size, section_start + heads.stop * size))
        section_start += total_heads * size
    return ShardSpec(0, tuple(ranges))


def column_shard(heads: range, head_size: int = 1) -> ShardSpec:
    """The columns of some heads, for a row-parallel layer."""
    return ShardSpec(1, row_shard(heads, head_size).ranges)


class _Partition(NamedTuple):
    """A dimension of the model that is divided among ranks, kept for `validate`."""

    label: str  # Such as "attention heads", for the error message.
    total: int
    multiple_of: int  # Each rank's count must be a multiple of this.
    can_replicate: bool  # If there are fewer items than ranks, several ranks may hold each.
    dp_size: int  # The data-parallel replicas that it spans.

    def allows(self, tp_size: int) -> bool:
        num_ranks = tp_size * self.dp_size
        if self.total % (num_ranks * self.multiple_of) == 0:
            return True
        return self.can_replicate and num_ranks % self.total == 0


class ParallelState:
    """One rank's position in the parallel layout, and its communicators.

    Layers ask it which heads, channels and experts are theirs, so no family deals with ranks.
    The worker sets the communicators after the rendezvous.
    """

    def __init__(self, rank_info: RankInfo | None = None) -> None:
        self.rank_info = rank_info or RankInfo()
        self.tp_group: Communicator | None = (
            None  # The tensor-parallel ranks of this pipeline stage.
        )
        self.ep_group: Communicator | None = None  # All ranks of all replicas. Only for DP with EP.
        self.uses_dp_with_ep = False  # Whether the experts are spread over data-parallel replicas.
        self.num_tokens_across_dp: list[
            int
        ] = []  # For DP with EP: each replica's tokens in this step.
        self.is_quantized = False  # Whether the checkpoint is. Set before the model is declared.
        self._partitions: set[_Partition] = set()

    def partition(
        self, total: int, label: str, *, multiple_of: int = 1, can_replicate: bool = False
    ) -> range:
        """Divide `total` heads or channels among the TP ranks, and return this rank's.

        A total that does not divide is refused later, by `validate`.
        """
        partition = _Partition(label, total, multiple_of, can_replicate, dp_size=1)
        return self._local_range(partition, self.rank_info.tp_rank)

    def partition_channels(self, total: int, label: str = "MLP channels") -> range:
        """Divide an MLP's channels among the TP ranks, and return this rank's.

        A quantized matrix can be cut only between its blocks of inputs. If those do not divide, the
        first ranks take one more, so the driver's memory plan holds for every rank.
        """
        tp_size = self.rank_info.parallel_config.tensor_parallel_size
        for block in (QUANT_BLOCK, NVFP4.group_size):
            if self.is_quantized and total % block == 0 and total >= block * tp_size:
                num_blocks, num_larger = divmod(total // block, tp_size)
                first, stop = (
                    rank * num_blocks + min(rank, num_larger)
                    for rank in (self.rank_info.tp_rank, self.rank_info.tp_rank + 1)
                )
                return range(first * block, stop * block)
        return self.partition(total, label, multiple_of=2)

    def partition_experts(self, num_experts: int) -> range:
        """Divide the experts among the ranks of all replicas, and return this rank's."""
        parallel = self.rank_info.parallel_config
        self.uses_dp_with_ep = parallel.data_parallel_size > 1
        ep_rank = self.rank_info.dp_rank * parallel.tensor_parallel_size + self.rank_info.tp_rank
        partition = _Partition(
            "experts",
            num_experts,
            multiple_of=1,
            can_replicate=False,
            dp_size=parallel.data_parallel_size,
        )
        return self._local_range(partition, ep_rank)

    def validate(self) -> None:
        """Refuse a parallel config that cannot shard the model, and name the sizes that can.

        It runs after the whole model is declared, so that the suggestion fits every layer.
        """
        parallel = self.rank_info.parallel_config
        if self.uses_dp_with_ep and parallel.pipeline_parallel_size > 1:
            raise UsageError(
                "Replicas that share their experts cannot also be pipelines.",
                "Leave out --pipeline-parallel-size, and raise --data-parallel-size.",
            )
        failed = sorted(
            each for each in self._partitions if not each.allows(parallel.tensor_parallel_size)
        )
        if not failed:
            return
        flags = f"--tensor-parallel-size {parallel.tensor_parallel_size}"
        if any(each.dp_size > 1 for each in failed):
            flags += f" with --data-parallel-size {parallel.data_parallel_size}"
        dimensions = _join_words((f"{each.total} {each.label}" for each in failed), "and")
        valid_sizes = [
            tp_size
            for tp_size in range(1, MAX_SUGGESTED_TP_SIZE + 1)
            if all(each.allows(tp_size) for each in self._partitions)
        ]
        if valid_sizes:
            choices = _join_words(map(str, valid_sizes), "or")
            remedy = f"It can be {choices}. --pipeline-parallel-size divides any model."
        else:
            remedy = "Choose a --data-parallel-size that divides the experts."
        raise UsageError(f"{flags} does not divide the model's {dimensions}.", remedy)

    def all_reduce(self, x: Tensor, collective_id: object) -> Tensor:
        """Sum `x` over the tensor-parallel ranks, if there are several."""
        return self.tp_group.all_reduce(x, collective_id) if self.tp_group else x

    def _local_range(self, partition: _Partition, index: int) -> range:
        num_ranks = self.rank_info.parallel_config.tensor_parallel_size * partition.dp_size
        if num_ranks > 1:
            self._partitions.add(partition)
        first = index * partition.total // num_ranks
        return range(first, first + max(1, partition.total // num_ranks))


def shard_quant_spec(quant_spec: QuantSpec, shard: ShardSpec) -> QuantSpec | None:
    """The quantization of a shard of a matrix.

    None if the shard does not consist of equal quantization groups, and must be dequantized.
    """
    if shard.axis == 0:
        edges = [edge for rows in shard.ranges for edge in (rows.start, rows.stop)]
        is_panel_aligned = math.gcd(*edges) % PANEL == 0
        return quant_spec._replace(panel_scales=quant_spec.panel_scales and is_panel_aligned)
    (columns,) = shard.ranges
    if quant_spec.act_order or len(columns) % IN_FEATURES_MULTIPLE:
        return None
    if quant_spec.is_fp4:
        return None if columns.start % quant_spec.group_size else quant_spec
    is_within_one_group = (
        columns.start // quant_spec.group_size == (columns.stop - 1) // quant_spec.group_size
    )
    if is_within_one_group:
        return quant_spec._replace(group_size=round_up(len(columns), QUANT_BLOCK))
    # Use smaller groups that align with the shard. Each repeats the scale of its stored group.
    group_size = math.gcd(quant_spec.group_size, columns.start)
    return None if group_size % QUANT_BLOCK else quant_spec._replace(group_size=group_size)


def pair_columns(shard: ShardSpec) -> ShardSpec:
    """A shard's bytes in a qweight that has two columns in each. Ranks never divide a pair."""
    if shard.axis == 0:
        return shard
    return ShardSpec(1, tuple(range(each.start // 2, each.stop // 2) for each in shard.ranges))


def shard_quantized(full: QuantizedTensor, qweight: Tensor, shard: ShardSpec) -> QuantizedTensor:
    """Combine a shard's `qweight` with its scales and zero points from `full`.

    `qweight` has a byte for each value, except that FP4 stays in pairs. A shard for which
    `shard_quant_spec` is None gets a scale for each column.
    """
    quant_spec = shard_quant_spec(full.spec, shard)
    indices = torch.cat([torch.arange(each.start, each.stop) for each in shard.ranges])
    if shard.axis == 0:
        assert quant_spec
        in_features = full.in_features
        perm = full.perm
        scale_indices = indices
    else:
        quant_spec = quant_spec or full.spec._replace(group_size=1, act_order=False)
        in_features = len(indices)
        perm = None
        positions = indices if full.perm is None else full.perm.argsort()[indices]
        scale_indices = positions[:: quant_spec.group_size] // full.spec.group_size
    zeros = None if full.zeros is None else full.zeros.index_select(shard.axis, scale_indices)
    scales = full.scales.index_select(shard.axis, scale_indices)
    global_scales = full.global_scales
    if global_scales is not None and shard.axis == 0:
        global_scales = global_scales[indices]
    packing: Packing = "column_pairs" if quant_spec.is_fp4 else "bytes"
    return QuantizedTensor(
        quant_spec, packing, in_features, qweight, scales, zeros, perm, global_scales
    )


def _join_words(words: Iterable[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last

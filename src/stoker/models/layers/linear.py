"""Linear layers, embeddings and the gated MLP, each sharded for tensor parallelism."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.interface import Activation, Ops, StackHandle
from stoker.weights.lora import LoraLayer
from stoker.weights.sharding import ShardSpec, column_shard, row_shard
from stoker.weights.spec import ParamScope, Weight


class Linear:
    """One or more projections of the same input, merged into one matmul.

    `out_features` maps each projection's name to its size, and `shards` has an entry for each.
    With row shards the layer is column-parallel. With a column shard it is row-parallel: the
    result is this rank's partial sum, which the caller must all-reduce.
    """

    def __init__(
        self,
        scope: ParamScope,
        out_features: dict[str, int],
        in_features: int,
        *,
        bias: bool = False,
        skip_quantization: bool = False,
        shards: Sequence[ShardSpec | None] = (),
    ) -> None:
        self.ops = scope.ops
        self.weight = scope.declare_matrix(
            {f"{name}.weight": size for name, size in out_features.items()},
            in_features,
            skip_quantization=skip_quantization,
            shards=shards,
        )
        self.output_sizes = [self.weight.local_shape(name)[0] for name in self.weight.parts]
        self.lora = scope.declare_lora("linear", self.weight)
        self.bias: Weight | None = None
        if bias:
            is_row_parallel = any(shard and shard.axis == 1 for shard in shards)
            sizes = {f"{name}.bias": size for name, size in out_features.items()}
            self.bias = scope.declare_vector(sizes, () if is_row_parallel else shards)
            if is_row_parallel and scope.parallel_state.rank_info.tp_rank > 0:
                self.bias = None  # Only the first rank adds it, so the sum has it once.

    def __call__(self, x: Tensor) -> Tensor:
        out = self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)
        if self.lora:
            self.lora.apply_linear(out, x)
        return out

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Apply the layer, and return each projection's output as a separate view."""
        return self(x).split_with_sizes(self.output_sizes, dim=1)


class StackedLinear:
    """Matrices of one shape that a single operation indexes: a layer's experts, or its heads."""

    def __init__(self, ops: Ops, weights: Iterable[Weight]) -> None:
        self.ops = ops
        self.weights = list(weights)

    @cached_property
    def stack(self) -> StackHandle:
        """The backend's handle for the matrices, made at first use, when they are loaded."""
        return self.ops.stack_matrices([weight.value for weight in self.weights])


class Deinterleave:
    """Reorders columns from `[a b | a b | ...]` to `[a a ... | b b ...]`.

    `sizes` are the widths of `a`, `b` and any further sections within one group.
    """

    def __init__(self, ops: Ops, num_groups: int, sizes: list[int]) -> None:
        self.ops = ops
        columns = torch.arange(num_groups * sum(sizes), dtype=torch.int32).view(num_groups, -1)
        sections = columns.split_with_sizes(sizes, dim=1)
        self._host_perm = torch.cat([section.flatten() for section in sections])

    @cached_property
    def perm(self) -> Tensor:
        """The permutation on the device, uploaded at first use by a worker."""
        return self.ops.device.upload(self._host_perm)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.permute_columns(x, self.perm)


class Embedding:
    """A vocabulary-parallel matrix: the token embeddings, the LM head, or both when tied."""

    def __init__(self, scope: ParamScope, vocab_size: int, hidden_size: int) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.vocab_size = vocab_size
        rank_info = self.parallel_state.rank_info
        tokens_per_rank = ceil_div(vocab_size, rank_info.parallel_config.tensor_parallel_size)
        self.vocab_start = tokens_per_rank * rank_info.tp_rank
        local_ids = range(self.vocab_start, min(vocab_size, self.vocab_start + tokens_per_rank))
        self.weight = scope.declare_matrix(
            {"weight": vocab_size}, hidden_size, is_embedding=True, shards=[row_shard(local_ids)]
        )

    def look_up(self, input_ids: Tensor, lora: LoraLayer | None = None) -> Tensor:
        """Embed the ids that this rank holds. Other rows are 0, so the caller must all-reduce."""
        x = self.ops.embed(self.weight.value, input_ids, self.vocab_start)
        if lora:
            lora.apply_embedding(x, input_ids, self.vocab_start)
        return x

    def logits(self, x: Tensor, lora: LoraLayer | None = None) -> Tensor:
        """Multiply by the matrix as an LM head, and gather the whole vocabulary from all ranks."""
        local_logits = self.ops.linear(x, self.weight.value)
        if lora:
            lora.apply_linear(local_logits, x)
        tp_group = self.parallel_state.tp_group
        return (
            tp_group.all_gather(local_logits, self.vocab_size, self) if tp_group else local_logits
        )


class GatedMLP:
    """`down(activation(gate(x)) * up(x))`: SwiGLU, or GeGLU. The result is a partial sum.

    With `fused_gate_up`, the checkpoint has one gate_up_proj tensor in place of two. With
    `disable_tp`, the MLP is not sharded, as for an expert under expert parallelism.
    """

    def __init__(
        self,
        scope: ParamScope,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        fused_gate_up: bool = False,
        activation: Activation = "silu",
        disable_tp: bool = False,
    ) -> None:
        self.ops = scope.ops
        self.activation = activation
        if disable_tp:
            channels = range(intermediate_size)
        else:
            channels = scope.parallel_state.partition_channels(intermediate_size)
        if fused_gate_up:
            out_features = {"gate_up_proj": 2 * intermediate_size}
            shards = [row_shard(channels, 1, 1, total_heads=intermediate_size)]
        else:
            out_features = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
            shards = [row_shard(channels), row_shard(channels)]
        self.gate_up_proj = Linear(
            scope, out_features, hidden_size, bias=bias, shards=() if disable_tp else shards
        )
        self.down_proj = Linear(
            scope,
            {"down_proj": hidden_size},
            intermediate_size,
            bias=bias,
            shards=() if disable_tp else [column_shard(channels)],
        )

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=1)
        return self.down_proj(self.ops.activate(gate, self.activation, up))

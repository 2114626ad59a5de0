"""The kernels that hold weight matrices: embeddings, the LM head, linear layers and experts."""

from collections.abc import Sequence

from torch import Tensor

from stoker.models.layers.linear import StackedLinear
from stoker.models.transformers import graph as nodes
from stoker.ops.interface import ForwardBatch
from stoker.weights.sharding import ShardSpec, column_shard, row_shard
from stoker.weights.spec import ParamScope, Weight


class EmbeddingKernel:
    """An embedding lookup. With a shard, each rank holds a part of the vocabulary."""

    def __init__(self, scope: ParamScope, node: nodes.Embedding) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.shard = node.shard
        self.weight = declare_embedding(scope, node.name, node)
        self.lora = scope.declare_lora("embedding", self.weight, [node.module])

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        first_row = self.shard.ranges[0].start if self.shard else 0
        x = self.ops.embed(self.weight.value, inputs[0].view(-1), first_row)
        if self.lora:
            self.lora.apply_embedding(x, inputs[0].view(-1), first_row)
        return (self.parallel_state.all_reduce(x, self) if self.shard else x,)


class HeadKernel:
    """The LM head. With a shard, each rank computes a part of the vocabulary."""

    def __init__(self, scope: ParamScope, node: nodes.Linear, tied_to: Weight | None) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.vocab_size = node.shape[0]
        self.is_sharded = node.shard is not None
        self.weight = tied_to or declare_embedding(scope, node.name, node)
        self.lora = scope.declare_lora("head", self.weight, [node.module])
        self.bias = None
        if node.bias_name:
            self.bias = scope.declare_vector({node.bias_name: self.vocab_size}, [node.shard])

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        bias = self.bias.value if self.bias else None
        logits = self.ops.linear(inputs[0], self.weight.value, bias)
        if self.lora:
            self.lora.apply_linear(logits, inputs[0], bias)
        tp_group = self.parallel_state.tp_group
        if tp_group and self.is_sharded:
            logits = tp_group.all_gather(logits, self.vocab_size, self)
        return (logits,)


class LinearKernel:
    """Matmuls of the same input, merged into one."""

    def __init__(self, scope: ParamScope, merged: list[nodes.Linear], *, is_router: bool) -> None:
        first = merged[0]
        in_features = first.shape[1]
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.rows_per_token = first.rows_per_token
        self.is_row_parallel = first.shard is not None and first.shard.axis == 1
        shards = [node.shard for node in merged]
        self.weight = scope.declare_matrix(
            {node.name: node.shape[0] for node in merged},
            in_features,
            skip_quantization=is_gate(first),
            dtype="float32" if is_router else None,  # Rounding would change the chosen experts.
            shards=shards,
        )
        self.lora = None
        if self.rows_per_token == 1:
            self.lora = scope.declare_lora("linear", self.weight, [node.module for node in merged])
        self.bias: Weight | None = None
        if first.bias_name:
            sizes = {str(node.bias_name): node.shape[0] for node in merged}
            self.bias = scope.declare_vector(sizes, () if self.is_row_parallel else shards)
            if self.is_row_parallel and self.parallel_state.rank_info.tp_rank > 0:
                self.bias = None  # Only the first rank adds it, so the sum has it once.

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        (x,) = inputs
        rows = x.view(len(x) * self.rows_per_token, -1)
        out = self.ops.linear(rows, self.weight.value, self.bias.value if self.bias else None)
        if self.lora:
            self.lora.apply_linear(out, rows)
        if self.is_row_parallel:
            out = self.parallel_state.all_reduce(out, self)
        return (out.view(len(x), -1),)


class FusedExpertsKernel:
    """SiLU-gated experts. Ranks hold some experts each, or else a shard of every expert."""

    def __init__(self, scope: ParamScope, node: nodes.FusedExperts) -> None:
        self.ops = scope.ops
        self.parallel_state = parallel = scope.parallel_state
        self.active_fraction = len(node.operands[1]) / node.num_experts
        size = node.intermediate_size
        if parallel.rank_info.parallel_config.enable_expert_parallel:
            self.local_ids = parallel.partition_experts(node.num_experts)
            channels = range(size)
        else:
            self.local_ids = range(node.num_experts)
            channels = parallel.partition_channels(size)
        self.gate_up, self.down = (
            _declare_experts(scope, node, parts, in_features, shard, self.local_ids)
            for parts, in_features, shard in (
                ({"gate_proj": size, "up_proj": size}, node.width, row_shard(channels)),
                ({"down_proj": node.width}, size, column_shard(channels)),
            )
        )
        self.weights = self.gate_up.weights + self.down.weights

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        x, topk_ids, topk_weights = inputs
        out = self.ops.fused_moe(
            x, topk_ids, topk_weights, self.gate_up.stack, self.down.stack, self.local_ids.start
        )
        if self.parallel_state.uses_dp_with_ep:
            return (out,)  # A CombineKernel follows.
        return (self.parallel_state.all_reduce(out, self),)


class GroupedLinearKernel:
    """One projection of experts. Ranks hold some experts each, and give zeros for the others."""

    def __init__(self, scope: ParamScope, node: nodes.GroupedLinear) -> None:
        self.ops = scope.ops
        self.active_fraction = len(node.operands[1]) / node.num_experts
        parallel = scope.parallel_state
        if parallel.rank_info.parallel_config.enable_expert_parallel:
            self.local_ids = parallel.partition_experts(node.num_experts)
        else:
            self.local_ids = parallel.partition(node.num_experts, "experts")
        self.experts = _declare_experts(
            scope, node, node.out_features, node.in_features, None, self.local_ids
        )
        self.weights = self.experts.weights

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        x, topk_ids = inputs
        return (self.ops.grouped_linear(x, topk_ids, self.experts.stack, self.local_ids.start),)


def declare_embedding(scope: ParamScope, name: str, node: nodes.MatrixNode) -> Weight:
    """Declare an embedding table or an LM head, in the shape and shard of this node's matrix."""
    num_rows, width = node.shape
    return scope.declare_matrix({name: num_rows}, width, is_embedding=True, shards=[node.shard])


def is_gate(node: nodes.Linear) -> bool:
    """Whether a matrix has so few outputs that quantizing it would cost accuracy for no gain."""
    out_features, in_features = node.shape
    return out_features * 32 <= in_features


def _declare_experts(
    scope: ParamScope,
    node: nodes.FusedExperts | nodes.GroupedLinear,
    out_features: dict[str, int],
    in_features: int,
    shard: ShardSpec | None,
    local_ids: range,
) -> StackedLinear:
    weights = []
    for expert in range(node.num_experts):
        parts = {f"{node.prefix}{expert}.{name}.weight": n for name, n in out_features.items()}
        weight = scope.declare_matrix(parts, in_features, shards=[shard] * len(parts))
        weight.is_local = expert in local_ids
        weights.append(weight)
    return StackedLinear(scope.ops, weights[local_ids.start : local_ids.stop])

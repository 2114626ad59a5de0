"""The layers that run a graph's nodes. Each declares its weights and caches, and calls `ops`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stoker.models.layers.linear import StackedLinear
from stoker.models.transformers import graph as nodes
from stoker.models.transformers.graph import Columns, Graph, Literal, Parameter, Unsupported
from stoker.ops.interface import ConvSpec, ForwardBatch
from stoker.ops.interface.program import ProgramHandle, RowProgram
from stoker.weights.digest import tensor_digest
from stoker.weights.sharding import ShardSpec, column_shard, row_shard
from stoker.weights.spec import LayerCache, ParamScope, Weight


class Kernel(Protocol):
    """One step of a stage. Its inputs and its results have a row for each token."""

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]: ...


class Constant:
    """Columns that come from one parameter and from literals, as a tensor of one row."""

    def __init__(self, scope: ParamScope, graph: Graph, columns: Columns) -> None:
        self._device = scope.ops.device
        self._weight: Weight | None = None
        self._literals = torch.zeros(1, len(columns))
        for node, own in graph.split(columns):
            indices = columns[own] - node.start
            if isinstance(node, Literal):
                self._literals[0, own] = torch.from_numpy(node.values[indices])
            elif isinstance(node, Parameter) and self._weight is None:
                self._own = own
                self._indices = slice(None) if np.array_equal(columns, node.columns) else indices
                self._weight = scope.declare_tensor(node.name, node.shape, self._arrange)
            else:
                raise Unsupported("computes a kernel's weights, which must be stored")
        if self._weight is None:
            name = f"literal {tensor_digest(self._literals).hex()}"
            scope.spec.computed_tables[name] = self._literals

    @cached_property
    def value(self) -> Tensor:
        """The tensor on the device. Only a worker may ask, after the weights are loaded."""
        return self._weight.value if self._weight else self._device.upload(self._literals)

    def _arrange(self, stored: Tensor) -> Tensor:
        arranged = self._literals.clone()
        arranged[0, self._own] = stored.flatten()[self._indices]
        return arranged


class ProgramKernel:
    """A row program. `constants` has an entry for each input: None if the step is given it."""

    def __init__(
        self, scope: ParamScope, program: RowProgram, constants: list[Constant | None]
    ) -> None:
        self.ops = scope.ops
        self.program = program
        self._constants = constants

    @cached_property
    def _handle(self) -> ProgramHandle:
        return self.ops.compile_program(self.program)

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        given = iter(inputs)
        arguments = [each.value if each else next(given) for each in self._constants]
        num_rows = len(inputs[0]) if inputs else len(batch.positions)
        return self.ops.run_program(self._handle, arguments, num_rows)


class EmbeddingKernel:
    """An embedding lookup. With a shard, each rank holds a part of the vocabulary."""

    def __init__(self, scope: ParamScope, node: nodes.Embedding) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.shard = node.shard
        self.weight = declare_embedding(scope, node.name, node)

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        first_row = self.shard.ranges[0].start if self.shard else 0
        x = self.ops.embed(self.weight.value, inputs[0].view(-1), first_row)
        return (self.parallel_state.all_reduce(x, self) if self.shard else x,)


class HeadKernel:
    """The LM head. With a shard, each rank computes a part of the vocabulary."""

    def __init__(self, scope: ParamScope, node: nodes.Linear, tied_to: Weight | None) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.vocab_size = node.shape[0]
        self.is_sharded = node.shard is not None
        self.weight = tied_to or declare_embedding(scope, node.name, node)
        self.bias = None
        if node.bias_name:
            self.bias = scope.declare_vector({node.bias_name: self.vocab_size}, [node.shard])

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        logits = self.ops.linear(inputs[0], self.weight.value, self.bias and self.bias.value)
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
        self.bias: Weight | None = None
        if first.bias_name:
            sizes = {str(node.bias_name): node.shape[0] for node in merged}
            self.bias = scope.declare_vector(sizes, () if self.is_row_parallel else shards)
            if self.is_row_parallel and self.parallel_state.rank_info.tp_rank > 0:
                self.bias = None  # Only the first rank adds it, so the sum has it once.

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        (x,) = inputs
        rows = x.view(len(x) * self.rows_per_token, -1)
        out = self.ops.linear(rows, self.weight.value, self.bias and self.bias.value)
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
            channels = parallel.partition(size, "MLP channels", multiple_of=2)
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
        return (self.parallel_state.all_reduce(out, self),)


class GroupedLinearKernel:
    """One projection of experts. Ranks hold some experts each, and sum after the last one."""

    def __init__(self, scope: ParamScope, node: nodes.GroupedLinear) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.active_fraction = len(node.operands[1]) / node.num_experts
        self.is_last = "down_proj" in node.out_features
        self.local_ids = self.parallel_state.partition(node.num_experts, "experts")
        self.experts = _declare_experts(
            scope, node, node.out_features, node.in_features, None, self.local_ids
        )
        self.weights = self.experts.weights

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        x, topk_ids = inputs
        out = self.ops.grouped_linear(x, topk_ids, self.experts.stack, self.local_ids.start)
        return (self.parallel_state.all_reduce(out, self) if self.is_last else out,)


class AttentionKernel:
    """Paged attention. With a `cache`, it shares that of an earlier layer with the same keys."""

    def __init__(
        self, scope: ParamScope, graph: Graph, node: nodes.Attention, cache: LayerCache | None
    ) -> None:
        self.ops = scope.ops
        self.scale = node.scale
        self.softcap = node.softcap
        self.sinks = Constant(scope, graph, node.operands[3]) if node.operands[3:] else None
        self.cache = cache or scope.declare_cache(LayerCache(node.spec, query_width=0))
        self.cache.query_width += node.width

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        q, k, v = inputs
        sinks = self.sinks.value[0] if self.sinks else None
        out = self.ops.attention(
            q, k, v, self.cache.value, batch, self.scale, softcap=self.softcap, sinks=sinks
        )
        return (out,)


class IndexerKernel:
    """Selects the positions that each token attends to in sparse attention."""

    def __init__(self, scope: ParamScope, node: nodes.Indexer) -> None:
        self.ops = scope.ops
        self.top_k = node.width
        query_width = len(node.operands[0]) // 2  # Halved, since an indexer has no values.
        self.cache = scope.declare_cache(LayerCache(node.spec, query_width))

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        q, k, weights = inputs
        return (self.ops.indexer_topk(q, k, weights, self.cache.value, batch, self.top_k),)


class LatentAttentionKernel:
    """MLA in the absorbed form, as in `MLAAttention`."""

    def __init__(self, scope: ParamScope, node: nodes.LatentAttention) -> None:
        self.ops = scope.ops
        self.scale = node.scale
        num_heads, nope_dim, v_dim = len(node.local_heads), node.nope_dim, node.v_dim
        latent_dim = node.spec.kv_lora_rank

        def split_by_head(stored: Tensor) -> list[Tensor]:
            by_head = stored.view(num_heads, nope_dim + v_dim, latent_dim)
            return [*by_head[:, :nope_dim].mT, *by_head[:, nope_dim:]]

        weights = scope.declare_derived(
            node.name,
            (node.num_heads * (nope_dim + v_dim), latent_dim),
            [(latent_dim, nope_dim)] * num_heads + [(v_dim, latent_dim)] * num_heads,
            split_by_head,
            row_shard(node.local_heads, nope_dim + v_dim),
        )
        self.w_uk = StackedLinear(self.ops, weights[:num_heads])
        self.w_uv = StackedLinear(self.ops, weights[num_heads:])
        self.cache = scope.declare_cache(LayerCache(node.spec, num_heads * sum(node.spec)))

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        q, latent, rope_key, *optional = inputs
        topk_indices = optional[0] if optional else None
        absorbed = self.ops.bmm(q, self.w_uk.stack)
        x = self.ops.mla_attention(
            absorbed, q, latent, rope_key, topk_indices, self.cache.value, batch, self.scale
        )
        return (self.ops.bmm(x, self.w_uv.stack),)


class CausalConvKernel:
    """A short convolution over each sequence."""

    def __init__(self, scope: ParamScope, graph: Graph, node: nodes.CausalConv) -> None:
        self.ops = scope.ops
        self.taps = Constant(scope, graph, node.operands[1])
        spec = ConvSpec(node.width, len(node.operands[1]) // node.width)
        self.cache = scope.declare_cache(LayerCache(spec, query_width=0))

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        (x,) = inputs
        taps = self.taps.value.view(-1, x.shape[1])
        return (self.ops.causal_conv1d(x, taps, self.cache.value, batch),)


class LinearAttentionKernel:
    """The recurrence of a Mamba or delta rule layer."""

    def __init__(self, scope: ParamScope, node: nodes.LinearAttention) -> None:
        self.ops = scope.ops
        self.cache = scope.declare_cache(LayerCache(node.spec, query_width=0))

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        q, k, v, decay, *optional = inputs
        beta = optional[0] if optional else None
        return (self.ops.linear_attention(q, k, v, decay, beta, self.cache.value, batch),)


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

"""The kernels that mix tokens, and so have a cache: attention, convolutions and recurrences."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from stoker.models.layers.linear import StackedLinear
from stoker.models.transformers import graph as nodes
from stoker.models.transformers.graph import Graph
from stoker.models.transformers.kernels.rows import Constant
from stoker.ops.interface import ConvSpec, ForwardBatch
from stoker.weights.sharding import row_shard
from stoker.weights.spec import LayerCache, ParamScope


class AttentionKernel:
    """Paged attention. With a `cache`, it shares that of an earlier layer with the same keys."""

    def __init__(
        self, scope: ParamScope, graph: Graph, node: nodes.Attention, cache: LayerCache | None
    ) -> None:
        self.ops = scope.ops
        self.scale = node.scale
        self.softcap = node.softcap
        self.sinks = Constant(scope, graph, node.operands[3]) if node.operands[3:] else None
        self.has_window = node.spec.sliding_window is not None
        self.is_causal = False  # If set, even the tokens of a bidirectional image see no later one.
        self.cache = cache or scope.declare_cache(LayerCache(node.spec, query_width=0))
        self.cache.query_width += node.width

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        q, k, v = inputs
        sinks = self.sinks.value[0] if self.sinks else None
        if self.is_causal:
            batch = replace(batch, last_visible=batch.positions)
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

"""Multi-head latent attention (MLA), and the indexer for DeepSeek Sparse Attention (DSA).

MLA caches one short latent vector for each token, in place of every head's key and value.
"""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from stoker.models.config import Count, EvenSize, SmallCount, keys_shadowed_by, layer_type_at
from stoker.models.layers.fused_moe import SigmoidMoEConfig
from stoker.models.layers.layernorm import LayerNorm, RMSNorm
from stoker.models.layers.linear import Linear, StackedLinear
from stoker.models.layers.rotary_embedding import RotaryEmbedding
from stoker.ops.interface import ForwardBatch, IndexSpec, MLASpec
from stoker.weights.sharding import column_shard, row_shard
from stoker.weights.spec import LayerCache, ParamScope

_FIXED_NORM_EPS = 1e-6  # For DeepSeek's latent norms and an indexer's, whatever the config says.
_TOPK_INDICES = "topk_indices"  # The key of the latest indexer's result in `batch.shared`.

# Takes a layer's input and its compressed query. Returns the positions that each token attends to.
TopkSelector = Callable[[Tensor, Tensor, ForwardBatch], Tensor]


class MLAConfig(SigmoidMoEConfig, kw_only=True):
    """The config keys for MLA, as in DeepSeek-V3."""

    q_lora_rank: EvenSize | None
    kv_lora_rank: EvenSize
    qk_nope_head_dim: EvenSize
    qk_rope_head_dim: EvenSize
    v_head_dim: EvenSize
    rope_interleave: bool | None = True
    attention_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def latent_norm_eps(self) -> float:
        return _FIXED_NORM_EPS

    def unused_keys(self) -> dict[str, str]:
        reason = "latent attention has other keys for its sizes"
        return super().unused_keys() | dict.fromkeys(("head_dim", "num_key_value_heads"), reason)


class LayerListMLAConfig(MLAConfig, kw_only=True):
    """The config of an MLA family in which mlp_layer_types may list the dense layers."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | keys_shadowed_by(
            "mlp_layer_types", self.mlp_layer_types, "first_k_dense_replace"
        )

    def is_dense(self, layer_index: int) -> bool:
        default_type = "dense" if super().is_dense(layer_index) else "sparse"
        return layer_type_at(self.mlp_layer_types, layer_index, default_type) == "dense"


class SparseMLAConfig(LayerListMLAConfig, kw_only=True):
    """The config keys for MLA with an indexer, as in DeepSeek-V3.2."""

    q_lora_rank: EvenSize
    index_topk: Count = 2048
    index_head_dim: EvenSize = 128
    index_n_heads: Count = 32
    # A family admits one value of each, since transformers ignores them and vLLM obeys them.
    rope_interleave: Literal[True] = True
    indexer_rope_interleave: bool
    num_experts: SmallCount | None = None  # An older name for n_routed_experts.

    def __post_init__(self) -> None:
        self.n_routed_experts = self.num_experts or self.n_routed_experts
        super().__post_init__()


class MLAAttention:
    """MLA in the absorbed form. The result is a partial sum.

    Each head's key up-projection (W_UK) is applied to its query, and its value up-projection
    (W_UV) to its output, so attention runs directly on the cached latents. With `select_topk`,
    each token attends only to the positions that it returns.
    """

    def __init__(
        self, config: MLAConfig, scope: ParamScope, select_topk: TopkSelector | None = None
    ) -> None:
        num_heads = config.num_attention_heads
        q_lora_rank, kv_lora_rank = config.q_lora_rank, config.kv_lora_rank
        nope_dim, rope_dim = config.qk_nope_head_dim, config.qk_rope_head_dim
        v_dim = config.v_head_dim
        self.ops = scope.ops
        self.select_topk = select_topk
        self.nope_dim = nope_dim
        self.qk_head_dim = nope_dim + rope_dim
        self.kv_lora_rank = kv_lora_rank
        self.scale = self.qk_head_dim**-0.5 * config.rope.mla_softmax_scale

        heads = scope.parallel_state.partition(num_heads, "attention heads")
        num_local_heads = len(heads)
        q_size = num_heads * self.qk_head_dim
        q_shard = row_shard(heads, self.qk_head_dim)
        q_features = {"q_a_proj": q_lora_rank} if q_lora_rank else {"q_proj": q_size}
        self.fused_qkv_a_proj = Linear(
            scope,
            q_features | {"kv_a_proj_with_mqa": kv_lora_rank + rope_dim},
            config.hidden_size,
            bias=config.attention_bias,
            shards=[None if q_lora_rank else q_shard],
        )
        eps = config.latent_norm_eps
        self.q_a_layernorm: RMSNorm | None = None
        self.q_b_proj: Linear | None = None
        if q_lora_rank:
            self.q_a_layernorm = RMSNorm(scope / "q_a_layernorm", q_lora_rank, eps)
            self.q_b_proj = Linear(scope, {"q_b_proj": q_size}, q_lora_rank, shards=[q_shard])
        self.kv_a_layernorm = RMSNorm(scope / "kv_a_layernorm", kv_lora_rank, eps)
        self.rotary_emb = RotaryEmbedding(
            scope, config.rope, rope_dim, bool(config.rope_interleave)
        )

        def split_kv_b_proj(stored: Tensor) -> list[Tensor]:
            by_head = stored.view(num_local_heads, nope_dim + v_dim, kv_lora_rank)
            return [*by_head[:, :nope_dim].mT, *by_head[:, nope_dim:]]

        w_uk_shapes = [(kv_lora_rank, nope_dim)] * num_local_heads
        w_uv_shapes = [(v_dim, kv_lora_rank)] * num_local_heads
        up_projections = scope.declare_derived(
            "kv_b_proj.weight",
            (num_heads * (nope_dim + v_dim), kv_lora_rank),
            w_uk_shapes + w_uv_shapes,
            split_kv_b_proj,
            row_shard(heads, nope_dim + v_dim),
        )
        self.w_uk = StackedLinear(self.ops, up_projections[:num_local_heads])
        self.w_uv = StackedLinear(self.ops, up_projections[num_local_heads:])
        query_width = num_local_heads * (kv_lora_rank + rope_dim)
        self.cache = scope.declare_cache(LayerCache(MLASpec(kv_lora_rank, rope_dim), query_width))
        self.o_proj = Linear(
            scope,
            {"o_proj": config.hidden_size},
            num_heads * v_dim,
            bias=config.attention_bias,
            shards=[column_shard(heads, v_dim)],
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ops = self.ops
        topk_indices = None
        q, kv = self.fused_qkv_a_proj.split(x)
        if self.q_a_layernorm and self.q_b_proj:
            q = self.q_a_layernorm(q)
            if self.select_topk:
                topk_indices = self.select_topk(x, q, batch)
            q = self.q_b_proj(q)
        q = self.rotary_emb(q, batch, self.qk_head_dim, rope_offset=self.nope_dim)
        kv_c = self.kv_a_layernorm(kv[:, : self.kv_lora_rank])
        k_pe = self.rotary_emb(kv[:, self.kv_lora_rank :], batch)
        x = ops.mla_attention(
            ops.bmm(q, self.w_uk.stack),
            q,
            kv_c,
            k_pe,
            topk_indices,
            self.cache.value,
            batch,
            self.scale,
        )
        return self.o_proj(ops.bmm(x, self.w_uv.stack))


class Indexer:
    """DSA's indexer: cheaply scores every earlier token, and selects the top k to attend to."""

    def __init__(self, config: SparseMLAConfig, scope: ParamScope) -> None:
        num_heads, head_dim = config.index_n_heads, config.index_head_dim
        self.ops = scope.ops
        self.head_dim = head_dim
        self.top_k = config.index_topk
        self.wq_b = Linear(scope, {"wq_b": num_heads * head_dim}, config.q_lora_rank)
        self.wk = Linear(scope, {"wk": head_dim}, config.hidden_size, skip_quantization=True)
        self.k_norm = LayerNorm(scope / "k_norm", head_dim, _FIXED_NORM_EPS)
        self.weights_proj = Linear(
            scope, {"weights_proj": num_heads}, config.hidden_size, skip_quantization=True
        )
        self.rotary_emb = RotaryEmbedding(
            scope, config.rope, config.qk_rope_head_dim, config.indexer_rope_interleave
        )
        query_width = num_heads * head_dim // 2  # Halved, since an indexer has no values.
        self.cache = scope.declare_cache(LayerCache(IndexSpec(head_dim), query_width))

    def __call__(self, x: Tensor, compressed_q: Tensor, batch: ForwardBatch) -> Tensor:
        q = self.rotary_emb(self.wq_b(compressed_q), batch, self.head_dim)
        k = self.rotary_emb(self.k_norm(self.wk(x)), batch, self.head_dim)
        head_weights = self.weights_proj(x)
        topk_indices = self.ops.indexer_topk(
            q, k, head_weights, self.cache.value, batch, self.top_k
        )
        batch.shared[_TOPK_INDICES] = topk_indices
        return topk_indices


def reuse_topk(x: Tensor, compressed_q: Tensor, batch: ForwardBatch) -> Tensor:
    """The selector for a layer without an indexer: it reuses the previous indexer's result."""
    return batch.shared[_TOPK_INDICES]

"""Multi-head and grouped-query attention over a paged KV cache."""

from torch import Tensor

from stoker.models.config import DecoderConfig
from stoker.models.layers.linear import Deinterleave, Linear
from stoker.models.layers.rotary_embedding import RopeConfig, RotaryEmbedding
from stoker.ops.interface import ForwardBatch, KVSpec, LastTokens
from stoker.weights.sharding import column_shard, row_shard
from stoker.weights.spec import LayerCache, ParamScope


class SelfAttention:
    """The QKV projection, RoPE, attention and the output projection. The result is a partial sum.

    With `output_gate`, q_proj stores a gate after each query head, whose sigmoid multiplies that
    head's output.
    """

    def __init__(
        self,
        config: DecoderConfig,
        scope: ParamScope,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        output_gate: bool = False,
        sliding_window: int | None = None,
        rope: RopeConfig | None = None,
        rope_interleaved: bool = False,
        scale: float | None = None,
    ) -> None:
        num_heads, num_kv_heads = config.num_attention_heads, config.num_kv_heads
        head_dim = config.head_size
        self.ops = scope.ops
        self.scale = scale or head_dim**-0.5
        heads = scope.parallel_state.partition(num_heads, "attention heads")
        kv_heads = scope.parallel_state.partition(
            num_kv_heads, "key-value heads", can_replicate=True
        )
        q_head_rows = 2 * head_dim if output_gate else head_dim
        kv_size = num_kv_heads * head_dim
        kv_shard = row_shard(kv_heads, head_dim)
        self.qkv_proj = Linear(
            scope,
            {"q_proj": num_heads * q_head_rows, "k_proj": kv_size, "v_proj": kv_size},
            config.hidden_size,
            bias=qkv_bias,
            shards=[row_shard(heads, q_head_rows), kv_shard, kv_shard],
        )
        self.deinterleave_gate = (
            Deinterleave(scope.ops, len(heads), [head_dim, head_dim]) if output_gate else None
        )
        self.q_norm = config.build_norm(scope / "q_norm", head_dim) if qk_norm else None
        self.k_norm = config.build_norm(scope / "k_norm", head_dim) if qk_norm else None
        self.rotary_emb = RotaryEmbedding(scope, rope or config.rope, head_dim, rope_interleaved)
        kv_spec = KVSpec(len(kv_heads), head_dim, sliding_window)
        self.cache = scope.declare_cache(LayerCache(kv_spec, query_width=len(heads) * head_dim))
        self.o_proj = Linear(
            scope,
            {"o_proj": config.hidden_size},
            num_heads * head_dim,
            bias=out_bias,
            shards=[column_shard(heads, head_dim)],
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self._attend(*self._project(x, batch), batch)

    def run_last_tokens(self, x: Tensor, batch: ForwardBatch, last: LastTokens) -> Tensor:
        """Write every token's key and value, and compute the result of `last` alone."""
        q, k, v, gate = self._project(x, batch)
        self.ops.write_kv(k, v, self.cache.value, batch)
        rows = last.rows
        batch.keep_only(rows)
        if not len(rows):
            return x[rows]
        gate = None if gate is None else gate[rows]
        return self._attend(q[rows], k[rows], v[rows], gate, last.batch)

    def _project(
        self, x: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The queries, the keys, the values and any output gate."""
        q, k, v = self.qkv_proj.split(x)
        gate = None
        if self.deinterleave_gate:
            q, gate = self.deinterleave_gate(q).chunk(2, dim=1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.rotary_emb(q, batch), self.rotary_emb(k, batch), v, gate

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, batch: ForwardBatch
    ) -> Tensor:
        x = self.ops.attention(q, k, v, self.cache.value, batch, self.scale)
        return self.o_proj(x if gate is None else self.ops.activate(gate, "sigmoid", x))

"""Attention over paged keys and values."""

from torch import Tensor

from stoker.models.config import DecoderConfig
from stoker.models.layers import Linear, Regroup
from stoker.models.rope import Rope, Rotary
from stoker.ops.interface import Batch, PagedKV
from stoker.weights.blueprint import Scope
from stoker.weights.caches import LayerCache
from stoker.weights.share import columns, rows


class SelfAttention:
    """When `gated`, each query head is stored with a gate for its output."""

    def __init__(
        self,
        config: DecoderConfig,
        scope: Scope,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        window: int | None = None,
        rope: Rope | None = None,
        interleaved: bool = False,
        scale: float | None = None,
    ) -> None:
        heads, size, hidden = config.num_attention_heads, config.head_size, config.hidden_size
        self.ops, self.scale = scope.ops, scale or size**-0.5
        q, kv = heads * size, config.kv_heads * size
        outputs = {"q_proj": q * (1 + gated), "k_proj": kv, "v_proj": kv}
        own = scope.share.part(heads, "attention heads")
        own_kv = scope.share.part(config.kv_heads, "key-value heads", copies=True)
        cuts = [rows(own, size * (1 + gated)), rows(own_kv, size), rows(own_kv, size)]
        self.qkv = Linear(scope, outputs, hidden, qkv_bias, cuts=cuts)
        self.ungate = Regroup(scope.ops, len(own), [size, size]) if gated else None
        self.norms = [config.norm(scope / name, size) for name in ("q_norm", "k_norm") if qk_norm]
        self.rotate = Rotary(scope, rope or config.rope, size, interleaved)
        self.cache = scope.cache(LayerCache(PagedKV(len(own_kv), size, window), len(own) * size))
        self.out = Linear(scope, {"o_proj": hidden}, q, out_bias, cuts=[columns(own, size)])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv.apart(x)
        if self.ungate:
            q, gate = self.ungate(q).chunk(2, dim=1)
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        q, k = self.rotate(q, batch), self.rotate(k, batch)
        x = self.ops.attention(q, k, v, self.cache.value, batch, self.scale)
        return self.out(self.ops.activate(gate, "sigmoid", x) if self.ungate else x)

"""Latent attention, which caches one short row a token, and the indexer that makes it sparse."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from stoker.models.config import Count, Width
from stoker.models.experts import SigmoidConfig
from stoker.models.layers import LayerNorm, Linear, Matrices, RMSNorm
from stoker.models.rope import Rotary
from stoker.ops.interface import Batch, IndexKeys, LatentRows
from stoker.weights.blueprint import Scope
from stoker.weights.caches import LayerCache
from stoker.weights.share import columns, rows

EPS = 1e-6  # Of DeepSeek's latent norms and of an indexer's, whatever the config says.

# From a layer's input and its compressed query to the positions that each token may read.
Choose = Callable[[Tensor, Tensor, Batch], Tensor]


class LatentConfig(SigmoidConfig, kw_only=True):
    q_lora_rank: Width | None
    kv_lora_rank: Width
    qk_nope_head_dim: Width
    qk_rope_head_dim: Width
    v_head_dim: Width
    rope_interleave: bool | None = True
    attention_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def latent_norm_eps(self) -> float:
        return EPS

    def unused_keys(self) -> dict[str, str]:
        reason = "latent attention has other keys for its sizes"
        return super().unused_keys() | dict.fromkeys(("head_dim", "num_key_value_heads"), reason)


class SparseConfig(LatentConfig, kw_only=True):
    q_lora_rank: Width
    index_topk: Count = 2048
    index_head_dim: Width = 128
    index_n_heads: Count = 32
    # transformers interleaves whatever these say, and vLLM does not.
    rope_interleave: Literal[True] = True
    indexer_rope_interleave: Literal[True] = True

    @property
    def latent_norm_eps(self) -> float:
        return self.rms_norm_eps  # As in vLLM. transformers keeps DeepSeek's.


class LatentAttention:
    """In the absorbed form: a head's key matrix moves to its query, its value's to its output."""

    def __init__(self, config: LatentConfig, scope: Scope, choose: Choose | None = None) -> None:
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        plain, turned, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.ops, self.choose = scope.ops, choose
        self.plain, self.head_dim, self.rank = plain, plain + turned, rank
        self.scale = self.head_dim**-0.5 * config.rope.sharpening

        q, short = heads * self.head_dim, config.q_lora_rank
        own = scope.share.part(heads, "attention heads")
        queries, count = rows(own, self.head_dim), len(own)
        first = {"q_a_proj": short} if short else {"q_proj": q}
        outputs = first | {"kv_a_proj_with_mqa": rank + turned}
        cuts = [None if short else queries]
        self.compress = Linear(scope, outputs, hidden, config.attention_bias, cuts=cuts)
        eps = config.latent_norm_eps
        self.q_norm = RMSNorm(scope / "q_a_layernorm", short, eps) if short else None
        self.expand = Linear(scope, {"q_b_proj": q}, short, cuts=[queries]) if short else None
        self.kv_norm = RMSNorm(scope / "kv_a_layernorm", rank, eps)
        self.rotate = Rotary(scope, config.rope, turned, bool(config.rope_interleave))

        def halves(stored: Tensor) -> list[Tensor]:
            by_head = stored.view(count, plain + value, rank)
            return [*by_head[:, :plain].mT, *by_head[:, plain:]]

        shapes = [(rank, plain)] * count + [(value, rank)] * count
        stored, cut = (heads * (plain + value), rank), rows(own, plain + value)
        both = scope.derived("kv_b_proj.weight", stored, shapes, halves, cut)
        self.keys, self.values = Matrices(self.ops, both[:count]), Matrices(self.ops, both[count:])
        self.cache = scope.cache(LayerCache(LatentRows(rank, turned), count * (rank + turned)))
        bias, cuts = config.attention_bias, [columns(own, value)]
        self.out = Linear(scope, {"o_proj": hidden}, heads * value, bias, cuts=cuts)
        self.needs_layer_before = choose is last_chosen

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, chosen = self.ops, None
        q, row = self.compress.apart(x)
        if self.q_norm and self.expand:
            q = self.q_norm(q)
            chosen = self.choose(x, q, batch) if self.choose else None
            q = self.expand(q)
        q = self.rotate(q, batch, self.head_dim, skip=self.plain)
        latent, key = self.kv_norm(row[:, : self.rank]), self.rotate(row[:, self.rank :], batch)
        mixed = ops.latent_attention(
            ops.by_head(q, self.keys.stack),
            *(q, latent, key, chosen, self.cache.value, batch, self.scale),
        )
        return self.out(ops.by_head(mixed, self.values.stack))


class Indexer:
    """Scores every earlier token cheaply, and keeps the best."""

    def __init__(self, config: SparseConfig, scope: Scope) -> None:
        heads, size, hidden = config.index_n_heads, config.index_head_dim, config.hidden_size
        self.ops, self.head_dim, self.count = scope.ops, size, config.index_topk
        self.query = Linear(scope, {"wq_b": heads * size}, config.q_lora_rank)
        self.key = Linear(scope, {"wk": size}, hidden, precise=True)
        self.key_norm = LayerNorm(scope / "k_norm", size, EPS)
        self.weigh = Linear(scope, {"weights_proj": heads}, hidden, precise=True)
        interleaved = config.indexer_rope_interleave
        self.rotate = Rotary(scope, config.rope, config.qk_rope_head_dim, interleaved)
        self.cache = scope.cache(LayerCache(IndexKeys(size), heads * size // 2))

    def __call__(self, x: Tensor, compressed: Tensor, batch: Batch) -> Tensor:
        q = self.rotate(self.query(compressed), batch, self.head_dim)
        k = self.rotate(self.key_norm(self.key(x)), batch, self.head_dim)
        chosen = self.ops.choose_keys(q, k, self.weigh(x), self.cache.value, batch, self.count)
        batch.shared["chosen keys"] = chosen
        return chosen


def last_chosen(x: Tensor, compressed: Tensor, batch: Batch) -> Tensor:
    """For a layer with no indexer of its own."""
    return batch.shared["chosen keys"]

"""The pre-norm decoder that most families are a variation of."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from torch import Tensor

from stoker.checkpoint.description import parse
from stoker.models.layers import GatedMLP, Linear, PagedAttention, RMSNorm, Table
from stoker.models.rope import Rope
from stoker.ops.interface import Batch, PagedKV
from stoker.weights.blueprint import Scope

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
Width = Annotated[int, msgspec.Meta(gt=0, lt=2**24, multiple_of=2)]
Layer = Callable[[Tensor, Tensor, Batch], Tensor]


class DecoderConfig(msgspec.Struct, kw_only=True):
    """The keys of config.json that these decoders share, with transformers' defaults."""

    vocab_size: Count
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Width | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Count = 2048
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"a head of {self.head_size} values cannot be rotated in pairs")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        """One form for the old spelling, the new one, and an override of one by the other."""
        fields: dict[str, Any] = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        for given in (self.rope_parameters or {}, self.rope_scaling or {}):
            spelled = {"rope_type": given.get("type")} | given
            fields |= {key: value for key, value in spelled.items() if value is not None}
        return parse(fields, Rope)


class SelfAttention:
    def __init__(
        self,
        config: DecoderConfig,
        scope: Scope,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
        interleaved: bool = False,
    ) -> None:
        heads, size, hidden = config.num_attention_heads, config.head_size, config.hidden_size
        self.ops, self.head_size, self.interleaved = scope.ops, size, interleaved
        q, kv = heads * size, config.kv_heads * size
        self.qkv = Linear(scope, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, qkv_bias)
        names = ("q_norm", "k_norm") if qk_norm else ()
        self.norms = [RMSNorm(scope / name, size, config.rms_norm_eps) for name in names]
        kind = PagedKV(config.kv_heads, size, window)
        self.attend = PagedAttention(scope, kind, heads, scale=size**-0.5)
        self.out = Linear(scope, {"o_proj": hidden}, q, out_bias)

    def __call__(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv.apart(x)
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        q = self.ops.rotate(q, self.head_size, angles, self.interleaved)
        k = self.ops.rotate(k, self.head_size, angles, self.interleaved)
        return self.out(self.attend(q, k, v, batch))


class Block:
    def __init__(
        self, config: DecoderConfig, scope: Scope, attention: SelfAttention, mlp_bias: bool = False
    ) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.add = scope.ops.add
        self.attention_norm = RMSNorm(scope / "input_layernorm", hidden, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", hidden, eps)
        self.mlp = GatedMLP(scope / "mlp", hidden, config.intermediate_size, bias=mlp_bias)

    def __call__(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        x = self.add(x, self.attention(self.attention_norm(x), angles, batch))
        return self.add(x, self.mlp(self.mlp_norm(x)))


class Decoder:
    """Embeddings, a stack of `layer(scope, index)`, and the output head."""

    def __init__(
        self, config: DecoderConfig, root: Scope, layer: Callable[[Scope, int], Layer]
    ) -> None:
        scope, hidden, rope = root / "model", config.hidden_size, config.rope
        self.ops, self.vocab_size = root.ops, config.vocab_size
        self.max_len = rope.reach(config.max_position_embeddings)
        self.frequencies, self.amplitude = rope.frequencies(config.head_size), rope.amplitude
        self.table = Table(scope / "embed_tokens", config.vocab_size, hidden)
        self.layers = [layer(scope / "layers" / i, i) for i in range(config.num_hidden_layers)]
        self.norm = RMSNorm(scope / "norm", hidden, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.head = self.table if tied else Table(root / "lm_head", config.vocab_size, hidden)
        root.blueprint.spare += [r"lm_head\.weight", r".*\.rotary_emb\.\w+"]

    def __call__(self, batch: Batch) -> Tensor:
        x = self.table.rows(batch.ids)
        angles = self.ops.angles(batch.positions, self.frequencies, self.amplitude)
        for layer in self.layers:
            x = layer(x, angles, batch)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(self.norm(x))

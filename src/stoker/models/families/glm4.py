"""GLM-4-0414 and GLM-Z1: a norm on each side of each sublayer, and rope on half of each head."""

from torch import Tensor

from stoker.models.decoder import Count, Decoder, DecoderConfig, SelfAttention, Width
from stoker.models.layers import GatedMLP, RMSNorm
from stoker.ops.interface import Batch
from stoker.weights.blueprint import Scope


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 2
    head_dim: Width | None = 128
    rms_norm_eps: float = 1.5625e-7
    max_position_embeddings: Count = 131072
    partial_rotary_factor: float = 0.5
    attention_bias: bool = True


class Block:
    def __init__(self, config: Config, scope: Scope) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(scope / f"{name}_layernorm", config.hidden_size, config.rms_norm_eps)

        self.add = scope.ops.add
        self.before_attention, self.after_attention = norm("input"), norm("post_self_attn")
        self.attention = SelfAttention(
            config, scope / "self_attn", qkv_bias=config.attention_bias, interleaved=True
        )
        # The norm that the checkpoint calls "post_attention" belongs to the MLP's input.
        self.before_mlp, self.after_mlp = norm("post_attention"), norm("post_mlp")
        self.mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, fused=True)

    def __call__(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        attended = self.attention(self.before_attention(x), angles, batch)
        x = self.add(x, self.after_attention(attended))
        return self.add(x, self.after_mlp(self.mlp(self.before_mlp(x))))


def build(config: Config, root: Scope) -> Decoder:
    return Decoder(config, root, lambda scope, index: Block(config, scope))

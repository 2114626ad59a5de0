"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and a tower that also feeds its first layers.

That is DeepStack: the outputs of some of the tower's blocks pass mergers of their own, and are
added to an image's hidden states after the decoder's layers 0, 1 and so on.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

from torch import Tensor

from stoker.models.config import BaseConfig, Count, EvenSize, SmallCount
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.encoders.qwen_layers import (
    NORM_EPS,
    PatchMerger,
    PositionEmbedding,
    VisionActivation,
    VisionBlock,
    VisionMLP,
)
from stoker.models.encoders.qwen_vit import QwenVisionConfig, QwenVisionEncoder, tower_scope
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.fused_moe import SoftmaxMoEConfig
from stoker.models.layers.layernorm import LayerNorm
from stoker.ops.interface import ForwardBatch, LastTokens
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1

_MLP_NAMES = "linear_fc1", "linear_fc2"


class BaseTextConfig(SoftmaxMoEConfig, kw_only=True):
    """The keys that the dense text model shares with the mixture."""

    default_mrope_section: ClassVar[tuple[int, ...]] = (24, 20, 20)
    mrope_interleaved: ClassVar[bool] = True

    max_position_embeddings: Count = 128000
    rope_theta: float = 500000.0
    attention_bias: bool = False
    shared_expert_intermediate_size: Literal[0] | None = None


class TextConfig(BaseTextConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3VLTextConfig`."""

    num_key_value_heads: Count | None = 32
    head_dim: EvenSize | None = 128
    num_experts: Literal[0] = 0


class TowerConfig(QwenVisionConfig, kw_only=True):
    """The keys and defaults of the tower, without DeepStack, as Qwen3.5 has it."""

    depth: SmallCount = 27
    hidden_size: EvenSize = 1152
    intermediate_size: EvenSize = 4304
    hidden_act: VisionActivation = "gelu_pytorch_tanh"
    patch_size: EvenSize = 16
    num_position_embeddings: Count = 2304


class VisionConfig(TowerConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3VLVisionConfig`."""

    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3VLConfig`."""

    text_config: TextConfig
    vision_config: VisionConfig | None = None
    tie_word_embeddings: bool = False


class DeepStackLayer(DecoderLayer):
    """A decoder layer after which one level of an image's embeddings is added.

    Only the first tensor-parallel rank has them. It adds them to its partial sum, so the MLP's
    all-reduce takes them to the others.
    """

    columns = slice(0)  # The level's place in a row of embeddings.

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.add(x, self._run_attention(x, batch))
        partial_sum = self.mlp(self.mlp_norm(x))
        for row, mm_embeds in batch.mm_embeds:
            partial_sum[row : row + len(mm_embeds)] += mm_embeds[:, self.columns]
        return self.add(x, self.all_reduce(partial_sum, self.mlp))

    def run_last_tokens(self, x: Tensor, batch: ForwardBatch, last: LastTokens) -> Tensor:
        return self(x, batch)[last.rows]


def build(config: Config, root: ParamScope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return build_model(config.text_config, config.vision_config, root)


def build_model(text: BaseTextConfig, vision: VisionConfig | None, root: ParamScope) -> Decoder:
    indexes = vision.deepstack_visual_indexes if vision else ()
    num_levels = len(set(indexes).intersection(range(vision.depth))) if vision else 0

    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        bias = text.attention_bias
        attention = SelfAttention(
            text, scope / "self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True
        )
        mlp = text.build_mlp(scope / "mlp", index)
        if index >= num_levels:
            return DecoderLayer(text, scope, attention, mlp)
        layer = DeepStackLayer(text, scope, attention, mlp)
        layer.columns = slice((index + 1) * text.hidden_size, (index + 2) * text.hidden_size)
        return layer

    decoder = Decoder(text, root, build_layer, prefix="model.language_model")
    add_tower(decoder, vision, root, indexes)
    return decoder


def add_tower(
    decoder: Decoder,
    config: TowerConfig | None,
    root: ParamScope,
    deepstack_indexes: Sequence[int] = (),
) -> None:
    """Give the decoder its vision encoder, unless it is to take no images."""
    tower = tower_scope(root, config, decoder)
    if config is None:
        return

    def build_block(scope: ParamScope) -> VisionBlock:
        sizes = config.width, config.intermediate_size, config.width
        mlp = VisionMLP(scope / "mlp", _MLP_NAMES, sizes, config.hidden_act)
        return VisionBlock(scope, LayerNorm, mlp)

    def build_merger(scope: ParamScope, *, norms_joined: bool) -> PatchMerger:
        joined = config.joined_width
        norm = LayerNorm(scope / "norm", joined if norms_joined else config.width, NORM_EPS)
        mlp = VisionMLP(scope, _MLP_NAMES, (joined, joined, config.out_size), "gelu")
        return PatchMerger(norm, mlp, norms_joined=norms_joined)

    mergers = [
        build_merger(tower / "deepstack_merger_list" / level, norms_joined=True)
        for level in range(len(deepstack_indexes))
    ]
    decoder.mm_encoder = QwenVisionEncoder(
        config,
        tower,
        [build_block(tower / "blocks" / index) for index in range(config.depth)],
        build_merger(tower / "merger", norms_joined=False),
        deepstack_mergers={
            index: mergers[deepstack_indexes.index(index)]
            for index in range(config.depth)
            if index in deepstack_indexes
        },
        position_embedding=PositionEmbedding(
            tower / "pos_embed", config.num_position_embeddings, config.width
        ),
    )

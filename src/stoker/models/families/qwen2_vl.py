"""Qwen2-VL: Qwen2 with M-RoPE, and a vision transformer that takes images of any size."""

from typing import ClassVar, Self

from stoker.checkpoint.hf_config import Json
from stoker.models.config import BaseConfig, Count, EvenSize, SmallCount
from stoker.models.decoder import Decoder
from stoker.models.encoders.qwen_layers import (
    NORM_EPS,
    PatchMerger,
    VisionActivation,
    VisionBlock,
    VisionMLP,
)
from stoker.models.encoders.qwen_vit import QwenVisionConfig, QwenVisionEncoder, tower_scope
from stoker.models.families import qwen2
from stoker.models.layers.layernorm import LayerNorm, RMSNorm
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1

TEXT_PREFIX = "model.language_model"


class TextConfig(qwen2.Config, kw_only=True):
    """The keys and defaults of transformers' `Qwen2VLTextConfig`."""

    default_mrope_section: ClassVar[tuple[int, ...]] = (16, 24, 24)

    num_key_value_heads: Count | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1000000.0
    max_window_layers: int = 80


class VisionConfig(QwenVisionConfig, kw_only=True):
    """Qwen2-VL's vision_config, whose hidden_size is the decoder's."""

    embed_dim: EvenSize = 1280
    mlp_ratio: SmallCount = 4
    hidden_act: VisionActivation = "quick_gelu"

    @property
    def width(self) -> int:
        return self.embed_dim

    @property
    def out_size(self) -> int:
        return self.hidden_size


class FlatOrNestedConfig(BaseConfig, kw_only=True):
    """The published configs have the decoder's keys at the top, and saved ones in text_config."""

    text_config: TextConfig
    tie_word_embeddings: bool = False

    @classmethod
    def parse(cls, hf_config: Json) -> Self:
        is_flat = hf_config.get("text_config") is None
        return super().parse(hf_config | {"text_config": hf_config} if is_flat else hf_config)


class Config(FlatOrNestedConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen2VLConfig`."""

    vision_config: VisionConfig | None = None


def build(config: Config, root: ParamScope) -> Decoder:
    decoder = build_decoder(config, root)
    scope = tower_scope(root, config.vision_config, decoder)
    if config.vision_config:
        decoder.mm_encoder = _build_tower(config.vision_config, scope)
    return decoder


def _build_tower(config: VisionConfig, scope: ParamScope) -> QwenVisionEncoder:
    def build_block(scope: ParamScope) -> VisionBlock:
        sizes = config.width, config.mlp_ratio * config.width, config.width
        mlp = VisionMLP(scope / "mlp", ("fc1", "fc2"), sizes, config.hidden_act)
        return VisionBlock(scope, LayerNorm, mlp)

    blocks = [build_block(scope / "blocks" / index) for index in range(config.depth)]
    merger = build_merger(config, scope / "merger", LayerNorm)
    return QwenVisionEncoder(config, scope, blocks, merger)


def build_decoder(config: FlatOrNestedConfig, root: ParamScope) -> Decoder:
    # The aliases are the published names, from before transformers nested the two models.
    root.spec.weight_map.add_aliases(f"{TEXT_PREFIX}.", "model.")
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return qwen2.build(config.text_config, root, TEXT_PREFIX)


def build_merger(
    config: QwenVisionConfig, scope: ParamScope, norm_class: type[LayerNorm] | type[RMSNorm]
) -> PatchMerger:
    sizes = config.joined_width, config.joined_width, config.out_size
    mlp = VisionMLP(scope / "mlp", ("0", "2"), sizes, "gelu")
    return PatchMerger(norm_class(scope / "ln_q", config.width, NORM_EPS), mlp)

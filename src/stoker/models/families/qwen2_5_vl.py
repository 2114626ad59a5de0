"""Qwen2.5-VL: Qwen2-VL, with RMSNorm, SwiGLU and mostly windowed attention in its tower."""

from stoker.models.config import Count, EvenSize
from stoker.models.decoder import Decoder
from stoker.models.encoders.qwen_layers import VisionActivation, VisionBlock, VisionMLP
from stoker.models.encoders.qwen_vit import QwenVisionConfig, QwenVisionEncoder, tower_scope
from stoker.models.families import qwen2_vl
from stoker.models.layers.layernorm import RMSNorm
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class VisionConfig(QwenVisionConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen2_5_VLVisionConfig`."""

    intermediate_size: EvenSize = 3420
    hidden_act: VisionActivation = "silu"
    window_size: Count = 112  # In pixels.
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window_side:
            raise ValueError("window_size is below patch_size times spatial_merge_size")

    @property
    def window_side(self) -> int:
        """The side of a window, in tokens."""
        return self.window_size // (self.patch_size * self.spatial_merge_size)


class Config(qwen2_vl.FlatOrNestedConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen2_5_VLConfig`."""

    vision_config: VisionConfig | None = None


def build(config: Config, root: ParamScope) -> Decoder:
    decoder = qwen2_vl.build_decoder(config, root)
    scope = tower_scope(root, config.vision_config, decoder)
    if config.vision_config:
        decoder.mm_encoder = _build_tower(config.vision_config, scope)
    return decoder


def _build_tower(config: VisionConfig, scope: ParamScope) -> QwenVisionEncoder:
    def build_block(scope: ParamScope, index: int) -> VisionBlock:
        names = "gate_proj", "up_proj", "down_proj"
        sizes = config.width, config.intermediate_size, config.width
        mlp = VisionMLP(scope / "mlp", names, sizes, config.hidden_act)
        is_windowed = index not in config.fullatt_block_indexes
        return VisionBlock(scope, RMSNorm, mlp, is_windowed=is_windowed)

    blocks = [build_block(scope / "blocks" / index, index) for index in range(config.depth)]
    merger = qwen2_vl.build_merger(config, scope / "merger", RMSNorm)
    return QwenVisionEncoder(config, scope, blocks, merger, window_side=config.window_side)

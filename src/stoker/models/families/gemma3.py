"""Gemma 3 with pictures: SigLIP's patches are averaged in squares, normalised and projected."""

import math
from typing import Literal

from torch import Tensor

from stoker.models.config import BaseConfig, Count
from stoker.models.decoder import Decoder
from stoker.models.families import gemma3_text
from stoker.models.layers import RMSNorm
from stoker.models.vision import Vision, VisionConfig
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class TowerConfig(VisionConfig, kw_only=True):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class Config(BaseConfig, kw_only=True):
    text_config: gemma3_text.Config
    vision_config: TowerConfig | None = None
    mm_tokens_per_image: Count = 256
    tie_word_embeddings: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        side = math.isqrt(self.mm_tokens_per_image)
        if self.vision_config and (
            side**2 != self.mm_tokens_per_image or self.vision_config.grid % side
        ):
            raise ValueError(
                "mm_tokens_per_image is no square whose side divides image_size / patch_size"
            )


def build(config: Config, root: Scope) -> Decoder:
    # The aliases are the names that transformers uses in memory, which some tools save.
    weight_map = root.blueprint.weight_map
    weight_map.add_aliases("language_model.model.", "model.language_model.")
    weight_map.add_aliases("language_model.lm_head.", "lm_head.")
    weight_map.add_aliases(
        "vision_tower.vision_model.",
        "model.vision_tower.vision_model.",
        "model.vision_tower.",
        "vision_tower.",
    )
    weight_map.add_aliases("multi_modal_projector.", "model.multi_modal_projector.")
    config.text_config.tie_word_embeddings |= bool(config.tie_word_embeddings)
    decoder, sizes = (
        gemma3_text.build(config.text_config, root / "language_model"),
        config.vision_config,
    )
    if sizes is None:
        weight_map.ignore(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
        return decoder

    # SigLIP's pooling head, whose output Gemma does not use.
    weight_map.ignore(r"(model\.)?vision_tower\.(vision_model\.)?head\..*")
    scope, shape = root / "multi_modal_projector", (sizes.hidden_size, decoder.width)
    norm = RMSNorm(scope / "mm_soft_emb_norm", sizes.hidden_size, sizes.layer_norm_eps, offset=1)
    (matrix,) = scope.derived("mm_input_projection_weight", shape, [shape[::-1]], lambda w: [w.T])

    root.blueprint.uses_torch_kernels = True  # For the mean.

    def project(squares: Tensor) -> Tensor:
        return root.ops.linear(norm(squares.mean(1)), matrix.value)

    merged = sizes.grid // math.isqrt(config.mm_tokens_per_image)
    tower = root / "vision_tower" / "vision_model"
    decoder.vision = Vision(sizes, tower, project, merged=merged, whole=True)
    return decoder

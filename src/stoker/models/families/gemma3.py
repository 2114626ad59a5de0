"""Multimodal Gemma 3: SigLIP's patches are average-pooled, normalized and projected."""

import math
from typing import Literal

from torch import Tensor

from stoker.models.config import BaseConfig, Count
from stoker.models.decoder import Decoder
from stoker.models.encoders.siglip import SiglipConfig, SiglipEncoder
from stoker.models.families import gemma3_text
from stoker.models.layers.layernorm import RMSNorm
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class VisionConfig(SiglipConfig, kw_only=True):
    """Gemma 3's vision_config."""

    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Gemma3Config`."""

    text_config: gemma3_text.Config
    vision_config: VisionConfig | None = None
    mm_tokens_per_image: Count = 256
    tie_word_embeddings: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        side = math.isqrt(self.mm_tokens_per_image)
        if self.vision_config and (
            side**2 != self.mm_tokens_per_image or self.vision_config.patches_per_side % side
        ):
            raise ValueError(
                "mm_tokens_per_image is not a square whose side divides image_size / patch_size"
            )


def build(config: Config, root: ParamScope) -> Decoder:
    # The aliases are the names that transformers uses in memory, which some tools save.
    weight_map = root.spec.weight_map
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
    decoder = gemma3_text.build(config.text_config, root / "language_model")
    vision_config = config.vision_config
    if vision_config is None:
        weight_map.ignore(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
        return decoder

    # SigLIP's pooling head, whose output Gemma does not use.
    weight_map.ignore(r"(model\.)?vision_tower\.(vision_model\.)?head\..*")
    scope = root / "multi_modal_projector"
    vision_size, text_size = vision_config.hidden_size, config.text_config.hidden_size
    norm = RMSNorm(
        scope / "mm_soft_emb_norm", vision_size, vision_config.layer_norm_eps, weight_offset=1
    )
    (projection,) = scope.declare_derived(
        "mm_input_projection_weight",
        (vision_size, text_size),
        [(text_size, vision_size)],
        lambda stored: [stored.T],
    )
    root.spec.uses_torch_kernels = True  # The projector's mean runs in torch.

    def project(patches: Tensor) -> Tensor:
        return root.ops.linear(norm(patches.mean(1)), projection.value)

    decoder.mm_encoder = SiglipEncoder(
        vision_config,
        root / "vision_tower" / "vision_model",
        project,
        merge_size=vision_config.patches_per_side // math.isqrt(config.mm_tokens_per_image),
        bidirectional=True,
    )
    return decoder

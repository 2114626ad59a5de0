"""SmolVLM and Idefics3: Llama, with SigLIP's patches merged by pixel shuffle and projected."""

from stoker.models.config import BaseConfig, Count, EvenSize, SmallCount
from stoker.models.decoder import Decoder
from stoker.models.encoders.siglip import SiglipConfig, SiglipEncoder
from stoker.models.families import llama
from stoker.models.layers.linear import Linear
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class VisionConfig(SiglipConfig, kw_only=True):
    """Idefics3's vision_config."""

    hidden_size: EvenSize = 1152
    num_attention_heads: SmallCount = 16
    patch_size: SmallCount = 32


class TextConfig(llama.Config, kw_only=True):
    """Idefics3's text_config, which may omit any key that has Llama's default value."""

    vocab_size: Count = 32000
    hidden_size: EvenSize = 4096
    intermediate_size: EvenSize = 11008
    num_hidden_layers: SmallCount = 32
    num_attention_heads: Count = 32
    model_type: str = "llama"


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Idefics3Config`."""

    text_config: TextConfig
    vision_config: VisionConfig | None = None
    scale_factor: SmallCount = 2
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (name := self.text_config.model_type) != "llama":
            raise ValueError(f"the model_type of its text_config is {name}, and not llama")
        if self.vision_config and self.vision_config.patches_per_side % self.scale_factor:
            raise ValueError("scale_factor does not divide image_size / patch_size")


def build(config: Config, root: ParamScope) -> Decoder:
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    decoder = llama.build(config.text_config, root, "model.text_model")
    vision_config = config.vision_config
    if vision_config is None:
        root.spec.weight_map.ignore(r"model\.(vision_model|connector)\..*")
        return decoder
    projection = Linear(
        root / "model" / "connector" / "modality_projection",
        {"proj": config.text_config.hidden_size},
        vision_config.hidden_size * config.scale_factor**2,
        skip_quantization=True,
    )
    decoder.mm_encoder = SiglipEncoder(
        vision_config,
        root / "model" / "vision_model",
        lambda patches: projection(patches.flatten(1)),
        merge_size=config.scale_factor,
        bidirectional=False,
    )
    return decoder

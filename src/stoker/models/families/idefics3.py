"""SmolVLM and Idefics3: Llama, fed with squares of SigLIP's patches laid side by side."""

from stoker.models.config import BaseConfig, Count, Few, Width
from stoker.models.decoder import Decoder
from stoker.models.families import llama
from stoker.models.layers import Linear
from stoker.models.vision import Vision, VisionConfig
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class TowerConfig(VisionConfig, kw_only=True):
    hidden_size: Width = 1152
    num_attention_heads: Few = 16
    patch_size: Few = 32


class TextConfig(llama.Config, kw_only=True):
    """A nested config may omit whatever is Llama's default."""

    vocab_size: Count = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Few = 32
    num_attention_heads: Count = 32
    model_type: str = "llama"


class Config(BaseConfig, kw_only=True):
    text_config: TextConfig
    vision_config: TowerConfig | None = None
    scale_factor: Few = 2
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (name := self.text_config.model_type) != "llama":
            raise ValueError(f"the model_type of its text_config is {name}, and not llama")
        if self.vision_config and self.vision_config.grid % self.scale_factor:
            raise ValueError("scale_factor does not divide image_size / patch_size")


def build(config: Config, root: Scope) -> Decoder:
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    decoder, sizes = llama.build(config.text_config, root, "model.text_model"), config.vision_config
    if sizes is None:
        root.blueprint.weight_map.ignore(r"model\.(vision_model|connector)\..*")
        return decoder
    scope, merged = root / "model" / "connector" / "modality_projection", config.scale_factor
    project = Linear(scope, {"proj": decoder.width}, sizes.hidden_size * merged**2, precise=True)
    decoder.vision = Vision(
        sizes,
        root / "model" / "vision_model",
        lambda squares: project(squares.flatten(1)),
        merged=merged,
        whole=False,
    )
    return decoder

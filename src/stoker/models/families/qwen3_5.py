"""Multimodal Qwen3.5: its text model, and Qwen3-VL's tower without DeepStack."""

from stoker.models.config import BaseConfig
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_5_text, qwen3_vl
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3_5Config`."""

    text_config: qwen3_5_text.Config
    vision_config: qwen3_vl.TowerConfig | None = None
    tie_word_embeddings: bool = False


def build(config: Config, root: ParamScope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    decoder = qwen3_5_text.build(config.text_config, root, "model.language_model")
    qwen3_vl.add_tower(decoder, config.vision_config, root)
    return decoder

"""Multimodal Qwen3.5. Stoker runs only its text model."""

from stoker.models.config import BaseConfig
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_5_text
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3_5Config`."""

    text_config: qwen3_5_text.Config
    tie_word_embeddings: bool = False


def build(config: Config, root: ParamScope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return qwen3_5_text.build(config.text_config, root, "model.language_model")

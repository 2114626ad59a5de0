"""Qwen3.5 with pictures, of which Stoker runs the text model alone."""

from stoker.models.config import BaseConfig
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_5_text
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(BaseConfig, kw_only=True):
    text_config: qwen3_5_text.Config
    tie_word_embeddings: bool = False


def build(config: Config, root: Scope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return qwen3_5_text.build(config.text_config, root, "model.language_model")

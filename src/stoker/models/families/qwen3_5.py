"""Qwen3.5, as text alone: Qwen3-Next with the delta net's projections stored apart.

Without pictures, the three axes of its rope all hold the position, which is the plain rope.
"""

import msgspec

from stoker.models.config import Count, Width
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_next
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class TextConfig(qwen3_next.Config, kw_only=True):
    num_key_value_heads: Count | None = 4
    intermediate_size: Width = 12288  # A model with experts has no use for it, and omits it.


class Config(msgspec.Struct, kw_only=True):
    text_config: TextConfig
    tie_word_embeddings: bool = False


def build(config: Config, root: Scope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    root.blueprint.spare.append(r"model\.visual\..*")
    return qwen3_next.build(config.text_config, root, "model.language_model", grouped=False)

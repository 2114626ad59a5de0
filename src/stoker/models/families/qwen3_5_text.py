"""Qwen3.5's text model: Qwen3-Next with the delta net's projections stored apart, and no experts.

Without pictures, the three axes of its rope all hold the position, which is the plain rope.
"""

from typing import Literal

from stoker.models.config import Count, Width
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_next
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(qwen3_next.Config, kw_only=True):
    num_key_value_heads: Count | None = 4
    intermediate_size: Width = 12288
    num_experts: Literal[0] = 0


def build(config: qwen3_next.Config, root: Scope, body: str = "model") -> Decoder:
    # A model that was loaded from a checkpoint with pictures is saved under the names it had there.
    root.blueprint.weight_map.add_aliases(f"{body}.", "model.language_model.")
    root.blueprint.weight_map.ignore(r"model\.visual\..*")
    return qwen3_next.build(config, root, body, grouped=False)

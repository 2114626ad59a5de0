"""Qwen3.5's dense text model: Qwen3-Next with separate Gated DeltaNet projections.

For text, the three axes of its M-RoPE all hold the same position, which gives the plain RoPE.
"""

from typing import ClassVar, Literal

from stoker.models.config import Count, EvenSize
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_next
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class MRopeConfig(qwen3_next.Config, kw_only=True):
    """Qwen3-Next's keys, and M-RoPE."""

    default_mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)
    mrope_interleaved: ClassVar[bool] = True


class Config(MRopeConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3_5TextConfig`."""

    num_key_value_heads: Count | None = 4
    intermediate_size: EvenSize = 12288
    num_experts: Literal[0] = 0


def build(config: MRopeConfig, root: ParamScope, prefix: str = "model") -> Decoder:
    # A text model loaded from a multimodal checkpoint is saved under the names that it had there.
    root.spec.weight_map.add_aliases(f"{prefix}.", "model.language_model.")
    root.spec.weight_map.ignore(r"model\.visual\..*")
    return qwen3_next.build(config, root, prefix, interleaved=False)

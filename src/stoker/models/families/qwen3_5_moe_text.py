"""Qwen3.5's text model, with MoE in every layer."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.models.config import EvenSize, SmallCount
from stoker.models.families.qwen3_5_text import MRopeConfig, build

NUMERICS_VERSION = 1

__all__ = ["Config", "build"]


class Config(MRopeConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3_5MoeTextConfig`."""

    intermediate_size: EvenSize = 12288  # Unused, and absent from its config.json.
    num_experts: SmallCount = 256
    num_experts_per_tok: SmallCount = 8
    # Other values are refused, since transformers ignores these keys and vLLM obeys them.
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: Annotated[list[int], Meta(max_length=0)] | None = None

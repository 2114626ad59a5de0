"""Qwen3.5's text model, with experts in every layer."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.models.config import Few, Width
from stoker.models.families import qwen3_next
from stoker.models.families.qwen3_5_text import build

NUMERICS_VERSION = 1

__all__ = ["Config", "build"]


class Config(qwen3_next.Config, kw_only=True):
    intermediate_size: Width = 12288  # It has no use for it, and omits it.
    num_experts: Few = 256
    num_experts_per_tok: Few = 8
    # transformers computes these values whatever the config says, and vLLM does not.
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: Annotated[list[int], Meta(max_length=0)] | None = None

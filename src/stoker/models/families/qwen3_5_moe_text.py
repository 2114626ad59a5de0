"""Qwen3.5's text model, with experts in every layer."""

from typing import Literal

from stoker.models.config import Few, Width
from stoker.models.families import qwen3_next
from stoker.models.families.qwen3_5_text import build

NUMERICS_VERSION = 1

__all__ = ["Config", "build"]


class Config(qwen3_next.Config, kw_only=True):
    intermediate_size: Width = 12288  # It has no use for it, and omits it.
    num_experts: Few = 256
    num_experts_per_tok: Few = 8
    norm_topk_prob: Literal[True] = True  # transformers normalises whatever it says.

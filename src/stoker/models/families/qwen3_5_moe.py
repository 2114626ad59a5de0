"""Qwen3.5 with experts, which its config alone tells apart."""

from stoker.models.families.qwen3_5 import Config, build

NUMERICS_VERSION = 1

__all__ = ["Config", "build"]

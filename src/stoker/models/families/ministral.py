"""Ministral: transformers' name for a Mistral that has `layer_types`."""

from stoker.models.families.mistral import Config, build

NUMERICS_VERSION = 1

__all__ = ["Config", "build"]

"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""

from stoker.models.pooling.families.roberta import HEADS, PREFIX, Config, build, build_classifier

__all__ = ["HEADS", "PREFIX", "Config", "build", "build_classifier"]

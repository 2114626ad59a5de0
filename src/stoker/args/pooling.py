"""Parses the flags that choose and configure a pooling model, in vLLM's old and new spellings."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.args import arg_types, json_values
from stoker.args.base import ArgType, InvalidValue
from stoker.config import PoolerConfig
from stoker.errors import UsageError

# Older names of keys, and the current ones.
RENAMED_KEYS = {"softmax": "activation", "logit_bias": "logit_mean"}
_SEQUENCE_TYPES = ("CLS", "LAST", "MEAN")

# The --runner and the --convert that each --task stands for.
TASK = arg_types.choice(
    auto={},
    generate={"runner": "generate"},
    embed={"runner": "pooling", "convert": "embed"},
    classify={"runner": "pooling", "convert": "classify"},
    score={"runner": "pooling"},
    aliases={"embedding": {"runner": "pooling", "convert": "embed"}},
)


def _parse_pooler_config(text: str) -> dict[str, Any]:
    """Keep the keys that PoolerConfig has. json_keys.py has checked the others."""
    given = json_values.parse_object(text)
    settings = {
        RENAMED_KEYS.get(key, key): value for key, value in given.items() if value is not None
    }
    if settings.pop("tok_pooling_type", "ALL") != "ALL":
        raise InvalidValue("tok_pooling_type must be ALL.")
    if "pooling_type" in settings and "seq_pooling_type" in settings:
        raise InvalidValue("give pooling_type or seq_pooling_type, and not both.")
    if settings.get("pooling_type", "ALL") not in (*_SEQUENCE_TYPES, "ALL"):
        raise InvalidValue("pooling_type must be CLS, LAST, MEAN or ALL.")
    if settings.get("seq_pooling_type", "CLS") not in _SEQUENCE_TYPES:
        raise InvalidValue("seq_pooling_type must be CLS, LAST or MEAN.")
    settings = {key: settings[key] for key in settings if key in PoolerConfig.__struct_fields__}
    try:
        msgspec.convert(settings, PoolerConfig)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"{error}.") from None
    return settings


POOLER_CONFIG = ArgType("JSON", _parse_pooler_config, is_json=True)


def resolve_runner(model: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of ModelConfig, with --task turned into --runner and --convert."""
    settings = dict(model)
    for key, value in settings.pop("task", {}).items():
        if settings.get(key, "auto") not in ("auto", value):
            raise UsageError(f"--task contradicts --{key} {settings[key]}.", "Leave out --task.")
        settings[key] = value
    if settings.get("runner") == "generate" and settings.get("convert") in ("embed", "classify"):
        raise UsageError(
            f"--convert {settings['convert']} makes a pooling model, which cannot generate.",
            "Leave out --runner generate.",
        )
    return settings

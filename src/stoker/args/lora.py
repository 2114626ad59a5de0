"""Parses --lora-modules, and builds the LoraConfig from the LoRA flags."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.args import json_values
from stoker.args.base import ArgType, Flag, InvalidValue
from stoker.args.error_text import excerpt
from stoker.config import LoraModule
from stoker.errors import UsageError


class _ModuleKeys(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of an adapter that --lora-modules gives as JSON."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # It describes an adapter on experts, which is refused.


def _parse_modules(text: str) -> list[LoraModule]:
    """Parse `NAME=PATH`, a JSON object, or a JSON list of objects."""
    if not text.lstrip().startswith(("{", "[")):
        name, _, path = text.partition("=")
        given = [_ModuleKeys(name, path)]
    else:
        value = json_values.parse(text)
        json_values.check(value)
        items = value if isinstance(value, list) else [value]
        try:
            given = [msgspec.convert(item, _ModuleKeys) for item in items]
        except msgspec.ValidationError as error:
            raise InvalidValue(f"{error}.") from None
    if not all(each.name and each.path for each in given):
        raise InvalidValue('expected NAME=PATH, or JSON such as {"name": "sql", "path": "./sql"}.')
    return [LoraModule(each.name, each.path, each.base_model_name) for each in given]


MODULES = ArgType("NAME=PATH", _parse_modules, arity="many")


def resolve_lora(
    settings: dict[str, Any], values: Mapping[Flag, Any], notices: list[str]
) -> dict[str, Any] | None:
    """Return the fields of the LoraConfig, or None without --enable-lora."""
    if not settings.pop("is_enabled", False):
        notices += [
            f"{flag.name} is ignored without --enable-lora."
            for flag, value in values.items()
            if flag.config_path.startswith("lora.") and value
        ]
        return None
    modules = [module for parsed in settings.get("modules", ()) for module in parsed]
    for name, count in Counter(module.name for module in modules).items():
        if count > 1:
            raise UsageError(f"--lora-modules has {count} adapters named {excerpt(name)}.")
    return settings | {"modules": modules}

"""Turns the keyword arguments of `LLM` and `EngineArgs` into a Config, through the flag table."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from stoker.args import lora
from stoker.args.arg_types import COMMA_LIST
from stoker.args.base import Flag, InvalidValue
from stoker.args.error_text import did_you_mean, leading_name
from stoker.args.flags import CONFIG, FLAGS
from stoker.args.parser import ParsedArgv, RawArg
from stoker.args.resolve import resolve_parsed
from stoker.config import Config
from stoker.errors import UsageError


def _to_keyword(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")


KEYWORDS = {
    _to_keyword(name): flag for flag in FLAGS for name in flag.names if name.startswith("--")
}
# Flags of the API server. A program that calls `add_cli_args` may define these itself.
_API_SERVER_PREFIXES = (
    *("--chat-template", "--response-role", "--ssl-", "--h11-", "--grpc", "--fingerprint-"),
    *("--tokens-only", "--log-error-stack", "--lora-modules"),
)
ENGINE_FLAGS = [
    flag
    for flag in FLAGS
    if not (
        flag.config_path.startswith("http.")
        or flag.name.startswith(_API_SERVER_PREFIXES)
        or flag is CONFIG
    )
    or flag.name == "--served-model-name"
]


def resolve_keywords(
    values: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[Config, list[str]]:
    """Return the Config and the warnings to log about it. None leaves a default in place."""
    args = []
    for name, value in values.items():
        flag = look_up_keyword(name)
        # Programs routinely pass False for features that they do not use, so it draws no warning.
        is_unused = value is False and (flag.ignore_reason or flag.arg_type.arity != "switch")
        if value is not None and not is_unused:
            args.append(RawArg(flag, _to_values(name, flag, value)))
    resolved = resolve_parsed(ParsedArgv(None, args), environ, expect_model_flag=True)
    return resolved.config, resolved.notices


def look_up_keyword(name: str) -> Flag:
    """Return the flag that a keyword stands for. Raises UsageError if there is none."""
    if name not in KEYWORDS:
        raise UsageError(
            f"Unknown keyword {leading_name(name)}.{did_you_mean(name, KEYWORDS)}",
            "The keywords are the flags of `stoker serve`, with underscores.",
        )
    return KEYWORDS[name]


def as_keywords(message: str) -> str:
    """Rewrite the flags in a message as keywords: --max-model-len becomes max_model_len."""

    def replace_flag(match: re.Match[str]) -> str:
        return _to_keyword(match[0]) if _to_keyword(match[0]) in KEYWORDS else match[0]

    return re.sub(r"(?<![\w/-])--[a-z][a-z0-9-]*", replace_flag, message)


def add_engine_flags(parser: Any) -> None:
    """Add the engine's flags to an argparse parser or group. Each defaults to None."""
    for flag in ENGINE_FLAGS:
        options: dict[str, Any] = {
            "type": partial(_convert_number, flag),
            "metavar": flag.arg_type.metavar,
        }
        if flag.arg_type.arity == "switch":
            options = {"action": argparse.BooleanOptionalAction}
        elif flag.arg_type.arity != "one":
            options["nargs"] = "+" if flag.arg_type.arity == "many" else "?"
        is_listed = not flag.ignore_reason and not flag.is_refused
        parser.add_argument(
            *flag.names, help=flag.help if is_listed else argparse.SUPPRESS, **options
        )


def _convert_number(flag: Flag, text: str) -> object:
    """Convert a number for argparse, since programs compute with it, and leave the rest as text.

    Validation happens later, when the value is passed as a keyword.
    """
    try:
        value = flag.arg_type.parse(text)
    except InvalidValue:
        return text
    return value if type(value) in (int, float) and not flag.arg_type.is_json else text


def _to_values(name: str, flag: Flag, value: Any) -> tuple[str, ...]:
    """Return what would follow the keyword's flag on a command line."""
    if callable(value):
        raise UsageError(f"{name} cannot be a function or a class.", "Pass a plain value.")
    if flag.arg_type.is_json and not isinstance(value, str):
        return (_to_json(value),)
    if flag.arg_type is lora.MODULES and isinstance(value, list | tuple):
        return tuple(each if isinstance(each, str) else _to_json(each) for each in value)
    if not isinstance(value, list | tuple | set):
        return (_to_text(value),)
    if flag.arg_type.arity == "many" or (flag.is_refused and not value):
        return tuple(map(_to_text, value))
    if flag.arg_type is COMMA_LIST:
        return (",".join(map(_to_text, value)),)
    raise UsageError(f"{name} takes one value, not a list.")


def _to_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # A dtype is often given as a torch.dtype.
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else str(value)


def _to_json(value: object) -> str:
    return json.dumps(value, default=_to_jsonable)


def _to_jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else _to_text(value)

"""Reads `--config`: each YAML key becomes an occurrence of a flag, with its text as typed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker.args import lora
from stoker.args.arg_types import CHAT_TEMPLATE, COMMA_LIST, read_small_file
from stoker.args.base import Flag, InvalidValue
from stoker.args.error_text import excerpt
from stoker.args.flags import CONFIG
from stoker.args.json_keys import find_flag_in_line, find_flag_with_key, is_boolean_key
from stoker.args.numbers import SUFFIXED_NUMBER, expand_suffix
from stoker.args.parser import SERVE_PARSER, FlagMatch, RawArg, switch_values
from stoker.config import yaml_file
from stoker.config.validation import KeyPath, safe_key_name, walk
from stoker.config.yaml_file import Node, Scalar
from stoker.errors import UsageError


def read_config_file(name: str, notices: list[str]) -> list[RawArg]:
    """Return the flags in a YAML file, and append its warnings to `notices`."""
    try:
        if not name.lower().endswith((".yaml", ".yml")):
            raise InvalidValue("expected a .yaml or .yml file.")
        data = read_small_file(name)
    except InvalidValue as error:
        raise UsageError(f"{CONFIG.name} {excerpt(name)}: {error}") from None
    root = yaml_file.load(data, name)
    if not root:
        # A failed export leaves an empty file, and serving with it would drop the API key.
        raise UsageError(f"{name} holds no settings.", "Fill it, or leave --config out.")
    if not isinstance(root, dict):
        location = root.location if isinstance(root, Scalar) else f"{name}: "
        raise UsageError(f"{location}expected lines such as `max-model-len: 8192`.")
    return list(_to_raw_args(root, notices))


def _to_raw_args(root: dict[Scalar, Node], notices: list[str]) -> Iterator[RawArg]:
    first_lines: dict[tuple[Flag, str | None], int] = {}
    for key, value in root.items():
        match = _find_flag(key)
        flag = match.flag
        if (flag, match.dotted_key) in first_lines and not key.endswith("+"):
            raise yaml_file.repeated_key(key, first_lines[flag, match.dotted_key])
        first_lines[flag, match.dotted_key] = key.line
        dotted = tuple(match.dotted_key.removesuffix("+").split(".")) if match.dotted_key else ()
        try:
            for path, leaf in walk(value, dotted):
                if isinstance(leaf, Scalar):
                    _check_scalar(flag, path, leaf)
                    if path and flag.arg_type.is_json and leaf.is_plain and not leaf:
                        notices.append(
                            f"{leaf.location}{safe_key_name(str(path[-1]))} has no value."
                        )
            values = _to_values(match, value)
        except InvalidValue as error:
            raise UsageError(f"{key.location}{flag.name}: {error}") from None
        is_explicit_null = isinstance(value, Scalar) and value and value.is_null
        if not values and not is_explicit_null:
            notices.append(f"{key.location}{flag.name} has no value, and is left unset.")
        locations = {dotted: key.location, **dict(yaml_file.key_locations(value, dotted))}
        yield RawArg(flag, values, match.dotted_key, key.location, locations)


def _find_flag(key: Scalar) -> FlagMatch:
    name, dot, dotted = key.removeprefix("--").partition(".")
    try:
        return SERVE_PARSER.find(f"--{name}", dotted if dot else None)
    except UsageError as error:
        if owner := find_flag_with_key(name):
            raise UsageError(
                f"{key.location}{safe_key_name(name)} is not a flag, but a key of {owner}.",
                f"Indent it under `{owner.removeprefix('--')}:`.",
            ) from None
        raise UsageError(f"{key.location}{error}") from None


def _check_scalar(flag: Flag, path: KeyPath, scalar: Scalar) -> None:
    """Refuse a scalar that YAML may read differently from what its author meant."""
    arg_type = flag.arg_type
    key = str(path[-1]) if path else flag.name
    for offset, line in enumerate(scalar.splitlines()):
        if nested_flag := find_flag_in_line(line):
            number = min(scalar.line + 1 + offset, scalar.last_line)
            raise InvalidValue(
                f"the flag {nested_flag} on line {number} is part of this text. "
                "Move it to the start of its line."
            )
    if flag.ignore_reason:
        return
    is_long_text = arg_type.is_json or arg_type is CHAT_TEMPLATE
    if scalar.is_plain and scalar.last_line > scalar.line and not is_long_text:
        raise InvalidValue(f"the value runs on to line {scalar.last_line}. Check the indentation.")
    if arg_type.is_json or arg_type.is_numeric:
        scalar.check_number()
    if arg_type.is_json:
        # The other mappings have types, which tell a boolean from text.
        could_be_text = (
            flag.config_path == "chat.default_chat_template_kwargs" and not is_boolean_key(key)
        )
    else:
        could_be_text = arg_type.is_secret or arg_type.arity == "one"
    if scalar.is_yes_or_no and could_be_text:
        raise UsageError(
            f"{scalar.location}{safe_key_name(key)}: YAML reads yes, no, on and off as booleans.",
            "Write true or false, or put quotes around text.",
        )


def _to_values(match: FlagMatch, node: Node) -> tuple[str, ...]:
    """Return what would follow the flag on a command line. An empty tuple leaves it unset."""
    arg_type = match.flag.arg_type
    if match.flag is CONFIG:
        raise InvalidValue("one config file cannot name another.")
    items = node if isinstance(node, list) else [node]
    if match.dotted_key is not None and match.dotted_key.endswith("+"):
        return (",".join(map(_scalar_text, items)),)
    if match.dotted_key is not None or (arg_type.is_json and not isinstance(node, Scalar)):
        return (json.dumps(yaml_file.to_json(node, _json_value)),)
    boolean = node.boolean if isinstance(node, Scalar) and not node.is_yes_or_no else None
    is_null = isinstance(node, Scalar) and node.is_null
    if is_null or not items or (boolean is False and arg_type.arity != "switch"):
        # A flag that cannot be unset gets an empty string, which its parser rejects.
        return () if arg_type.unset_values or arg_type.arity == "switch" else ("",)
    if arg_type.arity == "switch":
        return switch_values(match, _scalar_text(node))
    if boolean and arg_type.arity != "optional":
        raise InvalidValue("expected a value, not true.")
    if arg_type is lora.MODULES:
        return tuple(map(_text_or_json, items))
    if arg_type.arity == "many":
        return tuple(map(_scalar_text, items))
    if arg_type is COMMA_LIST:
        return (",".join(map(_scalar_text, items)),)
    return (_scalar_text(node),)


def _json_value(scalar: Scalar) -> Any:
    if scalar.is_plain and re.fullmatch(SUFFIXED_NUMBER, scalar):
        return expand_suffix(scalar)
    return scalar.value()


def _text_or_json(node: Node) -> str:
    if isinstance(node, Scalar):
        return _scalar_text(node)
    return json.dumps(yaml_file.to_json(node, _json_value))


def _scalar_text(node: Node) -> str:
    """Return a scalar's text, and refuse a list or a mapping."""
    if isinstance(node, Scalar):
        return "" if node.is_null else str(node)
    if isinstance(node, dict) and (key := next(iter(node), None)) and find_flag_in_line(f"{key}:"):
        raise InvalidValue(
            f"{safe_key_name(key)} on line {key.line} is a flag. Move it to the line's start."
        )
    raise InvalidValue("expected one value. Put quotes around one that starts with { or [.")

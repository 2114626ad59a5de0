"""Reading `--config`: each key becomes a mention of a flag, with the text that was typed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker import yaml_file
from stoker.cli.flags import CONFIG
from stoker.cli.json_keys import flag_owning, is_boolean_key, swallowed_flag
from stoker.cli.kinds import CHAT_TEMPLATE, COMMA_LIST, read_bytes
from stoker.cli.numbers import SUFFIXED, expand_suffix
from stoker.cli.rows import BadValue, Flag
from stoker.cli.spelling import Given, Spelling, look_up, switch_words
from stoker.cli.wording import excerpt
from stoker.errors import UsageError
from stoker.setting_checks import KeyPath, key_name, walk
from stoker.yaml_file import Node, Scalar


def read_config_file(name: str, notices: list[str]) -> list[Given]:
    try:
        if not name.lower().endswith((".yaml", ".yml")):
            raise BadValue("expected a .yaml or .yml file.")
        data = read_bytes(name)
    except BadValue as error:
        raise UsageError(f"{CONFIG.name} {excerpt(name)}: {error}") from None
    root = yaml_file.load(data, name)
    if not root:
        # A failed export leaves such a file, and the API key would be lost with the rest.
        raise UsageError(f"{name} holds no settings.", "Fill it, or leave --config out.")
    if not isinstance(root, dict):
        place = root.place if isinstance(root, Scalar) else f"{name}: "
        raise UsageError(f"{place}expected lines such as `max-model-len: 8192`.")
    return list(_mentions(root, notices))


def _mentions(root: dict[Scalar, Node], notices: list[str]) -> Iterator[Given]:
    lines: dict[tuple[Flag, str | None], int] = {}
    for key, value in root.items():
        spelling = _look_up(key)
        flag = spelling.flag
        if (flag, spelling.key) in lines and not key.endswith("+"):
            raise yaml_file.repeated_key(key, lines[flag, spelling.key])
        lines[flag, spelling.key] = key.line
        dotted = tuple(spelling.key.removesuffix("+").split(".")) if spelling.key else ()
        try:
            for path, leaf in walk(value, dotted):
                if isinstance(leaf, Scalar):
                    _check_scalar(flag, path, leaf)
                    if path and flag.kind.json and leaf.plain and not leaf:
                        notices.append(f"{leaf.place}{key_name(str(path[-1]))} has no value.")
            words = _words(spelling, value)
        except BadValue as error:
            raise UsageError(f"{key.place}{flag.name}: {error}") from None
        says_null = isinstance(value, Scalar) and value and value.is_null
        if not words and not says_null:
            notices.append(f"{key.place}{flag.name} has no value, and is left unset.")
        places = {dotted: key.place, **dict(yaml_file.places(value, dotted))}
        yield Given(flag, words, spelling.key, key.place, places)


def _look_up(key: Scalar) -> Spelling:
    name, dot, dotted = key.removeprefix("--").partition(".")
    try:
        return look_up(f"--{name}", dotted if dot else None)
    except UsageError as error:
        if owner := flag_owning(name):
            raise UsageError(
                f"{key.place}{key_name(name)} is not a flag, but a key of {owner}.",
                f"Indent it under `{owner.removeprefix('--')}:`.",
            ) from None
        raise UsageError(f"{key.place}{error}") from None


def _check_scalar(flag: Flag, path: KeyPath, scalar: Scalar) -> None:
    """Refuses what YAML reads otherwise than its writer may have meant."""
    kind, key = flag.kind, str(path[-1]) if path else flag.name
    for offset, line in enumerate(scalar.splitlines()):
        if swallowed := swallowed_flag(line):
            number = min(scalar.line + 1 + offset, scalar.last_line)
            raise BadValue(
                f"the flag {swallowed} on line {number} is part of this text. "
                "Move it to the start of its line."
            )
    if flag.notice:
        return
    is_long_text = kind.json or kind is CHAT_TEMPLATE
    if scalar.plain and scalar.last_line > scalar.line and not is_long_text:
        raise BadValue(f"the value runs on to line {scalar.last_line}. Check the indentation.")
    if kind.json or kind.numeric:
        scalar.check_number()
    if kind.json:
        # The other mappings have types, which tell a boolean from text.
        could_be_text = flag.sets == "chat.template_kwargs" and not is_boolean_key(key)
    else:
        could_be_text = kind.secret or kind.takes == "one"
    if scalar.is_yes_or_no and could_be_text:
        raise UsageError(
            f"{scalar.place}{key_name(key)}: YAML reads yes, no, on and off as booleans.",
            "Write true or false, or put quotes around text.",
        )


def _words(spelling: Spelling, node: Node) -> tuple[str, ...]:
    """What would have followed the flag on a command line. No words leave it unset."""
    kind = spelling.flag.kind
    if spelling.flag is CONFIG:
        raise BadValue("one config file cannot name another.")
    items = node if isinstance(node, list) else [node]
    if spelling.key is not None and spelling.key.endswith("+"):
        return (",".join(map(_text, items)),)
    if spelling.key is not None or (kind.json and not isinstance(node, Scalar)):
        return (json.dumps(yaml_file.to_json(node, _json_value)),)
    truth = node.truth if isinstance(node, Scalar) and not node.is_yes_or_no else None
    is_null = isinstance(node, Scalar) and node.is_null
    if is_null or not items or (truth is False and kind.takes != "switch"):
        # A flag with no unset form is given the empty text, for its reader to reject.
        return () if kind.unset or kind.takes == "switch" else ("",)
    if kind.takes == "switch":
        return switch_words(spelling, _text(node))
    if truth and kind.takes != "optional":
        raise BadValue("expected a value, not true.")
    if kind.takes == "many":
        return tuple(map(_text, items))
    if kind is COMMA_LIST:
        return (",".join(map(_text, items)),)
    return (_text(node),)


def _json_value(scalar: Scalar) -> Any:
    if scalar.plain and re.fullmatch(SUFFIXED, scalar):
        return expand_suffix(scalar)
    return scalar.value()


def _text(node: Node) -> str:
    if isinstance(node, Scalar):
        return "" if node.is_null else str(node)
    if isinstance(node, dict) and (key := next(iter(node), None)) and swallowed_flag(f"{key}:"):
        raise BadValue(
            f"{key_name(key)} on line {key.line} is a flag. Move it to the line's start."
        )
    raise BadValue("expected one value. Put quotes around one that starts with { or [.")

"""Reading JSON flags, whole or as dotted keys."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from stoker.cli.numbers import LARGEST, SUFFIXED, expand_suffix
from stoker.cli.rows import BadValue
from stoker.setting_checks import key_name

MAX_DEPTH = 32
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep."
# Strings are matched first, so that "32k" inside one stays as it is.
_STRING_OR_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"?|(?<![\w.])({SUFFIXED})\b')


class _RepeatedKey(BadValue):
    pass


def parse(text: str, *, unique_keys: bool = True) -> Any:
    expanded = _STRING_OR_SUFFIXED.sub(
        lambda match: str(expand_suffix(match[1])) if match[1] else match[0], text
    )
    try:
        return json.loads(expanded, object_pairs_hook=without_repeats if unique_keys else dict)
    except json.JSONDecodeError as error:
        raise BadValue(
            f"not valid JSON ({error.msg}: character {error.pos + 1}). Put double quotes around "
            "keys and strings, and in a shell, single quotes around the whole."
        ) from None
    except (ValueError, RecursionError):
        raise BadValue("the JSON is too large to read.") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise _RepeatedKey(f"the key {key_name(key)} is given more than once. Keep one.")
        value[key] = item
    return value


def read_object(text: str) -> dict[str, Any]:
    value = parse(text)
    if not isinstance(value, dict):
        raise BadValue('expected a JSON object, such as {"key": 1}.')
    check(value)
    return value


def read_strings(text: str) -> tuple[str, ...]:
    value = parse(text) if text.lstrip().startswith("[") else None
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise BadValue('expected a JSON list of strings, such as ["*"].')
    check(value)
    return tuple(value)


def check(value: Any, depth: int = 0) -> None:
    """Python's reader lets through what cannot be computed with, or sent to another process."""
    if depth > MAX_DEPTH:
        raise BadValue(_TOO_DEEP)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            check(item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise BadValue("NaN and infinity are not allowed.")
    elif isinstance(value, int) and abs(value) > LARGEST:
        raise BadValue("an integer does not fit in 64 bits.")
    elif isinstance(value, str):
        check_unicode(value)


def check_unicode(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise BadValue("not valid UTF-8.")


def assemble(parts: Iterable[tuple[str, str]]) -> str:
    """The JSON text that dotted keys and their values spell. A key ending in + extends a list."""
    whole: dict[str, Any] = {}
    extended: set[str] = set()  # Keys under which others have been set.
    for key, text in parts:
        *parents, last = names = key.removesuffix("+").split(".")
        if not all(names):
            raise BadValue("a dotted key has an empty part.")
        if len(names) > MAX_DEPTH:
            raise BadValue(_TOO_DEEP)
        node = whole
        for depth, parent in enumerate(parents, 1):
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise _overlap(parent)
            extended.add(".".join(parents[:depth]))
        if ".".join(names) in extended:
            raise _overlap(last)
        if key.endswith("+"):
            earlier = node.get(last, [])
            earlier = earlier if isinstance(earlier, list) else [earlier]
            node[last] = [*earlier, *map(_json_or_text, text.split(","))]
        else:
            node[last] = _json_or_text(text)
    return json.dumps(whole)


def _overlap(key: str) -> BadValue:
    return BadValue(f"{key_name(key)} is given both whole and key by key. Keep one form.")


def _json_or_text(text: str) -> Any:
    try:
        value = parse(text)
    except _RepeatedKey:
        raise
    except BadValue:
        # As text, Python's False would count as true.
        return {"True": True, "False": False, "None": None}.get(text, text)
    check(value)
    return value

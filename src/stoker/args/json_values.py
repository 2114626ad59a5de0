"""Parses the value of a JSON flag, given whole or as dotted keys."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from stoker.args.base import InvalidValue
from stoker.args.numbers import MAX_INT64, SUFFIXED_NUMBER, expand_suffix
from stoker.config.validation import safe_key_name

MAX_DEPTH = 32
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep."
# Strings are matched first, so that "32k" inside one stays as it is.
_STRING_OR_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"?|(?<![\w.])({SUFFIXED_NUMBER})\b')


class _RepeatedKey(InvalidValue):
    """A JSON object has the same key twice."""


def parse(text: str, *, unique_keys: bool = True) -> Any:
    """Parse JSON in which integers may have suffixes, as in `{"window": 32k}`."""
    expanded = _STRING_OR_SUFFIXED.sub(
        lambda match: str(expand_suffix(match[1])) if match[1] else match[0], text
    )
    try:
        return json.loads(expanded, object_pairs_hook=to_unique_dict if unique_keys else dict)
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"not valid JSON ({error.msg}: character {error.pos + 1}). Put double quotes around "
            "keys and strings, and in a shell, single quotes around the whole."
        ) from None
    except (ValueError, RecursionError):
        raise InvalidValue("the JSON is too large to read.") from None


def to_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of key-value pairs, and refuse a key that is given twice."""
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise _RepeatedKey(f"the key {safe_key_name(key)} is given more than once. Keep one.")
        value[key] = item
    return value


def parse_object(text: str) -> dict[str, Any]:
    value = parse(text)
    if not isinstance(value, dict):
        raise InvalidValue('expected a JSON object, such as {"key": 1}.')
    check(value)
    return value


def parse_strings(text: str) -> tuple[str, ...]:
    value = parse(text) if text.lstrip().startswith("[") else None
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise InvalidValue('expected a JSON list of strings, such as ["*"].')
    check(value)
    return tuple(value)


def check(value: Any, depth: int = 0) -> None:
    """Refuse what `json.loads` accepts but cannot be computed with or sent to another process."""
    if depth > MAX_DEPTH:
        raise InvalidValue(_TOO_DEEP)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            check(item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidValue("NaN and infinity are not allowed.")
    elif isinstance(value, int) and abs(value) > MAX_INT64:
        raise InvalidValue("an integer does not fit in 64 bits.")
    elif isinstance(value, str):
        check_unicode(value)


def check_unicode(text: str) -> None:
    """Refuse lone surrogates, which stand for bytes that were not UTF-8."""
    if re.search("[\ud800-\udfff]", text):
        raise InvalidValue("not valid UTF-8.")


def join_dotted_keys(parts: Iterable[tuple[str, str]]) -> str:
    """Return the JSON text that dotted keys and their values form. A key ending in + appends."""
    root: dict[str, Any] = {}
    extended: set[str] = set()  # Keys under which others have been set.
    for key, text in parts:
        *parents, last = names = key.removesuffix("+").split(".")
        if not all(names):
            raise InvalidValue("a dotted key has an empty part.")
        if len(names) > MAX_DEPTH:
            raise InvalidValue(_TOO_DEEP)
        node = root
        for depth, parent in enumerate(parents, 1):
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise _overlap_error(parent)
            extended.add(".".join(parents[:depth]))
        if ".".join(names) in extended:
            raise _overlap_error(last)
        if key.endswith("+"):
            earlier = node.get(last, [])
            earlier = earlier if isinstance(earlier, list) else [earlier]
            node[last] = [*earlier, *map(_parse_dotted_value, text.split(","))]
        else:
            node[last] = _parse_dotted_value(text)
    return json.dumps(root)


def _overlap_error(key: str) -> InvalidValue:
    return InvalidValue(f"{safe_key_name(key)} is given both whole and key by key. Keep one form.")


def _parse_dotted_value(text: str) -> Any:
    """Parse the value of a dotted key: JSON if it is valid, and otherwise plain text."""
    try:
        value = parse(text)
    except _RepeatedKey:
        raise
    except InvalidValue:
        # As text, Python's False would count as true.
        return {"True": True, "False": False, "None": None}.get(text, text)
    check(value)
    return value

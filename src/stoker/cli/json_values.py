"""Reading JSON flags, whole or as dotted keys."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from stoker.cli.numbers import LARGEST, SUFFIXED, expand_suffix
from stoker.cli.rows import BadValue

MAX_DEPTH = 32
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep."
# Strings are matched first, so that "32k" inside one stays as it is.
_STRING_OR_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"?|(?<![\w.])({SUFFIXED})\b')


def parse(text: str) -> Any:
    expanded = _STRING_OR_SUFFIXED.sub(
        lambda match: str(expand_suffix(match[1])) if match[1] else match[0], text
    )
    try:
        return json.loads(expanded)
    except json.JSONDecodeError as error:
        raise BadValue(
            f"not valid JSON ({error.msg}: character {error.pos + 1}). Put double quotes around "
            "keys and strings, and in a shell, single quotes around the whole."
        ) from None
    except (ValueError, RecursionError):
        raise BadValue("the JSON is too large to read.") from None


def read_object(text: str) -> dict[str, Any]:
    value = parse(text)
    if not isinstance(value, dict):
        raise BadValue('expected a JSON object, such as {"key": 1}.')
    _check(value)
    return value


def read_strings(text: str) -> tuple[str, ...]:
    value = parse(text) if text.lstrip().startswith("[") else None
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise BadValue('expected a JSON list of strings, such as ["*"].')
    _check(value)
    return tuple(value)


def _check(value: Any, depth: int = 0) -> None:
    """Python's reader lets through what cannot be computed with, or sent to another process."""
    if depth > MAX_DEPTH:
        raise BadValue(_TOO_DEEP)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check(item, depth + 1)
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
    for key, text in parts:
        *parents, last = names = key.removesuffix("+").split(".")
        if not all(names):
            raise BadValue("a dotted key has an empty part.")
        if len(names) > MAX_DEPTH:
            raise BadValue(_TOO_DEEP)
        node = whole
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        if key.endswith("+"):
            earlier = node[last] if isinstance(node.get(last), list) else []
            node[last] = [*earlier, *map(_json_or_text, text.split(","))]
        else:
            node[last] = _json_or_text(text)
    return json.dumps(whole)


def _json_or_text(text: str) -> Any:
    try:
        value = parse(text)
    except BadValue:
        # As text, Python's False would count as true.
        return {"True": True, "False": False, "None": None}.get(text, text)
    _check(value)
    return value

"""Derives the markers of arguments that are written as key-value pairs."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from stoker.text.derive.probes import NoFormat, common_prefix, common_suffix, quote
from stoker.text.tool_parsers.call_format import CallFormat, NameAndPairs, ValueMarkers

KEY, VALUE = "probekey", "probevalue"
_OTHER_KEY = "probelater"  # It sorts after KEY, since some templates sort the arguments.
# Templates that escape strings do so for one of these characters.
_AWKWARD_STRING = f"{VALUE} \"'\\\n<&> {VALUE}"
# A value of each other type, and a pattern for its text in any spelling.
_TYPED_VALUES: dict[str, tuple[object, str]] = {
    "integer": (48213, r"48213"),
    "number": (48213.125, r"48213\.125"),
    "boolean": (False, r"(?i)false"),
    "null": (None, r"null|None"),
    "array": ([48213], r"\[\s*48213\s*\]"),
    "object": ({"probeinner": 48213}, r"\{[^{}]{0,16}probeinner[^{}]{0,16}48213\s*\}"),
}

# Renders one call with these arguments, from after its name through the end of all calls.
RenderArguments = Callable[[dict[str, Any]], str]


def derive_pairs(frame: CallFormat, render: RenderArguments) -> CallFormat:
    """Complete a format whose `call_end` still begins with the end of a string value."""
    text = render({KEY: VALUE, _OTHER_KEY: VALUE})
    found = re.match(f"(.*?){KEY}(.*?){VALUE}(.*?){_OTHER_KEY}", text, re.DOTALL)
    if not found:
        raise NoFormat(f"the chat template writes two arguments as {quote(text)}")
    before_key, string_start, between = (part.replace(KEY, "{key}") for part in found.groups())
    closing = frame.call_end.replace(KEY, "{key}")
    key_start = common_suffix(before_key, between)
    between = between.removesuffix(key_start)
    string_end = common_prefix(between, closing)
    call_end = closing.removeprefix(string_end)

    def find_markers(value: object, pattern: str) -> tuple[str, str] | None:
        """The text between the key and a value, and between that value and the call's end."""
        with suppress(NoFormat):
            rest = render({KEY: value}).partition(KEY)[2].replace(KEY, "{key}")
            if rest.endswith(call_end + frame.section_end):
                rest = rest.removesuffix(call_end + frame.section_end)
                if matches := list(re.finditer(pattern, rest)):
                    return rest[: matches[-1].start()], rest[matches[-1].end() :]
        return None

    awkward = find_markers(_AWKWARD_STRING, re.escape(_AWKWARD_STRING))
    strings = [(string_start, string_end), *filter(None, [awkward])]
    if awkward is None:  # The quotes are part of an escaped string.
        if string_start[-1:] not in ('"', "'") or string_end[:1] != string_start[-1]:
            raise NoFormat("the chat template escapes strings in a way that Stoker cannot read")
        strings = [(string_start[:-1], string_end[1:])]
    types_by_markers = {markers: {"string"} for markers in strings}
    for type_name, (value, pattern) in _TYPED_VALUES.items():
        if markers := find_markers(value, pattern):
            types_by_markers.setdefault(markers, set()).add(type_name)

    body = NameAndPairs(
        name_end=before_key.removesuffix(key_start),
        key_start=key_start,
        values=tuple(
            ValueMarkers(start, end, frozenset(types))
            for (start, end), types in types_by_markers.items()
        ),
        separator=between.removeprefix(string_end),
        has_raw_strings=awkward is not None,
        nested_quotes=_find_nested_quotes(render),
    )
    return msgspec.structs.replace(frame, body=body, call_end=call_end)


def _find_nested_quotes(render: RenderArguments) -> tuple[str, str] | None:
    """The tags around a string in an array, or None if it has ordinary quotes."""
    found = re.search(rf"\[\s*([^\s\[]+){VALUE}([^\s\]]+)\s*\]", render({KEY: [VALUE]}))
    return (found[1], found[2]) if found and found[1] not in ('"', "'", '\\"') else None

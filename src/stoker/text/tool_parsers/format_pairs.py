"""The tool parser for a `CallFormat` whose arguments are key-value pairs.

A raw string may contain any text, its closing marker included. So that marker ends a value only if
another argument or the end of the call follows it.
"""

import json
import re
from typing import ClassVar, Literal

from stoker.text.markers import (
    Lead,
    fill_slots,
    first_characters,
    first_tag,
    has_letters,
    leading_space,
    peek_marker,
    read_marker,
    trailing_space,
)
from stoker.text.scanner import Parsing, Sink
from stoker.text.tool_parsers.call_format import ALL_TYPES, NameAndPairs, ValueMarkers
from stoker.text.tool_parsers.format_base import FormatToolParser, build_marker
from stoker.text.tool_parsers.key_value import (
    KeyValueToolParser,
    build_arguments_grammar,
    build_key_grammar,
    build_unquoted_value,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.literals import read_literal
from stoker.text.tool_parsers.schemas import ANY_STRING, enum_values
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, literal_to_json, to_json

Following = Literal["key", "end", "broken"]  # What follows a value.


class NameAndPairsParser(FormatToolParser, KeyValueToolParser):
    """Parses calls that are each a `NameAndPairs`.

    Methods that return `Following | None` return None when the value continues.
    """

    body: ClassVar[NameAndPairs]
    # The markers from the start of a key to its value. One that extends another comes before it.
    _headers: ClassVar[dict[str, ValueMarkers]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        values = sorted(cls.body.values, key=lambda value: len(value.start.strip()), reverse=True)
        cls._headers = {cls.body.key_start + "{key}" + value.start: value for value in values}

    def parse_call(self) -> Parsing[bool]:
        form = self.call_format
        with_arguments = [self.body.name_end + header for header in self._headers]
        without = [self.body.name_end + call_end for call_end in form.call_ends]
        without += filter(None, [form.no_arguments])
        name, ending = yield from self.read_name(with_arguments + without)
        if not name:
            return False
        self.start_call(name)
        if ending in without:
            self.end_call("}")
            return (yield from read_marker(self.scanner, ending))
        self._keys: set[str] = set()
        following = yield from self._parse_argument(self.body.name_end)
        while following == "key":
            following = yield from self._parse_argument(self.body.separator)
        if following == "end":
            self.end_call("}")
            yield from self.read_call_end()
        return following == "end"

    def _parse_argument(self, before: str) -> Parsing[Following]:
        """Parse and emit the argument that comes after this marker, and return what follows it."""
        for header in self._headers:
            if found := (yield from peek_marker(self.scanner, before + header, allow_cut=True)):
                break
        if not found or found.partial:
            return "broken"
        yield from self.scanner.read_tag(found[0])
        key = found.captures("key")[0].strip()
        if key in self._keys:
            return "broken"
        self._keys.add(key)
        self.emit_key(key)
        markers = self._headers[header]
        types = self.tool.types.get(key, set()) - {ANY_STRING}
        may_be_raw = self.body.has_raw_strings and "string" in markers.types
        if not may_be_raw and (not markers.end.strip() or "string" in markers.types):
            return (yield from self._parse_literal(markers, types))

        if self.body.trims_strings:
            yield from self.scanner.read_space()
        else:
            yield from self.scanner.read_tag(trailing_space(markers.start))
        is_marked_string = markers.types == {"string"} and ("string" in types or not types)
        may_be_quoted = self.body.may_quote_strings(markers)
        if may_be_raw and not may_be_quoted and (is_marked_string or types == {"string"}):
            self.emit_arguments('"')
            following = yield from self._stream_raw(
                key, markers.end, lambda text: self.emit_arguments(to_json(text)[1:-1])
            )
            self.emit_arguments("" if following == "broken" else '"')
            return following
        pieces: list[str] = []
        following = yield from self._stream_raw(key, markers.end, pieces.append)
        if following != "broken":
            text = "".join(pieces)
            is_literal = not may_be_raw or (may_be_quoted and text.startswith(('"', "'")))
            self.emit_arguments(literal_to_json(text, set() if is_literal else types))
        return following

    def _parse_literal(self, markers: ValueMarkers, types: set[str]) -> Parsing[Following]:
        """Parse and emit a value that ends by its own brackets or quotes."""
        source = yield from read_literal(self.scanner, self.body.nested_quotes)
        if source is None:
            return "broken"
        value = literal_to_json(source, set())
        if value == to_json(source) and source[0] in "\"'[{(":
            return "broken"
        if value.startswith('"') and types and "string" not in types:
            value = literal_to_json(json.loads(value), types)
        self.emit_arguments(value)
        if markers.end.strip() and not (yield from read_marker(self.scanner, markers.end)):
            return "broken"
        for header in self._headers:
            if (yield from peek_marker(self.scanner, self.body.separator + header)):
                return "key"
        for call_end in self.call_format.call_ends:
            if (yield from peek_marker(self.scanner, first_tag(call_end))):
                return "end"
        return "broken"

    def _stream_raw(self, key: str, end: str, sink: Sink) -> Parsing[Following]:
        """Stream a raw value, read the marker that ends it, and return what follows."""
        body = self.body
        after = (body.separator + body.key_start, *self.call_format.call_ends)
        if end.strip():
            # A model may drop the closing marker, but only tags can then show where the value ends.
            characters = first_characters([end, *filter(has_letters, after)])
        else:
            characters = first_characters([end + marker for marker in after])
        if body.trims_strings:
            characters = tuple(sorted({*characters, " ", "\t", "\r", "\n"}))
        while character := (yield from self.scanner.stream_before(characters, sink)):
            if following := (yield from self._read_value_end(key, end)):
                return following
            sink((yield from self.scanner.read_tag(character)))
        needs_marker = (end + self.call_format.call_end).strip()
        return "broken" if needs_marker or self.is_truncated else "end"

    def _read_value_end(self, key: str, end: str) -> Parsing[Following | None]:
        """If the value ends here, read its closing marker and return what follows."""
        trims = self.body.trims_strings
        lead: Lead = "any" if trims else "optional"
        if end.strip() and (found := (yield from peek_marker(self.scanner, end, lead))):
            if found.groupdict().get("key", key) != key:
                return None
            following = yield from self._classify_following(end, lead)
            if following:
                yield from self.scanner.read_tag(found[0])
            return following
        blank = "" if end.strip() else end
        if not end.strip() or has_letters(self.body.key_start):
            key_lead: Lead = "any" if trims and end.strip() else "own"
            if (yield from self._is_at_key(blank, key_lead, must_be_expected=True)):
                return "key"
        if not end.strip():
            return "end" if (yield from self._is_at_call_end(blank, lead)) else None
        form = self.call_format
        closing = form.call_end + form.section_end
        if has_letters(form.call_end) and (
            yield from peek_marker(self.scanner, closing, lead, is_last=True)
        ):
            return "broken" if self.is_truncated else "end"
        return None

    def _classify_following(self, end: str, lead: Lead) -> Parsing[Following | None]:
        """Decide what follows a closing marker, which is still unread."""
        form = self.call_format
        is_plain = len(end.strip()) == 1 and not has_letters(self.body.key_start)
        if (yield from self._is_at_key(end, lead, must_be_expected=is_plain)):
            return "key"
        if (yield from self._is_at_call_end(end, lead)):
            return "end"
        for rest in (form.call_end, *(self.body.separator + header for header in self._headers)):
            found = yield from peek_marker(self.scanner, end + rest, lead, allow_cut=True)
            if found and found.partial:  # The text ends within the markers.
                is_closing = rest == form.call_end and has_letters(end)
                return "end" if is_closing and not self.is_truncated else "broken"
        return None

    def _is_at_key(self, before: str, lead: Lead, must_be_expected: bool) -> Parsing[bool]:
        """Whether this marker and another argument come next.

        An expected argument is one that the tool takes and that the call does not have yet.
        """
        for header in self._headers:
            marker = before + self.body.separator + header
            if found := (yield from peek_marker(self.scanner, marker, lead)):
                key = found.captures("key")[before.count("{key}")].strip()
                is_declared = key in self.tool.properties or not self.tool.properties
                return not must_be_expected or (is_declared and key not in self._keys)
        return False

    def _is_at_call_end(self, before: str, lead: Lead) -> Parsing[bool]:
        """Whether this marker and a call's end come next, and then what can follow a call."""
        for call_end in self.call_format.call_ends:
            if (yield from peek_marker(self.scanner, before + call_end, lead)):
                return (yield from self._can_follow_call(before + call_end, lead))
        return False

    def _can_follow_call(self, call_end: str, lead: Lead) -> Parsing[bool]:
        """Whether the end of all calls, or another call, comes after this unread marker."""
        form = self.call_format
        closing = call_end + form.section_end
        is_plain = not has_letters(form.call_end + form.section_end)
        found = yield from peek_marker(
            self.scanner, closing, lead, is_last=is_plain, allow_cut=True
        )
        if found:
            return has_letters(form.call_end) or not (found.partial and self.is_truncated)
        if form.separator is None:
            return False
        next_call = call_end + form.separator + form.call_start
        if has_letters(form.call_start):
            return bool((yield from peek_marker(self.scanner, next_call, lead, allow_cut=True)))
        marker = next_call + "{name}" + self.body.name_end
        found = yield from peek_marker(self.scanner, marker, lead)
        return found is not None and found["name"].strip() in self.tools

    @classmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        def pair(parameter: Parameter) -> str:
            return cls._build_pair(lark, tool, parameter)

        separator = build_marker(lark, cls.body.separator)
        arguments = build_arguments_grammar(lark, tool, pair, separator)
        end = build_marker(lark, cls.call_format.call_end, name=tool.name)
        return tool.name + cls.body.name_end, f"{arguments} {end}"

    @classmethod
    def _build_pair(cls, lark: LarkBuilder, tool: Tool, parameter: Parameter) -> str:
        """A Lark expression for a key and its value, in the markers of each type that it takes."""
        body = cls.body
        key = parameter.key
        types = parameter.types & ALL_TYPES or ALL_TYPES
        options = []
        for markers in dict.fromkeys(map(body.markers_for, sorted(types))):
            if key is None and "{key}" in markers.start + markers.end:
                markers = ValueMarkers(
                    fill_slots(markers.start, key="value"),
                    fill_slots(markers.end, key="value"),
                    markers.types,
                )
                key = "value"
            if key is None:
                header = [build_marker(lark, body.key_start), build_key_grammar(lark, None)]
                header.append(build_marker(lark, markers.start))
            else:
                header = [build_marker(lark, body.key_start + "{key}" + markers.start, key=key)]
            end = fill_slots(markers.end, key=key or "")
            options.append(
                " ".join([*header, cls._build_value(lark, tool, parameter, markers, end)])
            )
        return lark.one_of(options)

    @classmethod
    def _build_value(
        cls, lark: LarkBuilder, tool: Tool, parameter: Parameter, markers: ValueMarkers, end: str
    ) -> str:
        """A Lark expression for a value between these markers, and for `end`."""
        is_raw = cls.body.has_raw_strings and "string" in markers.types
        takes_strings = "string" in parameter.types or not parameter.types
        if not (is_raw and takes_strings) or cls.body.may_quote_strings(markers):
            return f"{_build_literal(lark, tool, parameter)} {lark.text(end)}"
        if not end.strip():
            after = (cls.body.separator + cls.body.key_start, cls.call_format.call_end)
            if ANY_STRING not in parameter.types and parameter.types:
                return lark.enum_value(tool, parameter, end)
            excluded = "|".join(map(re.escape, first_characters(end + each for each in after)))
            return f"{lark.text_except(f'.*({excluded})')} {lark.text(end)}"
        if not parameter.types:
            return lark.until(end.lstrip())
        if markers.types == {"string"}:  # Its other types have markers of their own.
            parameter = parameter._replace(types=parameter.types & {"string", ANY_STRING})
        return build_unquoted_value(lark, tool, parameter, leading_space(end), end.lstrip())


def _build_literal(lark: LarkBuilder, tool: Tool, parameter: Parameter) -> str:
    """A Lark expression for a value as JSON. Many templates write booleans as Python does."""
    value = lark.argument(tool, parameter)
    schema = parameter.schema
    if isinstance(schema, dict) and schema.get("type") == "boolean" and not enum_values(schema):
        return f'({value} | "True" | "False")'
    return value

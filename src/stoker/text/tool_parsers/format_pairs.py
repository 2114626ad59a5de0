"""The tool parser for a `CallFormat` whose arguments are key-value pairs."""

import json
import re

from stoker.text.markers import (
    fill_slots,
    first_characters,
    first_tag,
    has_letters,
    leading_space,
    peek_marker,
    read_marker,
    trailing_space,
)
from stoker.text.scanner import Parsing
from stoker.text.tool_parsers.call_format import ALL_TYPES, ValueMarkers
from stoker.text.tool_parsers.format_base import build_marker
from stoker.text.tool_parsers.format_values import Following, RawValueParser
from stoker.text.tool_parsers.key_value import (
    build_arguments_grammar,
    build_key_grammar,
    build_unquoted_value,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.literals import read_literal
from stoker.text.tool_parsers.schemas import ANY_STRING, enum_values
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, literal_to_json, to_json

_WRAPPER_KEYS = ("arguments", "input")
_MORE_WORDS = re.compile(r"[\w .+-]*")  # Of a string whose quotes the model left out.


class NameAndPairsParser(RawValueParser):
    """Parses calls that are each a `NameAndPairs`."""

    def parse_call(self) -> Parsing[bool]:
        form = self.call_format
        name_ends = (self.body.name_end, *self.body.other_name_ends)
        with_arguments = {end + header: end for end in name_ends for header in self._headers}
        without = [end + call_end for end in name_ends for call_end in form.call_ends]
        without += filter(None, [form.no_arguments])
        name, ending = yield from self.read_name([*with_arguments, *without])
        if not name:
            return False
        self.start_call(name)
        if ending in without:
            self.end_call("}")
            return (yield from read_marker(self.scanner, ending))
        following = yield from self._parse_argument(with_arguments[ending])
        while following == "key":
            following = yield from self._parse_argument(self.body.separator)
        if self._may_hide_argument and not self._keys.issuperset(self.tool.properties):
            return False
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
        markers = self._headers[header]
        yield from self.skip_repeated_header(key, header, markers)
        if self._may_wrap_arguments(key) and has_letters(markers.end):
            return (yield from self._parse_wrapper(key, markers))
        self.emit_key(key)
        types = self.tool.types.get(key, set()) - {ANY_STRING}
        may_be_raw = self.body.has_raw_strings and "string" in markers.types
        if not may_be_raw and (not markers.end.strip() or "string" in markers.types):
            return (yield from self._parse_literal(key, markers, types))

        if self.body.trims_strings:
            yield from self.scanner.read_space()
        else:
            yield from self.scanner.read_tag(trailing_space(markers.start))
        is_marked_string = markers.types == {"string"} and ("string" in types or not types)
        may_be_quoted = self.body.may_quote_strings(markers)
        if may_be_raw and not may_be_quoted and (is_marked_string or types == {"string"}):
            self.emit_arguments('"')
            following = yield from self.stream_raw(
                key, markers.end, lambda text: self.emit_arguments(to_json(text)[1:-1])
            )
            self.emit_arguments("" if following == "broken" else '"')
            return following
        pieces: list[str] = []
        following = yield from self.stream_raw(key, markers.end, pieces.append)
        if following != "broken":
            text = "".join(pieces)
            is_literal = not may_be_raw or (may_be_quoted and text.startswith(('"', "'")))
            value = literal_to_json(text, set() if is_literal else types)
            self.emit_arguments(self.fit_string_argument(key, text, value))
        return following

    def _may_wrap_arguments(self, key: str) -> bool:
        """Whether this first argument may hold all the others, as DeepSeek's models write it."""
        declared = self.tool.properties
        return (
            key in _WRAPPER_KEYS and len(self._keys) == 1 and bool(declared) and key not in declared
        )

    def _parse_wrapper(self, key: str, markers: ValueMarkers) -> Parsing[Following]:
        """Parse a value, and emit its members as the arguments if the tool takes them all."""
        pieces: list[str] = []
        following = yield from self.stream_raw(key, markers.end, pieces.append)
        value = json.loads(literal_to_json("".join(pieces), set()))
        is_wrapper = isinstance(value, dict) and value.keys() <= self.tool.properties.keys()
        for name, member in (value if is_wrapper and following == "end" else {key: value}).items():
            self.emit_key(name)
            self.emit_arguments(to_json(member))
        return following

    def _parse_literal(
        self, key: str, markers: ValueMarkers, types: set[str]
    ) -> Parsing[Following]:
        """Parse and emit a value that ends by its own brackets or quotes."""
        source = yield from read_literal(self.scanner, self.body.nested_quotes)
        if source is None:
            return "broken"
        if self.body.nested_quotes and source[0].isalpha():
            source += (yield from self.scanner.read_while(_MORE_WORDS)).rstrip()
        value = self.fit_string_argument(key, source, literal_to_json(source, set()))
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

    @classmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        def pair(parameter: Parameter) -> str:
            return cls._build_pair(lark, tool, parameter)

        separator = build_marker(lark, cls.body.separator)
        arguments = build_arguments_grammar(lark, tool, pair, separator, cls.body.sorts_keys)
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

"""The tool parser for a `CallFormat` whose calls are Python, with keyword arguments.

Models and chat templates often write a string without escaping it. So a quote ends a string only if
another argument or the end of the call follows it.
"""

import json
import re
from typing import ClassVar

from stoker.text.markers import peek_marker, read_marker
from stoker.text.scanner import Parsing
from stoker.text.tool_parsers.call_format import PythonCall
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.key_value import (
    KeyValueToolParser,
    build_arguments_grammar,
    build_key_grammar,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.schemas import ANY_STRING
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, literal_to_json, to_json

_KEYWORD = re.compile(r"[\w$.-]*")
_SYNTAX = re.compile(r"""["'=]|^[\[({]""")  # Marks a value as more than an unquoted word.
_PADDED_INTEGER = re.compile(r"^([+-]?)0+(?=[0-9]+$)")  # As in month=07, which Python refuses.
# A quote within a string that more likely closes it in a malformed call, as in f(a="x", "y").
_MISPLACED_END = re.compile(r"""[^\s(\[{=:](["'])(\s*[,+)]|\s+[\w$.-]+=|\s+\1)""")
# Any other backslash is text: in a tool's argument, \b and \1 belong to a regular expression.
_ESCAPE = re.compile(
    r"""\\(?:[nrt\\'"]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
)
_ESCAPED_QUOTE = re.compile(r"""\\['"]""")
_UNESCAPED_PATH = re.compile(r"[A-Za-z]:\\([^\\nrt]|[nrt][a-z])")  # C:\new, but not Q:\nWhy.


class PythonCallParser(FormatToolParser, KeyValueToolParser):
    """Parses calls that are each a `PythonCall`."""

    body: ClassVar[PythonCall]

    def parse_call(self) -> Parsing[bool]:
        name, _ = yield from self.read_name(["("])
        if not name:
            if self.allows_untagged_calls:
                return False
            # A call of another tool is content, but one of an offered tool may follow it.
            yield from self.scanner.read_while(_KEYWORD)
        if not (yield from read_marker(self.scanner, "(")):
            return False
        if (key := (yield from self._read_key())) is None:
            return False
        self.start_call(name)
        while key:
            if key in self._keys:
                return False
            self._keys.add(key)
            self.emit_key(key)
            if (value := (yield from self._read_value(key))) is None:
                return False
            self.emit_arguments(value)
            yield from self.scanner.read_tag_after_space(",")
            if (key := (yield from self._read_key())) is None:
                return False
        self.end_call("}")
        return True

    def _read_key(self) -> Parsing[str | None]:
        """Read `key=` and return the key, or "" at the call's end, or None if it is malformed."""
        if (yield from self.scanner.read_tag_after_space(")")):
            return ""
        key = yield from self.scanner.read_while(_KEYWORD)
        return key if key and (yield from self.scanner.read_tag_after_space("=")) else None

    def _read_value(self, key: str) -> Parsing[str | None]:
        """Read an argument's value, and return it as JSON. None if it is malformed."""
        yield from self.scanner.read_space()
        if quote := (yield from self.scanner.read_tag('"', "'")):
            quote += yield from self.scanner.read_tag(quote * 2)
            return (yield from self._read_string(quote, self.tool.types.get(key, set())))
        pieces: list[str] = []
        if not (yield from self.scanner.stream_python_value(pieces.append)):
            return None
        source = "".join(pieces).strip()
        value = literal_to_json(_PADDED_INTEGER.sub(r"\1", source), set())
        if not source or (value == to_json(source) and _SYNTAX.search(source)):
            return None
        return self.fit_string_argument(key, source, value)

    def _read_string(self, quote: str, types: set[str]) -> Parsing[str | None]:
        """Read a string from after its opening quote, as JSON of one of the argument's types."""
        pieces: list[str] = []
        first_quote = None  # The number of pieces before the first quote within the string.
        while found := (yield from self.scanner.stream_until((quote, "\\"), pieces.append)):
            if found == "\\":
                found += yield from self.scanner.read_tag("\\", quote[0])
            elif (yield from self._is_at_string_end(first_quote is not None)):
                break
            elif first_quote is None:
                first_quote = len(pieces)
            pieces.append(found)
        source = "".join(pieces)
        has_inner_quote = first_quote is not None
        before_quote = len("".join(pieces[:first_quote])) - 1
        if not found or (has_inner_quote and _MISPLACED_END.match(source, before_quote)):
            return None

        has_raw_newline = len(quote) == 1 and "\n" in source and not _ESCAPED_QUOTE.search(source)
        is_raw = has_inner_quote or has_raw_newline or _UNESCAPED_PATH.match(source)
        value = to_json(source if is_raw else _unescape(source))
        if not types or not types.isdisjoint(("string", ANY_STRING)):
            return value
        # Llama 4's template puts quotes around values of every type.
        typed = literal_to_json(source, types)
        return literal_to_json(json.loads(value), types) if typed == to_json(source) else typed

    def _is_at_string_end(self, has_inner_quote: bool) -> Parsing[bool]:
        """Whether another argument, or the end of the call, follows the quote that was read."""
        if found := (yield from peek_marker(self.scanner, ", {key}=")):
            key = found["key"].strip()
            is_expected = self.is_expected_key(key)
            return bool(_KEYWORD.fullmatch(key)) and (is_expected or not has_inner_quote)
        for call_end in (")", ", )"):
            if (yield from peek_marker(self.scanner, call_end)):
                return (yield from self._can_follow_call(call_end, has_inner_quote))
        return False

    def _can_follow_call(self, call_end: str, has_inner_quote: bool) -> Parsing[bool]:
        """Whether the end of all calls, or another call, comes after this unread marker."""
        form = self.call_format
        closing = form.section_end + form.turn_end
        for ending in (closing, f",{closing}", *self.end_tags):
            if found := (yield from peek_marker(self.scanner, call_end + ending, allow_cut=True)):
                return not (found.partial and self.is_truncated and has_inner_quote)
        # Code in a string can have `")]` too, so other text may follow only a well-formed string.
        if not has_inner_quote and (yield from peek_marker(self.scanner, call_end + "]")):
            return True
        found = yield from peek_marker(self.scanner, f"{call_end}{form.separator}{{name}}(")
        return found is not None and (not has_inner_quote or found["name"] in self.tools)

    @classmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        def pair(parameter: Parameter) -> str:
            schema = parameter.schema
            value = lark.argument(tool, parameter)
            if isinstance(schema, dict) and schema.get("type") == "boolean":
                value = f'({value} | "True" | "False")'
            return f'{build_key_grammar(lark, parameter.key)} "=" {value}'

        arguments = build_arguments_grammar(lark, tool, pair, '", "')
        return f"{tool.name}(", f'{arguments} ")"'


def _unescape(source: str) -> str:
    """The text of a Python string, in which two escapes may be a surrogate pair, as in JSON."""
    text = _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), source)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

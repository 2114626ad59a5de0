"""The tool parser for calls that are written as Python: pythonic."""

import re
from collections.abc import Sequence

from stoker.text.scanner import Parsing
from stoker.text.tool_parsers.abstract_tool_parser import build_name_pattern
from stoker.text.tool_parsers.key_value import (
    KeyValueToolParser,
    build_arguments_grammar,
    build_key_grammar,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, ToolCall, literal_to_json, to_json

_KEYWORD = re.compile(r"[\w$.-]*")
_SYNTAX = re.compile(r"""["'=]|^[\[({]""")  # Marks a value as more than an unquoted word.


class PythonicToolParser(KeyValueToolParser):
    """pythonic: a Python list of calls with keyword arguments, such as `[f(a=1), g()]`."""

    template_markers = ("[func_name1(",)
    tags = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")
    start_tags = ("<|python_start|>", "<|python_tag|>")
    end_tags = ("<|python_end|>",)
    allows_untagged_calls = True

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        delimiter = yield from self.scanner.read_tag("[")
        while delimiter in ("[", ","):
            if delimiter == ",":
                delimiter = yield from self.scanner.read_tag_after_space("]")
                if delimiter:  # The comma was a trailing one.
                    break
            self.scanner.start_recording()
            yield from self.scanner.read_space()
            name = yield from self.read_known_name("(")
            if not name or not (yield from self._parse_call(name)):
                return
            delimiter = yield from self.scanner.read_tag_after_space(",", "]")
        if delimiter:
            yield from self.scanner.read_tag_after_space("<|python_end|>")

    def _parse_call(self, name: str) -> Parsing[bool]:
        """Parse a call from after its opening parenthesis. Returns whether it was complete."""
        if (key := (yield from self._read_key())) is None:
            return False
        self.start_call(name)
        keys = set()
        while key:
            if key in keys:
                return False
            keys.add(key)
            pieces: list[str] = []
            self.emit_key(key)
            if not (yield from self.scanner.stream_python_value(pieces.append)):
                return False
            source = "".join(pieces).strip()
            value = literal_to_json(source, set())
            if not source or (value == to_json(source) and _SYNTAX.search(source)):
                return False
            self.emit_arguments(value)
            yield from self.scanner.read_tag(",")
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

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        def format_call(call: ToolCall) -> str:
            return f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())})"

        return f"[{', '.join(map(format_call, calls))}]"

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        def arguments(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                schema = parameter.schema
                # The parser accepts `true` too, but these models need to be able to write `True`.
                is_boolean = isinstance(schema, dict) and schema.get("type") == "boolean"
                value = '("True" | "False")' if is_boolean else lark.argument(tool, parameter)
                return f'{build_key_grammar(lark, parameter.key)} "=" {value}'

            return build_arguments_grammar(lark, tool, pair, '", "')

        bodies = {tool.name: arguments(tool) for tool in tools}

        def call(before: str) -> str:
            return lark.one_of(
                lark.text(f"{before}{name}(") + f' {body} ")"' for name, body in bodies.items()
            )

        more_calls = f"{call(', ')}* " if parallel else ""
        return f'{call("[")} {more_calls}"]"'

    @classmethod
    def build_call_start_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf"\[\s*{build_name_pattern(tools)}\("

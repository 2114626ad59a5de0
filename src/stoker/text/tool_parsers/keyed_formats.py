"""Formats that write arguments one by one, from which the JSON object is built."""

import re
from collections.abc import Callable, Mapping, Sequence

from stoker.text.scanner import Reading
from stoker.text.tool_parsers.format import CallFormat, any_name, repeated
from stoker.text.tool_parsers.lark import Lark, lists_arguments
from stoker.text.tool_parsers.signatures import Parameter, signatures
from stoker.text.tool_parsers.tool import Call, Tool, to_json, typed

_KEYWORD = re.compile(r"[\w$.-]*")
_SYNTAX = re.compile(r"""["'=]|^[\[({]""")  # A value with these is more than a bare word.
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_]*/"


class KeyedFormat(CallFormat):
    @classmethod
    def factory(cls, tools: Mapping[str, Tool]) -> Callable[[], CallFormat]:
        for tool in tools.values():
            _ = tool.types  # Or the first call would work them out, on the event loop.
        return super().factory(tools)

    def start(self, name: str) -> None:
        super().start(name)
        self._separator = ""
        self.arguments("{")

    def key(self, key: str) -> None:
        self.arguments(f"{self._separator}{to_json(key)}: ")
        self._separator = ", "


class Pythonic(KeyedFormat):
    signs = ("[func_name1(",)
    tags = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")
    openers = ("<|python_start|>", "<|python_tag|>")
    closers = ("<|python_end|>",)
    bare = True

    def read_calls(self, opener: str) -> Reading[None]:
        mark = yield from self.text.take("[")
        while mark in ("[", ","):
            if mark == "," and (mark := (yield from self.text.token("]"))):
                break
            self.text.keep()
            yield from self.text.space()
            name = yield from self.read_known_name("(")
            if not name or not (yield from self._read_call(name)):
                return
            mark = yield from self.text.token(",", "]")
        if mark:
            yield from self.text.token("<|python_end|>")

    def _read_call(self, name: str) -> Reading[bool]:
        if (key := (yield from self._read_key())) is None:
            return False
        self.start(name)
        keys = set()
        while key:
            if key in keys:
                return False
            keys.add(key)
            pieces: list[str] = []
            self.key(key)
            if not (yield from self.text.python_value(pieces.append)):
                return False
            written = "".join(pieces).strip()
            value = typed(written, set())
            if not written or (value == to_json(written) and _SYNTAX.search(written)):
                return False
            self.arguments(value)
            yield from self.text.take(",")
            if (key := (yield from self._read_key())) is None:
                return False
        self.end("}")
        return True

    def _read_key(self) -> Reading[str | None]:
        """Empty at the end of the call."""
        if (yield from self.text.token(")")):
            return ""
        key = yield from self.text.word(_KEYWORD)
        return key if key and (yield from self.text.token("=")) else None

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        def written(call: Call) -> str:
            return f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())})"

        return f"[{', '.join(map(written, calls))}]"

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def arguments(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                schema = parameter.schema
                # JSON is read too, but left with only `true` a model that wants `True` is lost.
                flag = isinstance(schema, dict) and schema.get("type") == "boolean"
                value = '("True" | "False")' if flag else lark.argument(tool, parameter)
                return f'{key_grammar(lark, parameter.key)} "=" {value}'

            return keyed_arguments(lark, tool, pair, '", "')

        bodies = {tool.name: arguments(tool) for tool in tools}

        def call(before: str) -> str:
            heads = (lark.text(f"{before}{name}(") for name in bodies)
            return lark.either(f'{h} {b} ")"' for h, b in zip(heads, bodies.values(), strict=True))

        further = f"{call(', ')}* " if parallel else ""
        return f'{call("[")} {further}"]"'

    @classmethod
    def call_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf"\[\s*{any_name(tools)}\("


def keyed_arguments(
    lark: Lark, tool: Tool, pair: Callable[[Parameter], str], separator: str = ""
) -> str:
    """The arguments in the schema's order, of which those not required may be left out."""
    written: dict[tuple[str | None, int], str] = {}  # Options share most of their parameters.
    options = []
    for parameters in signatures(tool, lark.count_alternatives):
        if not tool.properties and not parameters and not lists_arguments(tool):
            options.append(f"({repeated(pair(Parameter(None)), separator, True)})?")
            continue
        # From the last one back: the rest when something came before it, and when nothing did.
        after = first = '""'
        for parameter in reversed(parameters):
            known, needed = (parameter.key, id(parameter.schema)), parameter.required
            each = written[known] = written.get(known) or pair(parameter)
            first = lark.either([f"{each} {after}", *[first] * (not needed)])
            after = lark.either([f"({separator} {each}){'' if needed else '?'} {after}"])
        options.append(first)
    return lark.either(dict.fromkeys(options))


def key_grammar(lark: Lark, key: str | None) -> str:
    return _ANY_KEY if key is None else lark.text(key)

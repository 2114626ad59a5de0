"""Formats that write arguments one by one, from which the JSON object is built."""

import re
from collections.abc import Callable, Mapping, Sequence

from stoker.text.calls.format import NAME, CallFormat, repeated
from stoker.text.calls.lark import Lark, lists_arguments
from stoker.text.calls.schemas import ANY_STRING, listed
from stoker.text.calls.tool import Call, Tool, to_json, typed
from stoker.text.scanner import Reading

_TAGGED_KEY = re.compile(r"[^<>\n]*")
_KEYWORD = re.compile(r"[\w$.-]*")
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_]*/"


class KeyedFormat(CallFormat):
    @classmethod
    def factory(cls, tools: Mapping[str, Tool]) -> Callable[[], CallFormat]:
        for tool in tools.values():
            _ = tool.types  # Or the first call would work them out, on the event loop.
        return super().factory(tools)

    def start(self, name: str) -> None:
        super().start(name)
        self._tool, self._separator = self.tools.get(name) or Tool(name, {}), ""
        self.arguments("{")

    def key(self, key: str) -> None:
        self.arguments(f"{self._separator}{to_json(key)}: ")
        self._separator = ", "

    def read_value(self, key: str, closers: tuple[str, ...]) -> Reading[str]:
        """A value whose type only the schema tells. A string, which may be long, is not held."""
        self.key(key)
        types = self._tool.types.get(key, set()) - {ANY_STRING}
        if types == {"string"}:
            self.arguments('"')
            closer = yield from self.text.until(closers, lambda t: self.arguments(to_json(t)[1:-1]))
            self.arguments('"' if closer else "")
            return closer
        pieces: list[str] = []
        if closer := (yield from self.text.until(closers, pieces.append)):
            self.arguments(typed("".join(pieces), types))
        return closer


class Glm45(KeyedFormat):
    """GLM-4.5 puts a newline between tags, and its successors put nothing."""

    signs = ("<arg_key>",)
    openers = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read_calls(self, opener: str) -> Reading[None]:
        name = yield from self.text.word(NAME)
        yield from self.text.space()
        if not name or not (tag := (yield from self.text.take("<arg_key>", "</tool_call>"))):
            return
        self.start(name)
        while tag == "<arg_key>":
            key = yield from self.text.word(_TAGGED_KEY)
            for expected in ("</arg_key>", "<arg_value>"):
                if not (yield from self.text.token(expected)):
                    return
            yield from self.read_value(key.strip(), ("</arg_value>",))
            tag = yield from self.text.token("<arg_key>", "</tool_call>")
        if tag:
            self.end("}")

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        pair = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
        return "\n".join(f"<tool_call>{c.name}\n{_pairs(pair, c)}</tool_call>" for c in calls)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        gap, opening, closing = r'"\n"?', lark.text("<tool_call>"), lark.text("</tool_call>")

        def call(tool: Tool) -> str:
            def pair(key: str | None) -> str:
                value = _bare_value(lark, tool, key, "", "</arg_value>")
                head = f"{lark.text('<arg_key>')} {_key(lark, key)} {lark.text('</arg_key>')}"
                return f"{head} {gap} {lark.text('<arg_value>')} {value} {gap}"

            return f"{lark.text(tool.name)} {gap} {_keyed(lark, tool, pair)}"

        return repeated(f"{opening} {lark.either(map(call, tools))} {closing}", gap, parallel)


class Qwen3Coder(KeyedFormat):
    signs = ("<function=", "<parameter=")
    openers = ("<tool_call>", "<function=")  # It sometimes leaves out the outer tag.
    tags = ("<tool_call>", "</tool_call>")

    def read_calls(self, opener: str) -> Reading[None]:
        tagged = opener == "<tool_call>"
        if tagged and not (yield from self.text.take("<function=")):
            return
        name = yield from self.text.word(NAME)
        if not (name and (tagged or name in self.tools) and (yield from self.text.take(">"))):
            return
        self.start(name)
        unclosed = "\n</function>\n</tool_call>"
        while (tag := (yield from self.text.token("<parameter=", "</function>"))) == "<parameter=":
            key = yield from self.text.word(_TAGGED_KEY)
            if not (yield from self.text.take(">")):
                return
            yield from self.text.take("\n")
            closers = ("\n</parameter>", "</parameter>", unclosed)
            if (tag := (yield from self.read_value(key.strip(), closers))) == unclosed:
                break
        if tag:
            self.end("}")
            yield from self.text.token("</tool_call>")

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        pair = "<parameter={}>\n{}\n</parameter>\n"
        functions = (f"<function={c.name}>\n{_pairs(pair, c)}</function>" for c in calls)
        return "\n".join(f"<tool_call>\n{function}\n</tool_call>" for function in functions)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            def pair(key: str | None) -> str:
                value = _bare_value(lark, tool, key, "\n", "</parameter>")
                return rf'"<parameter=" {_key(lark, key)} ">\n" {value} "\n"'

            return lark.text(f"<function={tool.name}>\n") + f" {_keyed(lark, tool, pair)}"

        opening, closing = lark.text("<tool_call>\n"), lark.text("</function>\n</tool_call>")
        return repeated(f"{opening} {lark.either(map(call, tools))} {closing}", r'"\n"', parallel)


class Pythonic(KeyedFormat):
    signs = ("[func_name1(",)
    tags = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")
    openers = ("<|python_start|>", "<|python_tag|>")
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
        while key:
            pieces: list[str] = []
            self.key(key)
            if not (yield from self.text.value(pieces.append, python=True)):
                return False
            self.arguments(typed("".join(pieces).strip(), set()))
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
        def call(tool: Tool) -> str:
            def pair(key: str | None) -> str:
                schema = tool.properties.get(key) if key else None
                # JSON is read too, but left with only `true` a model that wants `True` is lost.
                flag = isinstance(schema, dict) and schema.get("type") == "boolean"
                value = '("True" | "False")' if flag else lark.argument(tool, key)
                return f'{_key(lark, key)} "=" {value}'

            arguments = _keyed(lark, tool, pair, '", "')
            return f'{lark.text(tool.name + "(")} {arguments} ")"'

        calls = repeated(lark.either(map(call, tools)), '", "', parallel)
        return f'"[" {calls} "]"'


def _pairs(pattern: str, call: Call) -> str:
    pairs = call.arguments.items()
    return "".join(pattern.format(k, v if isinstance(v, str) else to_json(v)) for k, v in pairs)


def _keyed(lark: Lark, tool: Tool, pair: Callable[[str | None], str], separator: str = "") -> str:
    """The arguments in the schema's order, of which those not required may be left out."""
    parts = tool.references.parts(tool.parameters)
    required = {str(key) for part in parts for key in listed(part, "required")}
    keys = [*sorted(required - tool.properties.keys()), *tool.properties]
    pairs = [(pair(key), key in required) for key in keys if key]
    if not pairs and not lists_arguments(tool):
        return f"({repeated(pair(None), separator, True)})?"
    # From the last one back: the rest when something came before it, and when nothing did.
    after = first = '""'
    for each, needed in reversed(pairs):
        first = lark.either([f"{each} {after}", *[first] * (not needed)])
        after = lark.either([f"({separator} {each}){'' if needed else '?'} {after}"])
    return first


def _key(lark: Lark, key: str | None) -> str:
    return _ANY_KEY if key is None else lark.text(key)


def _bare_value(lark: Lark, tool: Tool, key: str | None, gap: str, closer: str) -> str:
    """A value and its closing tag, where a string has no quotes."""
    if key is None or "string" not in tool.types.get(key, ()):
        return f"{lark.argument(tool, key)} {lark.text(gap + closer)}"
    if ANY_STRING in tool.types[key]:
        return lark.until(closer)
    return lark.listed_value(tool, key, gap + closer)

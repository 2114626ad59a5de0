"""Formats whose arguments are a JSON object, which is passed on while the model writes it."""

import hashlib
import re
import uuid
from collections.abc import Container, Sequence
from typing import ClassVar

from stoker.text.scanner import Reading, Sink
from stoker.text.template import Message
from stoker.text.tool_parsers.format import NAME, CallFormat, any_name, repeated
from stoker.text.tool_parsers.lark import Lark
from stoker.text.tool_parsers.loose_json import read_string, read_value, repair
from stoker.text.tool_parsers.tool import Call, Tool, to_json

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_ARGUMENT_KEYS = ("args", "argument", "input", "params")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_FIRST_KEY = re.compile(r"""\{\s{0,40}["']?[\w$.-]{0,64}""")
# DeepSeek's tags have full-width bars, and U+2581 between their words.
_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


class JsonFormat(CallFormat):
    key = "arguments"

    @classmethod
    def write_object(cls, call: Call) -> str:
        return to_json({"name": call.name, cls.key: call.arguments})

    @classmethod
    def object_grammar(cls, lark: Lark, tools: Sequence[Tool], typed: bool = False) -> str:
        """With `typed`, the object may begin with its type."""
        calls = []
        for tool in tools:
            head, arguments = f'"name": {to_json(tool.name)}, "{cls.key}": ', lark.arguments(tool)
            for start in ("{", '{"type": "function", ') if typed else ("{",):
                calls.append(f'{lark.text(start + head)} {arguments} "}}"')
        return lark.either(calls)

    def read_objects(self) -> Reading[bool]:
        """One object, several or a list of them. Says whether they were all calls."""
        listed = not self.bare and (yield from self.text.take("["))
        if listed and (yield from self.text.token("]")):
            self.text.release()  # How some models say that they call nothing.
            return True
        while (yield from self._read_object()):
            if not (yield from self._end_after_braces()):
                return False
            if (yield from self.text.peek()) != "{":
                if listed:
                    yield from self.text.token("]")
                return True
            self.next_call()
        return False

    def read_arguments(self, name: str) -> Reading[bool]:
        """A call whose name was written outside its JSON."""
        yield from self.text.space()
        takes_none = name in self.tools and not self.tools[name].properties
        if takes_none and (yield from self.text.sees(*self.closers)):
            self.start(name)
            self.end("{}")
            return True
        if (yield from self.text.peek()) != "{":
            return False
        self.start(name)
        if not (yield from read_value(self.text, self.arguments, self.at_end)):
            return False
        return (yield from self._end_after_braces())

    def _end_after_braces(self) -> Reading[bool]:
        """End the call, unless more of its arguments follow: then a brace came early."""
        yield from self.skip("}")
        separator = yield from self.text.token(",", ";")
        yield from self.text.space()
        if separator and (yield from self.text.sees('"', "'")):
            return False
        if (yield from self.text.peek()) == "{":
            key = (yield from self.text.look(_FIRST_KEY)).lstrip("{ \t\r\n\"'")
            if key in self.tool.properties and key not in _CALL_KEYS:
                return False
        self.end()
        return True

    def _read_object(self) -> Reading[bool]:
        """Begin a call and pass its arguments on. Says whether they are whole."""
        name, given = "", False
        early: list[str] = []  # Arguments that came before the name.
        others: dict[str, str] = {}
        mark = yield from self.text.take("{")
        while mark == "{" or (mark == "," and not (mark := (yield from self.text.token("}")))):
            key = yield from read_string(self.text)
            if key is None or not (yield from self.text.token(":")):
                return False
            if key == "name" and not name:
                name = (yield from read_string(self.text)) or ""
                if not name or (self.bare and name not in self.tools):
                    return False
                self.start(name)
                self.arguments("".join(early))
            elif key in _ARGUMENT_KEYS and not given:
                if not (yield from self._pass_on(self.arguments if name else early.append)):
                    return False
                given = True
            elif self.bare and not name and key != "type":
                return False  # An answer in JSON, which should not wait for its end.
            else:
                pieces: list[str] = []
                if not (yield from read_value(self.text, pieces.append, self.at_end)):
                    return False
                others[key] = "".join(pieces)
            mark = yield from self.text.token(",", "}")
        if not name:
            return False
        declared = self.tool.properties
        others = {k: v for k, v in others.items() if not _describes_call(k, v, declared)}
        if given:
            closed = mark or not (yield from self.text.sees('"', "'"))
            return bool(closed) and not any(k in declared or k in _ARGUMENT_KEYS for k in others)
        if not (mark or (yield from self.text.sees(*self.closers))):
            return False
        self.arguments(_misplaced_arguments(others, declared))
        return True

    def _pass_on(self, sink: Sink) -> Reading[bool]:
        if (yield from self.text.token("null", "None")):
            sink("{}")
            return True
        if (yield from self.text.peek()) == "{":
            return (yield from read_value(self.text, sink, self.at_end))
        encoded = yield from read_string(self.text)  # As on the wire, JSON within a string.
        try:
            arguments = "" if encoded is None else repair(encoded.strip() or "{}")
        except ValueError:
            return False
        sink(arguments)
        return arguments.startswith("{")


def _describes_call(key: str, value: str, declared: Container[str]) -> bool:
    """Whether a member of a call's object is one that OpenAI's form has beside the arguments."""
    return (key == "type" and value == '"function"') or (key == "id" and key not in declared)


def _misplaced_arguments(members: dict[str, str], declared: Container[str]) -> str:
    """The arguments of a call that has them beside its name, or under a key of its own choice."""
    if len(members) == 1:
        ((key, value),) = members.items()
        if key not in declared and key in _OTHER_ARGUMENT_KEYS and value.startswith("{"):
            return value
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in members.items()) + "}"


class Hermes(JsonFormat):
    """Also reads a list of calls within one pair of tags, as SmolLM2 writes them."""

    signs = openers = ("<tool_call>",)
    tags = closers = ("<tool_call>", "</tool_call>")

    def read_calls(self, opener: str) -> Reading[None]:
        yield from self.read_objects()
        yield from self.close("</tool_call>")

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"<tool_call>\n{cls.write_object(call)}\n</tool_call>" for call in calls)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        opening, closing = lark.text("<tool_call>\n"), lark.text("\n</tool_call>")
        return repeated(f"{opening} {cls.object_grammar(lark, tools)} {closing}", r'"\n"', parallel)


class HermesList(Hermes):
    """What a model is asked to write when its template does not say."""

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return f"<tool_call>[{', '.join(map(cls.write_object, calls))}]</tool_call>"

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeated(cls.object_grammar(lark, tools), '", "', parallel)
        return f"{lark.text('<tool_call>[')} {calls} {lark.text(']</tool_call>')}"


class Llama3(JsonFormat):
    signs = ("<|start_header_id|>", "ipython")
    tags = openers = ("<|python_tag|>",)
    bare = True
    key = "parameters"

    def read_calls(self, opener: str) -> Reading[bool]:
        return self.read_objects()

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "; ".join(map(cls.write_object, calls))

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(cls.object_grammar(lark, tools, typed=True), '"; "', parallel)

    @classmethod
    def call_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf'\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{any_name(tools)}"'


class Mistral(JsonFormat):
    """A list of objects after one tag, or from the 11th tokenizer on, a tag before each name."""

    signs = openers = closers = ("[TOOL_CALLS]",)
    tags = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def read_calls(self, opener: str) -> Reading[bool]:
        if not (name := (yield from self.text.word(NAME))):
            return (yield from self.read_objects())
        if (yield from self.text.take("[CALL_ID]")):
            yield from self.text.word(NAME)
        yield from self.skip("[ARGS]")
        return (yield from self.read_arguments(name))

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return f"[TOOL_CALLS][{', '.join(map(cls.write_object, calls))}]"

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        opener = lark.text("[TOOL_CALLS]")
        if "[ARGS]" not in lark.tag_ids:
            calls = repeated(cls.object_grammar(lark, tools), '", "', parallel)
            return f'{opener} " "? "[" {calls} "]"'
        call = lark.either(f"{lark.text(f'{t.name}[ARGS]')} {lark.arguments(t)}" for t in tools)
        return repeated(f"{opener} {call}", "", parallel)

    @classmethod
    def call_id(cls, given: str | None = None) -> str:
        """Its templates refuse any id but nine letters or digits."""
        if given and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(uuid.uuid4().bytes if given is None else given.encode()).hexdigest()[
            :9
        ]


class Glm4(JsonFormat):
    """Each call is a turn of its own, whose first line is the name."""

    signs = ("<|assistant|>", "observation", "metadata")
    tags = openers = closers = ("<|assistant|>",)
    bare = True

    def read_calls(self, opener: str) -> Reading[None]:
        if name := (yield from self.read_known_name("\n", " \n")):
            yield from self.read_arguments(name)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "<|assistant|>".join(f"{call.name}\n{to_json(call.arguments)}" for call in calls)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.either(lark.text(f"{t.name}\n") + f" {lark.arguments(t)}" for t in tools)
        return repeated(call, lark.text("<|assistant|>"), parallel)

    @classmethod
    def call_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf"{any_name(tools)} ?\n"

    @classmethod
    def turns(cls, message: Message, calls: Sequence[Call]) -> list[Message]:
        turns = [message | {"metadata": c.name, "content": to_json(c.arguments)} for c in calls]
        return [message, *turns] if message["content"].strip() else turns


class DeepSeekV31(JsonFormat):
    """Calls lie between one pair of tags, and each between another."""

    signs: ClassVar[tuple[str, ...]] = (_CALLS_BEGIN,)
    openers = (_CALLS_BEGIN, _CALL_BEGIN)
    closers = (_CALL_END, _CALL_BEGIN, _CALLS_END, "```")
    tags = (_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END)
    head, tail, gap = "{}" + _SEPARATOR, "", ""  # Around the arguments, and between calls.

    def read_calls(self, opener: str) -> Reading[None]:
        """Reads the spellings of both V3 and V3.1, since the later model falls back on either."""
        yield from self.skip(_CALL_BEGIN)
        while name := (yield from self.text.word(NAME)):
            yield from self.skip(_SEPARATOR)
            if name == "function" and not (yield from self.text.sees("{", "```")):
                name = yield from self.text.word(NAME)
            while (yield from self.text.token("```")):
                yield from self.text.take("json")
            if not (name and (yield from self.read_arguments(name))):
                return
            yield from self.skip("```", _CALL_END)
            if not (yield from self.text.sees(_CALL_BEGIN)):
                yield from self.close(_CALLS_END)
                return
            self.next_call()
            yield from self.skip(_CALL_BEGIN)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        bodies = (cls.head.format(c.name) + to_json(c.arguments) + cls.tail for c in calls)
        return _CALLS_BEGIN + cls.gap.join(_CALL_BEGIN + b + _CALL_END for b in bodies) + _CALLS_END

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        body = lark.either(
            f"{lark.text(cls.head.format(tool.name))} {lark.arguments(tool)}" for tool in tools
        )
        call = f"{lark.text(_CALL_BEGIN)} {body} {lark.text(cls.tail + _CALL_END)}"
        calls = repeated(call, lark.text(cls.gap), parallel)
        return f"{lark.text(_CALLS_BEGIN)} {calls} {lark.text(_CALLS_END)}"


class DeepSeekV3(DeepSeekV31):
    signs = (_CALLS_BEGIN, "```json")
    head, tail, gap = "function" + _SEPARATOR + "{}\n```json\n", "\n```", "\n"

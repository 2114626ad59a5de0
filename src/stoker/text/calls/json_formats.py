"""Formats whose arguments are a JSON object, which is passed on as the model writes it."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress

from stoker.text.calls.format import NAME, CallFormat, repeated
from stoker.text.calls.lark import Lark
from stoker.text.calls.tool import Call, Tool, to_json
from stoker.text.scanner import Reading, Sink
from stoker.text.template import Message, without_surrogates


class JsonFormat(CallFormat):
    key = "arguments"

    @classmethod
    def write_object(cls, call: Call) -> str:
        return to_json({"name": call.name, cls.key: call.arguments})

    @classmethod
    def object_grammar(cls, lark: Lark, tools: Sequence[Tool]) -> str:
        heads = (lark.text(f'{{"name": {to_json(tool.name)}, "{cls.key}": ') for tool in tools)
        calls = (f'{head} {lark.arguments(t)} "}}"' for head, t in zip(heads, tools, strict=True))
        return lark.either(calls)

    def read_objects(self) -> Reading[bool]:
        """One object, several or a list of them. Says whether they were all calls."""
        listed = not self.bare and (yield from self.text.take("["))
        if listed and (yield from self.text.token("]")):
            self.text.release()  # How some models say that they call nothing.
            return True
        while (yield from self._read_object()):
            yield from self.text.token(",", ";")
            yield from self.text.space()
            if (yield from self.text.peek()) != "{":
                if listed:
                    yield from self.text.token("]")
                return True
            self.text.keep()
        return False

    def read_arguments(self, name: str) -> Reading[bool]:
        """A call whose name was written outside its JSON."""
        yield from self.text.space()
        if (yield from self.text.peek()) != "{":
            return False
        self.start(name)
        if whole := (yield from self.text.value(self.arguments)):
            self.end()
        return whole

    def _read_object(self) -> Reading[bool]:
        name, early, given = None, list[str](), False
        mark = yield from self.text.take("{")
        while mark in ("{", ","):
            key = yield from self._read_string()
            if key is None or not (yield from self.text.token(":")):
                return False
            if key == "name" and not name:
                name = yield from self._read_string()
                if not name or (self.bare and name not in self.tools):
                    return False
                self.start(name)
                if given:
                    self.end("".join(early))
            elif key in ("arguments", "parameters") and not given:
                if not (
                    given := (yield from self._pass_on(self.arguments if name else early.append))
                ):
                    return False
                if name:
                    self.end()
            elif self.bare and not name and key != "type":
                return False  # An answer in JSON, which should not wait for its end.
            elif not (yield from self.text.value(len)):
                return False
            mark = yield from self.text.token(",", "}")
        if name and mark and not given:
            self.end("{}")
        return bool(name)

    def _pass_on(self, sink: Sink) -> Reading[bool]:
        if (yield from self.text.token("null")):
            sink("{}")
            return True
        if (yield from self.text.peek()) != '"':
            return (yield from self.text.value(sink))
        encoded = yield from self._read_string()  # As on the wire, JSON within a string.
        if encoded is not None:
            sink(encoded or "{}")
        return encoded is not None

    def _read_string(self) -> Reading[str | None]:
        pieces: list[str] = []
        yield from self.text.space()
        if (yield from self.text.peek()) == '"' and (yield from self.text.value(pieces.append)):
            with suppress(ValueError):
                return without_surrogates(json.loads("".join(pieces), strict=False))
        return None


class Hermes(JsonFormat):
    """Also reads a list of calls within one pair of tags, as SmolLM2 writes them."""

    signs = openers = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>")

    def read_calls(self, opener: str) -> Reading[None]:
        yield from self.read_objects()
        yield from self.text.token("</tool_call>")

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
        return repeated(cls.object_grammar(lark, tools), '"; "', parallel)


class Mistral(JsonFormat):
    """A list of objects after one tag, or from the 11th tokenizer on, a tag before each name."""

    signs = openers = ("[TOOL_CALLS]",)
    tags = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def read_calls(self, opener: str) -> Reading[bool]:
        if not (name := (yield from self.text.word(NAME))):
            return (yield from self.read_objects())
        if (yield from self.text.take("[CALL_ID]")):
            yield from self.text.word(NAME)
        yield from self.text.take("[ARGS]")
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
    tags = openers = ("<|assistant|>",)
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
    def turns(cls, message: Message, calls: Sequence[Call]) -> list[Message]:
        turns = [message | {"metadata": c.name, "content": to_json(c.arguments)} for c in calls]
        return [message, *turns] if message["content"].strip() else turns

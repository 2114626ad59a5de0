"""Tool parsers for JSON arguments: hermes, llama3_json, mistral, glm4 and the DeepSeek parsers.

The arguments are streamed to the client while the model writes them.
"""

import hashlib
import re
import uuid
from collections.abc import Container, Sequence
from typing import ClassVar

from stoker.text.scanner import Parsing, Sink
from stoker.text.template import Message
from stoker.text.tool_parsers.abstract_tool_parser import (
    TOOL_NAME,
    ToolParser,
    build_name_pattern,
    repeat_call,
)
from stoker.text.tool_parsers.json_repair import read_json_string, repair_json, stream_json_value
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall, to_json

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_ARGUMENT_KEYS = ("args", "argument", "input", "params")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_FIRST_KEY = re.compile(r"""\{\s{0,40}["']?[\w$.-]{0,64}""")
# DeepSeek's tags have full-width bars, and U+2581 between their words.
_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


class JsonToolParser(ToolParser):
    """The base of parsers whose calls have a JSON object of arguments."""

    name_key: ClassVar[str] = "name"
    arguments_key: ClassVar[str] = "arguments"
    metadata_keys: ClassVar[tuple[str, ...]] = ()  # Other members that every call object has.

    @classmethod
    def format_object(cls, call: ToolCall) -> str:
        """A call as one JSON object with its name and arguments."""
        return to_json({"name": call.name, cls.arguments_key: call.arguments})

    @classmethod
    def build_object_grammar(
        cls, lark: LarkBuilder, tools: Sequence[Tool], allows_type: bool = False
    ) -> str:
        """A Lark expression for one call as a JSON object.

        With `allows_type`, the object may begin with `"type": "function"`.
        """
        starts = ("{", '{"type": "function", ') if allows_type else ("{",)
        calls = []
        for tool in tools:
            head = f'"name": {to_json(tool.name)}, "{cls.arguments_key}": '
            arguments = lark.arguments(tool)
            for start in starts:
                calls.append(f'{lark.text(start + head)} {arguments} "}}"')
        return lark.one_of(calls)

    def parse_objects(self) -> Parsing[bool]:
        """Parse one call object, several, or a list of them. Returns whether all were calls."""
        is_list = not self.allows_untagged_calls and (yield from self.scanner.read_tag("["))
        if is_list and (yield from self.scanner.read_tag_after_space("]")):
            self.scanner.stop_recording()  # Some models write an empty list to call nothing.
            return True
        while (yield from self.parse_object()):
            if not (yield from self._end_after_braces()):
                return False
            if (yield from self.scanner.peek()) != "{":
                if is_list:
                    yield from self.scanner.read_tag_after_space("]")
                return True
            self.begin_next_call()
        return False

    def parse_arguments(self, name: str) -> Parsing[bool]:
        """Parse the arguments of a call whose name came before the JSON. Returns whether valid."""
        yield from self.scanner.read_space()
        has_no_parameters = name in self.tools and not self.tools[name].properties
        if has_no_parameters and (yield from self.scanner.peek_tag(*self.end_tags)):
            self.start_call(name)
            self.end_call("{}")
            return True
        if (yield from self.scanner.peek()) != "{":
            return False
        self.start_call(name)
        if not (
            yield from stream_json_value(self.scanner, self.emit_arguments, self.is_at_call_end)
        ):
            return False
        return (yield from self._end_after_braces())

    def _end_after_braces(self) -> Parsing[bool]:
        """End the call and return True, unless more of its arguments follow.

        In that case the model closed the object too early, and the call is malformed.
        """
        yield from self.skip_tags("}")
        separator = yield from self.scanner.read_tag_after_space(",", ";")
        yield from self.scanner.read_space()
        if separator and (yield from self.scanner.peek_tag('"', "'")):
            return False
        if (yield from self.scanner.peek()) == "{":
            key = (yield from self.scanner.peek_match(_FIRST_KEY)).lstrip("{ \t\r\n\"'")
            if key in self.tool.properties and key not in _CALL_KEYS:
                return False
        self.end_call()
        return True

    def parse_object(self) -> Parsing[bool]:
        """Parse a call object and stream its arguments. Returns whether they are complete."""
        name = ""
        has_arguments = False
        metadata_keys = ("type", *self.metadata_keys)
        early_arguments: list[str] = []  # Arguments that came before the name.
        other_members: dict[str, str] = {}  # Other members of the object, as JSON text.
        delimiter = yield from self.scanner.read_tag("{")
        while delimiter in ("{", ","):
            if delimiter == ",":
                delimiter = yield from self.scanner.read_tag_after_space("}")
                if delimiter:  # The comma was a trailing one.
                    break
            key = yield from read_json_string(self.scanner)
            if key is None or not (yield from self.scanner.read_tag_after_space(":")):
                return False
            if key == self.name_key and not name:
                name = (yield from read_json_string(self.scanner)) or ""
                if not name or (self.allows_untagged_calls and name not in self.tools):
                    return False
                self.start_call(name)
                self.emit_arguments("".join(early_arguments))
            elif key in (self.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                if not (
                    yield from self._stream_arguments(
                        self.emit_arguments if name else early_arguments.append
                    )
                ):
                    return False
                has_arguments = True
            elif self.allows_untagged_calls and not name and key not in metadata_keys:
                return False  # This is an answer in JSON, so stream it as content at once.
            else:
                pieces: list[str] = []
                if not (
                    yield from stream_json_value(self.scanner, pieces.append, self.is_at_call_end)
                ):
                    return False
                other_members[key] = "".join(pieces)
            delimiter = yield from self.scanner.read_tag_after_space(",", "}")
        if not name:
            return False
        declared = self.tool.properties
        other_members = {
            k: v
            for k, v in other_members.items()
            if k not in self.metadata_keys and not _is_call_metadata(k, v, declared)
        }
        if has_arguments:
            is_closed = delimiter or not (yield from self.scanner.peek_tag('"', "'"))
            return bool(is_closed) and not any(
                k in declared or k in _ARGUMENT_KEYS for k in other_members
            )
        if not (delimiter or (yield from self.scanner.peek_tag(*self.end_tags))):
            return False
        self.emit_arguments(_collect_misplaced_arguments(other_members, declared))
        return True

    def _stream_arguments(self, sink: Sink) -> Parsing[bool]:
        """Stream an object, null or a string of JSON as an object. Returns whether it was one."""
        if (yield from self.scanner.read_tag_after_space("null", "None")):
            sink("{}")
            return True
        if (yield from self.scanner.peek()) == "{":
            return (yield from stream_json_value(self.scanner, sink, self.is_at_call_end))
        encoded = yield from read_json_string(self.scanner)  # JSON in a string, as in OpenAI's API.
        try:
            arguments = "" if encoded is None else repair_json(encoded.strip() or "{}")
        except ValueError:
            return False
        sink(arguments)
        return arguments.startswith("{")


def _is_call_metadata(key: str, value: str, declared: Container[str]) -> bool:
    """Whether a member of a call object is OpenAI's `type` or `id`, and not an argument."""
    return (key == "type" and value == '"function"') or (key == "id" and key not in declared)


def _collect_misplaced_arguments(members: dict[str, str], declared: Container[str]) -> str:
    """The arguments of a call that has them beside its name, or under a key such as "args"."""
    if len(members) == 1:
        ((key, value),) = members.items()
        if key not in declared and key in _OTHER_ARGUMENT_KEYS and value.startswith("{"):
            return value
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in members.items()) + "}"


class HermesToolParser(JsonToolParser):
    """hermes: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call.

    It also parses a list of calls within one pair of tags, as SmolLM2 writes them.
    """

    template_markers = start_tags = ("<tool_call>",)
    tags = end_tags = ("<tool_call>", "</tool_call>")

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        yield from self.parse_objects()
        yield from self.read_end_tags("</tool_call>")

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"<tool_call>\n{cls.format_object(call)}\n</tool_call>" for call in calls)

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        opening = lark.text("<tool_call>\n")
        closing = lark.text("\n</tool_call>")
        return repeat_call(
            f"{opening} {cls.build_object_grammar(lark, tools)} {closing}", r'"\n"', parallel
        )


class HermesListToolParser(HermesToolParser):
    """hermes with all calls in one list, which the fallback tool prompt asks a model to write."""

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return f"<tool_call>[{', '.join(map(cls.format_object, calls))}]</tool_call>"

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeat_call(cls.build_object_grammar(lark, tools), '", "', parallel)
        return f"{lark.text('<tool_call>[')} {calls} {lark.text(']</tool_call>')}"


class Llama3JsonToolParser(JsonToolParser):
    """llama3_json: `{"name": ..., "parameters": {...}}`, first in the output or after a tag."""

    template_markers = ("<|start_header_id|>", "ipython")
    tags = start_tags = ("<|python_tag|>",)
    allows_untagged_calls = True
    arguments_key = "parameters"

    def parse_calls(self, start_tag: str) -> Parsing[bool]:
        return self.parse_objects()

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return "; ".join(map(cls.format_object, calls))

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        return repeat_call(
            cls.build_object_grammar(lark, tools, allows_type=True), '"; "', parallel
        )

    @classmethod
    def build_call_start_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf'\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{build_name_pattern(tools)}"'


class MistralToolParser(JsonToolParser):
    """mistral: `[TOOL_CALLS]` and a list of call objects.

    From version 11 of Mistral's tokenizer, each call is `[TOOL_CALLS]name[ARGS]{...}`.
    """

    template_markers = start_tags = end_tags = ("[TOOL_CALLS]",)
    tags = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

    def parse_calls(self, start_tag: str) -> Parsing[bool]:
        if not (name := (yield from self.scanner.read_while(TOOL_NAME))):
            return (yield from self.parse_objects())
        if (yield from self.scanner.read_tag("[CALL_ID]")):
            yield from self.scanner.read_while(TOOL_NAME)
        yield from self.skip_tags("[ARGS]")
        return (yield from self.parse_arguments(name))

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return f"[TOOL_CALLS][{', '.join(map(cls.format_object, calls))}]"

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        start_tag = lark.text("[TOOL_CALLS]")
        if "[ARGS]" not in lark.tag_ids:
            calls = repeat_call(cls.build_object_grammar(lark, tools), '", "', parallel)
            return f'{start_tag} " "? "[" {calls} "]"'
        header = lark.text("[ARGS]")
        if "[CALL_ID]" in lark.tag_ids:
            header = f"({lark.text('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {header}"
        call = lark.one_of(
            f"{lark.text(tool.name)} {header} {lark.arguments(tool)}" for tool in tools
        )
        return repeat_call(f"{start_tag} {call}", "", parallel)

    @classmethod
    def make_call_id(cls, given: str | None = None) -> str:
        """An id of nine letters or digits, since Mistral's templates refuse any other."""
        if given and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        seed = uuid.uuid4().bytes if given is None else given.encode()
        return hashlib.sha256(seed).hexdigest()[:9]


class Glm4ToolParser(JsonToolParser):
    """glm4: each call is an assistant turn, with the name on one line and the JSON on the next."""

    template_markers = ("<|assistant|>", "observation", "metadata")
    tags = start_tags = end_tags = ("<|assistant|>",)
    allows_untagged_calls = True

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        if name := (yield from self.read_known_name("\n", " \n")):
            yield from self.parse_arguments(name)

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return "<|assistant|>".join(f"{call.name}\n{to_json(call.arguments)}" for call in calls)

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.one_of(
            lark.text(f"{tool.name}\n") + f" {lark.arguments(tool)}" for tool in tools
        )
        return repeat_call(call, lark.text("<|assistant|>"), parallel)

    @classmethod
    def build_call_start_pattern(cls, tools: Sequence[Tool]) -> str:
        return rf"{build_name_pattern(tools)} ?\n"

    @classmethod
    def format_as_content(cls, message: Message, calls: Sequence[ToolCall]) -> list[Message]:
        turns = [
            message | {"metadata": call.name, "content": to_json(call.arguments)} for call in calls
        ]
        return [message, *turns] if message["content"].strip() else turns


class DeepSeekV31ToolParser(JsonToolParser):
    """deepseek_v31: `name`, a separator and JSON. Tags surround each call, and all the calls."""

    template_markers: ClassVar[tuple[str, ...]] = (_CALLS_BEGIN,)
    start_tags = (_CALLS_BEGIN, _CALL_BEGIN)
    end_tags = (_CALL_END, _CALL_BEGIN, _CALLS_END, "```")
    tags = (_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END)
    before_arguments = "{}" + _SEPARATOR  # The braces stand for the tool's name.
    after_arguments = ""
    call_separator = ""

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        """Parse the syntax of V3 or of V3.1, since the later model may write either."""
        yield from self.skip_tags(_CALL_BEGIN)
        while name := (yield from self.scanner.read_while(TOOL_NAME)):
            yield from self.skip_tags(_SEPARATOR)
            if name == "function" and not (yield from self.scanner.peek_tag("{", "```")):
                name = yield from self.scanner.read_while(TOOL_NAME)
            while (yield from self.scanner.read_tag_after_space("```")):
                yield from self.scanner.read_tag("json")
            if not (name and (yield from self.parse_arguments(name))):
                return
            yield from self.skip_tags("```", _CALL_END)
            if not (yield from self.scanner.peek_tag(_CALL_BEGIN)):
                yield from self.read_end_tags(_CALLS_END)
                return
            self.begin_next_call()
            yield from self.skip_tags(_CALL_BEGIN)

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        bodies = (
            cls.before_arguments.format(call.name) + to_json(call.arguments) + cls.after_arguments
            for call in calls
        )
        return (
            _CALLS_BEGIN
            + cls.call_separator.join(_CALL_BEGIN + body + _CALL_END for body in bodies)
            + _CALLS_END
        )

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        body = lark.one_of(
            f"{lark.text(cls.before_arguments.format(tool.name))} {lark.arguments(tool)}"
            for tool in tools
        )
        call = f"{lark.text(_CALL_BEGIN)} {body} {lark.text(cls.after_arguments + _CALL_END)}"
        calls = repeat_call(call, lark.text(cls.call_separator), parallel)
        return f"{lark.text(_CALLS_BEGIN)} {calls} {lark.text(_CALLS_END)}"


class DeepSeekV3ToolParser(DeepSeekV31ToolParser):
    """deepseek_v3: like deepseek_v31, with the arguments in a Markdown code block."""

    template_markers = (_CALLS_BEGIN, "```json")
    before_arguments = "function" + _SEPARATOR + "{}\n```json\n"
    after_arguments = "\n```"
    call_separator = "\n"

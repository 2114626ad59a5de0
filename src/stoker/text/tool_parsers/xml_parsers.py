"""Tool parsers for arguments between XML-like tags, with unquoted strings: glm45 and qwen3_coder.

A value may contain any text, tags included, and a model may drop or repeat a tag. So whether a tag
is markup or part of a value is decided by what follows it. A call that stays ambiguous gets no
`ToolCallEnd`.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from stoker.text.scanner import Parsing, Sink
from stoker.text.tool_parsers.abstract_tool_parser import TOOL_NAME, repeat_call
from stoker.text.tool_parsers.key_value import (
    KeyValueToolParser,
    build_arguments_grammar,
    build_key_grammar,
    build_unquoted_value,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.schemas import ANY_STRING
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, ToolCall, literal_to_json, to_json

_KEY = re.compile(r"[^<>\n]*")

Following = Literal["key", "end", "broken"]  # What follows a value.


class ArgumentHeader(NamedTuple):
    """The tags and the key that come before an argument's value."""

    key: str  # Empty if the text proved not to be a header.
    text: str
    is_complete: bool  # Whether it has all its tags.


@dataclass
class ArgumentValue:
    """An argument's value while it is parsed. A string may be long, so it is streamed at once."""

    key: str
    is_inline: bool  # Whether it begins on the line of its header.
    stream: Sink | None = None
    pieces: list[str] = field(default_factory=list)
    open_headers: int = 0  # Headers quoted in it whose closing tags are still to come.
    quotes_argument: bool = False
    quotes_call: bool = False
    is_closed: bool = False  # Whether its own closing tag was found.
    next_header: ArgumentHeader | None = None  # Set if the next header ended this value.

    def add(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            if self.stream:
                self.stream(text)


class XmlToolParser(KeyValueToolParser):
    """The base of parsers whose arguments are each a header, a value and a closing tag.

    Methods that return `Following | None` return None when the value continues.
    """

    key_start: ClassVar[str]
    value_start: ClassVar[str]  # A value that contains this may contain `value_end` as text.
    value_end: ClassVar[str]
    call_end_tags: ClassVar[tuple[str, ...]]
    padding: ClassVar[str]  # White space between a value and its tags, which is not part of it.

    @abstractmethod
    def read_header(self) -> Parsing[ArgumentHeader]:
        """Read an argument's header, from after its `key_start` tag."""

    @abstractmethod
    def may_hide_argument(self, value: str) -> bool:
        """Whether this value could be two arguments, of which the second lost its header."""

    def parse_call(self, name: str, needs_outer_end: bool = True) -> Parsing[None]:
        """Parse a call from after its name. `needs_outer_end` requires its `</tool_call>`."""
        self.start_call(name)
        self._needs_outer_end = needs_outer_end
        self._values: dict[str, str] = {}
        self._trailing_text = ""  # Text that was read after the call's last tag.
        if (yield from self.scanner.read_tag_after_space(*self.call_end_tags)):
            self.end_call("}")
            yield from self.read_end_tags(*self.call_end_tags)
            return
        following: Following = (
            "key" if (yield from self.scanner.read_tag(self.key_start)) else "broken"
        )
        header: ArgumentHeader | None = None
        while following == "key":
            if header is None:
                header = yield from self.read_header()
            if not header.key:
                return
            following, header = yield from self._parse_argument(header)
        has_all_arguments = self._values.keys() >= self.tool.properties.keys()
        is_ambiguous = not has_all_arguments and any(
            map(self.may_hide_argument, self._values.values())
        )
        if following == "end" and not is_ambiguous:
            self.end_call("}")
            self.emit_trailing_text(self._trailing_text)

    def _parse_argument(
        self, header: ArgumentHeader
    ) -> Parsing[tuple[Following, ArgumentHeader | None]]:
        """Parse and emit one value. Returns what follows, and the next header if it was read.

        An argument may be repeated only with the same value.
        """
        key = header.key
        types = self.tool.types.get(key, set()) - {ANY_STRING}
        is_repeated = key in self._values
        is_streamed = types == {"string"}
        value = ArgumentValue(key, is_inline=not header.text.endswith(self.padding))
        if not is_repeated:
            self.emit_key(key)
            if is_streamed:
                self.emit_arguments('"')
                value.stream = lambda text: self.emit_arguments(to_json(text)[1:-1])
        following = yield from self._read_value(value)
        text = "".join(value.pieces)
        if following == "broken" or self._values.setdefault(key, text) != text:
            return "broken", None
        if not value.is_closed and self._may_have_ended(key, text):
            return "broken", None
        if not is_repeated:
            self.emit_arguments('"' if is_streamed else literal_to_json(text, types))
        return following, value.next_header

    def _may_have_ended(self, key: str, text: str) -> bool:
        """Whether a value with no closing tag contains what may be a misspelt one."""
        if self.value_end.removesuffix(">") in text:
            return True
        is_misnamed = text.rstrip().endswith((f"</{key}>", "</arg_key>"))
        return is_misnamed and f"<{key}" not in text

    def _read_value(self, value: ArgumentValue) -> Parsing[Following]:
        """Read a value up to the tag that ends it, and return what follows."""
        starts = (self.key_start, *self.start_tags)
        ends = (self.value_end, *self.call_end_tags)
        unbracketed = self.value_end.removesuffix(">") + "\n"
        tags = _with_newlines(*starts, *ends, unbracketed)
        while found := (yield from self.scanner.stream_until(tags, value.add)):
            tag = found.removeprefix("\n")
            if tag in ends:
                following = yield from self._after_closing_tag(value, found)
            elif tag == unbracketed:
                following = yield from self._after_unbracketed(value, found.removesuffix("\n"))
            elif tag == self.key_start:
                following = yield from self._after_key_start(value, found)
            else:
                following = None
                value.quotes_call = True
                value.add(found)
            if following:
                return following
        return "broken"

    def _after_unbracketed(self, value: ArgumentValue, found: str) -> Parsing[Following | None]:
        """Handle a closing tag that has a newline in place of its `>`.

        It ends the value if another argument or the end of the call follows.
        """
        if (yield from self.scanner.peek_tag(self.key_start, *self.call_end_tags)):
            return (yield from self._after_closing_tag(value, f"{found}>"))
        if (yield from self.scanner.read_tag(self.value_end)):
            value.add(found)
            return (yield from self._after_closing_tag(value, f"\n{self.value_end}"))
        value.add(f"{found}\n")
        return None

    def _after_key_start(self, value: ArgumentValue, found: str) -> Parsing[Following | None]:
        """Handle a header within a value: it is quoted, or the value lost its closing tag."""
        header = yield from self.read_header()
        is_on_own_line = found.startswith(self.padding) or header.text.endswith(self.padding)
        declared = self.tool.properties
        if (
            header.key
            and (header.is_complete or header.key in declared)
            and (is_on_own_line or value.is_inline)
        ):
            if header.key == value.key and not value.pieces:  # The header is repeated.
                return None
            is_expected = header.key in declared or not declared
            is_new = header.key != value.key and header.key not in self._values
            if is_expected and is_new and not value.quotes_argument and not value.quotes_call:
                value.next_header = header
                return "key"
            value.quotes_argument = True
            value.open_headers += 1
        elif header.text.endswith("\n") and (yield from self.scanner.read_tag(self.value_end)):
            # The newline that was read with the header belongs to the closing tag.
            value.add(found + header.text.removesuffix("\n"))
            return (yield from self._after_closing_tag(value, f"\n{self.value_end}"))
        value.add(found + header.text)
        return None

    def _after_closing_tag(self, value: ArgumentValue, found: str) -> Parsing[Following | None]:
        """Read a run of closing tags. They are text, unless what comes next can follow a value."""
        first = found.removeprefix("\n")
        run = [(found.removesuffix(first), first)]  # Each tag, with the white space before it.
        while True:
            space = yield from self.scanner.read_space()
            if not (tag := (yield from self.scanner.read_tag(self.value_end, *self.call_end_tags))):
                break
            run.append((space, tag))
        value_ends = [index for index, (_, tag) in enumerate(run) if tag == self.value_end]
        num_quoted = min(value.open_headers, len(value_ends))
        value.open_headers -= num_quoted
        own_ends = value_ends[num_quoted:]

        following = yield from self._classify_following(run[-1][1], bool(own_ends), value)
        lacks_one_tag = run[0][0] == "\n" and len(run) == len(self.call_end_tags) and not num_quoted
        if following == "end" or (
            following is None and lacks_one_tag and run[-1][1] in self.call_end_tags
        ):
            ahead = [space]
            following = yield from self._look_past_call_end(following, ahead.append)
            space = "".join(ahead)
        if following is None:
            value.add("".join(map("".join, run)) + space)
            if space.endswith(self.padding) and (yield from self.scanner.read_tag(self.key_start)):
                return (yield from self._after_key_start(value, self.key_start))
            return None
        if own_ends:
            value.is_closed = True
            index = self._find_closing_tag(run, own_ends, value)
            value.add("".join(map("".join, run[:index])) + run[index][0].removesuffix(self.padding))
        if following == "end":
            self._trailing_text = space
        return following

    def _classify_following(
        self, last_tag: str, is_closed: bool, value: ArgumentValue
    ) -> Parsing[Following | None]:
        """Decide what follows a run of closing tags that ends with `last_tag`.

        `is_closed` says whether one of them is the value's own.
        """
        if last_tag == self.value_end:
            if is_closed and (yield from self.scanner.read_tag(self.key_start)):
                return "key"
        elif is_closed and (last_tag == self.call_end_tags[-1] or not self._needs_outer_end):
            return "end"
        if not is_closed and value.quotes_argument:
            return None
        if (yield from self.scanner.peek_tag(*self.start_tags)):
            return "end" if is_closed or not value.quotes_call else None
        if (yield from self.scanner.peek()):
            return None
        return "broken" if self.is_truncated and last_tag == self.value_end else "end"

    def _look_past_call_end(
        self, following: Following | None, sink: Sink
    ) -> Parsing[Following | None]:
        """Decide whether text after a call's apparent end is content or more of the value.

        The next tag decides, or the lack of one.
        """
        ends = _with_newlines(self.value_end, *(() if following else self.call_end_tags))
        tag = yield from self.scanner.stream_before((*ends, self.key_start, *self.start_tags), sink)
        if tag.endswith(self.value_end):
            return None
        return following if tag or self.is_truncated else "end"

    def _find_closing_tag(
        self, run: list[tuple[str, str]], own_ends: list[int], value: ArgumentValue
    ) -> int:
        """The index of the tag that ends the value: the last, unless it repeats the first."""
        is_in_place = run[own_ends[0]][0].endswith(self.padding)
        if len(own_ends) > 1 and is_in_place and self.value_start not in "".join(value.pieces):
            return own_ends[0]
        return own_ends[-1]


class Glm45ToolParser(XmlToolParser):
    """glm45: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

    GLM-4.5 puts a newline between tags, and its successors put nothing.
    """

    template_markers = ("<arg_key>",)
    start_tags = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    key_start = "<arg_key>"
    value_start = "<arg_value>"
    value_end = "</arg_value>"
    padding = ""
    call_end_tags = end_tags = ("</tool_call>",)

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        name = yield from self.scanner.read_while(TOOL_NAME)
        yield from self.scanner.read_space()
        if name and (yield from self.scanner.peek_tag(self.key_start, *self.call_end_tags)):
            yield from self.parse_call(name)

    def read_header(self) -> Parsing[ArgumentHeader]:
        pieces = []
        while tag := (yield from self.scanner.read_tag(self.key_start)):
            pieces.append(tag)
        key = yield from self.scanner.read_while(_KEY)
        pieces.append(key)
        has_key_end = has_value_start = False
        while tag := (yield from self.scanner.read_tag("</arg_key>")):
            pieces.append(tag)
            pieces.append((yield from self.scanner.read_space()))
            has_key_end = True
        while tag := (yield from self.scanner.read_tag(self.value_start, f"\n{self.value_start}")):
            pieces.append(tag)
            has_value_start = True
        is_empty = not has_value_start and (
            yield from self.scanner.peek_tag(self.key_start, *self.call_end_tags)
        )
        has_value = has_value_start or (has_key_end and not is_empty)
        return ArgumentHeader(
            key.strip() if has_value else "", "".join(pieces), has_key_end and has_value_start
        )

    def may_hide_argument(self, value: str) -> bool:
        return re.search(r"</arg_value>\s*([\w$.-]+</arg_key>|<arg_value>)", value) is not None

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        pair = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
        return "\n".join(
            f"<tool_call>{call.name}\n{_format_pairs(pair, call)}</tool_call>" for call in calls
        )

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        newline = r'"\n"?'
        opening = lark.text("<tool_call>")
        closing = lark.text("</tool_call>")

        def call(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                value = build_unquoted_value(lark, tool, parameter, "", "</arg_value>")
                key = build_key_grammar(lark, parameter.key)
                header = f"{lark.text('<arg_key>')} {key} {lark.text('</arg_key>')}"
                return f"{header} {newline} {lark.text('<arg_value>')} {value} {newline}"

            return f"{lark.text(tool.name)} {newline} {build_arguments_grammar(lark, tool, pair)}"

        return repeat_call(
            f"{opening} {lark.one_of(map(call, tools))} {closing}", newline, parallel
        )


class Qwen3CoderToolParser(XmlToolParser):
    """qwen3_coder: `<tool_call><function=name><parameter=key>value</parameter>...`."""

    template_markers = ("<function=", "<parameter=")
    start_tags = ("<tool_call>", "<function=")  # The model sometimes omits the outer tag.
    tags = ("<tool_call>", "</tool_call>")
    key_start = "<parameter="
    value_start = "<parameter"
    value_end = "</parameter>"
    padding = "\n"
    call_end_tags = end_tags = ("</function>", "</tool_call>")

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        has_outer_tag = start_tag == "<tool_call>"
        if has_outer_tag and not (yield from self.skip_tags("<function=")):
            return
        name = yield from self.scanner.read_while(TOOL_NAME)
        if not (
            name
            and (has_outer_tag or name in self.tools)
            and (yield from self.scanner.read_tag(">", "\n"))
        ):
            return
        yield from self.skip_tags(f"<function={name}>")
        if has_outer_tag or (yield from self.scanner.peek_tag(self.key_start, *self.call_end_tags)):
            yield from self.parse_call(name, needs_outer_end=has_outer_tag)

    def read_header(self) -> Parsing[ArgumentHeader]:
        pieces = []
        while tag := (yield from self.scanner.read_tag(self.key_start)):
            pieces.append(tag)
        key = yield from self.scanner.read_while(_KEY)
        bracket = yield from self.scanner.read_tag(">")
        newline = yield from self.scanner.read_tag("\n")
        text = "".join([*pieces, key, bracket, newline])
        return ArgumentHeader(key.strip() if bracket or newline else "", text, bool(bracket))

    def may_hide_argument(self, value: str) -> bool:
        before, end_tag, _ = value.partition("\n</parameter>\n")
        return bool(end_tag) and self.value_start not in before

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        pair = "<parameter={}>\n{}\n</parameter>\n"
        functions = (
            f"<function={call.name}>\n{_format_pairs(pair, call)}</function>" for call in calls
        )
        return "\n".join(f"<tool_call>\n{function}\n</tool_call>" for function in functions)

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                value = build_unquoted_value(lark, tool, parameter, "\n", "</parameter>")
                return rf'"<parameter=" {build_key_grammar(lark, parameter.key)} ">\n" {value} "\n"'

            return (
                lark.text(f"<function={tool.name}>\n")
                + f" {build_arguments_grammar(lark, tool, pair)}"
            )

        opening = lark.text("<tool_call>\n")
        closing = lark.text("</function>\n</tool_call>")
        return repeat_call(
            f"{opening} {lark.one_of(map(call, tools))} {closing}", r'"\n"', parallel
        )


def _with_newlines(*tags: str) -> tuple[str, ...]:
    """Each tag, both alone and after a newline."""
    return tuple(newline + tag for tag in tags for newline in ("", "\n"))


def _format_pairs(pattern: str, call: ToolCall) -> str:
    """A call's arguments, each filled into `pattern`. Strings are not quoted."""
    pairs = call.arguments.items()
    return "".join(pattern.format(k, v if isinstance(v, str) else to_json(v)) for k, v in pairs)

"""Formats that write each argument between tags, with strings bare.

A value may hold any text, tags included, and a model may drop or double a tag. So a tag counts only
by what follows it. Where two readings remain, the call is left without an end.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from stoker.text.scanner import Reading, Sink
from stoker.text.tool_parsers.format import NAME, repeated
from stoker.text.tool_parsers.keyed_formats import KeyedFormat, key_grammar, keyed_arguments
from stoker.text.tool_parsers.lark import Lark
from stoker.text.tool_parsers.schemas import ANY_STRING
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Call, Tool, to_json, typed

_KEY = re.compile(r"[^<>\n]*")

Next = Literal["key", "end", "broken"]  # What follows a value.


class Head(NamedTuple):
    """What comes before a value."""

    key: str  # Empty if the text is not a head after all.
    text: str
    whole: bool  # It has all its tags.


@dataclass
class Value:
    """A value as it is read. A string, which may be long, goes to `stream` at once."""

    key: str
    inline: bool  # It begins on the line of its head.
    stream: Sink | None = None
    pieces: list[str] = field(default_factory=list)
    open_heads: int = 0  # Of arguments that it quotes.
    quotes_argument: bool = False
    quotes_call: bool = False
    closed: bool = False  # By its own closing tag.
    next_head: Head | None = None  # If the next argument's has been read too.

    def add(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            if self.stream:
                self.stream(text)


class TaggedFormat(KeyedFormat):
    key_start: ClassVar[str]
    value_start: ClassVar[str]  # A value that has this may have `value_end` as its own text.
    value_end: ClassVar[str]
    call_ends: ClassVar[tuple[str, ...]]
    gap: ClassVar[str]  # Stands between a value and its tags, and is not part of it.

    @abstractmethod
    def read_head(self) -> Reading[Head]:
        """Read on from `key_start`."""

    @abstractmethod
    def may_hide_argument(self, value: str) -> bool:
        """Whether this value could be two, of which the second lost its head."""

    def read_call(self, name: str, outer_end: bool = True) -> Reading[None]:
        """Read on from a call's name. Without `outer_end`, it needs no `</tool_call>`."""
        self.start(name)
        self._outer_end = outer_end
        self._values: dict[str, str] = {}
        self._beyond = ""  # What was read after the call's last tag.
        if (yield from self.text.token(*self.call_ends)):
            self.end("}")
            yield from self.close(*self.call_ends)
            return
        following: Next = "key" if (yield from self.text.take(self.key_start)) else "broken"
        head: Head | None = None
        while following == "key":
            if not (head := head or (yield from self.read_head())).key:
                return
            following, head = yield from self._read_argument(head)
        complete = self._values.keys() >= self.tool.properties.keys()
        doubtful = not complete and any(map(self.may_hide_argument, self._values.values()))
        if following == "end" and not doubtful:
            self.end("}")
            self.after_call(self._beyond)

    def _read_argument(self, head: Head) -> Reading[tuple[Next, Head | None]]:
        key = head.key
        types = self.tool.types.get(key, set()) - {ANY_STRING}
        again, streamed = key in self._values, types == {"string"}
        value = Value(key, inline=not head.text.endswith(self.gap))
        if not again:
            self.key(key)
            if streamed:
                self.arguments('"')
                value.stream = lambda text: self.arguments(to_json(text)[1:-1])
        following = yield from self._read_value(value)
        text = "".join(value.pieces)
        if following == "broken" or self._values.setdefault(key, text) != text:
            return "broken", None
        if not value.closed and self._may_have_ended(key, text):
            return "broken", None
        if not again:
            self.arguments('"' if streamed else typed(text, types))
        return following, value.next_head

    def _may_have_ended(self, key: str, text: str) -> bool:
        """Whether a value with no closing tag holds what the model may have meant for one."""
        if self.value_end.removesuffix(">") in text:
            return True
        misnamed = text.rstrip().endswith((f"</{key}>", "</arg_key>"))
        return misnamed and f"<{key}" not in text

    def _read_value(self, value: Value) -> Reading[Next]:
        starts = (self.key_start, *self.openers)
        ends = (self.value_end, *self.call_ends)
        unbracketed = self.value_end.removesuffix(">") + "\n"
        tags = _with_newlines(*starts, *ends, unbracketed)
        while found := (yield from self.text.until(tags, value.add)):
            tag = found.removeprefix("\n")
            if tag in ends:
                following = yield from self._after_closing_tag(value, found)
            elif tag == unbracketed:
                following = yield from self._after_unbracketed(value, found.removesuffix("\n"))
            elif tag == self.key_start:
                following = yield from self._after_key_start(value, found)
            else:
                following, value.quotes_call = None, True
                value.add(found)
            if following:
                return following
        return "broken"

    def _after_unbracketed(self, value: Value, found: str) -> Reading[Next | None]:
        """A closing tag with a newline for its bracket counts if what follows can follow it."""
        if (yield from self.text.sees(self.key_start, *self.call_ends)):
            return (yield from self._after_closing_tag(value, f"{found}>"))
        if (yield from self.text.take(self.value_end)):
            value.add(found)
            return (yield from self._after_closing_tag(value, f"\n{self.value_end}"))
        value.add(f"{found}\n")
        return None

    def _after_key_start(self, value: Value, found: str) -> Reading[Next | None]:
        """A head within a value is the next argument's if the value's closing tag was lost."""
        head = yield from self.read_head()
        own_line = found.startswith(self.gap) or head.text.endswith(self.gap)
        declared = self.tool.properties
        if head.key and (head.whole or head.key in declared) and (own_line or value.inline):
            if head.key == value.key and not value.pieces:  # Doubled.
                return None
            expected = head.key in declared or not declared
            new = head.key != value.key and head.key not in self._values
            if expected and new and not value.quotes_argument and not value.quotes_call:
                value.next_head = head
                return "key"
            value.quotes_argument = True
            value.open_heads += 1
        value.add(found + head.text)
        return None

    def _after_closing_tag(self, value: Value, found: str) -> Reading[Next | None]:
        """Read a run of closing tags. They are text unless what follows can follow a value."""
        first = found.removeprefix("\n")
        run = [(found.removesuffix(first), first)]  # Each tag, with the white space before it.
        while True:
            space = yield from self.text.space()
            if not (tag := (yield from self.text.take(self.value_end, *self.call_ends))):
                break
            run.append((space, tag))
        value_ends = [at for at, (_, tag) in enumerate(run) if tag == self.value_end]
        quoted = min(value.open_heads, len(value_ends))
        value.open_heads -= quoted
        own_ends = value_ends[quoted:]

        following = yield from self._what_follows(run[-1][1], bool(own_ends), value)
        lost_one = run[0][0] == "\n" and len(run) == len(self.call_ends) and not quoted
        if following == "end" or (following is None and lost_one and run[-1][1] in self.call_ends):
            ahead = [space]
            following = yield from self._look_beyond(following, ahead.append)
            space = "".join(ahead)
        if following is None:
            value.add("".join(map("".join, run)) + space)
            if space.endswith(self.gap) and (yield from self.text.take(self.key_start)):
                return (yield from self._after_key_start(value, self.key_start))
            return None
        if own_ends:
            value.closed = True
            at = self._closing_tag(run, own_ends, value)
            value.add("".join(map("".join, run[:at])) + run[at][0].removesuffix(self.gap))
        if following == "end":
            self._beyond = space
        return following

    def _what_follows(self, last: str, closed: bool, value: Value) -> Reading[Next | None]:
        """After closing tags, of which one is the value's own if it is `closed`."""
        if last == self.value_end:
            if closed and (yield from self.text.take(self.key_start)):
                return "key"
        elif closed and (last == self.call_ends[-1] or not self._outer_end):
            return "end"
        if not closed and value.quotes_argument:
            return None
        if (yield from self.text.sees(*self.openers)):
            return "end" if closed or not value.quotes_call else None
        if (yield from self.text.peek()):
            return None
        return "broken" if self.cut and last == self.value_end else "end"

    def _look_beyond(self, following: Next | None, sink: Sink) -> Reading[Next | None]:
        """Text follows a call's end. The next tag, or the lack of one, shows whose text it is."""
        ends = _with_newlines(self.value_end, *(() if following else self.call_ends))
        tag = yield from self.text.before((*ends, self.key_start, *self.openers), sink)
        if tag.endswith(self.value_end):
            return None
        return following if tag or self.cut else "end"

    def _closing_tag(self, run: list[tuple[str, str]], own_ends: list[int], value: Value) -> int:
        """Which tag of the run ends the value: the last, unless the others only double it."""
        in_place = run[own_ends[0]][0].endswith(self.gap)
        if len(own_ends) > 1 and in_place and self.value_start not in "".join(value.pieces):
            return own_ends[0]
        return own_ends[-1]


class Glm45(TaggedFormat):
    """GLM-4.5 puts a newline between tags, and its successors put nothing."""

    signs = ("<arg_key>",)
    openers = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    key_start, value_start, value_end, gap = "<arg_key>", "<arg_value>", "</arg_value>", ""
    call_ends = closers = ("</tool_call>",)

    def read_calls(self, opener: str) -> Reading[None]:
        name = yield from self.text.word(NAME)
        yield from self.text.space()
        if name and (yield from self.text.sees(self.key_start, *self.call_ends)):
            yield from self.read_call(name)

    def read_head(self) -> Reading[Head]:
        pieces = []
        while tag := (yield from self.text.take(self.key_start)):
            pieces.append(tag)
        key = yield from self.text.word(_KEY)
        pieces.append(key)
        closed = opened = False
        while tag := (yield from self.text.take("</arg_key>")):
            pieces += tag, (yield from self.text.space())
            closed = True
        while tag := (yield from self.text.take(self.value_start, f"\n{self.value_start}")):
            pieces.append(tag)
            opened = True
        empty = not opened and (yield from self.text.sees(self.key_start, *self.call_ends))
        has_value = opened or (closed and not empty)
        return Head(key.strip() if has_value else "", "".join(pieces), closed and opened)

    def may_hide_argument(self, value: str) -> bool:
        return re.search(r"</arg_value>\s*([\w$.-]+</arg_key>|<arg_value>)", value) is not None

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        pair = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
        return "\n".join(f"<tool_call>{c.name}\n{_pairs(pair, c)}</tool_call>" for c in calls)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        gap, opening, closing = r'"\n"?', lark.text("<tool_call>"), lark.text("</tool_call>")

        def call(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                value = _bare_value(lark, tool, parameter, "", "</arg_value>")
                key = key_grammar(lark, parameter.key)
                head = f"{lark.text('<arg_key>')} {key} {lark.text('</arg_key>')}"
                return f"{head} {gap} {lark.text('<arg_value>')} {value} {gap}"

            return f"{lark.text(tool.name)} {gap} {keyed_arguments(lark, tool, pair)}"

        return repeated(f"{opening} {lark.either(map(call, tools))} {closing}", gap, parallel)


class Qwen3Coder(TaggedFormat):
    signs = ("<function=", "<parameter=")
    openers = ("<tool_call>", "<function=")  # It sometimes leaves out the outer tag.
    tags = ("<tool_call>", "</tool_call>")
    key_start, value_start, value_end, gap = "<parameter=", "<parameter", "</parameter>", "\n"
    call_ends = closers = ("</function>", "</tool_call>")

    def read_calls(self, opener: str) -> Reading[None]:
        tagged = opener == "<tool_call>"
        if tagged and not (yield from self.skip("<function=")):
            return
        name = yield from self.text.word(NAME)
        if not (name and (tagged or name in self.tools) and (yield from self.text.take(">", "\n"))):
            return
        yield from self.skip(f"<function={name}>")
        if tagged or (yield from self.text.sees(self.key_start, *self.call_ends)):
            yield from self.read_call(name, outer_end=tagged)

    def read_head(self) -> Reading[Head]:
        pieces = []
        while tag := (yield from self.text.take(self.key_start)):
            pieces.append(tag)
        key = yield from self.text.word(_KEY)
        bracket = yield from self.text.take(">")
        newline = yield from self.text.take("\n")
        text = "".join([*pieces, key, bracket, newline])
        return Head(key.strip() if bracket or newline else "", text, bool(bracket))

    def may_hide_argument(self, value: str) -> bool:
        before, closer, _ = value.partition("\n</parameter>\n")
        return bool(closer) and self.value_start not in before

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        pair = "<parameter={}>\n{}\n</parameter>\n"
        functions = (f"<function={c.name}>\n{_pairs(pair, c)}</function>" for c in calls)
        return "\n".join(f"<tool_call>\n{function}\n</tool_call>" for function in functions)

    @classmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            def pair(parameter: Parameter) -> str:
                value = _bare_value(lark, tool, parameter, "\n", "</parameter>")
                return rf'"<parameter=" {key_grammar(lark, parameter.key)} ">\n" {value} "\n"'

            return lark.text(f"<function={tool.name}>\n") + f" {keyed_arguments(lark, tool, pair)}"

        opening, closing = lark.text("<tool_call>\n"), lark.text("</function>\n</tool_call>")
        return repeated(f"{opening} {lark.either(map(call, tools))} {closing}", r'"\n"', parallel)


def _with_newlines(*tags: str) -> tuple[str, ...]:
    return tuple(newline + tag for tag in tags for newline in ("", "\n"))


def _pairs(pattern: str, call: Call) -> str:
    pairs = call.arguments.items()
    return "".join(pattern.format(k, v if isinstance(v, str) else to_json(v)) for k, v in pairs)


def _bare_value(lark: Lark, tool: Tool, parameter: Parameter, gap: str, closer: str) -> str:
    """A value and its closing tag, where a string has no quotes."""
    if "string" not in parameter.types:
        return f"{lark.argument(tool, parameter)} {lark.text(gap + closer)}"
    if restricted := lark.strict_string(tool, parameter, gap + closer):
        return restricted
    if ANY_STRING in parameter.types:
        return lark.until(closer)
    return lark.listed_value(tool, parameter, gap + closer)

"""What every format of tool calls has: a parser, a writer and a grammar."""

import re
import uuid
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from stoker.text.events import Arguments, CallEnd, CallStart, Content, Event
from stoker.text.scanner import Reading, Scanner
from stoker.text.template import Message
from stoker.text.tool_parsers.lark import Lark
from stoker.text.tool_parsers.tool import Call, Tool

NAME = re.compile(r"[^\s<>\[\]{}]*")


class CallFormat(ABC):
    """An instance reads one output.

    What only looked like a call is given back as content, and so is a call of a tool that was not
    offered. A call that has begun and cannot be read to its end gets no `CallEnd`.
    """

    signs: ClassVar[tuple[str, ...]]  # A template that has all of these uses this format.
    tags: ClassVar[tuple[str, ...]] = ()  # Those that a tokenizer may hold as special tokens.
    openers: ClassVar[tuple[str, ...]] = ()
    closers: ClassVar[tuple[str, ...]] = ()  # Tags that follow a call's arguments.
    # Calls may begin the output with no opener, and then only a known name makes them calls.
    bare: ClassVar[bool] = False

    def __init__(self, tools: Mapping[str, Tool], sorted_names: Sequence[str] = ()) -> None:
        self.tools, self.text = tools, Scanner()
        self._names = sorted_names or sorted(tools)
        self.content_end = 0  # The position in the text where the last content ended.
        self.cut = False  # Whether a limit ended the text, so that more was to come.
        self._count = 0
        self.tool = Tool("", {})  # Of the call that was started last.
        self._offered = True
        self._events: list[Event] = []
        self._blank: list[str] | None = []  # White space with only calls around it is dropped.
        self._reading = self._read()

    @classmethod
    def factory(cls, tools: Mapping[str, Tool]) -> Callable[[], "CallFormat"]:
        """Makes a parser for each choice. Work that grows with the tools is done here, once."""
        return partial(cls, tools, sorted(tools))

    @abstractmethod
    def read_calls(self, opener: str) -> Reading[object]:
        """Read on from an opener for as long as there are calls."""

    @classmethod
    @abstractmethod
    def write(cls, calls: Sequence[Call]) -> str: ...

    @classmethod
    @abstractmethod
    def grammar(cls, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for one call of these tools, or for one or more."""

    @classmethod
    def text_or_calls(
        cls, lark: Lark, tools: Sequence[Tool], parallel: bool, other_tags: Iterable[int]
    ) -> str:
        """An expression for any text, in which whatever begins as a call is a valid one."""
        calls = cls.grammar(lark, tools, parallel)
        if not cls.bare:
            return lark.text_or(calls, cls.openers[0], other_tags)
        spelled = [f".*{re.escape(opener)}" for opener in cls.openers]
        text = lark.text_except("|".join([rf"\s*({cls.call_pattern(tools)})", *spelled]))
        opened = [f"{text} {lark.text(o)} {calls}" for o in cls.openers if o in lark.tag_ids]
        return lark.either([text, calls, *opened])

    @classmethod
    def call_pattern(cls, tools: Sequence[Tool]) -> str:
        """In a bare format, a regular expression for the start of a call, through its name.

        The lexer never goes back, so the grammar's first lexeme must reach as far.
        """
        raise NotImplementedError

    @classmethod
    def turns(cls, message: Message, calls: Sequence[Call]) -> list[Message]:
        """An earlier turn with calls, for a template that would leave them out."""
        return [message | {"content": f"{message['content']}\n{cls.write(calls)}".lstrip()}]

    @classmethod
    def call_id(cls, given: str | None = None) -> str:
        """A new id, or an earlier one as the template wants it."""
        return f"chatcmpl-tool-{uuid.uuid4().hex}" if given is None else given

    def push(self, text: str, last: bool, cut: bool = False) -> list[Event]:
        self.cut = cut
        self.text.feed(text, last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def read_known_name(self, *endings: str) -> Reading[str]:
        """A tool's name and one of the endings. It stops where no name can go on."""
        name = ""
        while not (name in self.tools and (yield from self.text.take(*endings))):
            character = yield from self.text.peek()
            name += character
            at = bisect_left(self._names, name)
            if not character or at == len(self._names) or not self._names[at].startswith(name):
                return ""
            yield from self.text.take(character)
        return name

    def at_end(self) -> Reading[bool]:
        """Whether a closing tag comes next, or the model ended its turn here."""
        if (yield from self.text.sees(*self.closers)):
            return True
        return not (yield from self.text.peek()) and not self.cut

    def skip(self, *tags: str) -> Reading[str]:
        """Read any number of these tags and the white space before each. Gives the last."""
        last = ""
        while tag := (yield from self.text.token(*tags)):
            last = tag
        return last

    def close(self, *tags: str) -> Reading[None]:
        """Read the tags that end a call, doubled or not. What follows them is left as it is."""
        while (yield from self.text.token(*tags)):
            if not (yield from self.text.sees(*tags, *(f"\n{tag}" for tag in tags))):
                return

    def start(self, name: str) -> None:
        self.tool, self._offered = self.tools.get(name) or Tool(name, {}), name in self.tools
        if self._offered:
            self.text.release()
            self._blank = []
            self._events.append(CallStart(self._count, self.call_id(), name))
            self._count += 1

    def arguments(self, text: str) -> None:
        if text and self._offered:
            self._events.append(Arguments(self._count - 1, text))

    def end(self, text: str = "") -> None:
        self.arguments(text)
        if self._offered:
            self._events.append(CallEnd(self._count - 1))

    def next_call(self) -> None:
        """Between calls that share an opener: the next may yet turn out to be content."""
        self._content(self.text.release())
        self.text.keep()

    def after_call(self, text: str) -> None:
        """Text that was read beyond a call's end. What was not offered is content whole, later."""
        if self._offered:
            self._content(text)

    def _read(self) -> Reading[None]:
        if self.bare:
            yield from self._try("")
        while opener := (yield from self.text.until(self.openers, self._content)):
            yield from self._try(opener)
        if not self._count and (blank := "".join(self._blank or ())):
            self._events.append(Content(blank))
            self.content_end = self.text.position

    def _try(self, opener: str) -> Reading[None]:
        self.text.keep("" if self.bare else opener)  # There it is a control token, and not text.
        yield from self.text.space()
        while opener and (yield from self.text.take(opener)):  # Doubled.
            yield from self.text.space()
        yield from self.read_calls(opener)
        self._content(self.text.release())

    def _content(self, text: str) -> None:
        if self._blank is not None:
            self._blank.append(text)
            if not text.strip():
                return
            text, self._blank = "".join(self._blank), None
        if text:
            self._events.append(Content(text))
            self.content_end = self.text.position


def repeated(call: str, separator: str, parallel: bool) -> str:
    return f"{call} ({separator} {call})*" if parallel else call


def any_name(tools: Sequence[Tool]) -> str:
    """A regular expression for the name of any of these tools."""
    return f"({'|'.join(re.escape(tool.name) for tool in tools)})"

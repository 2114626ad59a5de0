"""The base class of tool parsers: parsing, formatting and the grammar of one tool call syntax."""

import re
import uuid
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from stoker.text.events import Content, Event, ToolCallArguments, ToolCallEnd, ToolCallStart
from stoker.text.scanner import Parsing, Scanner
from stoker.text.template import Message
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall

TOOL_NAME = re.compile(r"[^\s<>\[\]{}]*")


class ToolParser(ABC):
    """Extracts tool calls from the output of one choice, streamed or not.

    Text that only looked like a call is returned as content, and so is a call of a tool that the
    request did not offer. A call that has begun and cannot be parsed to its end gets no
    `ToolCallEnd`. Class methods format calls in the same syntax and build its grammar.
    """

    # A chat template that contains all of these strings selects this parser.
    template_markers: ClassVar[tuple[str, ...]]
    tags: ClassVar[tuple[str, ...]] = ()  # Tags that a tokenizer may have as special tokens.
    start_tags: ClassVar[tuple[str, ...]] = ()  # Tags that begin tool calls.
    end_tags: ClassVar[tuple[str, ...]] = ()  # Tags that follow a call's arguments.
    # Whether the output may begin with calls that have no start tag. Only the name of an offered
    # tool then tells a call from content.
    allows_untagged_calls: ClassVar[bool] = False

    def __init__(
        self,
        tools: Mapping[str, Tool],
        sorted_names: Sequence[str] = (),
        num_earlier_calls: int = 0,
    ) -> None:
        self.tools = tools
        self.num_earlier_calls = num_earlier_calls  # In the conversation before this output.
        self.scanner = Scanner()
        self._sorted_names = sorted_names or sorted(tools)
        self.content_end = 0  # The position in the text where the last content ended.
        self.is_truncated = False  # Whether a length limit or a stop string cut the output.
        self.num_calls = 0
        self.tool = Tool("", {})  # The tool of the current call.
        self._is_offered = True
        self._events: list[Event] = []
        # White space that is dropped if only calls surround it. None once there is other content.
        self._pending_space: list[str] | None = []
        self._parsing = self._parse()

    @classmethod
    def make_factory(
        cls, tools: Mapping[str, Tool], num_earlier_calls: int = 0
    ) -> Callable[[], "ToolParser"]:
        """A function that makes a parser for each choice of a request.

        Work that grows with the number of tools is done here, once.
        """
        return partial(cls, tools, sorted(tools), num_earlier_calls)

    @abstractmethod
    def parse_calls(self, start_tag: str) -> Parsing[object]:
        """Parse the consecutive calls after a start tag, which is empty for untagged calls."""

    @classmethod
    @abstractmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        """The text that a model would write for these calls."""

    @classmethod
    @abstractmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """A Lark expression for one call of these tools, or for one or more if `parallel`."""

    @classmethod
    def build_auto_grammar(
        cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool, other_tag_ids: Iterable[int]
    ) -> str:
        """A Lark expression for tool_choice "auto": free text, in which any call must be valid.

        `other_tag_ids` are special tokens that the text may contain.
        """
        calls = cls.build_grammar(lark, tools, parallel)
        if not cls.allows_untagged_calls:
            return lark.text_or_calls(calls, cls.start_tags[0], other_tag_ids)
        after_start_tag = [f".*{re.escape(start_tag)}" for start_tag in cls.start_tags]
        text = lark.text_except(
            "|".join([rf"\s*({cls.build_call_start_pattern(tools)})", *after_start_tag])
        )
        text_then_calls = [
            f"{text} {lark.text(tag)} {calls}" for tag in cls.start_tags if tag in lark.tag_ids
        ]
        return lark.one_of([text, calls, *text_then_calls])

    @classmethod
    def build_call_start_pattern(cls, tools: Sequence[Tool]) -> str:
        """A regular expression for the start of an untagged call, through the tool's name.

        The lexer never backtracks, so the first lexeme of the calls' grammar must reach as far.
        """
        raise NotImplementedError

    @classmethod
    def format_as_content(cls, message: Message, calls: Sequence[ToolCall]) -> list[Message]:
        """Write an earlier message's calls as content, for a template that ignores tool_calls."""
        return [message | {"content": f"{message['content']}\n{cls.format_calls(calls)}".lstrip()}]

    @classmethod
    def make_call_id(cls, given: str | None = None) -> str:
        """A new tool call id, or the `given` one in the form that the chat template accepts."""
        return f"chatcmpl-tool-{uuid.uuid4().hex}" if given is None else given

    def make_output_call_id(self, name: str) -> str:
        """The id of the next call in this output."""
        return self.make_call_id()

    def extract_tool_calls_streaming(
        self, text: str, is_last: bool, is_truncated: bool = False
    ) -> list[Event]:
        """Parse the next piece of output into content and tool call events.

        A reply that is not streamed takes the same path, so both give the same calls.
        """
        self.is_truncated = is_truncated
        self.scanner.feed(text, is_last)
        next(self._parsing, None)
        events, self._events = self._events, []
        return events

    def read_known_name(self, *endings: str) -> Parsing[str]:
        """Read an offered tool's name and one of the `endings`, and return the name.

        Returns "" as soon as no tool's name matches.
        """
        name = ""
        while not (name in self.tools and (yield from self.scanner.read_tag(*endings))):
            character = yield from self.scanner.peek()
            name += character
            if not character or not self.begins_known_name(name):
                return ""
            yield from self.scanner.read_tag(character)
        return name

    def begins_known_name(self, text: str) -> bool:
        """Whether the name of an offered tool begins with this text."""
        index = bisect_left(self._sorted_names, text)
        return index < len(self._sorted_names) and self._sorted_names[index].startswith(text)

    def is_at_call_end(self) -> Parsing[bool]:
        """Whether an end tag comes next, or the model ended its turn here."""
        if (yield from self.scanner.peek_tag(*self.end_tags)):
            return True
        return not (yield from self.scanner.peek()) and not self.is_truncated

    def skip_tags(self, *tags: str) -> Parsing[str]:
        """Read any number of these tags and the white space before each. Returns the last tag."""
        last_tag = ""
        while tag := (yield from self.scanner.read_tag_after_space(*tags)):
            last_tag = tag
        return last_tag

    def read_end_tags(self, *tags: str) -> Parsing[None]:
        """Read the tags that end a call, even if repeated. The text after them stays unread."""
        while (yield from self.scanner.read_tag_after_space(*tags)):
            if not (yield from self.scanner.peek_tag(*tags, *(f"\n{tag}" for tag in tags))):
                return

    def start_call(self, name: str) -> None:
        """Begin a call. One of a tool that was not offered emits nothing and becomes content."""
        self.tool = self.tools.get(name) or Tool(name, {})
        self._is_offered = name in self.tools
        if self._is_offered:
            self.scanner.stop_recording()
            self._pending_space = []
            self._events.append(ToolCallStart(self.num_calls, self.make_output_call_id(name), name))
            self.num_calls += 1

    def emit_arguments(self, text: str) -> None:
        """Emit more of the current call's arguments, which are JSON text."""
        if text and self._is_offered:
            self._events.append(ToolCallArguments(self.num_calls - 1, text))

    def end_call(self, text: str = "") -> None:
        """Emit the rest of the current call's arguments, and end the call."""
        self.emit_arguments(text)
        if self._is_offered:
            self._events.append(ToolCallEnd(self.num_calls - 1))

    def begin_next_call(self) -> None:
        """Prepare for another call after the same start tag. It may yet prove to be content."""
        self.emit_content(self.scanner.stop_recording())
        self.scanner.start_recording()

    def emit_trailing_text(self, text: str) -> None:
        """Emit text that was read beyond a call's end as content.

        After a call of a tool that was not offered, the scanner's recording already has it.
        """
        if self._is_offered:
            self.emit_content(text)

    def parse_output(self) -> Parsing[None]:
        """Parse the whole output into content and calls."""
        if self.allows_untagged_calls:
            yield from self._try_calls("")
        while start_tag := (
            yield from self.scanner.stream_until(self.start_tags, self.emit_content)
        ):
            yield from self._try_calls(start_tag)

    def _parse(self) -> Parsing[None]:
        yield from self.parse_output()
        if not self.num_calls and (blank := "".join(self._pending_space or ())):
            self._events.append(Content(blank))
            self.content_end = self.scanner.position

    def _try_calls(self, start_tag: str) -> Parsing[None]:
        """Parse calls after a start tag. Whatever is read and is not a call becomes content."""
        # Where calls need no start tag, that tag is a control token and never content.
        self.scanner.start_recording("" if self.allows_untagged_calls else start_tag)
        yield from self.scanner.read_space()
        while start_tag and (yield from self.scanner.read_tag(start_tag)):  # The tag is repeated.
            yield from self.scanner.read_space()
        yield from self.parse_calls(start_tag)
        self.emit_content(self.scanner.stop_recording())

    def emit_content(self, text: str) -> None:
        """Emit text that is not part of a call."""
        if self._pending_space is not None:
            self._pending_space.append(text)
            if not text.strip():
                return
            text = "".join(self._pending_space)
            self._pending_space = None
        if text:
            self._events.append(Content(text))
            self.content_end = self.scanner.position


def repeat_call(call: str, separator: str, parallel: bool) -> str:
    """A Lark expression for one call, or for one or more if `parallel`."""
    return f"{call} ({separator} {call})*" if parallel else call


def build_name_pattern(tools: Sequence[Tool]) -> str:
    """A regular expression for the name of any of these tools."""
    return f"({'|'.join(re.escape(tool.name) for tool in tools)})"

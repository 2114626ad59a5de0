"""Parses a Harmony turn: analysis is reasoning, and final and commentary are content."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from stoker.text.events import Content, Reasoning
from stoker.text.harmony.grammar import HarmonyGrammar
from stoker.text.harmony.header import (
    ASSISTANT_START,
    CALL,
    CHANNEL,
    END_TAGS,
    MESSAGE,
    NAMESPACE,
    START,
    TAGS,
    Header,
    PromptEnd,
    read_header,
)
from stoker.text.output_parser import OutputParser
from stoker.text.reasoning import Segment
from stoker.text.scanner import Parsing, Scanner, Sink
from stoker.text.tool_parsers.json_parsers import JsonToolParser
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall, to_json


class HarmonyParser(JsonToolParser):
    """openai and openai_gptoss: emits reasoning as well as content and calls, and never a tag.

    Text without a header continues the message before it. A message to a recipient that is not an
    offered tool, such as the built-in browser, is reasoning or content as its channel says.
    """

    template_markers = (CHANNEL, MESSAGE, CALL, "analysis")
    tags = TAGS
    end_tags = END_TAGS
    starts_in_body: ClassVar[bool] = False

    def __init__(
        self,
        tools: Mapping[str, Tool],
        sorted_names: Sequence[str] = (),
        num_earlier_calls: int = 0,
        *,
        is_answer_constrained: bool = False,
    ) -> None:
        """A constrained answer runs to the end of the output, so a tag in it is its own text."""
        super().__init__(tools, sorted_names, num_earlier_calls)
        self._is_answer_constrained = is_answer_constrained
        self.in_reasoning = False  # Within the body of a message of reasoning.
        self.in_header = not self.starts_in_body  # Since the last body, no other has had text.
        self._is_reasoning = False  # The kind of the latest message.
        # What goes before more text, by whether that is reasoning: a newline between messages.
        self._separators: dict[bool, str] = {}

    def parse_output(self) -> Parsing[None]:
        if self.starts_in_body:  # With tools, a call may take the place of the rest.
            yield from self._stream_body(is_answer=not self.tools)
        while (yield from self.scanner.peek()):
            self.in_header = True
            if header := (yield from read_header(self.scanner)):
                yield from self._begin_message(header)
            yield from self._stream_body(is_answer=header is not None and header.channel == "final")

    def parse_calls(self, start_tag: str) -> Parsing[object]:
        return self.parse_output()

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return (CALL + ASSISTANT_START).join(
            f"{CHANNEL}commentary to={NAMESPACE}{name} json{MESSAGE}{to_json(arguments)}"
            for name, arguments in calls
        )

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """One call whatever `parallel` says, since a call ends the turn."""
        return HarmonyGrammar(lark, "header").call(tools)

    def _begin_message(self, header: Header) -> Parsing[None]:
        """Act on a header. If it is a call's, parse the arguments too."""
        self._is_reasoning = header.is_reasoning
        self._separators = dict.fromkeys(self._separators, "\n")
        if header.body_start:
            may_be_field = header.recipients or len(header.body_start.split()) < 2
            if not (may_be_field and header.is_cut and self.is_truncated):
                self._emit_text(header.body_start)
        elif header.is_assistant and (name := self._find_tool(header.recipients)):
            yield from self.scanner.read_space()
            if (yield from self.is_at_call_end()):
                self.start_call(name)
                self.end_call("{}")
            else:
                yield from self.parse_arguments(name)

    def _find_tool(self, recipients: Iterable[str]) -> str:
        """The offered tool that a header names, or "". A content type may follow the name."""
        for recipient in recipients:
            for text in (recipient.removeprefix(NAMESPACE), recipient):
                for name in (text, text.removesuffix("json").rstrip(), text.partition(" ")[0]):
                    if name in self.tools:
                        return name
        return ""

    def _stream_body(self, is_answer: bool) -> Parsing[None]:
        self.in_reasoning = self._is_reasoning
        if is_answer and self._is_answer_constrained:
            yield from self.scanner.stream_until((), self._emit_text)
        else:
            yield from _stream_body(self.scanner, self._emit_text, lambda tag: None)
        self.in_reasoning = False

    def _emit_text(self, text: str) -> None:
        if not text:
            return
        self.in_header = False
        text = self._separators.get(self._is_reasoning, "") + text
        self._separators[self._is_reasoning] = ""
        self._events.append(Reasoning(text) if self._is_reasoning else Content(text))


class HarmonyContinuationParser(HarmonyParser):
    """For a prompt that ends within the answer, as with continue_final_message."""

    starts_in_body = True


class HarmonyOutputParser(OutputParser):
    """Parses one choice with a `HarmonyParser`, which leaves nothing for a reasoning parser."""

    _tool_parser: HarmonyParser

    @property
    def in_reasoning(self) -> bool:
        return self._tool_parser.in_reasoning

    @property
    def in_header(self) -> bool:
        return self._tool_parser.in_header


class HarmonySegmenter:
    """Splits an output into segments, so that stop strings match only in its content."""

    def __init__(self, prompt_end: PromptEnd) -> None:
        self.in_reasoning = False  # True in a call too.
        self._scanner = Scanner()
        self._segments: list[Segment] = []
        self._parsing = self._parse(starts_in_body=prompt_end == "body")

    def extract_reasoning_streaming(self, text: str, is_last: bool) -> list[Segment]:
        self._scanner.feed(text, is_last)
        next(self._parsing, None)
        segments, self._segments = self._segments, []
        return [segment for segment in segments if segment.text]

    def _parse(self, starts_in_body: bool) -> Parsing[None]:
        scanner = self._scanner
        if starts_in_body:
            yield from _stream_body(scanner, self._add_text, self._add_marker)
        while (yield from scanner.peek()):
            scanner.start_recording()
            header = yield from read_header(scanner)
            text = scanner.stop_recording()
            if header:
                self.in_reasoning = header.is_reasoning or bool(header.recipients)
                self._add_marker(text.removesuffix(header.body_start))
                self._add_text(header.body_start)
            yield from _stream_body(scanner, self._add_text, self._add_marker)

    def _add_text(self, text: str) -> None:
        self._segments.append(Segment("reasoning" if self.in_reasoning else "answer", text))

    def _add_marker(self, text: str) -> None:
        self._segments.append(Segment("start_marker", text))


def _stream_body(scanner: Scanner, on_text: Sink, on_tag: Sink) -> Parsing[None]:
    """Stream a body through its end tag, or up to the next header if the end tag is missing."""
    while (tag := (yield from scanner.stream_before(TAGS, on_text))) not in ("", START, CHANNEL):
        on_tag((yield from scanner.read_tag(tag)))
        if tag in END_TAGS:
            return

"""The base of tool parsers that follow a `CallFormat`: everything but the body of a call."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from stoker.text.markers import (
    SLOT,
    fill_slots,
    first_characters,
    first_tag,
    fixed_parts,
    has_letters,
    is_tag,
    leading_space,
    peek_marker,
    read_marker,
    skip_marker,
    split_pieces,
    trailing_space,
)
from stoker.text.scanner import Parsing
from stoker.text.template import Message
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser
from stoker.text.tool_parsers.call_format import CallFormat, make_named_id
from stoker.text.tool_parsers.json_parsers import Glm4ToolParser, MistralToolParser
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall

_NAME_CHARACTER = re.compile(r"[\w.-]")
# Ordinary text has shorter words that calls may begin with, such as "to=".
_MIN_START_CHARACTERS = 8
_SLOT_GRAMMARS = {"{id}": "/[A-Za-z0-9_-]{1,48}/", "{index}": "/0|[1-9][0-9]{0,3}/"}


class FormatToolParser(ToolParser):
    """Parses, writes and constrains calls as the `call_format` of a subclass describes them."""

    call_format: ClassVar[CallFormat]
    body_start: ClassVar[str] = ""  # What the body of every call begins with.
    _starts: ClassVar[list[str]]  # The markers that begin calls anywhere in the answer.

    def __init_subclass__(cls) -> None:
        """Set the attributes that follow from the format."""
        if "call_format" not in vars(cls):
            return
        form = cls.call_format
        openings = [form.section_start + call_start for call_start in form.call_starts]
        starts = [*filter(has_letters, openings + form.call_starts), *form.other_starts]
        cls._starts = sorted(dict.fromkeys(map(str.lstrip, starts)), key=len, reverse=True)
        cls.allows_untagged_calls = not has_letters(form.opening)
        cls.start_tags = tuple(filter(is_tag, dict.fromkeys(map(_first_piece, cls._starts))))
        cls.end_tags = tuple(filter(is_tag, split_pieces(form.call_end + form.section_end)))
        # Tags alone at the turn's end may be skipped as special tokens. With words they may not.
        is_all_tags = all(is_tag(piece) or piece.isspace() for piece in split_pieces(form.turn_end))
        cls.tags = fixed_parts([*form.list_markers(), "" if is_all_tags else form.turn_end])

    @abstractmethod
    def parse_call(self) -> Parsing[bool]:
        """Parse one call from after `call_start` through `call_end`. Returns whether it was one."""

    @classmethod
    @abstractmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        """A call of this tool: the marker before its arguments, and Lark for the rest of it."""

    def parse_output(self) -> Parsing[None]:
        form = self.call_format
        if self.allows_untagged_calls:
            yield from self._try_start(form.opening)
        characters = first_characters(start + self.body_start for start in self._starts)
        while character := (yield from self.scanner.stream_before(characters, self.emit_content)):
            position = self.scanner.position
            for start in self._starts:
                if (yield from self._try_start(start)):
                    break
            if self.scanner.position == position:
                self.emit_content((yield from self.scanner.read_tag(character)))

    def parse_calls(self, start_tag: str) -> Parsing[None]:
        form = self.call_format
        yield from read_marker(self.scanner, start_tag)
        while (yield from self.parse_call()):
            if (marker := (yield from self._find_next_call())) is None:
                yield from skip_marker(self.scanner, form.section_end)
                yield from skip_marker(self.scanner, form.turn_end)
                return
            self.begin_next_call()
            yield from read_marker(self.scanner, marker)

    def read_name(self, endings: Sequence[str]) -> Parsing[tuple[str, str]]:
        """Read an offered tool's name, if one of these markers follows, and return both.

        The marker stays unread. The name is "" if there is no such name.
        """
        yield from self.scanner.read_space()
        name = ""
        while True:
            character = yield from self.scanner.peek()
            if name in self.tools and not _NAME_CHARACTER.match(character):
                for ending in endings:
                    if (yield from peek_marker(self.scanner, ending)):
                        return name, ending
            if not character or not self.begins_known_name(name + character):
                return "", ""
            name += yield from self.scanner.read_tag(character)

    def read_call_end(self) -> Parsing[None]:
        """Read a marker that ends a call, or as much of one as there is."""
        for call_end in filter(str.strip, self.call_format.call_ends):
            if (yield from read_marker(self.scanner, call_end)):
                return
        yield from skip_marker(self.scanner, self.call_format.call_end)

    def _try_start(self, start: str) -> Parsing[bool]:
        """Parse calls if this marker comes next. What is read and is no call becomes content."""
        if not (yield from peek_marker(self.scanner, start + self.body_start)):
            return False
        self.scanner.start_recording()
        yield from self.parse_calls(start)
        self.emit_content(self.scanner.stop_recording())
        return True

    def _find_next_call(self) -> Parsing[str | None]:
        """The marker from here to the body of another call, or None if the calls have ended."""
        form = self.call_format
        if form.separator is None:
            return None
        may_trail = form.separator.strip() and form.section_end.strip()
        if may_trail and (yield from peek_marker(self.scanner, form.separator + form.section_end)):
            yield from read_marker(self.scanner, form.separator)
            return None
        markers = [form.separator + call_start for call_start in form.call_starts]
        if (markers[0] + self.body_start).strip():
            for marker in markers:
                if (yield from peek_marker(self.scanner, marker + self.body_start)):
                    return marker
            return None
        if form.section_end.strip():
            has_ended = yield from peek_marker(self.scanner, form.section_end, allow_cut=True)
        else:
            has_ended = yield from peek_marker(self.scanner, "", is_last=True)
        return None if has_ended else markers[0]

    def make_output_call_id(self, name: str) -> str:
        if self.call_format.call_ids == "named":
            return make_named_id(name, self.num_earlier_calls + self.num_calls)
        return super().make_output_call_id(name)

    @classmethod
    def format_calls(cls, calls: Sequence[ToolCall]) -> str:
        return cls.call_format.write(calls).lstrip("\n")

    @classmethod
    def format_as_content(cls, message: Message, calls: Sequence[ToolCall]) -> list[Message]:
        if cls.call_format.call_style == "metadata":
            return Glm4ToolParser.format_as_content(message, calls)
        return super().format_as_content(message, calls)

    @classmethod
    def make_call_id(cls, given: str | None = None) -> str:
        if cls.call_format.call_ids == "short":
            return MistralToolParser.make_call_id(given)
        return super().make_call_id(given)

    @classmethod
    def build_grammar(cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        opening = cls.call_format.opening
        space = leading_space(opening)
        calls = cls._build_calls(lark, tools, parallel, opening.lstrip())
        return f"({lark.text(space)})? {calls}" if space else calls

    @classmethod
    def build_auto_grammar(
        cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool, other_tag_ids: Iterable[int]
    ) -> str:
        opening = cls.call_format.opening.lstrip()
        start_tag = first_tag(opening)
        if not (opening and is_tag(split_pieces(opening)[0])):
            start_tag = SLOT.split(opening)[0].rstrip()
        if is_tag(start_tag) or (
            has_letters(start_tag) and len(start_tag) >= _MIN_START_CHARACTERS
        ):
            text = f"{lark.text_without(start_tag)}?"
            calls = cls._build_calls(lark, tools, parallel, opening.removeprefix(start_tag))
            options = [f"{lark.until(start_tag)} {calls}"]
        else:
            text = cls._build_text_without_calls(lark, tools)
            options = [
                cls._build_calls(lark, tools, parallel, start)
                for start in dict.fromkeys((cls.call_format.opening, opening))
            ]
            # The lexer never backtracks, so only a special token can end the text before a call.
            options += (
                f"{text} {cls._build_calls(lark, tools, parallel, start)}"
                for start in cls._starts
                if start.startswith(tuple(lark.tag_ids))
            )
        tags = " | ".join(f"<[{tag}]>" for tag in other_tag_ids)
        before = f"({text} ({tags}))* " if tags else ""
        return before + lark.one_of([text, *options])

    @classmethod
    def _build_text_without_calls(cls, lark: LarkBuilder, tools: Sequence[Tool]) -> str:
        """A Lark expression for text in which no call begins, as told by the name of a tool."""
        opening = cls.call_format.opening.lstrip()
        heads = (opening + cls.build_body_grammar(lark, tool)[0] for tool in tools)
        patterns = (
            r"\s*".join(map(re.escape, filter(str.strip, split_pieces(SLOT.split(head)[0]))))
            + (r"\s*\n" if head.endswith("\n") else "")
            for head in heads
        )
        before = ".*" if opening in cls._starts else r"\s*"
        return lark.text_except(f"{before}({'|'.join(patterns)})")

    @classmethod
    def _build_calls(
        cls, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool, opening: str
    ) -> str:
        """A Lark expression for calls, of which the first begins with `opening`."""
        form = cls.call_format
        bodies = {tool.name: cls.build_body_grammar(lark, tool) for tool in tools}

        def call(start: str) -> str:
            return lark.one_of(
                f"{build_marker(lark, start + head, name=name)} {rest}"
                for name, (head, rest) in bodies.items()
            )

        more_calls = ""
        if parallel and form.separator is not None:
            more_calls = f"{call(form.separator + form.call_start)}*"
        end = build_marker(lark, form.section_end.rstrip())
        if space := trailing_space(form.section_end):
            end += f" ({lark.text(space)})?"
        return f"{call(opening)} {more_calls} {end}"


def _first_piece(marker: str) -> str:
    return "".join(split_pieces(marker)[:1])


def build_marker(lark: LarkBuilder, marker: str, **values: str) -> str:
    """A Lark expression for a marker, with these values in its slots."""
    parts = SLOT.split(fill_slots(marker, any="", **values))
    return " ".join(_SLOT_GRAMMARS.get(part) or lark.text(part) for part in parts)

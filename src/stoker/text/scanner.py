"""An incremental scanner, with which a parser reads streamed text as if it were all there.

A parser is a generator that yields when it needs more text. It never sees where a piece ends, so
streamed and whole text parse alike. It cannot backtrack, so it takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import regex

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns a T.
Parsing = Generator[None, None, T]
# Receives text as soon as it is read.
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_UNQUOTED = re.compile(r"""[^][{}(),<"']*""")
_QUOTED = re.compile(r"""[^\\"']*""")


class Scanner:
    """A cursor over text that arrives in pieces.

    `peek` methods consume nothing, `read` methods return what they consume, and `stream` methods
    pass it to a sink as it arrives. Among tags that are searched for together, none may occur
    inside another, except at its end.
    """

    def __init__(self) -> None:
        self._text = ""
        self._offset = 0  # Where the unread part of `_text` begins.
        self._has_ended = False
        self._recorded: list[str] | None = None
        self._num_dropped = 0  # Characters that came before `_text`.

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._num_dropped + self._offset

    def feed(self, text: str, is_last: bool) -> None:
        """Append the next piece of text."""
        self._num_dropped += self._offset
        self._text = self._text[self._offset :] + text
        self._offset = 0
        self._has_ended = is_last

    def start_recording(self, text: str = "") -> None:
        """Record what is read from here on, after `text`, in case it proves to be content.

        A recording that is already under way continues.
        """
        if self._recorded is None:
            self._recorded = [text]

    def stop_recording(self) -> str:
        """End the recording, and return its text."""
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end of the text."""
        while self._offset == len(self._text) and not self._has_ended:
            yield
        return self._text[self._offset : self._offset + 1]

    def peek_tag(self, *tags: str) -> Parsing[str]:
        """Whichever of these tags comes next, or "" if none does."""
        while True:
            for tag in tags:
                if self._text.startswith(tag, self._offset):
                    return tag
            if self._has_ended or not any(map(self._ends_within, tags)):
                return ""
            yield

    def peek_match(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """What the pattern matches here.

        The match must be short, and the pattern must also match each prefix of it.
        """
        while found := pattern.match(self._text, self._offset):
            if found.end() < len(self._text) or self._has_ended:
                return found[0]
            yield
        return ""

    def peek_pattern(
        self, pattern: "regex.Pattern[str]", allow_cut: bool = False
    ) -> "Parsing[regex.Match[str] | None]":
        """The pattern's match here, or None. Any match or failed match must be short.

        With `allow_cut`, a match that the end of the text cuts short is returned too, as partial.
        """
        while found := pattern.match(self._text, self._offset, partial=True):
            if self._has_ended:
                return found if allow_cut or not found.partial else None
            if not found.partial and found.end() < len(self._text):
                return found
            yield
        return None

    def read_tag(self, *tags: str) -> Parsing[str]:
        """Read whichever of these tags comes next. Returns "" if none does."""
        tag = yield from self.peek_tag(*tags)
        return self._advance(len(tag))

    def read_tag_after_space(self, *tags: str) -> Parsing[str]:
        """Like `read_tag`, but first skip white space.

        A tag that the end of the text cuts short is skipped too, and "" is returned.
        """
        yield from self.read_space()
        tag = yield from self.read_tag(*tags)
        if not tag and any(map(self._ends_within, tags)):
            self._advance(len(self._text) - self._offset)
        return tag

    def read_space(self) -> Parsing[str]:
        return self.read_while(SPACE)

    def read_while(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Read the longest run of these characters."""
        pieces: list[str] = []
        yield from self.stream_while(characters, pieces.append)
        return "".join(pieces)

    def stream_while(self, characters: re.Pattern[str], sink: Sink) -> Parsing[None]:
        """Stream the longest run of these characters."""
        while True:
            if found := characters.match(self._text, self._offset):
                sink(self._advance(len(found[0])))
            if self._offset < len(self._text) or self._has_ended:
                return
            yield

    def stream_until(self, tags: tuple[str, ...], sink: Sink) -> Parsing[str]:
        """Stream the text before the first of these tags, then read and return that tag.

        Returns "" if the text ends first.
        """
        tag = yield from self.stream_before(tags, sink)
        return self._advance(len(tag))

    def stream_before(self, tags: tuple[str, ...], sink: Sink) -> Parsing[str]:
        """Like `stream_until`, but the tag stays unread."""
        pattern, prefixes, longest = _compile_search(tags)
        while not (found := pattern.search(self._text, self._offset)):
            end = len(self._text)
            starts = () if self._has_ended else range(max(self._offset, end - longest), end)
            safe_end = next((start for start in starts if self._text[start:] in prefixes), end)
            sink(self._advance(safe_end - self._offset))
            if self._has_ended:
                return ""
            yield
        sink(self._advance(found.start() - self._offset))
        return found[0]

    def stream_python_value(self, sink: Sink) -> Parsing[bool]:
        """Stream one Python expression, by its brackets and quotes. Returns whether it ended."""
        depth = 0
        while True:
            yield from self.stream_while(_UNQUOTED, sink)
            character = yield from self.peek()
            if not character or character == "<":  # An end tag came before the closing bracket.
                return False
            if not depth and character in ",)]}":
                return True
            if character in ('"', "'"):
                if not (yield from self.stream_python_string(sink)):
                    return False
                continue
            sink(self._advance(1))
            if character in "([{":
                depth += 1
            elif character in ")]}":
                depth -= 1

    def stream_python_string(self, sink: Sink) -> Parsing[bool]:
        """Stream a Python string from its opening quote. Returns whether its closing quote came."""
        quote = self._advance(1)
        quote += yield from self.read_tag(quote * 2)
        sink(quote)
        while True:
            yield from self.stream_while(_QUOTED, sink)
            if (yield from self.read_tag(quote)):
                sink(quote)
                return True
            if (yield from self.read_tag("\\")):
                sink("\\")
            if not (yield from self.peek()):
                return False
            sink(self._advance(1))

    def _advance(self, count: int) -> str:
        text = self._text[self._offset : self._offset + count]
        self._offset += count
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def _ends_within(self, tag: str) -> bool:
        """Whether the unread text is a proper prefix of the tag."""
        return len(self._text) - self._offset < len(tag) and tag.startswith(
            self._text[self._offset :]
        )


@cache
def _compile_search(tags: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern for any of the tags, their proper prefixes, and the longest prefix's length."""
    pattern = re.compile("|".join(map(re.escape, tags)) or r"(?!)")
    prefixes = frozenset(tag[:length] for tag in tags for length in range(1, len(tag)))
    return pattern, prefixes, max(map(len, prefixes), default=0)

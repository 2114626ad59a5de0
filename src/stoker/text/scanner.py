"""Reading text that arrives in pieces, as if it were all there.

A parser is a generator that yields when it needs more text. It never sees where a piece ends, so a
stream gives what the whole text gives. It cannot go back, so it takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_UNQUOTED = re.compile(r"""[^][{}(),<"']*""")
_QUOTED = re.compile(r"""[^\\"']*""")


class Scanner:
    """Of tags that are looked for together, none may lie inside another, except at its end."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._kept: list[str] | None = None
        self._dropped = 0

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._dropped + self._at

    def feed(self, text: str, last: bool) -> None:
        self._dropped += self._at
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def keep(self, text: str = "") -> None:
        """Remember what is read from here on, in case it is not what it seems."""
        if self._kept is None:
            self._kept = [text]

    def release(self) -> str:
        kept, self._kept = self._kept, None
        return "".join(kept or ())

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *tags: str) -> Reading[str]:
        """Whichever tag comes next, if one does. It is not read."""
        while True:
            for tag in tags:
                if self._text.startswith(tag, self._at):
                    return tag
            if self._ended or not any(map(self._ends_within, tags)):
                return ""
            yield

    def look(self, pattern: re.Pattern[str]) -> Reading[str]:
        """What a pattern matches here, unread. It must be short, and match each of its prefixes."""
        while found := pattern.match(self._text, self._at):
            if found.end() < len(self._text) or self._ended:
                return found[0]
            yield
        return ""

    def take(self, *tags: str) -> Reading[str]:
        """Read whichever tag comes next, if one does."""
        tag = yield from self.sees(*tags)
        return self._advance(len(tag))

    def token(self, *tags: str) -> Reading[str]:
        """Like `take`, but past any white space, and past a tag that the end cut short."""
        yield from self.space()
        tag = yield from self.take(*tags)
        if not tag and any(map(self._ends_within, tags)):
            self._advance(len(self._text) - self._at)
        return tag

    def space(self) -> Reading[str]:
        return self.word(SPACE)

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass text on for as long as it is made of these characters."""
        while True:
            if found := characters.match(self._text, self._at):
                sink(self._advance(len(found[0])))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to the first tag, and read that. Gives the tag, or nothing at the end."""
        tag = yield from self.before(tags, sink)
        return self._advance(len(tag))

    def before(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Like `until`, but the tag is not read."""
        pattern, beginnings, longest = _search_for(tags)
        while not (found := pattern.search(self._text, self._at)):
            end = len(self._text)
            starts = () if self._ended else range(max(self._at, end - longest), end)
            safe = next((at for at in starts if self._text[at:] in beginnings), end)
            sink(self._advance(safe - self._at))
            if self._ended:
                return ""
            yield
        sink(self._advance(found.start() - self._at))
        return found[0]

    def python_value(self, sink: Sink) -> Reading[bool]:
        """Pass on one expression by its brackets and quotes. Says whether it came to its end."""
        depth = 0
        while True:
            yield from self.run(_UNQUOTED, sink)
            mark = yield from self.peek()
            if not mark or mark == "<":  # A closing tag ends a value that lacks a bracket.
                return False
            if not depth and mark in ",)]}":
                return True
            sink(self._advance(1))
            depth += (mark in "([{") - (mark in ")]}")
            if mark in ('"', "'"):
                more = yield from self.take(mark * 2)
                sink(more)
                if not (yield from self._string(mark + more, sink)):
                    return False

    def _string(self, quote: str, sink: Sink) -> Reading[bool]:
        while True:
            yield from self.run(_QUOTED, sink)
            if (yield from self.take(quote)):
                sink(quote)
                return True
            if (yield from self.take("\\")):
                sink("\\")
            if not (yield from self.peek()):
                return False
            sink(self._advance(1))

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        if self._kept is not None:
            self._kept.append(text)
        return text

    def _ends_within(self, tag: str) -> bool:
        return len(self._text) - self._at < len(tag) and tag.startswith(self._text[self._at :])


@cache
def _search_for(tags: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    pattern = re.compile("|".join(map(re.escape, tags)) or r"(?!)")
    beginnings = frozenset(tag[:length] for tag in tags for length in range(1, len(tag)))
    return pattern, beginnings, max(map(len, beginnings), default=0)

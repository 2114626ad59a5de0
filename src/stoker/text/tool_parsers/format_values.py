"""Finds where a raw value ends, in a `CallFormat` whose arguments are key-value pairs.

A raw string may contain any text, its closing marker included. So that marker ends a value only if
another argument or the end of the call follows it, and never within a call that the value quotes.
"""

from typing import ClassVar, Literal

from stoker.text.markers import (
    Lead,
    fill_slots,
    first_characters,
    has_letters,
    is_tag,
    leading_space,
    peek_marker,
    read_marker,
)
from stoker.text.scanner import Parsing, Sink
from stoker.text.tool_parsers.call_format import NameAndPairs, ValueMarkers
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.key_value import KeyValueToolParser

Following = Literal["key", "end", "broken"]  # What follows a value.


class RawValueParser(FormatToolParser, KeyValueToolParser):
    """The base of `NameAndPairsParser`, which streams values that have no quotes or escapes.

    Methods that return `Following | None` return None when the value continues.
    """

    body: ClassVar[NameAndPairs]
    # The markers from the start of a key to its value. One that extends another comes before it.
    _headers: ClassVar[dict[str, ValueMarkers]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "body" not in vars(cls):
            return
        headers = {start + "{key}" + value.start: value for start, value in cls.body.spellings}
        cls._headers = dict(sorted(headers.items(), key=lambda each: -len(each[0].strip())))

    def start_call(self, name: str) -> None:
        super().start_call(name)
        self._may_hide_argument = False  # A value may be two, of which the second lost its header.

    def skip_repeated_header(self, key: str, header: str, markers: ValueMarkers) -> Parsing[None]:
        """Read the header again, or its opening quote, if the model has doubled it."""
        if not _is_distinct(markers.end):
            return
        if has_letters(header):
            yield from read_marker(self.scanner, fill_slots(header, key=key))
        elif markers.start.endswith(markers.end):
            found = yield from peek_marker(self.scanner, markers.end)
            if found and not (yield from self._classify_following(markers.end, "any")):
                yield from self.scanner.read_tag(found[0])

    def stream_raw(self, key: str, end: str, sink: Sink) -> Parsing[Following]:
        """Stream a raw value, read the marker that ends it, and return what follows."""
        body = self.body
        after = (body.separator + body.key_start, *self.call_format.call_ends)
        if end.strip():
            # A model may drop the closing marker, but only tags can then show where the value ends.
            characters = first_characters([end, *filter(has_letters, after)])
        else:
            characters = first_characters([end + marker for marker in after])
        if body.trims_strings:
            characters = tuple(sorted({*characters, " ", "\t", "\r", "\n"}))
        is_distinct = _is_distinct(end)
        if is_distinct:
            others = first_characters([*self.call_format.call_starts, body.separator])
            characters = tuple(sorted({*characters, *others}))
        opening = end.strip().replace("</", "<").removesuffix(">")
        has_opening = False  # If so, a closing marker in the value is taken to belong to that.
        while character := (yield from self.scanner.stream_before(characters, sink)):
            if following := (yield from self._read_value_end(key, end)):
                return following
            if is_distinct and (yield from self._is_at_call_start()):
                if following := (yield from self._stream_quoted_call(end, sink)):
                    return following
                continue
            if is_distinct and not has_opening:
                if (yield from peek_marker(self.scanner, end + end, "own")):  # It is doubled.
                    yield from read_marker(self.scanner, end)
                    yield from self.scanner.read_space()
                    continue
                if (yield from self._is_ambiguous_end(end)):
                    return "broken"
                has_opening = bool((yield from self.scanner.peek_tag(opening)))
            sink((yield from self.scanner.read_tag(character)))
        needs_marker = (end + self.call_format.call_end).strip()
        return "broken" if needs_marker or self.is_truncated else "end"

    def _is_at_call_start(self) -> Parsing[bool]:
        """Whether a call begins here, as far as its first value or its end."""
        start = self.call_format.call_start.lstrip()
        head = start + "{name}" + self.body.name_end
        if has_letters(start) and has_letters(self.call_format.call_end):
            for rest in (*self._headers, self.call_format.call_end):
                if (yield from peek_marker(self.scanner, head + rest, "own")):
                    return True
        return False

    def _stream_quoted_call(self, end: str, sink: Sink) -> Parsing[Following | None]:
        """Stream a call within a value, through the marker that ends it.

        A value that quotes only the start of a call can end only where the output does.
        """
        form = self.call_format
        call_end = form.call_end.strip()
        last = end + form.call_end + form.section_end
        characters = first_characters([end, call_end])
        num_ends = 0
        while character := (yield from self.scanner.stream_before(characters, sink)):
            if found := (yield from peek_marker(self.scanner, call_end, "own")):
                sink((yield from self.scanner.read_tag(found[0])))
                return None
            if (yield from peek_marker(self.scanner, last, "own", is_last=True)):
                yield from read_marker(self.scanner, end)
                return "broken" if num_ends else "end"
            num_ends += bool((yield from peek_marker(self.scanner, end, "own")))
            sink((yield from self.scanner.read_tag(character)))
        return "broken"

    def _is_ambiguous_end(self, end: str) -> Parsing[bool]:
        """Whether a closing marker ends its line here, and a call's end tag or start comes next.

        If other text comes next, that may be an argument, which `parse_call` decides.
        """
        line_break = leading_space(self.body.separator + self.body.key_start)
        if not (line_break and (yield from self.scanner.peek_tag(end + line_break))):
            return False
        self._may_hide_argument = True
        for marker in filter(has_letters, (*self.end_tags, self.call_format.call_start)):
            if (yield from peek_marker(self.scanner, end + marker)):
                return True
        return False

    def _read_value_end(self, key: str, end: str) -> Parsing[Following | None]:
        """If the value ends here, read its closing marker and return what follows."""
        trims = self.body.trims_strings
        lead: Lead = "any" if trims else "optional"
        if end.strip() and (found := (yield from peek_marker(self.scanner, end, lead))):
            if found.groupdict().get("key", key) != key:
                return None
            following = yield from self._classify_following(end, lead)
            if following:
                yield from self.scanner.read_tag(found[0])
            return following
        blank = "" if end.strip() else end
        if not end.strip() or has_letters(self.body.key_start):
            key_lead: Lead = "any" if trims and end.strip() else "own"
            if (yield from self._is_at_key(blank, key_lead, must_be_expected=True)):
                return "key"
        elif _is_distinct(end) and (yield from self._is_at_quoted_argument(end)):
            return "key"
        if not end.strip():
            return "end" if (yield from self._is_at_call_end(blank, lead)) else None
        form = self.call_format
        closing = form.call_end + form.section_end
        if has_letters(form.call_end) and (
            yield from peek_marker(self.scanner, closing, lead, is_last=True)
        ):
            return "broken" if self.is_truncated else "end"
        if has_letters(form.call_end) and has_letters(form.call_start):
            next_call = form.call_end + (form.separator or "") + form.call_start
            if (yield from peek_marker(self.scanner, next_call, lead)):
                return "broken"
        return None

    def _classify_following(self, end: str, lead: Lead) -> Parsing[Following | None]:
        """Decide what follows a closing marker, which is still unread."""
        form = self.call_format
        is_plain = len(end.strip()) == 1 and not has_letters(self.body.key_start)
        if (yield from self._is_at_key(end, lead, must_be_expected=is_plain)):
            return "key"
        if (yield from self._is_at_call_end(end, lead)):
            return "end"
        for rest in (form.call_end, *(self.body.separator + header for header in self._headers)):
            found = yield from peek_marker(self.scanner, end + rest, lead, allow_cut=True)
            if found and found.partial:  # The text ends within the markers.
                is_closing = rest == form.call_end and has_letters(end)
                return "end" if is_closing and not self.is_truncated else "broken"
        return None

    def _is_at_key(self, before: str, lead: Lead, must_be_expected: bool) -> Parsing[bool]:
        """Whether this marker and another argument come next."""
        for header in self._headers:
            marker = before + self.body.separator + header
            if found := (yield from peek_marker(self.scanner, marker, lead)):
                key = found.captures("key")[before.count("{key}")].strip()
                return not must_be_expected or self.is_expected_key(key)
        return False

    def _is_at_quoted_argument(self, quote: str) -> Parsing[bool]:
        """Whether an expected argument comes next with its opening quote, as in `,key:<quote>`."""
        marker = f"{self.body.separator}{{key}}{self.body.markers_for('string').start}"
        if marker.endswith(quote) and (found := (yield from peek_marker(self.scanner, marker))):
            key = found["key"].strip()
            if key in self.tool.properties and key not in self._keys:
                start = marker.removesuffix(quote)
                return not (yield from self._classify_following(start + quote, "any"))
        return False

    def _is_at_call_end(self, before: str, lead: Lead) -> Parsing[bool]:
        """Whether this marker and a call's end come next, and then what can follow a call."""
        for call_end in self.call_format.call_ends:
            if (yield from peek_marker(self.scanner, before + call_end, lead)):
                return (yield from self._can_follow_call(before + call_end, lead))
        return False

    def _can_follow_call(self, call_end: str, lead: Lead) -> Parsing[bool]:
        """Whether the end of all calls, or another call, comes after this unread marker."""
        form = self.call_format
        closing = call_end + form.section_end
        is_plain = not has_letters(form.call_end + form.section_end)
        found = yield from peek_marker(
            self.scanner, closing, lead, is_last=is_plain, allow_cut=True
        )
        if found:
            return has_letters(form.call_end) or not (found.partial and self.is_truncated)
        if form.separator is None:
            return False
        before = call_end + form.separator
        if has_letters(form.call_start):
            for call_start in form.call_starts:
                if (
                    yield from peek_marker(self.scanner, before + call_start, lead, allow_cut=True)
                ):
                    return True
            return False
        marker = before + form.call_start + "{name}" + self.body.name_end
        found = yield from peek_marker(self.scanner, marker, lead)
        return found is not None and found["name"].strip() in self.tools


def _is_distinct(marker: str) -> bool:
    """Whether a marker is one tag, which unlike punctuation is rare in a value."""
    return is_tag(marker.strip())

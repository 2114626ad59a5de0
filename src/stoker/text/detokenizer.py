"""Text from tokens as they come, one request at a time."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from stoker.text.tokenizer import Tokenizer

_Utf8 = codecs.getincrementaldecoder("utf-8")
_LONGEST_CHARACTER = 4


class Detokenizer:
    """Continues a prompt. Bytes wait until they make a character, or until nothing can."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        tag_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        # Not their difference: a request may have 1,024 of these, and a model 6,000 special ids.
        self._special = tokenizer.special_ids if skip_special else frozenset()
        self._tag_ids = tag_ids
        self._first = self._special.issuperset(prompt) and tag_ids.isdisjoint(prompt)
        self._decoder = _Utf8("replace")
        self._decoder.decode(b"".join(map(tokenizer.piece, prompt[-_LONGEST_CHARACTER:])))
        self._unfinished = self._decoder.getstate()[0]  # A character that the prompt began.

    def push(self, token: int) -> str:
        if token in self._special and token not in self._tag_ids:
            return ""
        piece = self._tokenizer.piece(token, first=self._first)
        self._first = False
        return self._decode(piece, final=False)

    def flush(self) -> str:
        return self._decode(b"", final=True)

    def _decode(self, piece: bytes, final: bool) -> str:
        text = self._decoder.decode(piece, final)
        if self._unfinished:
            self._unfinished += piece
        if self._unfinished and text:
            begun, self._unfinished = self._unfinished, b""
            if not begun.startswith(text[0].encode()):
                return text[1:]  # Broken for good, but the prompt's and not ours.
        return text


class StopStrings:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = sorted(stops), keep_stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, *, armed: bool = True) -> str:
        if not self._stops:
            return text
        old, held = len(self._held), self._held + text
        matches = [
            (at + len(stop), at, stop)
            for stop in (self._stops if armed else ())
            if (at := held.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            self._held = ""
            return held[: end if self._keep_stop else start]
        safe = next((i for i in range(len(held)) if self._begins_stop(held[i:])), len(held))
        self._held = held[safe:]
        return held[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

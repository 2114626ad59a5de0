"""Pictures become embeddings between steps: one at a time, and a slice of time at a time."""

import time
from collections import OrderedDict
from collections.abc import Generator, Iterator

from torch import Tensor

from stoker.messages import Picture
from stoker.models.interfaces import MultiModalEncoder
from stoker.scheduler.budget import QUIET_SECONDS, STREAMING_SECONDS
from stoker.scheduler.sequence import Sequence, Span

KEPT_TOKENS = 4096  # Of the latest pictures, for requests that miss the prefix cache.


def cache_bytes(vision: MultiModalEncoder, width: int) -> int:
    return 2 * max(KEPT_TOKENS, vision.tokens) * width * 4  # As much again may await its step.


class Encoder:
    def __init__(self, vision: MultiModalEncoder) -> None:
        self._vision, self._most = vision, max(1, KEPT_TOKENS // vision.tokens)
        self.waiting: list[Sequence] = []  # For a picture that is being encoded, or is queued.
        # By salt too: how long a request takes must not tell what another tenant has sent.
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()
        self._awaiting: dict[tuple[Sequence, int], Tensor] = {}
        self._job: tuple[bytes, Generator[None, None, Tensor]] | None = None

    def next_picture(self, running: list[Sequence]) -> tuple[Sequence, Picture] | None:
        """Supplies what is cached, and gives the picture that a sequence has now come to."""
        for sequence, start in list(self._awaiting):
            if not (sequence.tables or sequence.slots) or not self._needs(sequence, start):
                del self._awaiting[sequence, start]
                sequence.encoded.remove(start)
        blocked = [pair for s in running if s.pictures for pair in self._supply(s)]
        self.waiting = [sequence for sequence, _ in blocked]
        # What is half done comes first, or a busy server might finish none.
        begun = [pair for pair in blocked if self._job and self._job[0] == _key(*pair)]
        if not begun:
            self._job = None
        return next(iter(begun or blocked), None)

    def work_on(self, sequence: Sequence, picture: Picture, *, streaming: bool) -> None:
        if self._job is None:
            self._job = _key(sequence, picture), self._vision.encode(picture.pixels)
        key, job = self._job
        deadline = time.monotonic() + (STREAMING_SECONDS if streaming else QUIET_SECONDS)
        try:
            while time.monotonic() < deadline:
                next(job)
        except StopIteration as finished:
            self._job, self._kept[key] = None, finished.value
            self._hand(sequence, picture, finished.value)
            if len(self._kept) > self._most:
                self._kept.popitem(last=False)

    def features(self, spans: list[Span]) -> list[tuple[int, Tensor]]:
        """The embeddings that these spans need, by the first row of each run."""
        found, row = [], 0
        for sequence, start, stop in spans:
            for picture in sequence.pictures_in(start, stop):
                first, whole = max(start, picture.start), self._awaiting[sequence, picture.start]
                part = whole[first - picture.start : stop - picture.start]
                found.append((row + first - start, part))
            row += stop - start
        return found

    def _needs(self, sequence: Sequence, start: int) -> bool:
        return sequence.computed < start + self._vision.tokens

    def _supply(self, sequence: Sequence) -> Iterator[tuple[Sequence, Picture]]:
        while picture := sequence.awaited(sequence.computed):
            arrived, key = picture.start <= sequence.computed, _key(sequence, picture)
            if key in self._kept and (arrived or len(self._awaiting) < self._most):
                self._kept.move_to_end(key)
                self._hand(sequence, picture, self._kept[key])
            else:
                yield from [(sequence, picture)] * arrived
                return

    def _hand(self, sequence: Sequence, picture: Picture, features: Tensor) -> None:
        self._awaiting[sequence, picture.start] = features
        sequence.encoded.add(picture.start)


def _key(sequence: Sequence, picture: Picture) -> bytes:
    return sequence.root + picture.digest

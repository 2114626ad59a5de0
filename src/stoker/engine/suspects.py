"""Finding the request that kills workers.

One death proves nothing. A request that is in flight at a second one, and has got no further,
runs in steps by itself until it makes a token. Only deaths there count towards a conviction.
Requests are known by their content, so a client that times out and retries leaves one trail.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.engine.commons import Commons

REMEMBERED = 4096
REFUSAL_SECONDS = 3600
SOLO_DEATHS = 2
# A signal from outside says less about a request, and an operator may well send several in a row.
OUTSIDE_WEIGHT = 0.5

_UNTIL = struct.Struct("d")


class Identity(NamedTuple):
    request: bytes  # A digest of what the client sent.
    seed: int | None  # Set once there is output, which differs between choices.


class Verdict(NamedTuple):
    advanced: bool
    narrowed: bool
    convicted: bytes | None


@dataclass
class _Trail:
    start: int  # The positions that were in flight at the last death.
    stop: int
    deaths: int = 1
    solo_deaths: float = 0


class Suspects:
    def __init__(self, commons: Commons | None = None) -> None:
        """Convictions hold at every front that has these commons."""
        self._commons = commons or Commons()
        self._heard = [0] * self._commons.seats
        self._trails: OrderedDict[Identity, _Trail] = OrderedDict()
        self._refused: OrderedDict[bytes, float] = OrderedDict()

    def runs_alone(self, who: Identity) -> bool:
        return who in self._trails and self._trails[who].deaths > 1

    def is_refused(self, request: bytes) -> bool:
        for seat, log in enumerate(self._commons.verdicts):
            for position, end in log.since(self._heard[seat]):
                self._heard[seat] = end
                if record := log.read(position):
                    self._refused.pop(record[_UNTIL.size :], None)
                    self._refused[record[_UNTIL.size :]] = _UNTIL.unpack_from(record)[0]
        while len(self._refused) > REMEMBERED:
            self._refused.popitem(last=False)
        return time.monotonic() < self._refused.get(request, 0)

    def passed(self, who: Identity, position: int) -> None:
        """It has computed all before `position` and made a token."""
        if (trail := self._trails.get(who)) and position >= trail.stop:
            del self._trails[who]

    def judge(
        self, spans: Iterable[tuple[Identity, int, int]], *, alone: bool, outside: bool
    ) -> Verdict:
        ranges: dict[Identity, tuple[int, int]] = {}
        for who, start, stop in spans:
            low, high = ranges.get(who, (start, stop))
            ranges[who] = min(low, start), max(high, stop)
        advanced, narrowed, convicted = False, False, None
        for who, (start, stop) in ranges.items():
            trail = self._trails.pop(who, None)
            if trail and start < trail.stop and trail.start < stop:
                narrowed |= alone or trail.deaths == 1
                trail.start, trail.stop, trail.deaths = start, stop, trail.deaths + 1
            else:  # A deadly position would be in both steps.
                advanced |= trail is not None and start >= trail.stop
                narrowed |= trail is None
                trail = _Trail(start, stop)
            if alone:
                trail.solo_deaths += OUTSIDE_WEIGHT if outside else 1
            if trail.solo_deaths >= SOLO_DEATHS:
                convicted = who.request
                until = _UNTIL.pack(time.monotonic() + REFUSAL_SECONDS)
                self._commons.verdicts[self._commons.seat].append(until + convicted)
            else:
                self._trails[who] = trail
        while len(self._trails) > REMEMBERED:
            self._trails.popitem(last=False)
        return Verdict(advanced, narrowed, convicted)

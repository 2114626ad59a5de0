"""How long a sequence waits for the store: only while that is ahead of computing."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker.scheduler.budget import Pace
from stoker.scheduler.scheduler import Gap, Scheduler
from stoker.scheduler.sequence import Sequence

# The store's head start: this share of the time to compute, or a moment if its last answer came
# in time. So one that hangs costs a moment once, and then a tenth until it is set aside.
HEAD_START = 0.1
MOMENT_SECONDS = 0.25


@dataclass(eq=False)
class _Load:
    gap: Gap
    key: bytes  # The first that is asked for.
    seconds: float  # To compute it all.
    due: float  # On a clock that is set back by the time that deliveries have saved.
    last: float  # On the true clock, however much others are delivered.
    twins: list[Sequence] = field(default_factory=list)  # They lack the same first block.
    shared: int = 0
    unit_seconds: float = 0


class Loads:
    """Answers may be late, repeated or missing."""

    def __init__(
        self, scheduler: Scheduler, pace: Pace, block_size: int, clock: Callable[[], float]
    ) -> None:
        self._scheduler, self._pace, self._size, self._clock = scheduler, pace, block_size, clock
        self._latest = 0  # Ticket.
        self._loads: dict[int, _Load] = {}
        self._saved, self._punctual = 0.0, True

    def __bool__(self) -> bool:
        return bool(self._loads)

    @property
    def patience(self) -> float:
        """Seconds until the next is overdue."""
        return max(0, min(map(self._deadline, self._loads.values())) - self._clock())

    def begin(self) -> dict[int, Gap]:
        """What to ask for, by ticket."""
        asked = {}
        for gap in self._scheduler.seek():
            key = gap.sequence.key(min(gap.start, gap.ends[-1] - 1), self._size)
            if twin := next((load for load in self._loads.values() if load.key == key), None):
                twin.twins.append(gap.sequence)
                continue
            now, seconds = self._clock(), self._seconds(gap, gap.ends[-1])
            start = now + max(HEAD_START * seconds, MOMENT_SECONDS * self._punctual)
            queued = seconds + sum(load.seconds for load in self._loads.values())
            ticket = self._latest = self._latest + 1
            self._loads[ticket] = _Load(gap, key, seconds, start - self._saved, start + queued)
            asked[ticket] = gap
        return asked

    def found(self, ticket: int, end: int, shared: int, units: int) -> None:
        if load := self._loads.get(ticket):
            load.shared = shared
            load.unit_seconds = self._seconds(load.gap, end) / units if units else 0

    def deliver(self, ticket: int, pool: int, keys: list[bytes]) -> dict[int, int]:
        """As the scheduler's `place`."""
        if (load := self._loads.get(ticket)) is None:
            return {}
        self._saved += load.unit_seconds * len(keys)
        return self._scheduler.place(pool, keys)

    def done(self, ticket: int) -> None:
        # An answer to the latest question, even a late one, shows that nothing is stuck.
        self._punctual |= ticket == self._latest or ticket in self._loads
        if load := self._loads.pop(ticket, None):
            self._resume(load, again=bool(load.unit_seconds) or load.shared > load.gap.start)

    def expire(self, *, everything: bool = False) -> list[int]:
        now = self._clock()
        late = [t for t, load in self._loads.items() if everything or self._deadline(load) <= now]
        for ticket in late:
            self._punctual = everything
            self._resume(self._loads.pop(ticket), again=False)
        return late

    def drop(self, sequence: Sequence) -> int | None:
        """Before the scheduler removes it. Returns a ticket that nobody wants any more."""
        for ticket, load in self._loads.items():
            if sequence in load.twins:
                load.twins.remove(sequence)
            elif sequence is load.gap.sequence:
                self._resume(self._loads.pop(ticket), again=True)
                return ticket
        return None

    def _resume(self, load: _Load, *, again: bool) -> None:
        self._scheduler.resume(load.gap.sequence, load.shared * self._size)
        for twin in load.twins:
            self._scheduler.resume(twin, again=again)

    def _deadline(self, load: _Load) -> float:
        return min(load.due + self._saved, load.last)

    def _seconds(self, gap: Gap, end: int) -> float:
        start = (gap.ends[0] - 1) * self._size
        return self._pace.seconds(start, end * self._size - start)

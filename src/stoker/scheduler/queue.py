"""The waiting queue, which is fair among requests however many sequences each has.

Requests begin in order of priority and arrival. Once a request with several sequences has begun,
the rest of them queue apart, and the request with the fewest running goes first (max-min fairness).
"""

import heapq
import itertools
from bisect import insort
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from stoker.scheduler.sequence import Sequence

# A request does not begin while this many of its size class still have sequences waiting. An
# overloaded server would otherwise run one choice of each, and none would share a prompt's blocks.
MAX_BACKLOGGED = 4

_Entry = tuple[int, int, int, int, "Group"]  # Priority, active, turn, and a serial to break ties.


@dataclass(eq=False, slots=True)
class Group:
    """The sequences of one request: its prompts, times `n`."""

    priority: int
    turn: int  # Its arrival, and then its last admission.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: list[Sequence] = field(default_factory=list)  # The oldest first.
    active: int = 0  # Running, or set aside for the store.
    added: int = 0
    begun: bool = False
    burst: int = 0  # Admissions since it last had nothing running.
    prefilled_at: int = 0  # The last step that computed some of its prompts.
    entry: _Entry | None = None  # Any other entry of its in a heap is stale.

    @property
    def is_parallel(self) -> bool:
        """Whether it has several sequences and has begun, and so yields to other requests."""
        return self.begun and self.added > 1

    @property
    def size_class(self) -> int:
        """0 for one sequence, and one more each time that their number doubles."""
        return (self.added - 1).bit_length()


class Queue:
    """No operation's cost grows with the number of waiting sequences, but for a heap's."""

    def __init__(self) -> None:
        self.parallel: dict[Group, None] = {}  # Those with a sequence running.
        self._groups: dict[Hashable, Group] = {}
        self._waiting: set[Sequence] = set()
        self._fcfs: dict[int, list[_Entry]] = defaultdict(list)  # By size class.
        self._fair: list[_Entry] = []
        self._backlogged: set[Group] = set()  # Parallel, with a sequence waiting.
        self._skipped: list[Group] = []
        self._admitted_last: Group | None = None  # From `_fcfs`, since `_fair` had its turn.
        self._turn_after: Group | None = None  # The same, as this step began.
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._waiting

    def group(self, sequence: Sequence) -> Group:
        return self._groups[_key(sequence)]

    def head(self) -> Sequence | None:
        """The next to admit."""
        fcfs, fair = self._first_to_begin(), _first(self._fair)
        group = fcfs or fair
        if fcfs and fair and self._goes_before(fair, fcfs):
            group = fair
        return next(iter(group.waiting)) if group else None

    def begin_step(self) -> None:
        self._turn_after = self._admitted_last

    def add(self, sequence: Sequence, priority: int) -> None:
        arrival = next(self._clock)
        sequence.order = (priority, arrival)
        group = self._groups.setdefault(_key(sequence), Group(priority, arrival))
        group.added += 1
        group.waiting[sequence] = None
        self._waiting.add(sequence)
        self._update(group)

    def start(self, sequence: Sequence) -> None:
        """A waiting sequence now runs."""
        group = self.group(sequence)
        if not group.is_parallel:
            self._admitted_last = group
        else:
            if not group.active:
                self._admitted_last = self._turn_after = None
            group.turn = next(self._clock)
            if sequence.cached is None:  # A later choice is younger than whatever runs already.
                sequence.order = (group.priority, group.turn)
        group.burst = group.burst + 1 if group.running else 1
        insort(group.running, sequence)
        self.take(sequence)

    def take(self, sequence: Sequence) -> None:
        """A sequence stops waiting, until `put_back`."""
        group = self.group(sequence)
        self._waiting.remove(sequence)
        del group.waiting[sequence]
        group.active += 1
        group.begun = True
        self._update(group)

    def put_back(self, sequence: Sequence) -> None:
        """It waits again, as the first of its request."""
        group = self._deactivate(sequence)
        self._waiting.add(sequence)
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=False)
        self._update(group)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._waiting:
            group = self.group(sequence)
            self._waiting.remove(sequence)
            del group.waiting[sequence]
        else:
            group = self._deactivate(sequence)
        self._update(group)
        if not (group.waiting or group.active):
            del self._groups[_key(sequence)]

    def skip(self, group: Group) -> None:
        """Leave it out of `head` until `unskip`."""
        group.entry = None
        self._skipped.append(group)

    def unskip(self) -> None:
        while self._skipped:
            self._update(self._skipped.pop())

    def largest(self, priority: int, more_than: int) -> Group | None:
        """The request that should give up a running sequence, of those no more urgent than this."""
        groups = (g for g in self.parallel if g.priority >= priority and len(g.running) > more_than)
        return max(groups, key=lambda g: (g.priority, len(g.running), g.turn), default=None)

    def _first_to_begin(self) -> Group | None:
        first = None
        for size_class, heap in list(self._fcfs.items()):
            group = _first(heap)
            if group is None:
                del self._fcfs[size_class]
                continue
            if first and (first.priority, first.turn) < (group.priority, group.turn):
                continue
            if group.added == 1 or self._count_backlogged_peers(group) < MAX_BACKLOGGED:
                first = group
        return first

    def _count_backlogged_peers(self, group: Group) -> int:
        size_class, priority = group.size_class, group.priority
        return sum(g.size_class == size_class and g.priority <= priority for g in self._backlogged)

    def _goes_before(self, fair: Group, fcfs: Group) -> bool:
        if fair.priority != fcfs.priority:
            return fair.priority < fcfs.priority
        if fair.active:
            return False
        # After a step that admitted new requests it is the turn of `_fair`, so neither starves.
        return self._turn_after not in (None, fair)

    def _deactivate(self, sequence: Sequence) -> Group:
        group = self.group(sequence)
        group.active -= 1
        if sequence in group.running:
            group.running.remove(sequence)
        return group

    def _update(self, group: Group) -> None:
        if group.is_parallel and group.running:
            self.parallel[group] = None
        else:
            self.parallel.pop(group, None)
        if group.is_parallel and group.waiting:
            self._backlogged.add(group)
        else:
            self._backlogged.discard(group)
        group.entry = None
        if group.waiting:
            heap = self._fair if group.is_parallel else self._fcfs[group.size_class]
            if len(heap) > 2 * len(self._groups):
                heap[:] = sorted(entry for entry in heap if entry[-1].entry is entry)
            group.entry = (group.priority, group.active, group.turn, next(self._clock), group)
            heapq.heappush(heap, group.entry)


def _key(sequence: Sequence) -> Hashable:
    return sequence if sequence.group is None else sequence.group


def _first(heap: list[_Entry]) -> Group | None:
    while heap and heap[0][-1].entry is not heap[0]:
        heapq.heappop(heap)
    return heap[0][-1] if heap else None

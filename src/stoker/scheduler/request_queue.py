"""The waiting queue, which is fair among requests however many sequences each has.

Requests start in order of priority and arrival (FCFS). Once a request with several sequences has
started it is called parallel, and its other sequences wait in a second queue. There the request
with the fewest running sequences goes first (max-min fairness).
"""

import heapq
import itertools
from bisect import insort
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from stoker.scheduler.sequence import Sequence

# A request does not start while this many of its size class still have sequences waiting. An
# overloaded server would otherwise run one choice of each, and none would share a prompt's blocks.
MAX_BACKLOGGED_REQUESTS = 4

# Priority, number of active sequences, turn, and a serial number that breaks ties.
_HeapEntry = tuple[int, int, int, int, "SequenceGroup"]


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request: its prompts, times `n`."""

    priority: int
    turn: int  # The queue's clock at its arrival, and then at its last admission.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    running: list[Sequence] = field(default_factory=list)  # The oldest first.
    num_active: int = 0  # Sequences that are running, or waiting for remote KV.
    num_added: int = 0
    has_started: bool = False
    num_recent_admissions: int = 0  # Since it last had nothing running.
    last_prefill_step: int = 0
    heap_entry: _HeapEntry | None = None  # Any other entry for this group in a heap is stale.

    @property
    def is_parallel(self) -> bool:
        """Whether it has several sequences and has started, and so yields to other requests."""
        return self.has_started and self.num_added > 1

    @property
    def size_class(self) -> int:
        """0 for one sequence, and one more each time that their number doubles."""
        return (self.num_added - 1).bit_length()

    @property
    def extra_running(self) -> list[Sequence]:
        """The running sequences that it may have to give up: all but the oldest, newest first."""
        return self.running[:0:-1]


class RequestQueue:
    """Orders the waiting sequences. Its cost grows at most logarithmically with their number."""

    def __init__(self) -> None:
        self.running_parallel: dict[SequenceGroup, None] = {}  # With a sequence running.
        self._groups: dict[Hashable, SequenceGroup] = {}
        self._waiting: set[Sequence] = set()
        self._fcfs: dict[int, list[_HeapEntry]] = defaultdict(list)  # By size class.
        self._fair: list[_HeapEntry] = []
        self._backlogged: set[SequenceGroup] = set()  # Parallel, with a sequence waiting.
        self._skipped: list[SequenceGroup] = []
        # The last request that was admitted from `_fcfs` since `_fair` had its turn.
        self._last_fcfs: SequenceGroup | None = None
        self._last_fcfs_before_step: SequenceGroup | None = None
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._waiting

    def group_of(self, sequence: Sequence) -> SequenceGroup:
        return self._groups[_group_key(sequence)]

    def peek(self) -> Sequence | None:
        """The next sequence to admit."""
        fcfs = self._peek_fcfs()
        fair = _peek_heap(self._fair)
        group = fcfs or fair
        if fcfs and fair and self._goes_before(fair, fcfs):
            group = fair
        return next(iter(group.waiting)) if group else None

    def begin_step(self) -> None:
        self._last_fcfs_before_step = self._last_fcfs

    def add(self, sequence: Sequence, priority: int) -> None:
        arrival = next(self._clock)
        sequence.sort_key = (priority, arrival)
        group = self._groups.setdefault(_group_key(sequence), SequenceGroup(priority, arrival))
        group.num_added += 1
        group.waiting[sequence] = None
        self._waiting.add(sequence)
        self._reindex(group)

    def mark_running(self, sequence: Sequence) -> None:
        """Take a waiting sequence out of the queue, and count it as running."""
        group = self.group_of(sequence)
        if not group.is_parallel:
            self._last_fcfs = group
        else:
            if not group.num_active:
                self._last_fcfs = self._last_fcfs_before_step = None
            group.turn = next(self._clock)
            # A choice that runs for the first time is younger than whatever runs already.
            if sequence.num_cached_tokens is None:
                sequence.sort_key = (group.priority, group.turn)
        group.num_recent_admissions = group.num_recent_admissions + 1 if group.running else 1
        insort(group.running, sequence)
        self.take(sequence)

    def take(self, sequence: Sequence) -> None:
        """Take a sequence out of the queue, and count it as active until `put_back`."""
        group = self.group_of(sequence)
        self._waiting.remove(sequence)
        del group.waiting[sequence]
        group.num_active += 1
        group.has_started = True
        self._reindex(group)

    def put_back(self, sequence: Sequence) -> None:
        """Make an active sequence wait again, as the first of its request."""
        group = self._deactivate(sequence)
        self._waiting.add(sequence)
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=False)
        self._reindex(group)

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished sequence, whether it was waiting or active."""
        if sequence in self._waiting:
            group = self.group_of(sequence)
            self._waiting.remove(sequence)
            del group.waiting[sequence]
        else:
            group = self._deactivate(sequence)
        self._reindex(group)
        if not (group.waiting or group.num_active):
            del self._groups[_group_key(sequence)]

    def skip(self, group: SequenceGroup) -> None:
        """Hide a request from `peek` until `unskip_all`."""
        group.heap_entry = None
        self._skipped.append(group)

    def unskip_all(self) -> None:
        while self._skipped:
            self._reindex(self._skipped.pop())

    def largest_group(self, priority: int, more_than: int) -> SequenceGroup | None:
        """The request that should give up a running sequence.

        It is no more urgent than `priority`, and has more than `more_than` sequences running.
        """
        candidates = (
            group
            for group in self.running_parallel
            if group.priority >= priority and len(group.running) > more_than
        )
        return max(candidates, key=lambda g: (g.priority, len(g.running), g.turn), default=None)

    def _peek_fcfs(self) -> SequenceGroup | None:
        """The first request in FCFS order that is not held back by a backlog of its size class."""
        first = None
        for size_class, heap in list(self._fcfs.items()):
            group = _peek_heap(heap)
            if group is None:
                del self._fcfs[size_class]
                continue
            if first and (first.priority, first.turn) < (group.priority, group.turn):
                continue
            if group.num_added == 1 or self._count_backlog(group) < MAX_BACKLOGGED_REQUESTS:
                first = group
        return first

    def _count_backlog(self, group: SequenceGroup) -> int:
        """How many requests of its size class, and at least as urgent, are backlogged."""
        size_class = group.size_class
        return sum(
            1
            for other in self._backlogged
            if other.size_class == size_class and other.priority <= group.priority
        )

    def _goes_before(self, fair: SequenceGroup, fcfs: SequenceGroup) -> bool:
        if fair.priority != fcfs.priority:
            return fair.priority < fcfs.priority
        if fair.num_active:
            return False
        # After a step that admitted new requests it is the turn of `_fair`, so neither starves.
        return self._last_fcfs_before_step not in (None, fair)

    def _deactivate(self, sequence: Sequence) -> SequenceGroup:
        group = self.group_of(sequence)
        group.num_active -= 1
        if sequence in group.running:
            group.running.remove(sequence)
        return group

    def _reindex(self, group: SequenceGroup) -> None:
        """Update the heaps and sets after a change to the group."""
        if group.is_parallel and group.running:
            self.running_parallel[group] = None
        else:
            self.running_parallel.pop(group, None)
        if group.is_parallel and group.waiting:
            self._backlogged.add(group)
        else:
            self._backlogged.discard(group)
        group.heap_entry = None
        if group.waiting:
            heap = self._fair if group.is_parallel else self._fcfs[group.size_class]
            if len(heap) > 2 * len(self._groups):  # Mostly stale entries.
                heap[:] = sorted(entry for entry in heap if entry[-1].heap_entry is entry)
            serial = next(self._clock)
            group.heap_entry = (group.priority, group.num_active, group.turn, serial, group)
            heapq.heappush(heap, group.heap_entry)


def _group_key(sequence: Sequence) -> Hashable:
    return sequence if sequence.parent_id is None else sequence.parent_id


def _peek_heap(heap: list[_HeapEntry]) -> SequenceGroup | None:
    """The heap's first group, after dropping stale entries."""
    while heap and heap[0][-1].heap_entry is not heap[0]:
        heapq.heappop(heap)
    return heap[0][-1] if heap else None

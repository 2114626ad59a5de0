"""The live sequences: the only state that matters. A replica holds nothing that is not here."""

import asyncio
import itertools
import socket
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from stoker.channel import frame
from stoker.config import ParallelConfig
from stoker.control import Judged, Lost
from stoker.engine.commons import Commons
from stoker.engine.connection import Connection
from stoker.engine.metrics import Load, Metrics, Trace
from stoker.engine.router import Router
from stoker.engine.suspects import REMEMBERED, Identity, Suspects
from stoker.messages import (
    FRONT_SHIFT,
    Abort,
    Output,
    Picture,
    Sampling,
    Sibling,
    Stepped,
    Submit,
    ToReplica,
    Work,
)


@dataclass(eq=False, slots=True)
class Entry:
    prompt: list[int]
    sampling: Sampling
    digest: bytes
    salt: str | None
    priority: int
    deliver: Callable[[Output], None]
    trace: Trace
    pictures: list[Picture] = field(default_factory=list)
    group: int | None = None  # Equal for the choices of one request. None: it counts as a request.
    prompt_id: int | None = None  # Equal for one prompt's choices, which differ only in seed.
    extra: bool = False  # Not the first of its group.
    output: list[int] = field(default_factory=list)
    scored: int = 0
    ended: bool = False
    number: int | None = None  # What the replica calls it, while it is there.
    replica: int = 0

    @property
    def unanswered_tokens(self) -> int:
        return 0 if self.output else len(self.prompt)

    @property
    def identity(self) -> Identity:
        sampled = self.output and self.sampling.temperature
        return Identity(self.digest, self.sampling.seed if sampled else None)


@dataclass(eq=False)
class _Replica:
    connection: Connection | None = None
    live: int = 0
    work: Work = field(default_factory=Work)
    advanced: bool = False

    @property
    def up(self) -> bool:
        return self.connection is not None and not self.connection.closed.is_set()


class Journal:
    def __init__(
        self,
        on_conviction: Callable[[bytes], None],
        layout: ParallelConfig,
        commons: Commons,
        serial: int = 0,
    ) -> None:
        self.suspects = Suspects(commons)
        self.metrics = Metrics()
        self._on_conviction, self._layout, self._commons = on_conviction, layout, commons
        self._entries: dict[int, Entry] = {}
        # A worker can still compute, or die on, a request whose client has already left.
        self._withdrawn: OrderedDict[int, tuple[Identity, Trace]] = OrderedDict()
        self._numbers = itertools.count(serial << FRONT_SHIFT)
        self._replicas = [_Replica() for _ in range(layout.data)]
        self._router = Router(commons.prefixes)
        self._groups = Counter[int]()  # Live entries in each.
        self._grouped = 0  # Their sum.
        # In the prompts of live entries that have no output yet: first choices, and extra ones.
        self._unanswered_tokens = self._extra_tokens = 0

    @property
    def up(self) -> list[int]:
        return [index for index, replica in enumerate(self._replicas) if replica.up]

    @property
    def load(self) -> Load:
        """A replica's last word is a step old, and a dead one runs nothing."""
        busy = [replica for replica in self._replicas if replica.up and replica.live]
        running = sum(min(replica.work.running, replica.live) for replica in busy)
        usage = sum(replica.work.cache_usage for replica in busy) / len(self._replicas)
        return Load(running, len(self._entries) - running, usage)

    async def attach(self, index: int, connection: socket.socket) -> None:
        """Hand a new replica all that is live and has nowhere else to run."""
        replica = self._replicas[index]
        replica.work = Work()
        _, replica.connection = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(partial(self._stepped, replica)), connection
        )
        moved = []
        for entry in self._entries.values():
            # In lockstep the other replicas are about to come too.
            stranded = not (self._replicas[entry.replica].connection or self._layout.lockstep)
            if stranded or entry.replica == index:
                self._move(entry, index)
                moved.append(entry)
        self._submit(moved)

    async def detach(self, lost: Lost) -> Judged:
        gone = [self._replicas[index] for index in lost.replicas]
        await asyncio.gather(*(each.connection.close() for each in gone if each.connection))
        advanced = any(replica.advanced for replica in gone)
        for replica in gone:
            replica.connection, replica.advanced = None, False
        known = {number: identity for number, (identity, _) in self._withdrawn.items()}
        known |= {number: entry.identity for number, entry in self._entries.items()}
        spans = [(known[s.id], s.start, s.stop) for s in lost.in_flight if s.id in known]
        verdict = self.suspects.judge(
            spans, alone=len(lost.in_flight) == 1, outside=lost.from_outside
        )
        if verdict.convicted:
            self._on_conviction(verdict.convicted)
        orphans = [entry for entry in self._entries.values() if entry.replica in lost.replicas]
        if self.up:
            # What may have killed one replica waits for its successor, and endangers no other.
            kept = set() if lost.from_outside else {span.id for span in lost.in_flight}
            moved = [entry for entry in orphans if entry.number not in kept]
            for entry in moved:
                self._move(entry, self._choose(entry))
            self._submit(moved)
        return Judged(
            resumed=len(orphans),
            suspects=sum(self.suspects.runs_alone(entry.identity) for entry in orphans),
            convicted=verdict.convicted is not None,
            advanced=advanced or verdict.advanced,
            narrowed=verdict.narrowed,
        )

    def new_id(self) -> int:
        """For a group or a prompt."""
        return next(self._numbers)

    def run(self, entries: Iterable[Entry]) -> None:
        """Start entries, or go on with ones that were withdrawn."""
        started = []
        for entry in entries:
            if entry.number is None and not entry.ended:
                # A new number each time, so that outputs still on their way are not taken twice.
                entry.number, entry.replica = next(self._numbers), self._choose(entry)
                self._entries[entry.number] = entry
                self._replicas[entry.replica].live += 1
                self._count_tokens(entry, +1)
                self._count_choice(entry, +1)
                started.append(entry)
        self._hold()
        self._submit(started)

    def withdraw(self, entries: Iterable[Entry]) -> None:
        numbers: dict[int, list[int]] = defaultdict(list)
        for entry in entries:
            if entry.number is not None:
                numbers[entry.replica].append(entry.number)
                self._count_tokens(entry, -1)
                self._withdrawn[entry.number] = entry.identity, entry.trace
                self._remove(entry.number)
        while len(self._withdrawn) > REMEMBERED:
            self._withdrawn.popitem(last=False)
        self._hold()
        self._send([(index, Abort(each)) for index, each in numbers.items()])

    def _choose(self, entry: Entry) -> int:
        if len(self._replicas) == 1:
            return 0
        choices = self.up or range(len(self._replicas))
        loads = {index: self._replicas[index].live for index in choices}
        return self._router.choose(entry.prompt, entry.salt, loads)

    def _move(self, entry: Entry, index: int) -> None:
        self._replicas[entry.replica].live -= 1
        self._replicas[index].live += 1
        entry.replica = index

    def _remove(self, number: int) -> None:
        entry = self._entries.pop(number)
        self._replicas[entry.replica].live -= 1
        self._count_choice(entry, -1)
        entry.number = None

    def _count_tokens(self, entry: Entry, sign: int) -> None:
        if entry.extra:
            self._extra_tokens += sign * entry.unanswered_tokens
        else:
            self._unanswered_tokens += sign * entry.unanswered_tokens

    def _count_choice(self, entry: Entry, sign: int) -> None:
        if entry.group is not None:
            self._grouped += sign
            self._groups[entry.group] += sign
            if not self._groups[entry.group]:
                del self._groups[entry.group]

    def _hold(self) -> None:
        extra = self._grouped - len(self._groups)
        requests = len(self._entries) - extra
        self._commons.hold(requests, self._unanswered_tokens, extra, self._extra_tokens)

    def _stepped(self, replica: _Replica, step: Stepped) -> None:
        replica.work = step.work
        replica.advanced |= bool(step.outputs)
        self.metrics.stepped(step.work, self._trace)
        for output in step.outputs:
            self._record(output)
        self._hold()

    def _trace(self, number: int) -> Trace | None:
        if entry := self._entries.get(number):
            return entry.trace
        return self._withdrawn[number][1] if number in self._withdrawn else None

    def _record(self, output: Output) -> None:
        entry = self._entries.get(output.id)
        if entry is None:
            return
        if output.token is not None or output.ending:
            self._count_tokens(entry, -1)
            self.suspects.passed(entry.identity, len(entry.prompt) + len(entry.output))
        if output.token is not None:
            entry.output.append(output.token)
        entry.scored += len(output.prompt_logprobs or ())
        if output.ending:
            self._remove(output.id)
            entry.ended = True
        entry.deliver(output)

    def _submit(self, entries: Iterable[Entry]) -> None:
        """The choices of a prompt go in one message, so that its size does not grow with `n`."""
        submits: dict[tuple[int, int], Submit] = {}
        for entry in entries:
            assert entry.number is not None
            key = entry.replica, entry.number if entry.prompt_id is None else entry.prompt_id
            if key in submits:
                alone = self.suspects.runs_alone(entry.identity)
                sibling = Sibling(
                    entry.number, entry.sampling.seed, entry.output, entry.scored, alone
                )
                submits[key].siblings.append(sibling)
            else:
                submits[key] = self._whole(entry)
        self._send((replica, submit) for (replica, _), submit in submits.items())

    def _whole(self, entry: Entry) -> Submit:
        assert entry.number is not None
        return Submit(
            id=entry.number,
            tokens=entry.prompt + entry.output,
            prompt_length=len(entry.prompt),
            sampling=entry.sampling,
            salt=entry.salt,
            priority=entry.priority,
            scored=entry.scored,
            alone=self.suspects.runs_alone(entry.identity),
            pictures=entry.pictures,
            group=entry.group,
        )

    def _send(self, messages: Iterable[tuple[int, ToReplica]]) -> None:
        """Each replica's in one piece, so that they begin in one step."""
        frames: dict[int, list[bytearray]] = defaultdict(list)
        for index, message in messages:
            frames[index].append(frame(message))
        for index, each in frames.items():
            if connection := self._replicas[index].connection:
                connection.send(b"".join(each))

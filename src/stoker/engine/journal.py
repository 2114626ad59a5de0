"""The live sequences: the only state that matters. A replica holds nothing that is not here."""

import asyncio
import itertools
import socket
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from stoker.channel import Unframer, frame
from stoker.engine.metrics import Load, Metrics, Trace
from stoker.engine.suspects import REMEMBERED, Identity, Suspects
from stoker.messages import Abort, Judged, Lost, Output, Picture, Sampling, Stepped, Submit, Work

LAST_OUTPUTS_SECONDS = 0.2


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
    output: list[int] = field(default_factory=list)
    scored: int = 0
    ended: bool = False
    number: int | None = None  # What the replica calls it, while it is there.

    @property
    def unanswered_tokens(self) -> int:
        return 0 if self.output else len(self.prompt)

    @property
    def identity(self) -> Identity:
        sampled = self.output and self.sampling.temperature
        return Identity(self.digest, self.sampling.seed if sampled else None)


class Journal:
    def __init__(self, on_conviction: Callable[[bytes], None]) -> None:
        self.suspects = Suspects()
        self.metrics = Metrics()
        self._on_conviction = on_conviction
        self._entries: dict[int, Entry] = {}
        # A worker can die on a request whose client has already left.
        self._withdrawn: OrderedDict[int, Identity] = OrderedDict()
        self._numbers = itertools.count()
        self._replica: _Connection | None = None
        self._advanced = False
        self._work = Work()
        self.unanswered_tokens = 0  # In the prompts of live entries that have no output yet.

    @property
    def live(self) -> int:
        return len(self._entries)

    @property
    def attached(self) -> bool:
        return self._replica is not None and not self._replica.closed.is_set()

    @property
    def load(self) -> Load:
        """The replica's last word is a step old, and a dead one runs nothing."""
        work = self._work if self.attached and self._entries else Work()
        running = min(work.running, self.live)
        return Load(running, self.live - running, work.cache_usage)

    async def attach(self, replica: socket.socket) -> None:
        """Hand all that is live to a new replica."""
        self._work = Work()
        loop = asyncio.get_running_loop()
        _, self._replica = await loop.create_unix_connection(
            lambda: _Connection(self._stepped), sock=replica
        )
        self._send([self._submit(number, entry) for number, entry in self._entries.items()])

    async def detach(self, lost: Lost) -> Judged:
        if self._replica:
            await self._replica.close()
            self._replica = None
        known = self._withdrawn | {number: e.identity for number, e in self._entries.items()}
        spans = [(known[s.id], s.start, s.stop) for s in lost.in_flight if s.id in known]
        verdict = self.suspects.judge(
            spans, alone=len(lost.in_flight) == 1, outside=lost.from_outside
        )
        if verdict.convicted:
            self._on_conviction(verdict.convicted)
        advanced, self._advanced = self._advanced or verdict.advanced, False
        return Judged(
            resumed=len(self._entries),
            suspects=sum(self.suspects.runs_alone(e.identity) for e in self._entries.values()),
            convicted=verdict.convicted is not None,
            advanced=advanced,
            narrowed=verdict.narrowed,
        )

    def run(self, entries: Iterable[Entry]) -> None:
        """Start entries, or go on with ones that were withdrawn."""
        messages = []
        for entry in entries:
            if entry.number is None and not entry.ended:
                # A new number each time, so that outputs still on their way are not taken twice.
                entry.number = next(self._numbers)
                self._entries[entry.number] = entry
                self.unanswered_tokens += entry.unanswered_tokens
                messages.append(self._submit(entry.number, entry))
        self._send(messages)

    def withdraw(self, entries: Iterable[Entry]) -> None:
        numbers = []
        for entry in entries:
            if entry.number is not None:
                numbers.append(entry.number)
                del self._entries[entry.number]
                self.unanswered_tokens -= entry.unanswered_tokens
                self._withdrawn[entry.number] = entry.identity
                entry.number = None
        while len(self._withdrawn) > REMEMBERED:
            self._withdrawn.popitem(last=False)
        self._send([Abort(numbers)] if numbers else [])

    def _stepped(self, step: Stepped) -> None:
        self._work = step.work
        self.metrics.stepped(step.work, self._trace)
        for output in step.outputs:
            self._record(output)

    def _trace(self, number: int) -> Trace | None:
        entry = self._entries.get(number)
        return entry.trace if entry else None

    def _record(self, output: Output) -> None:
        self._advanced = True
        entry = self._entries.get(output.id)
        if entry is None:
            return
        if output.token is not None or output.ending:
            self.unanswered_tokens -= entry.unanswered_tokens
            self.suspects.passed(entry.identity, len(entry.prompt) + len(entry.output))
        if output.token is not None:
            entry.output.append(output.token)
        entry.scored += len(output.prompt_logprobs or ())
        if output.ending:
            del self._entries[output.id]
            entry.number, entry.ended = None, True
        entry.deliver(output)

    def _submit(self, number: int, entry: Entry) -> Submit:
        return Submit(
            id=number,
            tokens=entry.prompt + entry.output,
            prompt_length=len(entry.prompt),
            sampling=entry.sampling,
            salt=entry.salt,
            priority=entry.priority,
            scored=entry.scored,
            alone=self.suspects.runs_alone(entry.identity),
            pictures=entry.pictures,
        )

    def _send(self, messages: list[Submit] | list[Abort]) -> None:
        if messages and self._replica:
            self._replica.send(b"".join(map(frame, messages)))


class _Connection(asyncio.Protocol):
    def __init__(self, on_step: Callable[[Stepped], None]) -> None:
        self.closed = asyncio.Event()
        self._on_step = on_step
        self._unframer = Unframer[Stepped](Stepped)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for step in self._unframer.feed(data):
            self._on_step(step)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def close(self) -> None:
        """Take in the last outputs of a dead worker, and none later from one that will not die."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), LAST_OUTPUTS_SECONDS)
        self._transport.abort()

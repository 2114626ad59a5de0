"""Detects poison requests: those that crash the worker every time that they run.

One crash proves nothing. A sequence that is in flight at a second crash, at the same positions, is
isolated: it runs in a batch of its own until it produces a token. Only crashes in such a batch
count towards rejecting it. Requests are identified by their content, so a client that times out
and retries does not reset the count.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.engine.shared_state import SharedState

MAX_REMEMBERED = 4096
REJECTION_SECONDS = 3600
MAX_ISOLATED_CRASHES = 2
# An external signal says less about a request, and an operator may well send several in a row.
EXTERNAL_KILL_WEIGHT = 0.5

# A shared rejection record is its expiry time in this format, followed by the request's digest.
_EXPIRY = struct.Struct("d")


class SequenceKey(NamedTuple):
    """Identifies a sequence by its content, across retries and resubmissions."""

    digest: bytes  # Of the request as the client sent it.
    seed: int | None  # Set once it has sampled output, which differs between choices.


class Diagnosis(NamedTuple):
    """What one crash showed. The supervisor uses it to tell whether restarting is of any use."""

    made_progress: bool  # A suspect has got past the positions of its previous crash.
    narrowed_suspects: bool  # The crash brought a suspect closer to isolation or rejection.
    poison_digest: bytes | None  # Of the request that is rejected for this crash.


@dataclass
class _CrashRecord:
    """The crashes that a sequence was in flight at, without getting further in between."""

    start: int  # The positions that were in flight at the last crash.
    stop: int
    num_crashes: int = 1
    num_isolated_crashes: float = 0


class PoisonDetector:
    """Tracks suspects across crashes. A rejection applies at every API server."""

    def __init__(self, shared_state: SharedState | None = None) -> None:
        self._shared_state = shared_state or SharedState()
        self._read_positions = [
            0
        ] * self._shared_state.api_server_count  # In each API server's buffer.
        self._crashes: OrderedDict[SequenceKey, _CrashRecord] = OrderedDict()
        self._rejected_until: OrderedDict[bytes, float] = OrderedDict()

    def should_isolate(self, key: SequenceKey) -> bool:
        return key in self._crashes and self._crashes[key].num_crashes > 1

    def is_rejected(self, digest: bytes) -> bool:
        self._read_new_rejections()
        return time.monotonic() < self._rejected_until.get(digest, 0)

    def record_progress(self, key: SequenceKey, position: int) -> None:
        """Clear a suspect that has sampled a token at `position`, past where the crashes were."""
        if (record := self._crashes.get(key)) and position >= record.stop:
            del self._crashes[key]

    def diagnose(
        self,
        in_flight: Iterable[tuple[SequenceKey, int, int]],
        *,
        was_isolated: bool,
        is_external: bool,
    ) -> Diagnosis:
        """Record a crash, given each sequence in its batch with its start and stop positions.

        `was_isolated`: the batch held one sequence. `is_external`: someone killed the worker.
        """
        ranges: dict[SequenceKey, tuple[int, int]] = {}
        for key, start, stop in in_flight:
            low, high = ranges.get(key, (start, stop))
            ranges[key] = min(low, start), max(high, stop)

        made_progress = narrowed_suspects = False
        poison_digest = None
        for key, (start, stop) in ranges.items():
            record = self._crashes.pop(key, None)
            if record is None:
                narrowed_suspects = True
                record = _CrashRecord(start, stop)
            elif start < record.stop and record.start < stop:
                if was_isolated or record.num_crashes == 1:
                    narrowed_suspects = True
                record.start, record.stop = start, stop
                record.num_crashes += 1
            else:  # A position that crashes workers would have been in both batches.
                if start >= record.stop:
                    made_progress = True
                record = _CrashRecord(start, stop)
            if was_isolated:
                record.num_isolated_crashes += EXTERNAL_KILL_WEIGHT if is_external else 1
            if record.num_isolated_crashes >= MAX_ISOLATED_CRASHES:
                poison_digest = key.digest
                self._publish_rejection(poison_digest)
            else:
                self._crashes[key] = record
        while len(self._crashes) > MAX_REMEMBERED:
            self._crashes.popitem(last=False)
        return Diagnosis(made_progress, narrowed_suspects, poison_digest)

    def _publish_rejection(self, digest: bytes) -> None:
        expiry = _EXPIRY.pack(time.monotonic() + REJECTION_SECONDS)
        self._shared_state.poison_buffers[self._shared_state.api_server_index].append(
            expiry + digest
        )

    def _read_new_rejections(self) -> None:
        for index, buffer in enumerate(self._shared_state.poison_buffers):
            for position, end in buffer.records_since(self._read_positions[index]):
                self._read_positions[index] = end
                if record := buffer.read(position):
                    digest = record[_EXPIRY.size :]
                    self._rejected_until[digest] = _EXPIRY.unpack_from(record)[0]
                    self._rejected_until.move_to_end(digest)
        while len(self._rejected_until) > MAX_REMEMBERED:
            self._rejected_until.popitem(last=False)

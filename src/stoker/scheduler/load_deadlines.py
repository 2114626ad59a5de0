"""Deadlines for loads from the KV store: a sequence waits only while loading beats recomputing."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker.scheduler.budget import StepTimeModel
from stoker.scheduler.remote_kv import MissingBlocks, RemoteKVWaiters
from stoker.scheduler.sequence import Sequence

# The store gets a head start of this fraction of the time to recompute. If its last answer came in
# time, the head start is at least the given seconds. So a store that hangs costs those seconds
# once, and then the fraction until it is taken offline.
HEAD_START_FRACTION = 0.1
MIN_HEAD_START_SECONDS = 0.25
# A prefill server gets longer, unless its last transfer was late. It may have to finish a step
# before it can save a block, and recomputing a prompt is what a decode server is there to avoid.
TRANSFER_HEAD_START_SECONDS = 2


@dataclass(eq=False)
class _Load:
    """A request to the KV store that has not been answered in full."""

    missing: MissingBlocks
    first_hash: bytes  # Of the first block that is asked for.
    index_by_hash: dict[bytes, int]  # Of all the blocks that may arrive.
    recompute_seconds: float
    soft_deadline: float  # On a clock that is set back by the time that deliveries have saved.
    hard_deadline: float  # On the true clock, however much is delivered for others.
    followers: list[Sequence] = field(default_factory=list)  # They lack the same first block.
    num_shared_blocks: int = 0  # How far the store has the first KV cache group's blocks.
    seconds_saved_per_block: float = 0


class LoadDeadlines:
    """Tracks the loads in progress, by fetch id. Answers may be late, repeated or missing."""

    def __init__(
        self,
        waiters: RemoteKVWaiters,
        time_model: StepTimeModel,
        block_size: int,
        clock: Callable[[], float],
    ) -> None:
        self._waiters = waiters
        self._time_model = time_model
        self._block_size = block_size
        self._clock = clock
        self._last_fetch_id = 0
        self._loads: dict[int, _Load] = {}
        self._seconds_saved = 0.0
        self._was_on_time = True
        self._late_addresses: set[tuple[str, int]] = set()  # Of prefill servers.

    def __bool__(self) -> bool:
        return bool(self._loads)

    @property
    def seconds_to_next_deadline(self) -> float:
        return max(0, min(map(self._deadline, self._loads.values())) - self._clock())

    def start_loads(self) -> dict[int, MissingBlocks]:
        """Return what to ask the store for, by fetch id. A shared prefix is asked for once."""
        started = {}
        for missing in self._waiters.start_lookups():
            first_index = min(missing.start, missing.ends[-1] - 1)
            first_hash = missing.sequence.block_hash(first_index, self._block_size)
            same = (
                load
                for load in self._loads.values()
                if load.first_hash == first_hash and _address(load.missing) == _address(missing)
            )
            if load := next(same, None):
                load.followers.append(missing.sequence)
                continue
            seconds = self._recompute_seconds(missing, missing.ends[-1])
            head_start = max(HEAD_START_FRACTION * seconds, self._min_head_start(missing))
            deadline = self._clock() + head_start
            queued_seconds = seconds + sum(load.recompute_seconds for load in self._loads.values())
            self._last_fetch_id += 1
            self._loads[self._last_fetch_id] = _Load(
                missing,
                first_hash,
                {
                    missing.sequence.block_hash(index, self._block_size): index
                    for index in range(missing.ends[-1])
                },
                recompute_seconds=seconds,
                soft_deadline=deadline - self._seconds_saved,
                hard_deadline=deadline + queued_seconds,
            )
            started[self._last_fetch_id] = missing
        return started

    def on_found(self, fetch_id: int, end: int, num_shared_blocks: int, num_blocks: int) -> None:
        """Record that the store will send `num_blocks` blocks, for a hit up to block `end`."""
        if load := self._loads.get(fetch_id):
            load.num_shared_blocks = num_shared_blocks
            seconds = self._recompute_seconds(load.missing, end)
            load.seconds_saved_per_block = seconds / num_blocks if num_blocks else 0

    def on_blocks(self, fetch_id: int, group_id: int, block_hashes: list[bytes]) -> dict[int, int]:
        """Extend the deadlines for blocks that arrived, and return the ids to copy them to.

        The ids are by index in `block_hashes`. A load that has expired gets none.
        """
        if (load := self._loads.get(fetch_id)) is None:
            return {}
        self._seconds_saved += load.seconds_saved_per_block * len(block_hashes)
        sequence = load.missing.sequence
        contents = [
            sequence.block_content(load.index_by_hash[block_hash], self._block_size)
            for block_hash in block_hashes
        ]
        return self._waiters.allocate_loaded_blocks(group_id, contents)

    def on_done(self, fetch_id: int) -> None:
        load = self._loads.pop(fetch_id, None)
        if load and (address := _address(load.missing)):
            self._late_addresses.discard(address)
        elif load or fetch_id == self._last_fetch_id:
            # An answer to the latest request, even a late one, shows that the store is not stuck.
            self._was_on_time = True
        if load:
            found_more = load.num_shared_blocks > load.missing.start
            self._finish(load, look_again=load.seconds_saved_per_block != 0 or found_more)

    def expire_overdue(self) -> list[int]:
        """Give up the loads that are past their deadlines, and return their fetch ids."""
        now = self._clock()
        overdue = [
            fetch_id for fetch_id, load in self._loads.items() if self._deadline(load) <= now
        ]
        for fetch_id in overdue:
            load = self._loads.pop(fetch_id)
            if address := _address(load.missing):
                self._late_addresses.add(address)
            else:
                self._was_on_time = False
            self._finish(load, look_again=False)
        return overdue

    def expire_all(self) -> None:
        """Give up every load, as the store is gone. Its replacement gets a full head start."""
        for fetch_id in list(self._loads):
            self._was_on_time = True
            self._finish(self._loads.pop(fetch_id), look_again=False)

    def drop(self, sequence: Sequence) -> int | None:
        """Forget a sequence before the scheduler finishes it. Returns any fetch id to cancel."""
        for fetch_id, load in self._loads.items():
            if sequence in load.followers:
                load.followers.remove(sequence)
            elif sequence is load.missing.sequence:
                self._finish(self._loads.pop(fetch_id), look_again=True)
                return fetch_id
        return None

    def _finish(self, load: _Load, *, look_again: bool) -> None:
        """End a load. With `look_again`, its followers then make lookups of their own."""
        num_shared_tokens = load.num_shared_blocks * self._block_size
        self._waiters.finish_lookup(load.missing.sequence, num_shared_tokens)
        for follower in load.followers:
            self._waiters.finish_lookup(follower, look_again=look_again)

    def _min_head_start(self, missing: MissingBlocks) -> float:
        if address := _address(missing):
            is_late = address in self._late_addresses
            return MIN_HEAD_START_SECONDS if is_late else TRANSFER_HEAD_START_SECONDS
        return MIN_HEAD_START_SECONDS if self._was_on_time else 0

    def _deadline(self, load: _Load) -> float:
        return min(load.soft_deadline + self._seconds_saved, load.hard_deadline)

    def _recompute_seconds(self, missing: MissingBlocks, end: int) -> float:
        start = missing.num_local_tokens
        return self._time_model.seconds(start, end * self._block_size - start)


def _address(missing: MissingBlocks) -> tuple[str, int] | None:
    """The address of the prefill server that is asked, or None for the store."""
    return (missing.source.host, missing.source.port) if missing.source else None

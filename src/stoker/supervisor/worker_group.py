"""Worker groups: the ranks that start together and restart together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from blake3 import blake3
from msgspec import structs

from stoker.checkpoint import checksums
from stoker.config import ParallelConfig, RankInfo
from stoker.ipc.control_messages import (
    ForkWorker,
    InitGroups,
    LoadWeights,
    MeasureMemory,
    MemoryMeasured,
    MemoryPlanned,
    PassFd,
    Peer,
    ProcessFailure,
    RankPlacement,
    ReleaseMemory,
    RendezvousSet,
    ShardChecksums,
    StartupInfo,
    UpdatedWeights,
    WeightsLoaded,
    WorkerForked,
    WorkerReady,
)
from stoker.ipc.heartbeat import Phase
from stoker.supervisor.executor import Executor
from stoker.supervisor.process import ProcessFailed, ProcessHandle


@dataclass(eq=False)
class RankState:
    """One rank's weight holder and worker, and how far each has got in starting."""

    info: RankInfo
    holder: ProcessHandle | None = None
    unsent_placement: RankPlacement | None = (
        None  # Set until the weight holder has its StartupInfo.
    )
    planned: MemoryPlanned | None = None
    is_load_requested: bool = False
    is_loaded: bool = False
    kv_digest: bytes = b""
    fingerprint: bytes = b""
    model_digest: bytes = b""
    worker: ProcessHandle | None = None
    is_ready: bool = False
    is_cache_kept: bool = False
    is_measuring: bool = False  # Whether the weight holder owes a MemoryMeasured.
    memory: MemoryMeasured = field(default_factory=lambda: MemoryMeasured(0, 0))  # Its latest.

    def record_loaded(self, loaded: WeightsLoaded) -> None:
        self.is_loaded = True
        self.kv_digest = loaded.kv_digest
        self.fingerprint = loaded.fingerprint
        self.model_digest = loaded.model_digest


class WorkerGroup:
    """The ranks of one replica, or of all replicas under data parallelism with expert parallelism.

    They take part in the same collectives, so when one fails, all their workers are replaced.
    Starting and restarting never block, so that one group's recovery holds up no other.
    """

    def __init__(
        self,
        parallel_config: ParallelConfig,
        ranks: range,
        executor: Executor,
        first_checksums: dict[int, ShardChecksums],
    ) -> None:
        """All groups share `first_checksums`: the first load's, by a rank's index in its group."""
        self.ranks = [RankState(RankInfo(parallel_config, rank)) for rank in ranks]
        self.planned: MemoryPlanned | None = None  # The first rank's, which the others adopt.
        self.generation = 0  # How many times its workers have been forked.
        self.may_adopt_cache = False  # Whether its next workers may take over the KV cache.
        self.num_failures = 0
        self.is_asleep = False
        self.has_weights = True  # False from a sleep at level 2 until an update.
        self.num_stops = 0  # How many times its workers were stopped on purpose.
        self.is_stopped = False  # Whether they have not been up since.
        self._updated_weights: UpdatedWeights | None = None
        self._parallel_config = parallel_config
        self._executor = executor
        self._first_checksums = first_checksums
        self._waiter_ticks: dict[ProcessHandle, int] = {}
        self._deadlocked_seconds = 0.0
        self._num_ooms = 0

    @classmethod
    def create_all(cls, parallel_config: ParallelConfig, executor: Executor) -> list["WorkerGroup"]:
        """Divide all of the server's ranks into worker groups."""
        world_size = parallel_config.world_size_across_dp
        group_size = world_size if parallel_config.uses_dp_with_ep else parallel_config.world_size
        first_checksums: dict[int, ShardChecksums] = {}
        return [
            cls(parallel_config, range(first, first + group_size), executor, first_checksums)
            for first in range(0, world_size, group_size)
        ]

    @property
    def fingerprint(self) -> str:
        return blake3(b"".join(rank.fingerprint for rank in self.ranks)).hexdigest()

    @property
    def model_digest(self) -> str:
        return blake3(b"".join(rank.model_digest for rank in self.ranks)).hexdigest()

    @property
    def is_up(self) -> bool:
        return all(rank.is_ready and rank.worker and rank.worker.pid for rank in self.ranks)

    @property
    def should_serve(self) -> bool:
        return self.has_weights and not self.is_asleep

    @property
    def has_idle_holders(self) -> bool:
        """Whether every weight holder has started, and has loaded the weights if there are any."""
        return self.planned is not None and all(
            rank.is_loaded or (rank.planned and not self.has_weights and not rank.is_load_requested)
            for rank in self.ranks
        )

    @property
    def is_at_rest(self) -> bool:
        """Whether it should have no workers, and is otherwise ready."""
        return not self.should_serve and self.has_idle_holders

    @property
    def workers(self) -> list[ProcessHandle]:
        return [rank.worker for rank in self.ranks if rank.worker]

    @property
    def processes(self) -> list[ProcessHandle]:
        return [rank.holder for rank in self.ranks if rank.holder] + self.workers

    @property
    def drivers(self) -> dict[int, ProcessHandle]:
        """The driver worker of each replica, by the replica's index."""
        return {
            rank.info.dp_rank: rank.worker
            for rank in self.ranks
            if rank.info.is_driver and rank.worker
        }

    @property
    def replicas(self) -> tuple[int, ...]:
        return tuple(rank.info.dp_rank for rank in self.ranks if rank.info.is_driver)

    @property
    def active_processes(self) -> Iterator[ProcessHandle]:
        """The processes that must show progress: workers, and weight holders that owe a reply."""
        for rank in self.ranks:
            if rank.worker and rank.worker.pid:
                yield rank.worker
            elif rank.holder:
                is_loading = rank.is_load_requested and not rank.is_loaded
                is_forking = rank.worker is not None
                if not rank.planned or is_loading or is_forking or rank.is_measuring:
                    yield rank.holder

    def worker_pids(self, replica: int) -> list[int]:
        ranks = [rank for rank in self.ranks if rank.info.dp_rank == replica]
        return [rank.worker.pid for rank in ranks if rank.worker and rank.worker.pid]

    def start_holders(self) -> None:
        """Start the missing weight holders.

        This needs no StartupInfo, so their imports can overlap the search for the model's files.
        """
        for rank in self.ranks:
            if rank.holder is None and (started := self._executor.start_holder(rank.info.rank)):
                rank.holder, rank.unsent_placement = started

    def advance(self, startup: StartupInfo, *, may_load: bool) -> None:
        """Take the next steps towards serving, at start-up or after a failure.

        The steps are to start the weight holders, plan memory, load weights and fork the workers.
        """
        self.start_holders()
        for rank in self.ranks:
            if rank.holder and rank.unsent_placement:
                rank_startup = structs.replace(
                    startup,
                    placement=rank.unsent_placement,
                    is_restart=self.generation > 0,
                    shard_checksums=self._first_checksums.get(self._index_in_group(rank)),
                )
                rank.holder.send(rank_startup)
                rank.unsent_placement = None
            self._handle_messages(rank)
        self.planned = self.planned or self.ranks[0].planned
        if may_load and self.planned and self.has_weights:
            for rank in self.ranks:
                if rank.holder and rank.planned and not rank.is_load_requested:
                    load = LoadWeights(
                        startup.model_dirs,
                        plan=self.planned.plan,
                        updated=self._updated_weights,
                        defers_device=self.is_asleep,
                    )
                    rank.holder.send(load)
                    rank.is_load_requested = True
        if self.should_serve and not self.workers and all(rank.is_loaded for rank in self.ranks):
            self._fork_workers()

    def ask_holders(self, message: MeasureMemory | ReleaseMemory) -> list[RankState]:
        """Send the message to the weight holders that have started, and return their ranks."""
        asked = []
        for rank in self.ranks:
            if rank.holder and rank.planned:
                rank.holder.send(message)
                rank.is_measuring = True
                asked.append(rank)
        return asked

    def stop_workers(self) -> list[ProcessHandle]:
        """Remove all workers on purpose, and give up the KV cache. The caller must kill them."""
        self.may_adopt_cache = False
        self.is_stopped = True
        self.num_stops += 1
        return self._remove_workers()

    def switch_weights(
        self, successors: list[RankState], weights: UpdatedWeights
    ) -> list[ProcessHandle]:
        """Replace all processes by weight holders that have loaded `weights`, and return them."""
        removed = self.stop_workers()
        removed += self.processes
        self.ranks = successors
        self.planned = successors[0].planned
        self.has_weights = True
        self._updated_weights = weights
        return removed

    def check_deadlock(self, elapsed_seconds: float, limit_seconds: float) -> None:
        """Raise ProcessFailed once some ranks have waited this long while all the others idled.

        A rank that skips a collective still ticks its heartbeat, and so do those that wait for it,
        so the monitor sees no stall.
        """
        states = {worker: worker.heartbeat_state for worker in self.workers}
        waiter_ticks = {
            worker: state.progress_ticks for worker, state in states.items() if state.awaited_ranks
        }
        idle = [
            worker
            for worker, state in states.items()
            if state.phase == Phase.WAITING and worker not in waiter_ticks
        ]
        is_anyone_working = len(waiter_ticks) + len(idle) < len(states)
        if waiter_ticks and waiter_ticks == self._waiter_ticks and not is_anyone_working:
            self._deadlocked_seconds += elapsed_seconds
        else:
            self._deadlocked_seconds = 0
        self._waiter_ticks = waiter_ticks
        if self._deadlocked_seconds >= limit_seconds:
            awaited = {rank for worker in waiter_ticks for rank in states[worker].awaited_ranks}
            culprit = max(states, key=lambda worker: (worker.rank in awaited, worker in idle))
            culprit.stalled_seconds = self._deadlocked_seconds
            self._deadlocked_seconds = 0
            raise ProcessFailed(culprit, is_hung=True)

    def inspect_failure(self, failed: ProcessFailed) -> ProcessFailure:
        """Describe the failure of one of the group's processes.

        Only drivers know the requests, so the ranges in flight are read from them.
        """
        process = failed.process
        holder = next(rank.holder for rank in self.ranks if rank.info.rank == process.rank)
        in_flight = [each for driver in self.drivers.values() for each in driver.in_flight]
        waiting_ranks = [
            other.rank
            for other in self.workers
            if other is not process and other.rank is not None
            if other.heartbeat_state.awaited_ranks
        ]
        failure = self._executor.inspect_failure(process, failed.is_hung, holder)
        if process not in self.drivers.values() or len(self.drivers) > 1:
            failure.in_flight = in_flight if process.role == "worker" else []
        failure.waiting_ranks = waiting_ranks
        return failure

    def stop(self, failure: ProcessFailure) -> list[ProcessHandle]:
        """Remove all workers, and the weight holder if it failed. The caller must kill them."""
        self.may_adopt_cache = self.may_adopt_cache and self._is_cache_intact(failure)
        self.num_failures += 1
        removed = self._remove_workers()
        if failure.role == "worker" and failure.kind == "out of memory":
            self._num_ooms += 1
        for index, rank in enumerate(self.ranks):
            if rank.holder and failure.role == "weight holder" and failure.rank == rank.info.rank:
                removed.append(rank.holder)
                self.ranks[index] = RankState(rank.info)
        if not any(rank.is_load_requested for rank in self.ranks):
            self.planned = None
        return removed

    def _remove_workers(self) -> list[ProcessHandle]:
        removed = self.workers
        for rank in self.ranks:
            rank.worker = None
            rank.is_ready = False
        return removed

    def _is_cache_intact(self, failure: ProcessFailure) -> bool:
        """Whether every worker that has failed by now was stopped from outside."""
        if not failure.leaves_cache_intact:
            return False
        for rank in self.ranks:
            worker = rank.worker
            if worker is None or worker.rank == failure.rank:
                continue
            if not worker.receive_pending() or worker.fatal_error:
                other = self._executor.inspect_failure(worker, False, rank.holder)
                if not other.leaves_cache_intact:
                    return False
        return True

    def _index_in_group(self, rank: RankState) -> int:
        return rank.info.rank % len(self.ranks)

    def _handle_messages(self, rank: RankState) -> None:
        for process in (rank.holder, rank.worker):
            while process and process.inbox:
                match process.inbox.popleft():
                    case MemoryPlanned() as planned:
                        rank.planned = planned
                    case WeightsLoaded() as loaded:
                        self._compare_with_first_load(rank, loaded.shard_checksums)
                        rank.record_loaded(loaded)
                        if self.planned and loaded.model_info and rank is self.ranks[0]:
                            self.planned.model_info = loaded.model_info
                    case MemoryMeasured() as memory:
                        rank.memory = memory
                        rank.is_measuring = False
                    case WorkerForked(generation, pid) if (
                        rank.worker and generation == self.generation
                    ):
                        rank.worker.on_started(pid)
                    case WorkerReady(is_cache_kept):
                        rank.is_ready = True
                        rank.is_cache_kept = is_cache_kept
                        if all(each.is_ready for each in self.ranks):
                            self.is_stopped = False
                            self.may_adopt_cache = all(each.is_cache_kept for each in self.ranks)
                    case RendezvousSet() as message:
                        for worker in self.workers:
                            worker.send(message)

    def _compare_with_first_load(self, rank: RankState, loaded: ShardChecksums) -> None:
        """Raise FilesChanged if another replica loaded other weights.

        At start-up the replicas load at the same time, so only the supervisor can compare them.
        """
        first = self._first_checksums.setdefault(self._index_in_group(rank), loaded)
        checksums.compare(first.tensors, loaded.tensors)

    def _fork_workers(self) -> None:
        self.generation += 1
        workers: dict[int, ProcessHandle] = {}
        fork = ForkWorker(self.generation, self.may_adopt_cache)
        for rank in self.ranks:
            assert rank.holder
            rank.worker = self._executor.fork_worker(rank.holder, fork)
            workers[rank.info.rank] = rank.worker
        self._connect_workers(workers)
        for worker in self.workers:
            worker.send(InitGroups([rank.kv_digest for rank in self.ranks], self._num_ooms))

    def _connect_workers(self, workers: dict[int, ProcessHandle]) -> None:
        """Give the workers, listed by rank, their connections and their groups' shared memory.

        A pipeline stage's first rank is connected to the rest of its TP group, and to the first
        rank of the next stage. Under DP with EP, the drivers are also connected to each other.
        """
        pairs: set[tuple[int, int]] = set()
        for rank in self.ranks:
            info = rank.info
            other = info.tp_group.start if info.tp_rank else info.pp_neighbor(1)
            if other != info.rank:
                pairs.add((min(info.rank, other), max(info.rank, other)))
            if info.tp_rank == 1:  # Once for each TP group of more than one rank.
                tp_workers = [workers[member] for member in info.tp_group]
                self._executor.share_memory(tp_workers, PassFd(Peer.TP_GROUP))
        if self._parallel_config.uses_dp_with_ep:
            pairs.update(itertools.combinations(self.ranks[0].info.driver_ranks, 2))
            self._executor.share_memory(self.workers, PassFd(Peer.EP_GROUP))
        for low, high in sorted(pairs):
            self._executor.connect(
                workers[low], PassFd(Peer.RANK, high), workers[high], PassFd(Peer.RANK, low)
            )


def describe_workers(groups: list[WorkerGroup]) -> str:
    workers = [worker for group in groups for worker in group.workers]
    world_size = groups[0].ranks[0].info.parallel_config.world_size_across_dp
    if world_size == 1 and len(workers) == 1:
        return f"the worker is pid {workers[0].pid}"
    return ", ".join(f"rank {worker.rank} is pid {worker.pid}" for worker in workers)

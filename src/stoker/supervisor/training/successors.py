"""The weight holders that load an update, while those that they will replace still serve."""

import time

from stoker.errors import RequestError, Unavailable
from stoker.ipc.control_messages import (
    ForkSuccessor,
    LoadWeights,
    MemoryPlanned,
    SuccessorForked,
    UpdatedWeights,
    WeightsLoaded,
)
from stoker.supervisor.calls import Steps
from stoker.supervisor.failure import FailureInspector
from stoker.supervisor.process import LocalProcess, ProcessFailed, ProcessHandle
from stoker.supervisor.worker_group import RankState, WorkerGroup

RECOVERY_WAIT_SECONDS = 120  # For weight holders that are being replaced after a failure.


class Successors:
    """A successor for each rank's weight holder. If one fails, the whole update does."""

    def __init__(self, groups: list[WorkerGroup]) -> None:
        self.ranks: dict[WorkerGroup, list[RankState]] = {}
        self.loaded: WeightsLoaded | None = None  # Any rank's report, since all use the same files.
        self._groups = groups
        self._inspector = FailureInspector()
        self._error: RequestError | None = None

    @property
    def processes(self) -> list[ProcessHandle]:
        return [rank.holder for ranks in self.ranks.values() for rank in ranks if rank.holder]

    @property
    def watched_processes(self) -> list[ProcessHandle]:
        return [] if self._error else self.processes

    @property
    def active_processes(self) -> list[ProcessHandle]:
        """Those that must show progress."""
        ranks = [rank for ranks in self.ranks.values() for rank in ranks if not rank.is_loaded]
        return [rank.holder for rank in ranks if rank.holder and not self._error]

    def load(self, weights: UpdatedWeights, model_dirs: list[str]) -> Steps[None]:
        """Fork the successors, and wait until all have the weights."""
        deadline = time.monotonic() + RECOVERY_WAIT_SECONDS
        while not all(group.has_idle_holders for group in self._groups):
            if time.monotonic() > deadline:
                raise Unavailable(
                    "The update failed: a weight holder is being restarted.", "Try again later."
                )
            yield
        for group in self._groups:
            assert group.planned
            # An accelerator has no room for a second copy beside its KV cache.
            load = LoadWeights(
                model_dirs, plan=group.planned.plan, updated=weights, defers_device=True
            )
            self.ranks[group] = [_fork_successor(rank, group.planned, load) for rank in group.ranks]
        while self.active_processes:
            yield
            self._handle_messages()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def handle_failure(self, failed: ProcessFailed) -> None:
        process = failed.process
        assert isinstance(process, LocalProcess)
        self._handle_messages()  # One of them may give its pid.
        error = process.fatal_error
        if error and not error.traceback:
            self._error = RequestError(
                f"The update is refused, and nothing has changed. {error.message}"
            )
            return
        failure = self._inspector.inspect(process, failed.is_hung, None)
        self._error = Unavailable(
            "The update failed, and nothing has changed. The process that was loading it "
            f"for rank {process.rank} {failure.description}."
        )
        if failure.stack:
            self._error.add_note(failure.stack)

    def _handle_messages(self) -> None:
        for ranks in self.ranks.values():
            for rank in ranks:
                while rank.holder and rank.holder.inbox:
                    match rank.holder.inbox.popleft():
                        case SuccessorForked(pid):
                            rank.holder.on_started(pid)
                        case WeightsLoaded() as loaded:
                            rank.record_loaded(loaded)
                            self.loaded = loaded


def _fork_successor(rank: RankState, planned: MemoryPlanned, load: LoadWeights) -> RankState:
    assert rank.holder
    successor = LocalProcess("weight holder", rank=rank.info.rank)
    rank.holder.send(ForkSuccessor(), successor.child_fds)
    successor.close_child_end()  # So that its channel closes if the weight holder dies first.
    successor.send(load)
    return RankState(rank.info, successor, planned=planned, is_load_requested=True)

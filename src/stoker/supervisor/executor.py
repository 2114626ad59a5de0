"""Executors, which place ranks on machines, as `--distributed-executor-backend` chooses.

This is all that differs between one machine and a Ray cluster. Supervision is the same for both.
"""

import os
import socket
from collections.abc import Sequence
from typing import Protocol

from stoker import system
from stoker.config import ParallelConfig
from stoker.ipc.control_messages import (
    AttachReplica,
    ForkWorker,
    PassFd,
    ProcessFailure,
    RankPlacement,
)
from stoker.supervisor.failure import FailureInspector
from stoker.supervisor.process import LocalProcess, ProcessHandle


class Executor(Protocol):
    """Starts each rank's processes, and connects them to each other."""

    def start_holder(self, rank: int) -> tuple[ProcessHandle, RankPlacement] | None:
        """Start a rank's weight holder. None means that no machine has room yet, so ask again."""

    def fork_worker(self, holder: ProcessHandle, message: ForkWorker) -> ProcessHandle:
        """Tell a weight holder to fork a worker, and return a handle that has no pid yet."""

    def connect(
        self,
        worker: ProcessHandle,
        to_worker: PassFd,
        peer: ProcessHandle,
        to_peer: PassFd | AttachReplica,
    ) -> None:
        """Connect a worker to another process. Each gets its end of the socket with its message."""

    def share_memory(self, workers: Sequence[ProcessHandle], message: PassFd) -> None:
        """Send the workers one shared memory file with `message`, if they can share memory."""

    def inspect_failure(
        self, process: ProcessHandle, is_hung: bool, holder: ProcessHandle | None
    ) -> ProcessFailure:
        """Find out why a rank's process died or hung. `holder` is that rank's weight holder."""

    def close(self) -> None: ...


class LocalExecutor:
    """Runs every rank on the supervisor's machine."""

    def __init__(self, parallel_config: ParallelConfig) -> None:
        self._parallel_config = parallel_config
        self._inspector = FailureInspector()

    def start_holder(self, rank: int) -> tuple[ProcessHandle, RankPlacement]:
        placement = RankPlacement(
            rank, local_world_size=self._parallel_config.world_size_across_dp, local_rank=rank
        )
        return LocalProcess.spawn("weight holder", rank), placement

    def fork_worker(self, holder: ProcessHandle, message: ForkWorker) -> ProcessHandle:
        worker = LocalProcess("worker", rank=holder.rank)
        holder.send(message, worker.child_fds)
        return worker

    def connect(
        self,
        worker: ProcessHandle,
        to_worker: PassFd,
        peer: ProcessHandle,
        to_peer: PassFd | AttachReplica,
    ) -> None:
        worker_end, peer_end = socket.socketpair()
        with worker_end, peer_end:
            worker.send(to_worker, [worker_end.fileno()])
            peer.send(to_peer, [peer_end.fileno()])

    def share_memory(self, workers: Sequence[ProcessHandle], message: PassFd) -> None:
        fd = system.create_anonymous_file("stoker-group")
        for worker in workers:
            worker.send(message, [fd])
        os.close(fd)

    def inspect_failure(
        self, process: ProcessHandle, is_hung: bool, holder: ProcessHandle | None
    ) -> ProcessFailure:
        assert isinstance(process, LocalProcess)
        return self._inspector.inspect(process, is_hung, holder)

    def close(self) -> None:
        """Do nothing: this executor holds only processes, which the supervisor kills."""

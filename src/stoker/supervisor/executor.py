"""Executors, which place ranks on machines, as `--distributed-executor-backend` chooses.

This is all that differs between one machine and a Ray cluster. Supervision is the same for both.
"""

import os
import socket
from collections.abc import Sequence
from typing import Protocol

from stoker import system
from stoker.config import ParallelConfig
from stoker.ipc.control_messages import Attach, Fork, Post, ProcessFailure, Wire
from stoker.supervisor.failure import Examiner
from stoker.supervisor.processes import Process, Watched


class Executor(Protocol):
    """Starts each rank's processes, and connects them to each other."""

    def start_holder(self, rank: int) -> tuple[Watched, Post] | None:
        """Start a rank's weight holder. None means that no machine has room yet, so ask again."""

    def fork_worker(self, holder: Watched, generation: int) -> Watched:
        """Tell a weight holder to fork a worker, and return a handle that has no pid yet."""

    def connect(
        self, worker: Watched, to_worker: Wire, peer: Watched, to_peer: Wire | Attach
    ) -> None:
        """Connect a worker to another process. Each gets its end of the socket with its message."""

    def share_memory(self, workers: Sequence[Watched], message: Wire) -> None:
        """Send the workers one shared memory file with `message`, if they can share memory."""

    def inspect_failure(
        self, process: Watched, is_hung: bool, holder: Watched | None
    ) -> ProcessFailure:
        """Find out why a rank's process died or hung. `holder` is that rank's weight holder."""

    def close(self) -> None: ...


class LocalExecutor:
    """Runs every rank on the supervisor's machine."""

    def __init__(self, parallel_config: ParallelConfig) -> None:
        self._parallel_config = parallel_config
        self._inspector = Examiner()

    def start_holder(self, rank: int) -> tuple[Watched, Post]:
        placement = Post(rank, neighbours=self._parallel_config.ranks, index=rank)
        return Process.spawn("weight holder", rank), placement

    def fork_worker(self, holder: Watched, generation: int) -> Watched:
        worker = Process("worker", rank=holder.rank)
        holder.send(Fork(generation), worker.child_fds)
        return worker

    def connect(
        self, worker: Watched, to_worker: Wire, peer: Watched, to_peer: Wire | Attach
    ) -> None:
        worker_end, peer_end = socket.socketpair()
        with worker_end, peer_end:
            worker.send(to_worker, [worker_end.fileno()])
            peer.send(to_peer, [peer_end.fileno()])

    def share_memory(self, workers: Sequence[Watched], message: Wire) -> None:
        fd = system.anonymous_file("stoker-group")
        for worker in workers:
            worker.send(message, [fd])
        os.close(fd)

    def inspect_failure(
        self, process: Watched, is_hung: bool, holder: Watched | None
    ) -> ProcessFailure:
        assert isinstance(process, Process)
        return self._inspector.examine(process, is_hung, holder)

    def close(self) -> None:
        """Do nothing: this executor holds only processes, which the supervisor kills."""

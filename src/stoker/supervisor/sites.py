"""Where ranks run. Supervision is the same on one machine and on a cluster: only this differs."""

import os
import socket
from collections.abc import Sequence
from typing import Protocol

from stoker import system
from stoker.config import ParallelConfig
from stoker.control import Attach, Failure, Fork, Post, Wire
from stoker.supervisor.failure import Examiner
from stoker.supervisor.processes import Process, Watched


class Sites(Protocol):
    def holder(self, rank: int) -> tuple[Watched, Post] | None:
        """A new holder of this rank's weights. None: it has no place yet, so ask again."""

    def worker(self, holder: Watched, serial: int) -> Watched:
        """One that the holder has been told to fork."""

    def join(self, one: Watched, told: Wire, other: Watched, other_told: Wire | Attach) -> None:
        """Give a worker and another worker, or a front, the two ends of a connection."""

    def group(self, workers: Sequence[Watched], told: Wire) -> None:
        """Give them memory to share, if they can share any."""

    def examine(self, process: Watched, hung: bool, holder: Watched | None) -> Failure: ...

    def close(self) -> None: ...


class ThisMachine:
    def __init__(self, layout: ParallelConfig) -> None:
        self._layout, self._examiner = layout, Examiner()

    def holder(self, rank: int) -> tuple[Watched, Post]:
        return Process.spawn("weight holder", rank), Post(rank, self._layout.ranks, rank)

    def worker(self, holder: Watched, serial: int) -> Watched:
        worker = Process("worker", rank=holder.rank)
        holder.send(Fork(serial), worker.ties)
        return worker

    def join(self, one: Watched, told: Wire, other: Watched, other_told: Wire | Attach) -> None:
        near, far = socket.socketpair()
        with near, far:
            one.send(told, [near.fileno()])
            other.send(other_told, [far.fileno()])

    def group(self, workers: Sequence[Watched], told: Wire) -> None:
        memory = system.anonymous_file("stoker-group")
        for worker in workers:
            worker.send(told, [memory])
        os.close(memory)

    def examine(self, process: Watched, hung: bool, holder: Watched | None) -> Failure:
        assert isinstance(process, Process)
        return self._examiner.examine(process, hung, holder)

    def close(self) -> None:
        """Our processes are all that we hold, and the supervisor ends those."""

"""Samples the memory and CPU time of all the server's processes on this machine."""

import asyncio
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

# Reading the memory of a process that is stuck in disk I/O blocks. A scrape then gets older values.
READ_TIMEOUT_SECONDS = 1

# The `role` label for each process name.
_ROLES = {
    "stoker-api": "api_server",
    "stoker-holder": "weight_holder",
    "stoker-device": "weight_holder",
    "stoker-worker": "worker",
    "stoker-grammar": "grammar",
    "stoker-store": "store",
    "stoker-events": "event_publisher",
}


class ProcessSample(NamedTuple):
    """One process's use of CPU and memory."""

    role: str
    pid: int
    cpu_seconds: float
    reaped_cpu_seconds: float  # Of its children that have ended.
    memory_bytes: int  # Proportional: a page that several processes share is divided among them.
    virtual_memory_bytes: int


class ProcessSampler:
    """Keeps the latest sample of the supervisor and its descendants, read in a thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "process-metrics")
        self._reading: Future[None] | None = None
        self.samples: list[ProcessSample] = []
        self.start_time = 0.0
        self.open_files = 0

    async def refresh(self) -> None:
        """Take new samples. Scrapes that arrive together share one reading."""
        if self._reading is None or self._reading.done():
            self._reading = self._thread.submit(self._read)
        await asyncio.wait([asyncio.wrap_future(self._reading)], timeout=READ_TIMEOUT_SECONDS)

    def _read(self) -> None:
        with suppress(psutil.Error, OSError):
            supervisor = psutil.Process(os.getppid())
            # Parents come first, so one that is reaped meanwhile is never counted twice.
            samples = [_sample(supervisor, "supervisor")]
            for process in supervisor.children(recursive=True):
                with suppress(psutil.Error):
                    samples.append(_sample(process, _ROLES.get(process.name(), "other")))
            self.samples = samples
            self.start_time = supervisor.create_time()
            self.open_files = psutil.Process().num_fds()


def _sample(process: psutil.Process, role: str) -> ProcessSample:
    times = process.cpu_times()
    memory = process.memory_full_info()
    reaped = times.children_user + times.children_system
    proportional = getattr(memory, "pss", memory.rss)  # Only Linux has it.
    return ProcessSample(
        role, process.pid, times.user + times.system, reaped, proportional, memory.vms
    )

"""The memory and CPU time of all the server's processes on this machine, read from the kernel."""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from stoker import system

CPU_SECONDS = "process_cpu_seconds"
# Reading a process's memory waits for it if it is stuck on a disk. A scrape then has older figures.
PATIENCE_SECONDS = 1

_ROLES = {
    "stoker-front": "api_server",
    "stoker-holder": "weight_holder",
    "stoker-vault": "weight_holder",
    "stoker-worker": "worker",
    "stoker-grammar": "grammar",
    "stoker-store": "store",
}


class ProcessSample(NamedTuple):
    role: str
    pid: int
    cpu_seconds: float
    reaped_cpu_seconds: float  # Of its children that have ended.
    memory: int  # Proportional: a page that several processes share is divided among them.
    virtual_memory: int


class ProcessMetrics:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "process-metrics")
        self._reading: Future[None] | None = None
        self._samples: list[ProcessSample] = []
        self._started = 0.0
        self._open_files = 0

    async def refresh(self) -> None:
        """Scrapes that arrive together share one reading."""
        if self._reading is None or self._reading.done():
            self._reading = self._thread.submit(self._read)
        await asyncio.wait([asyncio.wrap_future(self._reading)], timeout=PATIENCE_SECONDS)

    def total_cpu(self) -> Metric:
        """It may dip while a process is being reaped, so export the highest that was seen."""
        total = sum(each.cpu_seconds + each.reaped_cpu_seconds for each in self._samples)
        return CounterMetricFamily(CPU_SECONDS, "CPU time of all processes, past ones too.", total)

    def families(self) -> Iterator[Metric]:
        samples, labels = self._samples, ["role", "pid"]
        resident = sum(each.memory for each in samples)
        virtual = sum(each.virtual_memory for each in samples)
        for name, text, value in (
            (
                "resident_memory_bytes",
                "Memory of all processes; shared pages count once.",
                resident,
            ),
            ("virtual_memory_bytes", "Address space of all processes.", virtual),
            ("start_time_seconds", "When the server started, since the epoch.", self._started),
            ("open_fds", "Open files of the API server that answered.", self._open_files),
            ("max_fds", "Its limit of open files.", system.open_file_limit()),
        ):
            yield GaugeMetricFamily(f"process_{name}", text, value)
        cpu = CounterMetricFamily("stoker_process_cpu_seconds", "By process.", labels=labels)
        memory = GaugeMetricFamily("stoker_process_memory_bytes", "By process.", labels=labels)
        for each in samples:
            cpu.add_metric([each.role, str(each.pid)], each.cpu_seconds)
            memory.add_metric([each.role, str(each.pid)], each.memory)
        yield from (cpu, memory)

    def _read(self) -> None:
        with suppress(psutil.Error, OSError):
            supervisor = psutil.Process(os.getppid())
            # Parents come first, so one that is reaped meanwhile is never counted twice.
            samples = [_sample(supervisor, "supervisor")]
            for process in supervisor.children(recursive=True):
                with suppress(psutil.Error):
                    samples.append(_sample(process, _ROLES.get(process.name(), "other")))
            self._samples, self._started = samples, supervisor.create_time()
            self._open_files = psutil.Process().num_fds()


def _sample(process: psutil.Process, role: str) -> ProcessSample:
    times, memory = process.cpu_times(), process.memory_full_info()
    reaped = times.children_user + times.children_system
    proportional = getattr(memory, "pss", memory.rss)  # Only Linux has it.
    return ProcessSample(
        role, process.pid, times.user + times.system, reaped, proportional, memory.vms
    )

"""A server under test: its processes, and the failures and recoveries that its log reports."""

import asyncio
import fcntl
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
from own_server import STOKER

T = TypeVar("T")

API_KEY = "key"
TIMEOUT_SECONDS = 120  # For anything that the test waits for. Only a fault of the server takes it.
MIN_POLL_SECONDS = 0.002
MAX_POLL_SECONDS = 0.1
PIPE_BYTES = 4096  # So that standard error stalls soon after the test stops reading it.


class Failed(Exception):
    """The server has failed in a way that leaves nothing more to test."""


@dataclass
class FailureReport:
    """An error in the log."""

    text: str
    is_during_recovery: bool  # From the failure before it.
    is_followed_by_recovery: bool = False

    @property
    def pid(self) -> int | None:
        """Of the process that failed."""
        found = re.match(r"The [^\n]*?pid (\d+)", self.text)
        return int(found[1]) if found else None

    @property
    def has_resumed_requests(self) -> bool:
        return bool(re.search(r"Requests: [1-9]", self.text))

    @property
    def has_suspects(self) -> bool:
        return "to run in isolation" in self.text

    @property
    def is_cache_kept(self) -> bool:
        return "the KV cache is kept" in self.text

    @property
    def was_in_step(self) -> bool:
        return bool(re.search(r"Phase: .*, on ", self.text))


class Server:
    """A running `stoker serve`. Its log comes through a pipe, and is kept in `directory`."""

    def __init__(self, directory: Path, arguments: list[str], variables: dict[str, str]) -> None:
        self.url = ""
        self.event_endpoints: tuple[str, ...] = ()  # Of KV cache events, and of their replay.
        self.reports: list[FailureReport] = []
        self.warnings: list[str] = []
        self.worker_pids: dict[int, int] = {}  # By rank.
        self.victim_pids: set[int] = set()  # The processes whose failure the test provoked.
        self.temporary_directory = directory / "tmp"
        self.incident_directory = directory / "stoker" / "incidents"
        self.temporary_directory.mkdir(parents=True)
        self._log = (directory / "log.jsonl").open("wb", buffering=0)
        self._partial_line = b""
        self._pipe, stderr = os.pipe()
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        paths = {"XDG_STATE_HOME": str(directory), "TMPDIR": str(self.temporary_directory)}
        flags = ["--host=127.0.0.1", "--port=0", "--log-format=json", f"--api-key={API_KEY}"]
        self.supervisor = psutil.Popen(
            [*STOKER, "serve", *arguments, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env=os.environ | variables | paths,
        )
        os.close(stderr)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe, self._read_log)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.supervisor.kill()
        self.supervisor.wait()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)
        self._log.close()

    @property
    def processes(self) -> list[psutil.Process]:
        """All of its processes. The supervisor adopts orphans, so none can leave the tree."""
        return [self.supervisor, *self.supervisor.children(recursive=True)]

    @property
    def unprovoked_reports(self) -> list[FailureReport]:
        return [report for report in self.reports if report.pid not in self.victim_pids]

    def find(self, *names: str) -> list[psutil.Process]:
        """The live processes whose name in `ps` is the last of `names`, below the others."""
        found: list[psutil.Process] = [self.supervisor]
        for name in names:
            found = [child for parent in found for child in children_named(parent, name)]
        return found

    def report_on(self, pid: int) -> FailureReport | None:
        return next((report for report in reversed(self.reports) if report.pid == pid), None)

    async def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        """Poll `condition`, and return its first true result. `what` completes "waited for"."""
        began = self._loop.time()
        while not (result := condition()):
            if self.supervisor.poll() is not None:
                await asyncio.sleep(MAX_POLL_SECONDS)  # For the last lines of its log.
                raise Failed(f"The server exited while the test waited for {what}.")
            if (seconds := self._loop.time() - began) > TIMEOUT_SECONDS:
                raise Failed(f"The test waited {TIMEOUT_SECONDS} s for {what}.")
            await asyncio.sleep(min(max(seconds / 20, MIN_POLL_SECONDS), MAX_POLL_SECONDS))
        return result

    async def wait_until_ready(self) -> None:
        await self.wait_until(lambda: self.url, "the server to start")

    async def wait_for_recovery(self, pid: int) -> FailureReport:
        """Wait until the failure of this process is reported, and the server serves again."""
        report = await self.wait_until(lambda: self.report_on(pid), f"a report on pid {pid}")
        await self.wait_until(lambda: report.is_followed_by_recovery, f"pid {pid}'s replacement")
        return report

    @contextmanager
    def stalled_log(self) -> Iterator[None]:
        """Read nothing from its standard error."""
        self._loop.remove_reader(self._pipe)
        try:
            yield
        finally:
            self._loop.add_reader(self._pipe, self._read_log)

    def _read_log(self) -> None:
        data = os.read(self._pipe, PIPE_BYTES)
        if not data:
            self._loop.remove_reader(self._pipe)
        self._log.write(data)
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:  # A library has printed it, or the interpreter itself.
                record = {"level": "ERROR", "message": line.decode(errors="replace")}
            self._record(record["level"], record["message"])

    def _record(self, level: str, message: str) -> None:
        if level == "WARNING":
            self.warnings.append(message)
        elif level != "INFO":
            is_down = bool(self.reports) and not self.reports[-1].is_followed_by_recovery
            self.reports.append(FailureReport(message, is_down))
        elif found := re.match(r"Ready .*?(http://[\d.:]+)", message):
            self.url = found[1]
        elif found := re.match(r"Publishing .* (tcp://[\d.:]+),.* (tcp://[\d.:]+)", message):
            self.event_endpoints = found.groups()
        elif workers := re.findall(r"(?:the worker|rank (\d+)) is pid (\d+)", message):
            self.worker_pids |= {int(rank or 0): int(pid) for rank, pid in workers}
            for report in reversed(self.reports):
                if report.is_followed_by_recovery:
                    break
                report.is_followed_by_recovery = True


def shared_mappings(process: psutil.Process) -> dict[int, range]:
    """The addresses of its anonymous shared memory, by inode: the KV cache and its record."""
    mappings = {}
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        if line.endswith("/dev/zero (deleted)"):
            addresses, _, offset, _, inode, *_ = line.split()
            start, stop = (int(address, 16) for address in addresses.split("-"))
            mappings[int(inode)] = range(start - int(offset, 16), stop)
    return mappings


def client_ports(process: psutil.Process) -> set[int]:
    """The remote ports of its TCP connections."""
    return {each.raddr.port for each in process.net_connections("tcp4") if each.raddr}


def children_named(parent: psutil.Process, name: str) -> list[psutil.Process]:
    """The live children of a process that have this name in `ps`."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in parent.children():
            with suppress(psutil.NoSuchProcess):
                if child.name() == name and is_alive(child):
                    found.append(child)
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

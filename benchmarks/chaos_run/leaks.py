"""Checks for leaked processes, descriptors and memory, and for what outlives the supervisor."""

import asyncio
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from chaos_run.server import Server, is_alive, shared_mappings

MEMORY_SLACK_BYTES = 32 << 20  # Bounded caches and the allocators' pools take some.
# Replaced processes and closed connections get this long to go.
SETTLE_SECONDS = 30
POLL_SECONDS = 0.2
# Helpers start on demand. These are the most that one API server or worker may have, with the
# fork server.
MAX_HELPERS = {"stoker-grammar": 9, "stoker-images": 1}


@dataclass
class Resources:
    """What an idle server holds. Helpers are bounded, and not otherwise counted."""

    processes: Counter[str] = field(default_factory=Counter)  # By name.
    fds: Counter[str] = field(default_factory=Counter)  # By the process's name.
    memory_bytes: int = 0

    def leaks_since(self, before: "Resources") -> list[str]:
        leaks = []
        if self.processes != before.processes:
            leaks.append(f"The processes were {dict(before.processes)}: now {dict(self.processes)}")
        for name, count in (self.fds - before.fds).items():
            leaks.append(f"Descriptors leaked: {count} in {name}")
        if (growth := self.memory_bytes - before.memory_bytes) > MEMORY_SLACK_BYTES:
            leaks.append(f"Memory grew by {growth >> 20} MiB")
        return leaks


def measure(server: Server) -> Resources:
    """Memory is the private pages in use, and all the shared memory that is reserved.

    The KV cache and the stored responses fill the latter by design. Libraries' pages are left out,
    since a process's share of them depends on what else runs.
    """
    resources = Resources()
    shared_bytes: dict[int, int] = {}  # By inode.
    for process in server.processes:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            name = process.name()
            if not is_alive(process):
                resources.processes["zombie"] += 1
            elif name not in MAX_HELPERS:
                helpers = _helpers_of(process)
                resources.processes[name] += 1
                resources.processes += helpers - Counter(MAX_HELPERS)
                resources.fds[name] += process.num_fds() - helpers.total()  # A socket for each.
                resources.memory_bytes += _anonymous_bytes(process)
                shared_bytes |= _shared_memory_bytes(process)
    resources.memory_bytes += sum(shared_bytes.values())
    return resources


async def measure_when_steady(server: Server) -> Resources:
    """Measure until the processes and descriptors stay the same, as the last connections close."""
    last = Resources()
    while ((now := measure(server)).processes, now.fds) != (last.processes, last.fds):
        last = now
        await asyncio.sleep(POLL_SECONDS)
    return now


async def measure_when_settled(server: Server, before: Resources) -> Resources:
    """Measure until nothing seems to have leaked since `before`, or it has had enough time."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + SETTLE_SECONDS
    while (after := measure(server)).leaks_since(before) and loop.time() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    return after


async def kill_and_find_remains(server: Server) -> list[str]:
    """Send the supervisor SIGKILL, and describe the processes and files that outlive it."""
    processes = server.processes
    paths = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            paths |= {mapping.path for mapping in process.memory_maps()}
            paths |= {file.path for file in process.open_files()}
    server.supervisor.kill()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + SETTLE_SECONDS
    while (alive := list(filter(is_alive, processes))) and loop.time() < deadline:
        await asyncio.sleep(0.02)
    remains = [f"{process.name()}, pid {process.pid}," for process in alive]
    for process in alive:
        process.kill()
    remains += [path for path in paths if path.startswith("/dev/shm/") and os.path.exists(path)]
    remains += [str(path) for path in server.temporary_directory.rglob("*") if not path.is_dir()]
    return [f"{each} outlived the supervisor" for each in remains]


def _helpers_of(process: psutil.Process) -> Counter[str]:
    helpers = [child for child in process.children() if child.name() in MAX_HELPERS]
    helpers += [forked for helper in helpers for forked in helper.children()]
    return Counter(helper.name() for helper in helpers)


def _anonymous_bytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss_Anon:"))


def _shared_memory_bytes(process: psutil.Process) -> dict[int, int]:
    """The size of each of its anonymous shared mappings and in-memory files, by inode."""
    sizes = {inode: len(addresses) for inode, addresses in shared_mappings(process).items()}
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                status = link.stat()
                sizes[status.st_ino] = status.st_size
    return sizes

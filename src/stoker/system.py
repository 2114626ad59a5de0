"""Operating system calls and resource limits. Every Linux-only call is here, with a fallback."""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import re
import resource
import signal
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from stoker.intmath import round_up

LINUX = sys.platform == "linux"
HUGE_PAGE_BYTES = 2 << 20
MAX_RESERVED_FDS = 96
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Tools that rotate logs send these, and by default they would end the process.
USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_DEFAULT_PIPE_BYTES = 64 << 10
_MAP_NORESERVE = 0x4000 if LINUX else 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_OOM_SCORE_ADJUSTMENT = Path("/proc/self/oom_score_adj")


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent, whose pid is `parent`, exits."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before we asked.
        os._exit(1)


def become_subreaper() -> None:
    """Adopt descendants that outlive their parents, so that we reap them and get their CPU time."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_process_name(name: str) -> None:
    """Set the name that ps and top show. Linux keeps 15 bytes of it."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def prefer_oom_kill() -> None:
    """Make this process the OOM killer's first choice. For those whose death loses no request."""
    with suppress(OSError):
        _OOM_SCORE_ADJUSTMENT.write_text("1000")


@contextmanager
def preferring_oom_kill() -> Iterator[None]:
    """The same, for the length of a block."""
    before = _read(_OOM_SCORE_ADJUSTMENT)
    prefer_oom_kill()
    try:
        yield
    finally:
        with suppress(OSError):
            _OOM_SCORE_ADJUSTMENT.write_text(before)


def oom_kills(root: Path = Path("/")) -> int:
    """The kernel's count of OOM kills: in the nearest cgroup that has one, or on the machine."""
    names = ("memory.events", "memory.oom_control")
    files = [group / name for group in _cgroups(root, "memory") for name in names]
    for file in (*files, root / "proc/vmstat"):
        if found := re.search(r"^oom_kill (\d+)", _read(file), re.MULTILINE):
            return int(found[1])
    return 0


def release_large_blocks_when_freed() -> None:
    """Make malloc return large freed blocks to the system.

    Otherwise glibc keeps a freed image or text in the arena of each thread that handled one.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def trim_heap() -> None:
    """Make malloc return to the system what has been freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def open_standard_streams() -> None:
    """Open /dev/null in place of any standard stream that is closed.

    Otherwise the next socket would get its fd, and children would log into that socket.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    if sys.stderr is None:
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit, where the system allows it."""
    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def num_reserved_fds() -> int:
    """How many of the last fds below the limit are kept from clients, for the server's own use."""
    return min(MAX_RESERVED_FDS, open_file_limit() // 3)


def is_reserved_fd(fd: int) -> bool:
    """Whether a newly opened fd is one of the reserved ones.

    The kernel gives out the lowest free number, so all fds below a new one are in use.
    """
    return fd >= open_file_limit() - num_reserved_fds()


def is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def enlarge_pipe(fd: int, num_bytes: int) -> int:
    """Try to raise a pipe's capacity to `num_bytes`, and return the capacity that it then has."""
    if LINUX:
        with suppress(OSError):
            return fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, num_bytes)
    return _DEFAULT_PIPE_BYTES


def create_anonymous_file(name: str) -> int:
    """Create a file with no path and return its fd. Nothing is left of it, however we exit."""
    if hasattr(os, "memfd_create"):  # Some Linux builds of Python lack it.
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def path_of_fd(fd: int) -> Path:
    """A path by which this user's processes can open one of this process's files. Linux only."""
    return Path(f"/proc/{os.getpid()}/fd/{fd}")


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def make_read_only(memory: mmap.mmap) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    start = ctypes.c_void_p(address_of(memory))
    if libc.mprotect(start, ctypes.c_size_t(len(memory)), mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def map_read_only(fd: int, num_bytes: int) -> memoryview:
    """Map a file until the last view of it is dropped. Unlike `mmap`, this keeps no fd open."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    length = ctypes.c_size_t(num_bytes)
    start = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    if start == -1:
        raise OSError(ctypes.get_errno(), "mmap failed")
    memory = (ctypes.c_ubyte * num_bytes).from_address(start)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(start), length).atexit = False
    return memoryview(memory).cast("B").toreadonly()


def reserve_memory(num_bytes: int) -> mmap.mmap:
    """Map zeroed memory, on huge pages if possible. It costs nothing until it is touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, round_up(max(num_bytes, 1), HUGE_PAGE_BYTES), flags=flags)
    advise_huge_pages(memory)
    return memory


def advise_huge_pages(memory: mmap.mmap) -> None:
    if LINUX:
        with suppress(OSError):  # A kernel without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)


def reserve_shared_memory(num_bytes: int) -> mmap.mmap:
    """Map zeroed memory that later forks share. It costs nothing until it is touched."""
    # Linux aligns only private mappings to huge pages, so the shared one takes the place of one.
    memory = reserve_memory(num_bytes)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    start = address_of(memory)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED
    length = ctypes.c_size_t(len(memory))
    if libc.mmap(ctypes.c_void_p(start), length, protection, flags, -1, ctypes.c_long(0)) != start:
        raise OSError(ctypes.get_errno(), "mmap failed")
    if LINUX:  # A core dump would first commit every page of it.
        memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def make_huge_page(memory: mmap.mmap, offset: int) -> None:
    """Commit one huge page of `reserve_shared_memory`, and keep what is in it.

    Before Linux 6.1, or if no huge page is free, the pages stay small.
    """
    if LINUX:
        memory[offset]  # The kernel makes no huge page where there is not yet a small one.
        with suppress(OSError):
            memory.madvise(_MADV_COLLAPSE, offset, HUGE_PAGE_BYTES)


def release_tail(memory: mmap.mmap, num_used_bytes: int) -> None:
    """Give back the pages of a `reserve_memory` mapping that lie past its used part."""
    start = round_up(num_used_bytes, HUGE_PAGE_BYTES)
    if start < len(memory):
        memory.madvise(mmap.MADV_DONTNEED, start)


def set_cpu_affinity(cores: Iterable[int]) -> None:
    if LINUX:
        os.sched_setaffinity(0, cores)


def allowed_cores() -> set[int]:
    """The logical CPUs in this process's affinity mask."""
    return os.sched_getaffinity(0) if LINUX else set(range(os.cpu_count() or 1))


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The logical CPUs of each physical core in the affinity mask, ordered by NUMA node."""
    cores: dict[tuple[int, object], list[int]] = {}
    for cpu in sorted(allowed_cores()):
        directory = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in directory.glob("node[0-9]*")), 0)
        siblings = _read(directory / "topology/thread_siblings_list") or cpu
        cores.setdefault((node, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def usable_cores(root: Path = Path("/")) -> int:
    """The number of physical cores in the affinity mask, capped by the cgroup's CPU quota."""
    cores = len(physical_cores(root))
    for group in _cgroups(root, "cpu"):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdigit():
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the cgroup's limit where that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated, on the machine and within the cgroup's limit."""
    found = re.search(r"^MemAvailable: +(\d+) kB", _read(root / "proc/meminfo"), re.MULTILINE)
    amounts = [int(found[1]) << 10 if found else memory_limit(root)]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and usage.isdigit():
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            page_cache = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("active_file", "inactive_file")
            )
            amounts.append(int(limit) - int(usage) + page_cache)
    return max(0, min(amounts))


def accelerator(root: Path = Path("/")) -> Literal["cuda", "npu"] | None:
    """The kind of accelerator that is visible to this process, whether or not it works."""

    def is_visible(variable: str) -> bool:
        return os.environ.get(variable, "all").strip() not in ("", "-1")

    is_wsl = (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if (is_wsl or any(root.glob("dev/nvidia[0-9]*"))) and is_visible("CUDA_VISIBLE_DEVICES"):
        return "cuda"
    if any(root.glob("dev/davinci[0-9]*")) and is_visible("ASCEND_RT_VISIBLE_DEVICES"):
        return "npu"
    return None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The paths of this process's cgroups and their ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / p for p in (path, *path.parents))


def _read(path: Path) -> str:
    """Read a file of /proc or /sys, or return "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""

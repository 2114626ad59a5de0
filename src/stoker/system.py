"""What the machine offers this process. Every Linux-only call is here, with a fallback."""

import ctypes
import errno
import fcntl
import math
import mmap
import os
import platform
import re
import resource
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

LINUX = sys.platform == "linux"
HUGE_PAGE = 2 << 20
RESERVED_DESCRIPTORS = 96
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Tools that rotate logs send these, and by default they would end the process.
USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_PIPE_BYTES = 64 << 10
_MAP_NORESERVE = 0x4000 if LINUX else 0


def die_with_parent(parent: int) -> None:
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before we asked.
        os._exit(1)


def adopt_orphans() -> None:
    """Descendants that outlive their parents become our children, and their CPU time ours."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def name_process(name: str) -> None:
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def volunteer_for_oom_kill() -> None:
    """For the one process whose death loses nothing."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory, as near to us as it will say."""
    names = ("memory.events", "memory.oom_control")
    files = [group / name for group in _cgroups(root, "memory") for name in names]
    for file in (*files, root / "proc/vmstat"):
        if found := re.search(r"^oom_kill (\d+)", _read(file), re.MULTILINE):
            return int(found[1])
    return 0


def release_large_blocks_when_freed() -> None:
    """glibc would keep a freed image or text in its thread's arena, one for each thread."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def open_standard_streams() -> None:
    """A closed one's number would go to the next socket, and children would log into that."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def allow_many_files() -> None:
    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def reserved_descriptors() -> int:
    """How many at the end of the limit no client's work may take."""
    return min(RESERVED_DESCRIPTORS, open_file_limit() // 3)


def is_reserved(descriptor: int) -> bool:
    """The kernel gives the lowest free number, so all below a new descriptor are in use."""
    return descriptor >= open_file_limit() - reserved_descriptors()


def is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def enlarge_pipe(descriptor: int, size: int) -> int:
    """Returns its capacity, which stays as it was where the system allows no more."""
    if LINUX:
        with suppress(OSError):
            return fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)
    return _DEFAULT_PIPE_BYTES


def anonymous_file(name: str) -> int:
    """A file with no name, so that nothing is left of it however we end."""
    if hasattr(os, "memfd_create"):  # Some Linux builds of Python lack it.
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def make_read_only(memory: mmap.mmap) -> None:
    libc, start = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p(address_of(memory))
    if libc.mprotect(start, ctypes.c_size_t(len(memory)), mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def reserve(count: int) -> mmap.mmap:
    """Zeroed memory that costs nothing until it is touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, math.ceil(max(count, 1) / HUGE_PAGE) * HUGE_PAGE, flags=flags)
    if LINUX:
        with suppress(OSError):  # A kernel without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def pin(cores: Iterable[int]) -> None:
    if LINUX:
        os.sched_setaffinity(0, cores)


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if LINUX else set(range(os.cpu_count() or 1))


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The processors of each core within the affinity mask, NUMA node by node."""
    cores: dict[tuple[int, object], list[int]] = {}
    for cpu in sorted(allowed_cores()):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = _read(folder / "topology/thread_siblings_list") or cpu
        cores.setdefault((node, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the cgroup's quota."""
    cores = len(physical_cores(root))
    for group in _cgroups(root, "cpu"):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdigit():
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the cgroup's limit where that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def accelerator(root: Path = Path("/")) -> Literal["cuda", "npu"] | None:
    """The kind that this process has been given, whether or not it works."""

    def shown(variable: str) -> bool:
        return os.environ.get(variable, "all").strip() not in ("", "-1")

    under_windows = (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if (under_windows or any(root.glob("dev/nvidia[0-9]*"))) and shown("CUDA_VISIBLE_DEVICES"):
        return "cuda"
    if any(root.glob("dev/davinci[0-9]*")) and shown("ASCEND_RT_VISIBLE_DEVICES"):
        return "npu"
    return None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / p for p in (path, *path.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

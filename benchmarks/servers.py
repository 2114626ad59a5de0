"""Starting, watching and stopping a server's processes."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psutil

from stoker.errors import StokerError

HOST = "127.0.0.1"
START_SECONDS = 900
STOP_SECONDS = 30
SAMPLE_SECONDS = 3  # Reading PSS walks the page tables, on cores that the server needs.


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def running(command: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run a shell command in its own process group until the block ends."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            try:
                yield process
            finally:
                stop(process)
        except StokerError as error:
            log.seek(0)
            tail = "\n".join(log.read().decode(errors="replace").splitlines()[-20:])
            raise StokerError(f"{error}\nThe server's last output:\n{tail or '(none)'}") from None


def stop(process: subprocess.Popen[bytes]) -> None:
    """Stop the process group and wait for it, since a straggler would slow the next server."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signum)
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            if process.poll() is not None and not group_is_alive(process.pid):
                return
            time.sleep(0.1)


def group_is_alive(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def wait_until_healthy(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise StokerError(f"The server exited with status {process.returncode}.")
        with (
            suppress(OSError, http.client.HTTPException),
            closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection,
        ):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise StokerError(f"/health did not answer 200 within {START_SECONDS} s.")


@contextmanager
def sampling_memory(pid: int) -> Iterator[list[int]]:
    """Sample the PSS of a process tree in the background, into the list that is yielded."""
    samples = [tree_pss(pid)]
    stopped = threading.Event()

    def sample() -> None:
        while not stopped.wait(SAMPLE_SECONDS):
            samples.append(tree_pss(pid))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield samples
    finally:
        stopped.set()
        sampler.join()
    samples.append(tree_pss(pid))


def tree_pss(pid: int) -> int:
    """The PSS of a process and its descendants. Unlike RSS, it counts shared pages once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total

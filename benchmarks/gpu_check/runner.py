"""Running cases in child processes, so that a crash or a hang costs one case and no more."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn, Self

from gpu_check import Figures

GRACE_SECONDS = 5  # For an interrupted case to say where it was, and for a killed one to end.
POLL_SECONDS = 0.02
LOG_BYTES = 128 << 10  # Of each case's output, the last so many are kept.
PR_SET_CHILD_SUBREAPER = 36


class Case(NamedTuple):
    """One check or measurement, with its timeout in seconds."""

    name: str
    function: str  # "module:name". It takes the sizes and `shape`, and returns figures or raises.
    shape: dict[str, Any]
    seconds: float
    concurrent: bool = False  # Whether it may share the GPU with other such cases.


class Result(NamedTuple):
    """How a case ended."""

    outcome: str  # passed, failed, crashed, timed out, or not run
    error: str | None = None
    figures: Figures | None = None


class Child:
    """The forked process that runs one case."""

    def __init__(self, case: Case, sizes: object, seconds: float) -> None:
        self.case, self.began, self._seconds = case, time.monotonic(), seconds
        self._interrupted = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._result = tempfile.TemporaryFile("w+")  # noqa: SIM115
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self._run(sizes)

    def poll(self) -> Result | None:
        """The result, or None while the case runs. Interrupts a case that is overdue."""
        ended, status = os.waitpid(self.pid, os.WNOHANG)
        overdue = time.monotonic() - self.began - self._seconds
        if self._interrupted and (ended or overdue > GRACE_SECONDS):
            return Result("timed out", f"It was stopped after {self._seconds:.0f} s.")
        if ended:
            self._result.seek(0)
            if not (code := os.waitstatus_to_exitcode(status)) and (text := self._result.read()):
                return Result(*json.loads(text))
            how = f"died of signal {-code}" if code < 0 else f"exited with status {code}"
            return Result("crashed", f"Its process {how}.")
        if overdue > 0 and not self._interrupted:
            self._interrupted = True
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGINT)
        return None

    def close(self) -> bytes:
        """Closes the case's files, and returns the end of its output."""
        with self._output, self._result:
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - LOG_BYTES))
            return self._output.read()

    def _run(self, sizes: object) -> NoReturn:
        try:
            os.setsid()
            os.dup2(self._output.fileno(), 1)
            os.dup2(self._output.fileno(), 2)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            faulthandler.enable()
            faulthandler.register(signal.SIGINT, chain=True)  # It works inside a driver call too.
            try:
                figures = resolve_name(self.case.function)(sizes, **self.case.shape)
                text = json.dumps(Result("passed", figures=figures), allow_nan=False)
            except BaseException as error:
                traceback.print_exc()
                text = json.dumps(Result("failed", f"{type(error).__name__}: {error}"))
            self._result.write(text)
            self._result.flush()
            sys.stdout.flush()
            os._exit(0)
        finally:
            os._exit(1)


class Runner:
    """Runs a stage's cases, and prints a table of them on leaving its context.

    After each case it appends to `stem`.jsonl and `stem`.log, and kills what the case left running.
    """

    def __init__(
        self,
        stem: Path,
        sizes: object,
        *,
        versions: dict[str, str],
        deadline: float,
        slowdown: float = 1,
        jobs: int = 1,
    ) -> None:
        self._stem, self._sizes, self._versions = stem, sizes, versions
        self._deadline, self._slowdown, self._jobs = deadline, slowdown, jobs
        self._running: list[Child] = []
        self._results: list[tuple[Case, Result, float]] = []

    def __enter__(self) -> Self:
        # Servers have sessions of their own. This way they become our children when a case ends.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._inherited = _children()  # Such as a shell's tee.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        for child in list(self._running):
            self._finish(child, Result("not run", "The stage was interrupted."))
        self._print_table()

    @property
    def passed(self) -> bool:
        return all(result.outcome == "passed" for _, result, _ in self._results)

    def run(self, cases: Iterable[Case]) -> None:
        """Starts the cases in order, and returns when all have ended."""
        waiting = deque(cases)
        while waiting or self._running:
            if waiting and self._has_room_for(waiting[0]):
                self._start(waiting.popleft())
                continue
            time.sleep(POLL_SECONDS)
            for child in list(self._running):
                if result := child.poll():
                    self._finish(child, result)

    def _has_room_for(self, case: Case) -> bool:
        if not self._running:
            return True
        concurrent = case.concurrent and self._running[0].case.concurrent
        return concurrent and len(self._running) < self._jobs

    def _start(self, case: Case) -> None:
        left = self._deadline - time.monotonic() - 2 * GRACE_SECONDS
        if left > 0:
            self._running.append(Child(case, self._sizes, min(case.seconds * self._slowdown, left)))
        else:
            self._record(case, Result("not run", "The stage's deadline had come."), 0, b"")

    def _finish(self, child: Child, result: Result) -> None:
        self._running.remove(child)
        end_children(keep=self._inherited | {each.pid for each in self._running})
        self._record(child.case, result, time.monotonic() - child.began, child.close())

    def _record(self, case: Case, result: Result, seconds: float, output: bytes) -> None:
        self._results.append((case, result, seconds))
        line = {
            "name": case.name,
            "shape": case.shape,
            **result._asdict(),
            "seconds": round(seconds, 2),
            "ended": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": self._versions,
        }
        with self._stem.with_suffix(".jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        with self._stem.with_suffix(".log").open("ab") as file:
            file.write(f"\n=== {case.name}: {result.outcome}\n".encode() + output)
        print(f"{result.outcome}: {case.name}", flush=True)

    def _print_table(self) -> None:
        print("\n| Case | Outcome | Seconds | Figures, or the error |\n|---|---|--:|---|")
        for case, result, seconds in self._results:
            print(f"| {case.name} | {result.outcome} | {seconds:.0f} | {_summary(result)} |")
        counts = Counter(result.outcome for _, result, _ in self._results)
        print("\n" + ", ".join(f"{name} {value}" for name, value in self._versions.items()))
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), end=". ")
        print(f"The details are in {self._stem}.jsonl and {self._stem}.log.", flush=True)


def _summary(result: Result) -> str:
    if result.error:
        return " ".join(result.error.split()).replace("|", "/")[:120]
    figures = (result.figures or {}).items()
    return ", ".join(f"{name} {value}" for name, value in figures if not isinstance(value, list))


def end_children(keep: set[int]) -> None:
    """Kills our children, and theirs as we inherit them: any of them may hold GPU memory."""
    deadline = time.monotonic() + GRACE_SECONDS  # One may be stuck in the driver.
    while (children := _children() - keep) and time.monotonic() < deadline:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(POLL_SECONDS)


def _children() -> set[int]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # It has just ended.
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.add(int(pid))
    return found

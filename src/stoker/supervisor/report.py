"""One report for each failure: a screenful in the log, cause first, and the detail in a file."""

import os
import textwrap
from datetime import UTC, datetime

import msgspec

from stoker import __version__, system
from stoker.control import Failure, Judged, Kind
from stoker.logs import size
from stoker.messages import MemoryPlan
from stoker.supervisor.incident_files import IncidentFiles, incident_folder

FORMAT_VERSION = 1
DUMP_LINES = 14

_A_BUG = "This is a fault in Stoker: report it with the incident file and `stoker collect-env`."
_REMEDIES: dict[Kind, str] = {
    "exception": _A_BUG,
    "crash": _A_BUG,
    "refusal": "Mend what the message names.",
    "hang": "If the machine swaps or a disk stalls, mend that or raise --stall-timeout. "
    "If not, report it with the incident file.",
    "frozen": "Find what sent it SIGSTOP.",
    "killed": "Find what sent it SIGKILL: an operator, or a watchdog on memory.",
    "unreachable": "See `ray status`. The rank starts again once a node has room for it.",
    "out of memory": "Lower --kv-cache-memory-bytes or --max-num-batched-tokens, or add memory.",
}


class Reporter:
    def __init__(self) -> None:
        self.plan: MemoryPlan | None = None
        self.files = IncidentFiles()
        self._last_stack = ""

    def report(self, failure: Failure, judged: Judged | None, outcome: str) -> str:
        rank = "" if failure.rank is None else f"rank {failure.rank}"
        step = ""
        if count := len(failure.in_flight):
            tokens = sum(span.stop - span.start for span in failure.in_flight)
            step = f", on {_some(tokens, 'token')} of {_some(count, 'request')}"
        what, _, more = failure.what.partition("\n")
        parts = [
            rank,
            failure.pid and f"pid {failure.pid}",
            failure.machine and f"on {failure.machine}",
        ]
        lines = [f"The {failure.role} ({', '.join(str(each) for each in parts if each)}) {what}"]
        lines += [f"Phase: {failure.phase}{step}", *more.splitlines() * (not failure.stack)]
        if failure.kind in ("out of memory", "killed") and not (failure.machine or failure.stack):
            planned = f", of which the plan takes {size(self.plan.used)}" if self.plan else ""
            lines.append(f"Memory: the limit is {size(system.memory_limit())}{planned}")
        if failure.waiting:
            lines.append(f"Ranks that only waited: {', '.join(map(str, failure.waiting))}")
        lines += self._stack(failure)
        if judged:
            lines.append(f"Requests: {_requests(judged)}")
        lines += [f"Outcome: {outcome}", f"Remedy: {_REMEDIES[failure.kind]}"]
        lines.append(f"Incident file: {self._save(failure, judged, outcome)}")
        return "\n  ".join(lines)

    def _stack(self, failure: Failure) -> list[str]:
        if not failure.stack:
            return []
        repeated, self._last_stack = failure.stack == self._last_stack, failure.stack
        if repeated:
            return ["Stack: as in the last report"]
        # A traceback ends in its cause and is given whole. A dump begins with it.
        shown = None if failure.stack.startswith("Traceback") else DUMP_LINES
        return ["Stack:", *textwrap.indent(failure.stack, "  ").splitlines()[:shown]]

    def _save(self, failure: Failure, judged: Judged | None, outcome: str) -> str:
        now = datetime.now(UTC)
        path = incident_folder() / f"incident-{now:%Y%m%d-%H%M%S.%f}-{os.getpid()}.json"
        # Only these: the command line and the environment can hold keys, and requests hold text.
        incident = {
            "format_version": FORMAT_VERSION,
            "stoker_version": __version__,
            "time": now,
            "failure": failure,
            "requests": judged,
            "outcome": outcome,
            "plan": self.plan,
        }
        if self.files.save(path, msgspec.json.format(msgspec.json.encode(incident)) + b"\n"):
            return str(path)
        return f"none, as earlier ones still wait for the disk of {path.parent}"


def _requests(judged: Judged) -> str:
    parts = [f"{judged.resumed} resumed"]
    if judged.suspects:
        parts.append(f"{judged.suspects} of them to run alone, as suspects")
    if judged.convicted:
        parts.append("1 failed as the cause, and its repeats will be refused")
    return "; ".join(parts)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""Finding out why a process died or hung, and reporting it in the log and in an incident file."""

import os
import signal
import textwrap
import time
from datetime import UTC, datetime

import msgspec

from stoker import __version__, system
from stoker.ipc.control_messages import (
    KILLED_BY_SIGKILL,
    FailureKind,
    ProcessFailure,
    RecoveryReport,
)
from stoker.ipc.model_info import MemoryPlan
from stoker.logs import format_bytes
from stoker.supervisor.incident_files import IncidentWriter, incident_directory
from stoker.supervisor.process import LocalProcess, ProcessHandle

EXIT_STATUS_SECONDS = 2
MAX_LOGGED_DUMP_LINES = 14
INCIDENT_FORMAT_VERSION = 1

# The roles that this version of the incident format spells differently.
_INCIDENT_ROLES = {"API server": "front"}
_REPORT_BUG = "This is a bug in Stoker: report it with the incident file and `stoker collect-env`."
_REMEDIES: dict[FailureKind, str] = {
    "exception": _REPORT_BUG,
    "crash": _REPORT_BUG,
    "refusal": "Fix the problem that the message names.",
    "hang": "If the machine swaps or a disk stalls, fix that or raise --stall-timeout. "
    "If not, report it with the incident file.",
    "frozen": "Find what sent it SIGSTOP.",
    "killed": "Find what sent it SIGKILL: an operator, or a watchdog on memory.",
    "unreachable": "See `ray status`. The rank starts again once a node has room for it.",
    "out of memory": "Lower --kv-cache-memory-bytes or --max-num-batched-tokens, or add memory.",
}


class FailureInspector:
    """Works out the cause of a local process's death or hang."""

    def __init__(self) -> None:
        self._oom_kills = system.oom_kills()  # As of the last failure.

    def inspect(
        self, process: LocalProcess, is_hung: bool, holder: ProcessHandle | None
    ) -> ProcessFailure:
        """Describe the failure, and kill the process if it still runs.

        A worker's exit status comes from its weight `holder`. If that is dead too, it is blamed.
        """
        failure = self._describe(process, is_hung, holder)
        if (
            process.role == "worker"
            and isinstance(holder, LocalProcess)
            and not holder.receive_pending()
        ):
            failure = self._describe(holder, is_hung=False, holder=None)
        self._oom_kills = system.oom_kills()
        return failure

    def _describe(
        self, process: LocalProcess, is_hung: bool, holder: ProcessHandle | None
    ) -> ProcessFailure:
        phase = str(process.heartbeat.phase)
        in_flight = process.heartbeat.in_flight
        error = process.fatal_error
        kind: FailureKind
        if is_hung:
            kind = "frozen" if process.is_stopped else "hang"
            description = f"made no progress for {process.stalled_seconds:.0f} s"
            if kind == "frozen":
                description += ", as a signal had stopped it"
            process.dump_stack()
            process.kill()
        elif error:
            if error.traceback:
                kind, description = "exception", f"raised {error.message}"
            else:
                kind, description = "refusal", f"stopped: {error.message}"
            if error.is_out_of_memory:
                kind = "out of memory"
        else:
            kind, description = _classify_exit(_wait_for_exit(process, holder), self._oom_kills)
        return ProcessFailure(
            role=process.role,
            rank=process.rank,
            pid=process.pid,
            kind=kind,
            description=description,
            phase=phase,
            in_flight=in_flight,
            stack=error.traceback if error else _trim_dump(process.heartbeat.stack),
        )


def _wait_for_exit(process: LocalProcess, holder: ProcessHandle | None) -> int | None:
    """Return the exit status of a process whose channel has closed, or None if none comes."""
    deadline = time.monotonic() + EXIT_STATUS_SECONDS
    while time.monotonic() < deadline:
        if process.role != "worker" or holder is None:
            if process.exit_status is not None:
                return process.exit_status
            time.sleep(0.005)
            continue
        is_holder_alive = holder.receive_pending()
        if process.pid in holder.child_exit_statuses or not is_holder_alive:
            return holder.child_exit_statuses.pop(process.pid or 0, None)
        holder.channel.wait(0.05)
    process.kill()
    return None


def _classify_exit(status: int | None, oom_kills_before: int) -> tuple[FailureKind, str]:
    """Return the kind and the description of a failure, from the process's exit status."""
    if status is None:
        return "killed", "vanished"
    if status >= 0:
        return "crash", f"exited with status {status}"
    if status != -signal.SIGKILL:
        names = {int(known): known.name for known in signal.Signals}
        return "crash", f"was killed by {names.get(-status, f'signal {-status}')}"
    if system.oom_kills() > oom_kills_before:
        return "out of memory", "was killed for lack of memory (SIGKILL)"
    return "killed", KILLED_BY_SIGKILL


def _trim_dump(stack: str) -> str:
    """Drop the blank lines and the list of extension modules from faulthandler's dump."""
    lines = stack.splitlines()
    return "\n".join(line for line in lines if line and not line.startswith("Extension modules"))


class FailureReporter:
    """Reports each failure once: a screenful for the log, cause first, and the detail in a file."""

    def __init__(self) -> None:
        self.plan: MemoryPlan | None = None
        self.incident_writer = IncidentWriter()
        self._last_stack = ""

    def report(self, failure: ProcessFailure, recovery: RecoveryReport | None, outcome: str) -> str:
        """Queue the incident file, and return the text to log. `outcome` says what happens next."""
        summary, _, details = failure.description.partition("\n")
        lines = [f"The {failure.role} ({_format_location(failure)}) {summary}"]
        lines.append(f"Phase: {_format_phase(failure)}")
        if not failure.stack:  # A traceback would repeat them.
            lines += details.splitlines()
        if failure.kind in ("out of memory", "killed") and not (failure.machine or failure.stack):
            planned = (
                f", of which the plan takes {format_bytes(self.plan.used_bytes)}"
                if self.plan
                else ""
            )
            lines.append(f"Memory: the limit is {format_bytes(system.memory_limit())}{planned}")
        if failure.waiting_ranks:
            lines.append(f"Ranks that only waited: {', '.join(map(str, failure.waiting_ranks))}")
        lines += self._format_stack(failure.stack)
        if recovery:
            lines.append(f"Requests: {_format_recovery(recovery)}")
        lines += [f"Outcome: {outcome}", f"Remedy: {_REMEDIES[failure.kind]}"]
        lines.append(f"Incident file: {self._save_incident(failure, recovery, outcome)}")
        return "\n  ".join(lines)

    def _format_stack(self, stack: str) -> list[str]:
        if not stack:
            return []
        if stack == self._last_stack:
            return ["Stack: as in the last report"]
        self._last_stack = stack
        # A traceback has its cause last, so it is logged whole. A dump has it first.
        max_lines = None if stack.startswith("Traceback") else MAX_LOGGED_DUMP_LINES
        return ["Stack:", *textwrap.indent(stack, "  ").splitlines()[:max_lines]]

    def _save_incident(
        self, failure: ProcessFailure, recovery: RecoveryReport | None, outcome: str
    ) -> str:
        """Queue the incident file, and return its path, or the reason that there is none."""
        now = datetime.now(UTC)
        path = incident_directory() / f"incident-{now:%Y%m%d-%H%M%S.%f}-{os.getpid()}.json"
        role = _INCIDENT_ROLES.get(failure.role, failure.role)
        # Only these: the command line and the environment can hold keys, and requests hold text.
        incident = {
            "format_version": INCIDENT_FORMAT_VERSION,
            "stoker_version": __version__,
            "time": now,
            "failure": msgspec.structs.replace(failure, role=role),
            "requests": recovery,
            "outcome": outcome,
            "plan": self.plan,
        }
        content = msgspec.json.format(msgspec.json.encode(incident)) + b"\n"
        if self.incident_writer.save(path, content):
            return str(path)
        return f"none, as earlier ones still wait for the disk of {path.parent}"


def _format_location(failure: ProcessFailure) -> str:
    parts = []
    if failure.rank is not None:
        parts.append(f"rank {failure.rank}")
    if failure.pid:
        parts.append(f"pid {failure.pid}")
    if failure.machine:
        parts.append(f"on {failure.machine}")
    return ", ".join(parts)


def _format_phase(failure: ProcessFailure) -> str:
    if not failure.in_flight:
        return failure.phase
    tokens = _format_count(sum(each.stop - each.start for each in failure.in_flight), "token")
    return f"{failure.phase}, on {tokens} of {_format_count(len(failure.in_flight), 'request')}"


def _format_recovery(recovery: RecoveryReport) -> str:
    parts = [f"{recovery.num_resumed} resumed"]
    if recovery.num_suspects:
        parts.append(f"{recovery.num_suspects} of them to run in isolation, as possible causes")
    if recovery.rejected_poison:
        parts.append("1 failed as the cause, and its repeats will be refused")
    return "; ".join(parts)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"

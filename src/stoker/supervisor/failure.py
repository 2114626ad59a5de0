"""What is known of a process that died or hung."""

import signal
import time

from stoker import system
from stoker.control import Failure, Kind
from stoker.supervisor.processes import Process, Watched

STATUS_SECONDS = 2


class Examiner:
    def __init__(self) -> None:
        self._oom_kills = system.oom_kills()

    def examine(self, process: Process, hung: bool, holder: Watched | None) -> Failure:
        """Ends the process if it still runs."""
        failure = _examine(process, hung, holder, self._oom_kills)
        if process.role == "worker" and isinstance(holder, Process) and not holder.listen():
            # The worker only died with its parent.
            failure = _examine(holder, False, None, self._oom_kills)
        self._oom_kills = system.oom_kills()
        return failure


def _examine(process: Process, hung: bool, holder: Watched | None, oom_kills: int) -> Failure:
    phase, in_flight = str(process.pulse.phase), process.pulse.in_flight
    kind: Kind
    if hung:
        kind = "frozen" if process.stopped else "hang"
        what = f"made no progress for {process.silence:.0f} s"
        what += ", as a signal had stopped it" if kind == "frozen" else ""
        process.ask_for_stack()
        process.kill()
    elif words := process.last_words:
        kind = "exception" if words.traceback else "refusal"
        what = f"raised {words.text}" if words.traceback else f"stopped: {words.text}"
        kind = "out of memory" if words.out_of_memory else kind
    else:
        kind, what = _by_status(_status(process, holder), oom_kills)
    return Failure(
        role=process.role,
        rank=process.rank,
        pid=process.pid,
        kind=kind,
        what=what,
        phase=phase,
        in_flight=in_flight,
        stack=process.last_words.traceback if process.last_words else _trim(process.pulse.stack),
    )


def _status(process: Process, holder: Watched | None) -> int | None:
    deadline = time.monotonic() + STATUS_SECONDS
    while time.monotonic() < deadline:
        if process.role != "worker" or holder is None:
            if process.status is not None:
                return process.status
            time.sleep(0.005)
            continue
        alive = holder.listen()
        if process.pid in holder.exits or not alive:
            return holder.exits.pop(process.pid or 0, None)
        holder.channel.wait(0.05)
    process.kill()
    return None


def _by_status(status: int | None, oom_kills: int) -> tuple[Kind, str]:
    if status is None:
        return "killed", "vanished"
    if status >= 0:
        return "crash", f"exited with status {status}"
    if status != -signal.SIGKILL:
        names = {int(known): known.name for known in signal.Signals}
        return "crash", f"was killed by {names.get(-status, f'signal {-status}')}"
    if system.oom_kills() > oom_kills:
        return "out of memory", "was killed for lack of memory (SIGKILL)"
    return "killed", "was killed by SIGKILL"


def _trim(stack: str) -> str:
    lines = stack.splitlines()
    return "\n".join(line for line in lines if line and not line.startswith("Extension modules"))

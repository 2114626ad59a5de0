"""The process of a verification: reads a Job from stdin, and writes a report or an error to stdout.

Usage: python -m stoker.verify.child PARENT_PID SCRATCH_DIRECTORY
"""

import os
import signal
import sys
from pathlib import Path

import msgspec

from stoker import logs, system
from stoker.errors import StokerError, UsageError
from stoker.ipc.control_messages import FatalError
from stoker.verify.job import Job
from stoker.verify.report import Report


def main() -> None:
    parent_pid, scratch = sys.argv[1:]
    system.die_with_parent(int(parent_pid))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # At Ctrl-C the parent kills this process.
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job)
    logs.configure(job.config.log)
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # What a library prints goes to the log.
        output.write(msgspec.msgpack.encode(_run(job, Path(scratch))))


def _run(job: Job, scratch: Path) -> tuple[Report | None, FatalError | None]:
    from stoker.verify.verifier import verify

    try:
        return verify(job, scratch), None
    except StokerError as error:
        message = logs.escape_surrogates(str(error))
        return None, FatalError(message, is_usage_error=isinstance(error, UsageError))


if __name__ == "__main__":
    main()

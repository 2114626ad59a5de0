"""Runs a verification in a child process.

That keeps torch out of the command line's process, which can then also say why the child died.
"""

import os
import signal
import subprocess
import sys
import tempfile

import msgspec

from stoker.errors import StokerError, UsageError
from stoker.ipc.control_messages import FatalError
from stoker.verify.job import Job
from stoker.verify.report import Report


def verify_in_child(job: Job) -> Report:
    # The directory is made here, so that it is removed even if the child is killed.
    with tempfile.TemporaryDirectory(prefix="stoker-verify-") as scratch:
        # -P keeps the user's working directory from shadowing our imports.
        command = [sys.executable, "-P", "-m", "stoker.verify.child", str(os.getpid()), scratch]
        child = subprocess.run(command, input=msgspec.msgpack.encode(job), stdout=subprocess.PIPE)
    if child.returncode == -signal.SIGKILL:
        raise StokerError(
            "The comparison was killed, most likely for lack of memory.",
            "Compare fewer layers with --num-layers.",
        )
    if child.returncode:
        raise StokerError(f"The comparison crashed, with status {child.returncode}.")
    result = msgspec.msgpack.decode(child.stdout, type=tuple[Report | None, FatalError | None])
    report, error = result
    if error:
        raise (UsageError if error.is_usage_error else StokerError)(error.message)
    assert report
    return report

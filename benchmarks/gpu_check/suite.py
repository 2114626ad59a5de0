"""The tests of tests/gpu, on the GPU."""

import os
import signal
import subprocess
import sys

from gpu_check import ROOT, CaseFailed, Figures
from gpu_check.sizes import Sizes

MAX_WORKERS = 12
TEST_SECONDS = 120  # For one test, so that a hang does not take the whole case.


def run(sizes: Sizes) -> Figures:
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-n", str(workers), "--tb=short"]
    # Other plugins of the machine might import anything, and start the driver.
    command += ["-p", "xdist", "-p", "timeout", "-p", "no:cacheprovider", "--durations=10"]
    if not sizes.rehearsal:
        command += ["--timeout", str(TEST_SECONDS)]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    # At the timeout pytest is interrupted too, and then prints the failures that it has so far.
    signal.signal(signal.SIGINT, lambda *_: None)
    lines = []
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as pytest:
        for line in pytest.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.strip("= \n"))
    summary = lines[-1] if lines else f"pytest exited with status {pytest.returncode}"
    if pytest.returncode:
        failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        raise CaseFailed("\n".join([summary, *failures]))
    return {"pytest": summary}

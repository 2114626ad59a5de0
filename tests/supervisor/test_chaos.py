"""Mixed load under random faults loses, changes and leaks nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import clean_environment

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "chaos.py"


@pytest.mark.full
def test_a_short_run_of_the_chaos_benchmark(tiny):
    # With a short stall timeout, a busy machine would make a healthy worker seem hung.
    flags = ["--model", tiny(), "--only", "store", "--faults", 30, "--stall-timeout", 4]
    command = [sys.executable, SCRIPT, *map(str, flags)]
    run = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert run.returncode == 0, run.stdout + run.stderr

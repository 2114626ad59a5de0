"""Whole programs that hold an `LLM`, run as subprocesses. None has a `__main__` guard."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import psutil
import pytest

from tests.support.server import clean_environment, wait_until

PREAMBLE = """\
import asyncio, logging, signal, sys
import psutil
from stoker import LLM, SamplingParams
from stoker.distributed import cleanup_dist_env_and_memory

def children():
    return psutil.Process().children(recursive=True)

llm = LLM(model=sys.argv[1], max_num_seqs=4)
long = SamplingParams(seed=1, max_tokens=200, ignore_eos=True)
"""


@contextmanager
def program(directory, model, source):
    """Start `source`, after the preamble, in a session of its own."""
    (directory / "program.py").write_text(PREAMBLE + textwrap.dedent(source))
    environment = clean_environment() | {"XDG_STATE_HOME": str(directory)}
    command = [sys.executable, "-u", directory / "program.py", model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_script_recovers_inside_a_running_loop_and_releases_its_processes(tiny, tmp_path):
    source = """
        class KillingBar:
            '''Kills the worker when the first prompt finishes, while others have yet to start.'''

            def __init__(self, **_):
                self.has_killed = False

            def update(self, count):
                if not self.has_killed:
                    self.has_killed = True
                    max(children(), key=lambda child: len(child.parents())).kill()

            def close(self):
                pass

        async def cell():  # As in a notebook.
            expected = llm.generate(["a"] * 8, long)
            outputs = llm.generate(["a"] * 12, long, use_tqdm=KillingBar)
            assert [output.outputs for output in outputs] == [expected[0].outputs] * 12

        asyncio.run(cell())
        assert "torch" not in sys.modules and not logging.root.handlers
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        processes = children()
        llm.cycle = llm
        del llm
        cleanup_dist_env_and_memory()
        print(len(processes), len(psutil.wait_procs(processes, 10)[1]))
    """
    with program(tmp_path, tiny(), source) as process:
        output, log = process.communicate(timeout=240)
    assert process.returncode == 0, log
    started, left = map(int, output.split())
    assert started > 1
    assert left == 0
    assert "8/8" in log
    assert "Serving again" in log


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_stops_the_work_and_no_signal_leaves_a_process_behind(tiny, tmp_path, signal_number):
    source = """
        try:
            print("working")
            llm.generate(["a"] * 2000, long, use_tqdm=False)
        except KeyboardInterrupt:
            (output,) = llm.generate("a", SamplingParams(max_tokens=3, min_tokens=3))
            print(len(output.outputs[0].token_ids))
            raise
    """
    with program(tmp_path, tiny(), source) as process:
        assert process.stdout.readline() == "working\n"
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        output, log = process.communicate(timeout=60)
    assert output == ("3\n" if signal_number == signal.SIGINT else ""), log
    assert children
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), 20)

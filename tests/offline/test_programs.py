"""Programs that hold an engine, as processes: none has a main guard."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import psutil
import pytest

from tests.support.server import clean_environment, wait_until

OPENING = """\
import asyncio, logging, signal, sys, threading, time
import psutil
from stoker import LLM, SamplingParams
from stoker.distributed import cleanup_dist_env_and_memory

def children():
    return psutil.Process().children(recursive=True)

llm = LLM(model=sys.argv[1], max_num_seqs=4)
long = SamplingParams(seed=1, max_tokens=1500, ignore_eos=True)
"""


@contextmanager
def program(folder, model, source):
    (folder / "program.py").write_text(OPENING + textwrap.dedent(source))
    environment = clean_environment() | {"XDG_STATE_HOME": str(folder)}
    command = [sys.executable, "-u", folder / "program.py", model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_script_recovers_inside_a_running_loop_and_releases_its_processes(tiny, tmp_path):
    source = """
        def kill_worker():
            busy = max(children(), key=lambda child: child.cpu_percent(0.1))
            busy.kill()

        async def cell():  # As in a notebook.
            expected = llm.generate(["a"] * 8, long)
            threading.Timer(0.1, kill_worker).start()
            outputs = llm.generate(["a"] * 40, long, use_tqdm=False)
            assert [output.outputs for output in outputs] == [expected[0].outputs] * 40

        asyncio.run(cell())
        assert "torch" not in sys.modules and not logging.root.handlers
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        held = children()
        llm.cycle = llm
        del llm
        cleanup_dist_env_and_memory()
        print(len(held), len(psutil.wait_procs(held, 10)[1]))
    """
    with program(tmp_path, tiny(), source) as process:
        output, log = process.communicate(timeout=240)
    assert process.returncode == 0, log
    started, left = map(int, output.split())
    assert (started > 1, left) == (True, 0)
    assert "8/8" in log
    assert "Serving again" in log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_stops_the_work_and_no_ending_leaves_a_process(tiny, tmp_path, number):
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
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        output, log = process.communicate(timeout=60)
    assert output == ("3\n" if number == signal.SIGINT else ""), log
    assert children
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), 20)

"""The server's start-up, start-up errors, draining on signals, and exit."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from stoker.args.resolve import resolve
from stoker.errors import StokerError, UsageError
from stoker.supervisor.preflight import prepare_startup
from tests.supervisor.test_changed_files import load_weights
from tests.support.faults import fault_hooks_env, midstream, slow_steps_env, varied_body
from tests.support.server import COMPLETIONS, STOKER, Server, fail_to_start, wait_until
from tests.support.tiny import read_weights, write_weights

SHARD = "model-00001-of-00003.safetensors"
ENDLESS = varied_body(1, max_tokens=1900) | {"n": 500}


def drop_a_tensor(model_dir):
    write_weights(model_dir, dict(list(read_weights(model_dir).items())[1:]))


def truncate_a_shard(model_dir):
    os.truncate(model_dir / SHARD, 9000)


def empty_the_tokenizer(model_dir):
    (model_dir / "tokenizer.json").write_text("{}")


HUGE = '{"intermediate_size": 16000000, "num_hidden_layers": 999}'
UNKNOWN_TYPE = '{"model_type": "unknown"}'
# The damage to the checkpoint, the flags, the exit status, and a part of the message.
WEIGHT_HOLDER_MISTAKES = {
    "short shard": (truncate_a_shard, [], 1, f"{SHARD} is cut short"),
    "missing tensor": (drop_a_tensor, [], 1, "missing:\n  model.embed_tokens.weight"),
    "model type": (
        None,
        ["--hf-overrides", UNKNOWN_TYPE],
        1,
        "cannot run the model type 'unknown'",
    ),
    "context": (None, ["--max-model-len", "5000"], 2, "made for 2,048 tokens"),
    "memory": (None, ["--hf-overrides", HUGE], 1, "The model needs"),
}
API_SERVER_MISTAKES = {
    "tokenizer": (empty_the_tokenizer, [], 1, "not a usable tokenizer"),
    "template": (None, ["--chat-template", "{% if %}"], 2, "not valid Jinja"),
    "top_p": (None, ["--override-generation-config", '{"top_p": 7}'], 2, "top_p must be"),
    "TLS": (None, ["--ssl-certfile", __file__], 2, "TLS files cannot be used"),
}
MISTAKES = WEIGHT_HOLDER_MISTAKES | API_SERVER_MISTAKES


def damaged_copy(source, tmp_path, damage):
    model_dir = shutil.copytree(source, tmp_path / "model")
    if damage:
        damage(model_dir)
    return model_dir


@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(name, marks=[] if name in ("tokenizer", "context") else [pytest.mark.full])
        for name in MISTAKES
    ],
)
def test_a_mistake_exits_with_its_status_and_a_few_lines_that_name_it(tiny, tmp_path, mistake):
    damage, flags, expected_status, words = MISTAKES[mistake]
    status, output = fail_to_start(damaged_copy(tiny(), tmp_path, damage), *flags)
    assert status == expected_status
    assert words in output
    assert "Traceback" not in output
    assert len(output.splitlines()) <= 25


@pytest.mark.parametrize("mistake", WEIGHT_HOLDER_MISTAKES)
def test_loading_raises_an_error_that_names_the_mistake(tiny, tmp_path, mistake):
    damage, flags, status, words = MISTAKES[mistake]
    config = resolve([str(damaged_copy(tiny(), tmp_path, damage)), *flags], {}).config
    with pytest.raises(StokerError) as error:
        load_weights(prepare_startup(config))
    assert words in str(error.value)
    assert isinstance(error.value, UsageError) == (status == 2)


def test_a_taken_port_is_found_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, output = fail_to_start("./absent", "--port", taken.getsockname()[1])
    assert (status, "already in use" in output) == (1, True)


def test_an_exception_in_the_forward_pass_is_printed_whole_and_once(tiny):
    status, output = fail_to_start(tiny(), env=fault_hooks_env(FAULT_FILE=__file__))
    assert (status, output.count("Traceback")) == (1, 1)
    assert "raised TypeError: linear() got a tuple\n" in output
    assert "in faulty_execute_model" in output


def test_a_kill_during_the_start_names_the_signal_the_phase_and_the_limit(tiny):
    with Server(tiny(), wait=False) as server:
        wait_until(lambda: server.child("weight holder")).kill()
        assert server.process.wait(20) == 1
        assert all(words in server.log for words in ("SIGKILL", "Phase: starting", "the limit is"))


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.full)]
)
def test_a_signal_to_the_whole_group_lets_running_requests_finish(tiny, number):
    command = ("env", "--default-signal=HUP", *STOKER, "serve")
    with Server(tiny(), "--log-format", "json", command=command, env=slow_steps_env()) as server:
        with midstream(server, varied_body(1, max_tokens=1900) | {"n": 4}) as (stream,):
            os.killpg(server.process.pid, number)
            wait_until(lambda: server.get("/health").status == 503)
            refused = server.post(COMPLETIONS, {"prompt": "a"})
            os.killpg(server.process.pid, signal.SIGHUP)  # A terminal that closes sends it again.
        choices, errors = stream.result()

        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert ([len(chunks) for chunks in choices.values()], errors) == ([1900] * 4, [])
        assert server.process.wait(20) == 0
        messages = [json.loads(line)["message"] for line in server.log.splitlines()]
        assert any(message.startswith(f"Stopping on {number.name}") for message in messages)


@pytest.mark.full
def test_a_terminal_that_closes_is_a_clean_stop(tiny):
    keyboard, terminal = os.openpty()
    command = ("env", "--default-signal=HUP", "PYTHONUNBUFFERED=1", *STOKER, "serve")
    with Server(tiny(), command=command, log=terminal, wait=False) as server:
        os.close(terminal)
        shown = b""
        while b"Ready in" not in shown:
            shown += os.read(keyboard, 1 << 16)
        os.close(keyboard)
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.full), True])
def test_the_deadline_or_a_second_signal_ends_the_rest_with_an_error(tiny, frozen):
    flags = ("--shutdown-timeout", 1 if frozen else 600)
    with (
        Server(tiny(), *flags, env=slow_steps_env()) as server,
        midstream(server, varied_body(1, max_tokens=1900)) as (stream,),
    ):
        worker = server.worker
        if frozen:
            worker.suspend()
        server.process.terminate()
        if not frozen:
            wait_until(lambda: "Stopping" in server.log)
            server.process.send_signal(signal.SIGINT)

        assert [error["message"] for error in stream.result()[1]] == [
            "The server is shutting down."
        ]
        assert server.process.wait(20) == 0
        wait_until(lambda: is_gone(worker), 5)


def test_sigterm_while_loading_is_a_clean_stop(tiny):
    with Server(tiny(), wait=False) as server:
        wait_until(lambda: "is loading" in server.log)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "moments",
    [
        ("streaming", 0.3),
        pytest.param((0, 0.3, 1.5, "frozen", "streaming"), marks=pytest.mark.full),
    ],
)
def test_kill_9_at_any_moment_leaves_nothing_and_frees_the_port(tiny, moments):
    """A moment is a state of the worker, or the seconds since the API server was spawned."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    before = os.listdir("/dev/shm")
    for moment in moments:
        with Server(tiny(), "--port", port, wait=isinstance(moment, str)) as server:
            if moment == "frozen":
                server.worker.suspend()
            elif moment == "streaming":
                connection, _ = server.open_stream(**ENDLESS)
            else:
                wait_until(lambda: server.child("api"))
                time.sleep(moment)
            family = psutil.Process(server.process.pid).children(recursive=True)
            listening = {
                c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"
            }
            server.process.kill()
            wait_until(lambda family=family: all(map(is_gone, family)), 5)
            assert listening <= {("127.0.0.1", port)}
    connection.close()
    assert os.listdir("/dev/shm") == before


@pytest.mark.full
def test_as_process_1_it_serves_recovers_and_drains(tiny):
    namespace = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], check=False).returncode:
        pytest.skip("this user cannot make a PID namespace")
    with Server(tiny(), command=(*namespace, *STOKER, "serve")) as server:
        (first,) = psutil.Process(server.process.pid).children()
        (holder,) = [child for child in first.children() if child.children()]
        holder.kill()  # Its worker is orphaned, and only process 1 can reap it.
        wait_until(lambda: "Serving again" in server.log)
        wait_until(lambda: not any(map(is_gone, first.children())), 5)
        assert server.complete("a", max_tokens=1)["token_ids"]

        first.terminate()
        assert server.process.wait(20) == 0


@pytest.fixture(scope="module")
def nohup_on_one_core(tiny):
    core = str(min(os.sched_getaffinity(0)))
    with Server(tiny(), command=("taskset", "-c", core, "nohup", *STOKER, "serve")) as server:
        yield server


def test_on_one_core_it_takes_one_thread(nohup_on_one_core):
    assert "on 1 thread;" in nohup_on_one_core.log
    assert nohup_on_one_core.complete("a", max_tokens=1)["token_ids"]


def test_under_nohup_a_hangup_is_ignored_and_user_signals_always_are(nohup_on_one_core):
    server = nohup_on_one_core
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        os.killpg(server.process.pid, number)
    wait_until(lambda: "Ignoring SIGUSR2" in server.log)
    assert server.complete("a", max_tokens=1)["token_ids"]
    assert "Stopping" not in server.log
    assert "ERROR" not in server.log

"""When a worker fails, a client sees a pause, and then the same bytes as without the failure."""

import json
import os
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.faults import (
    Stream,
    fault_hooks_env,
    marks,
    midstream,
    slow_steps,
    slow_steps_env,
    stream_all,
    varied_body,
)
from tests.support.server import COMPLETIONS, Server, wait_until

BODIES = [varied_body(i) for i in range(16)]
KEY = "sk-kept-out-of-reports"


@pytest.fixture(scope="module")
def faulty_server(tiny, tmp_path_factory):
    model_dir = shutil.copytree(
        tiny(), tmp_path_factory.mktemp("faulty_server"), dirs_exist_ok=True
    )
    flags = ["--stall-timeout", 2, "--sse-keep-alive-interval", 0.3, "--hf-token", KEY]
    with Server(model_dir, *flags, env=fault_hooks_env()) as running:
        shutil.rmtree(model_dir)  # No recovery of a worker may need it.
        yield running


@pytest.fixture(scope="module")
def undisturbed(faulty_server):
    return stream_all(faulty_server, BODIES)


@pytest.fixture
def log_since(faulty_server):
    """Wait until the server is ready, and give a function that returns its log from then on."""
    wait_until(lambda: faulty_server.get("/ready").status == 200)
    start = len(faulty_server.log)
    return lambda: faulty_server.log[start:]


@pytest.mark.parametrize(
    ("number", "decoding"),
    [
        (signal.SIGKILL, True),
        (signal.SIGSEGV, False),
        (signal.SIGSTOP, True),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.full),
        pytest.param(signal.SIGSEGV, True, marks=pytest.mark.full),
        pytest.param(signal.SIGSTOP, False, marks=pytest.mark.full),
    ],
)
def test_a_signal_to_the_worker_changes_no_byte(
    faulty_server, undisturbed, log_since, number, decoding
):
    pid = faulty_server.worker.pid
    with slow_steps():
        streams = [Stream(faulty_server, body) for body in BODIES]
        if decoding:
            streams[-1].wait_started()
        os.kill(pid, number)
    late = Stream(faulty_server, BODIES[0])
    while late.is_alive():
        assert faulty_server.get("/health").status == 200
        time.sleep(0.05)

    assert [stream.result() for stream in [*streams, late]] == [*undisturbed, undisturbed[0]]
    assert log_since().count("ERROR") == 1
    cause = "made no progress" if number == signal.SIGSTOP else f"was killed by {number.name}"
    assert f"(rank 0, pid {pid}) {cause}" in log_since()
    assert int(re.search(r"(\d+) resumed", log_since())[1]) > 0
    assert ("stoker/worker/" in log_since()) == (number != signal.SIGKILL)  # Its own stack.
    assert late.num_keep_alives or number != signal.SIGSTOP
    wait_until(lambda: not psutil.pid_exists(pid))


@pytest.mark.full
def test_kill_after_kill_rejects_no_stream_that_advances(faulty_server, log_since):
    body = varied_body(1, max_tokens=1900)
    (expected,) = stream_all(faulty_server, [body])
    stream = Stream(faulty_server, body)
    for _ in range(8):
        seen = len(stream.wait_started().choices[0])
        wait_until(lambda seen=seen: len(stream.choices[0]) > seen or stream.done)
        faulty_server.kill_worker()
    assert stream.result() == expected


@pytest.mark.parametrize(
    "mark", [marks.SEGFAULT, marks.RAISE, pytest.param(marks.HANG, marks=pytest.mark.full)]
)
def test_one_poison_request_among_sixteen_fails_alone(faulty_server, undisturbed, log_since, mark):
    poison = {"prompt": [*BODIES[5]["prompt"], mark, 1], "max_tokens": 5}

    results = stream_all(faulty_server, [*BODIES[:7], poison, *BODIES[7:15]])

    choices, (error,) = results.pop(7)
    assert (choices, error["code"]) == ({}, 500)
    assert "killed the model's worker" in error["message"]
    assert results == undisturbed[:15]
    failures = log_since().count("ERROR")
    assert 2 <= failures <= 5
    assert log_since().count("Traceback") == (mark == marks.RAISE)
    repeat = faulty_server.post(COMPLETIONS, poison)
    assert (repeat.status, "is refused" in repeat.text) == (400, True)
    assert log_since().count("ERROR") == failures


def test_a_series_of_different_poison_requests_does_not_spend_the_restart_budget(
    faulty_server, log_since
):
    for i in range(8):
        assert faulty_server.post(COMPLETIONS, {"prompt": [i, marks.RAISE]}).status == 500
    assert faulty_server.complete("a", max_tokens=1)["token_ids"]


@pytest.mark.full
def test_a_client_that_gives_up_on_a_hang_and_retries_is_still_caught(faulty_server, log_since):
    body = {"prompt": [7, marks.HANG]}
    for deaths in (1, 2):
        wait_until(lambda: faulty_server.get("/ready").status == 200)
        connection, _ = faulty_server.open_stream(**body)
        time.sleep(0.5)
        connection.close()
        wait_until(lambda deaths=deaths: log_since().count("Serving again") == deaths)
    assert faulty_server.post(COMPLETIONS, body).status == 400


def test_a_bad_id_ends_one_request_and_a_slow_step_none(faulty_server, undisturbed, log_since):
    pid = faulty_server.worker.pid
    odd = [{"prompt": [marks.INVALID_TOKEN]}, varied_body(0) | {"prompt": [marks.SLOW]}]
    bad, slow, *others = stream_all(faulty_server, [*odd, *BODIES[:3]])
    assert ([error["code"] for error in bad[1]], slow[1], others) == ([500], [], undisturbed[:3])
    assert faulty_server.worker.pid == pid


@pytest.mark.full
def test_a_worker_frozen_while_idle_is_replaced(faulty_server, log_since):
    os.kill(faulty_server.worker.pid, signal.SIGSTOP)
    wait_until(lambda: "Serving again" in log_since())
    assert "Phase: waiting" in log_since()


def test_the_weights_are_read_only_and_shared_with_their_holder(faulty_server, log_since):
    def weights(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line for line in lines if " r--p 00000000 00:00 0" in line and "[" not in line}

    assert weights(faulty_server.worker.pid) & weights(faulty_server.worker.ppid())


def test_the_incident_file_describes_the_failure_and_holds_no_secret(faulty_server, log_since):
    pid = faulty_server.worker.pid
    with midstream(faulty_server, varied_body(1) | {"prompt": "private words"}) as (stream,):
        faulty_server.kill_worker()
    stream.result()
    path = Path(re.findall(r"Incident file: (\S+)", log_since())[-1])
    wait_until(path.exists)
    incident = json.loads(path.read_text())

    assert incident["format_version"] == 1
    failure = incident["failure"]
    assert (failure["role"], failure["pid"], failure["kind"]) == ("worker", pid, "killed")
    assert incident["requests"]["resumed"] == 1
    assert incident["plan"]["max_len"] == 2048
    for file in path.parent.glob("*.json"):
        with suppress(FileNotFoundError):  # The oldest may have just been rotated out.
            text = file.read_text()
            assert KEY not in text
            assert "private" not in text


def test_the_weight_holder_and_the_api_server_are_replaced_too(tiny):
    with Server(tiny(), env=slow_steps_env()) as server:
        body = varied_body(1)
        (expected,) = stream_all(server, [body])
        holder = server.child("weight holder")
        with midstream(server, body) as (stream,):
            holder.kill()
        wait_until(lambda: server.get("/ready").status == 503)
        assert server.get("/health").status == 200
        assert stream.result() == expected
        assert f"weight holder (rank 0, pid {holder.pid}) was killed" in server.log

        api_server = server.child("api")
        api_server.suspend()  # So that it dies while the supervisor waits for it.
        server.worker.kill()
        time.sleep(0.3)
        api_server.kill()
        wait_until(lambda: server.log.count("Serving again") == 2)
        assert stream_all(server, [body]) == [expected]
        assert server.log.count("ERROR") == 3
        assert f"The API server (pid {api_server.pid}) was killed" in server.log
        assert server.child("weight holder").children() == [server.worker]


def test_a_worker_that_cannot_restart_ends_the_streams_and_the_server(tiny, tmp_path):
    with Server(tiny(), env=fault_hooks_env(FAULT_FILE=str(tmp_path / "broken"))) as server:
        stream = Stream(server, varied_body(1, max_tokens=1900) | {"n": 50}).wait_started()
        (tmp_path / "broken").touch()

        (error,) = stream.result()[1]
        assert (error["code"], server.process.wait(20)) == (503, 1)
        assert "restarts in a row did not help" in server.log

"""A client sees a pause, and then the bytes that it would have had."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.faults import Stream, hooked, marks, run_all, varied
from tests.support.server import COMPLETIONS, Server, wait_until

BODIES = [varied(i) for i in range(16)]
KEY = "sk-kept-out-of-reports"


@pytest.fixture(scope="module")
def shaky(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("shaky"), dirs_exist_ok=True)
    flags = ["--stall-timeout", 2, "--sse-keep-alive-interval", 0.3, "--hf-token", KEY]
    with Server(folder, *flags, env=hooked()) as running:
        shutil.rmtree(folder)  # No recovery of a worker may need it.
        yield running


@pytest.fixture(scope="module")
def undisturbed(shaky):
    return run_all(shaky, BODIES)


@pytest.fixture
def log_since(shaky):
    wait_until(lambda: shaky.get("/ready").status == 200)
    start = len(shaky.log)
    return lambda: shaky.log[start:]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
@pytest.mark.parametrize("decoding", [False, True])
def test_a_signal_to_the_worker_changes_no_byte(shaky, undisturbed, log_since, number, decoding):
    pid, streams = shaky.worker.pid, [Stream(shaky, body) for body in BODIES]
    if decoding:
        streams[-1].started()

    os.kill(pid, number)
    late = Stream(shaky, BODIES[0])
    while late.is_alive():
        assert shaky.get("/health").status == 200
        time.sleep(0.05)

    assert [stream.result() for stream in [*streams, late]] == [*undisturbed, undisturbed[0]]
    assert log_since().count("ERROR") == 1
    cause = "made no progress" if number == signal.SIGSTOP else f"was killed by {number.name}"
    assert f"(rank 0, pid {pid}) {cause}" in log_since()
    assert int(re.search(r"(\d+) resumed", log_since())[1]) > 0
    assert ("replica/" in log_since()) == (number != signal.SIGKILL)  # Its own stack.
    assert late.heartbeats or number != signal.SIGSTOP
    wait_until(lambda: not psutil.pid_exists(pid))


def test_kill_after_kill_convicts_no_stream_that_advances(shaky, log_since):
    body = varied(1, max_tokens=1900)
    (expected,), stream = run_all(shaky, [body]), Stream(shaky, body)
    for _ in range(8):
        seen = len(stream.started().choices[0])
        wait_until(lambda seen=seen: len(stream.choices[0]) > seen or stream.done)
        shaky.kill_worker()
    assert stream.result() == expected


@pytest.mark.parametrize("mark", [marks.SEGFAULT, marks.RAISE, marks.HANG])
def test_one_poison_request_among_sixteen_fails_alone(shaky, undisturbed, log_since, mark):
    poison = {"prompt": [*BODIES[5]["prompt"], mark, 1], "max_tokens": 5}

    results = run_all(shaky, [*BODIES[:7], poison, *BODIES[7:15]])

    choices, (error,) = results.pop(7)
    assert (choices, error["code"]) == ({}, 500)
    assert "killed the model's worker" in error["message"]
    assert results == undisturbed[:15]
    failures = log_since().count("ERROR")
    assert 2 <= failures <= 5
    assert log_since().count("Traceback") == (mark == marks.RAISE)
    repeat = shaky.post(COMPLETIONS, poison)
    assert (repeat.status, "is refused" in repeat.text) == (400, True)
    assert log_since().count("ERROR") == failures


def test_new_poison_again_and_again_does_not_spend_the_budget(shaky, log_since):
    for i in range(8):
        assert shaky.post(COMPLETIONS, {"prompt": [i, marks.RAISE]}).status == 500
    assert shaky.complete("a", max_tokens=1)["token_ids"]


def test_a_client_that_gives_up_on_a_hang_and_retries_is_still_caught(shaky, log_since):
    body = {"prompt": [7, marks.HANG]}
    for deaths in (1, 2):
        wait_until(lambda: shaky.get("/ready").status == 200)
        connection, _ = shaky.open_stream(**body)
        time.sleep(0.5)
        connection.close()
        wait_until(lambda deaths=deaths: log_since().count("Serving again") == deaths)
    assert shaky.post(COMPLETIONS, body).status == 400


def test_a_bad_id_ends_one_request_and_a_slow_step_none(shaky, undisturbed, log_since):
    pid, odd = (
        shaky.worker.pid,
        [{"prompt": [marks.MINUS_ONE]}, varied(0) | {"prompt": [marks.SLOW]}],
    )
    bad, slow, *others = run_all(shaky, [*odd, *BODIES[:3]])
    assert ([error["code"] for error in bad[1]], slow[1], others) == ([500], [], undisturbed[:3])
    assert shaky.worker.pid == pid


def test_a_worker_frozen_while_idle_is_replaced(shaky, log_since):
    os.kill(shaky.worker.pid, signal.SIGSTOP)
    wait_until(lambda: "Serving again" in log_since())
    assert "Phase: waiting" in log_since()


def test_the_weights_are_read_only_and_shared_with_their_holder(shaky, log_since):
    def weights(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line for line in lines if " r--p 00000000 00:00 0" in line and "[" not in line}

    assert weights(shaky.worker.pid) & weights(shaky.worker.ppid())


def test_incident_files_are_few_and_hold_no_secret(shaky, log_since):
    for _ in range(22):
        Stream(shaky, {"prompt": "private words", "max_tokens": 1}).result()
        shaky.kill_worker()
    path = Path(re.findall(r"Incident file: (\S+)", log_since())[-1])
    wait_until(lambda: path.exists() and len(list(path.parent.iterdir())) == 20)
    files = sorted(path.parent.iterdir())

    assert files[-1] == path
    assert json.loads(path.read_text())["format_version"] == 1
    assert not any(KEY in file.read_text() or "private" in file.read_text() for file in files)


def test_the_holder_and_the_front_are_replaced_too(tiny):
    with Server(tiny()) as server:
        body = varied(1, max_tokens=1900)
        (expected,), stream = run_all(server, [body]), Stream(server, body).started()
        holder = server.child("replica")
        holder.kill()
        wait_until(lambda: server.get("/ready").status == 503)
        assert server.get("/health").status == 200
        assert stream.result() == expected
        assert f"weight holder (rank 0, pid {holder.pid}) was killed" in server.log

        front = server.child("api")
        front.suspend()  # So that it dies while the supervisor waits for it.
        server.worker.kill()
        time.sleep(0.3)
        front.kill()
        wait_until(lambda: server.log.count("Serving again") == 2)
        assert run_all(server, [body]) == [expected]
        assert server.log.count("ERROR") == 3
        assert server.child("replica").children() == [server.worker]


def test_a_worker_that_cannot_restart_ends_the_streams_and_the_server(tiny, tmp_path):
    with Server(tiny(), env=hooked(FAULT_FILE=str(tmp_path / "broken"))) as server:
        stream = Stream(server, varied(1, max_tokens=1900) | {"n": 50}).started()
        (tmp_path / "broken").touch()

        (error,) = stream.result()[1]
        assert (error["code"], server.process.wait(20)) == (503, 1)
        assert "restarts in a row did not help" in server.log

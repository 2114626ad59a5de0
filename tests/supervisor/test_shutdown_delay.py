"""On SIGTERM readiness fails first, and no connection is left without an answer."""

import json
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from stoker.args.resolve import resolve
from stoker.config import HttpConfig
from stoker.errors import UsageError
from stoker.supervisor.listener import listen
from stoker.supervisor.server import choose_shutdown_delay
from tests.support.server import COMPLETIONS, JSON, Server, wait_until

LONG_DELAY = "--shutdown-delay", 600, "--shutdown-timeout", 700


@pytest.mark.parametrize(
    ("host", "settings", "seconds"),
    [
        ("0.0.0.0", {}, 5),
        ("::", {"shutdown_timeout_seconds": 4}, 2),
        ("0.0.0.0", {"shutdown_delay_seconds": 0}, 0),
        ("127.0.0.1", {}, 0),
        ("::1", {"shutdown_delay_seconds": 7}, 7),
    ],
)
def test_the_default_delay_is_for_a_server_that_others_can_reach(host, settings, seconds):
    listener = SimpleNamespace(family=None, getsockname=lambda: (host, 8000))
    assert choose_shutdown_delay(HttpConfig(**settings), listener) == seconds


def test_the_delay_must_fit_in_the_timeout():
    with pytest.raises(UsageError, match="includes the delay"):
        resolve(["m", "--shutdown-delay", "25"], {})


def test_a_server_that_exits_leaves_the_socket_file_of_the_next(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    http = HttpConfig(uds="socket")
    first = listen(http)
    first.__enter__().close()
    with listen(http):
        first.__exit__(None, None, None)
        assert (tmp_path / "socket").exists()
    assert not (tmp_path / "socket").exists()


def test_requests_are_taken_while_readiness_fails_and_connections_are_not_kept(tiny):
    with Server(tiny(), *LONG_DELAY, env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"}) as server:
        body = {"prompt": "a", "max_tokens": 2, "seed": 1}
        with closing(server.connect()) as kept:
            kept.request("POST", COMPLETIONS, json.dumps(body), JSON)
            before = kept.getresponse()
            choices = json.load(before)["choices"]
            server.process.terminate()
            wait_until(lambda: server.get("/ready").status == 503)
            replies = [server.post(COMPLETIONS, body, connection=each) for each in (kept, None)]

        assert before.headers["connection"] is None
        for reply in replies:
            assert (reply.json["choices"], reply.headers["connection"]) == (choices, "close")
        assert (server.get("/health").status, server.get("/status").json["state"]) == (
            200,
            "stopping",
        )
        server.kill_worker()
        assert server.post(COMPLETIONS, body).json["choices"] == choices

        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.full
def test_ctrl_c_does_not_wait_for_the_delay(tiny):
    with Server(tiny(), *LONG_DELAY) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


@pytest.mark.full
def test_connections_in_the_backlog_at_exit_are_answered(tiny):
    with Server(tiny(), "--shutdown-timeout", 600) as server:
        (api_server := server.child("api")).suspend()
        connections = [server.connect() for _ in range(20)]
        for connection in connections:
            connection.request("GET", "/v1/models")
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log)
        api_server.resume()
        for connection in connections:
            with closing(connection):
                assert connection.getresponse().status in (200, 503)
        assert server.process.wait(60) == 0

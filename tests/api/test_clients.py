"""A client that disconnects aborts its request, and one that does not read is paused."""

import json
import socket
import time

import pytest

from tests.support.server import COMPLETIONS, JSON, Server, wait_until

# With one sequence at a time, this would occupy the server for minutes.
ENDLESS = {"prompt": "a", "n": 1000, "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def one_seq_server(tiny):
    with Server(tiny(), "--max-num-seqs", 1) as running:
        yield running


def is_idle(server):
    """Whether the worker uses next to no CPU time over a short interval."""
    worker = server.worker
    before = sum(worker.cpu_times()[:2])
    time.sleep(0.3)
    return sum(worker.cpu_times()[:2]) - before < 0.015


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_all_choices(one_seq_server, stream):
    running, queued = one_seq_server.connect(), one_seq_server.connect()
    for connection in (running, queued):
        connection.request("POST", COMPLETIONS, json.dumps(ENDLESS | {"stream": stream}), JSON)
        wait_until(lambda: not is_idle(one_seq_server))
    queued.close()
    running.close()

    wait_until(lambda: is_idle(one_seq_server), 10)
    assert one_seq_server.complete("a", max_tokens=1)["token_ids"]
    assert "Traceback" not in one_seq_server.log


@pytest.mark.full
def test_a_client_that_does_not_read_is_paused_and_loses_nothing(server):
    fields = {"n": 18, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "seed": 0}
    expected = server.ask(COMPLETIONS, {"prompt": "a"} | fields)["choices"]
    connection, response = server.open_stream("a", **fields)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    endless, _ = server.open_stream(**ENDLESS | {"max_tokens": 1000}, logprobs=20)

    wait_until(lambda: is_idle(server))
    assert server.complete("a", max_tokens=1)["token_ids"]

    endless.close()
    chunks = [
        json.loads(line[6:])["choices"][0] for line in response if line.startswith(b"data: {")
    ]
    for choice in expected:
        values = [
            c["logprobs"]["token_logprobs"][0] for c in chunks if c["index"] == choice["index"]
        ]
        assert values == choice["logprobs"]["token_logprobs"]


def test_bench_serve_measures_a_real_server(server, tiny, tmp_path):
    from stoker.cli.main import main

    flags = ["--base-url", server.url, "--tokenizer", tiny(), "--num-prompts", 6, "--input-len", 50]
    flags += [
        "--output-len",
        9,
        "--save-result",
        "--result-dir",
        tmp_path,
        "--result-filename",
        "r",
    ]
    assert main(["bench", "serve", *map(str, flags)]) == 0
    result = json.loads((tmp_path / "r").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (6, 0, 54)

"""Several API servers on one port behave as one."""

import json
from contextlib import closing

import pytest

from tests.support.faults import frozen
from tests.support.metrics import Scrape
from tests.support.server import COMPLETIONS, JSON, Server, wait_until

TOKENS = "vllm:generation_tokens_total"


@pytest.fixture(scope="module")
def two_api_servers(tiny):
    with Server(tiny(), "-asc", 2, "--max-num-queued-reqs", 2, "--seed", 1) as server:
        yield server


def served_by(server, index):
    """Freeze the other API server, so that the one at `index` takes every connection."""
    return frozen(server.children("api")[1 - index])


def test_with_a_seed_they_do_not_repeat_each_others_samples(two_api_servers):
    samples = []
    for index in (0, 1):
        with served_by(two_api_servers, index):
            samples += [two_api_servers.complete("a", ignore_eos=True)["text"] for _ in range(10)]
    assert len(set(samples)) == 20


def test_a_stored_response_is_found_and_deleted_at_either(two_api_servers):
    with served_by(two_api_servers, 0):
        made = two_api_servers.ask("/v1/responses", {"input": "hello", "max_output_tokens": 3})
    path = f"/v1/responses/{made['id']}"
    with served_by(two_api_servers, 1):
        assert two_api_servers.get(path).json == made
        assert two_api_servers.request("DELETE", path).status == 200
    with served_by(two_api_servers, 0):
        assert two_api_servers.get(path).status == 404


def test_they_share_one_queue_limit(two_api_servers):
    with served_by(two_api_servers, 1):
        # A scrape has it publish its gauges, which then stay as they are while it is frozen.
        Scrape(two_api_servers)
    with frozen(two_api_servers.worker):
        with served_by(two_api_servers, 0):
            connections = [two_api_servers.connect() for _ in range(2)]
            for connection in connections:
                body = json.dumps({"prompt": "a", "n": 2, "seed": 1})
                connection.request("POST", COMPLETIONS, body, JSON)
            wait_until(lambda: Scrape(two_api_servers)("vllm:num_requests_waiting") == 4)
        with served_by(two_api_servers, 1):
            refusal = two_api_servers.post(COMPLETIONS, {"prompt": "b"})
    assert "holds 2 requests" in refusal.text
    for connection in connections:
        with closing(connection):
            assert connection.getresponse().status == 200


def test_metrics_add_up_and_outlive_an_api_server(two_api_servers):
    for index in (0, 1):
        with served_by(two_api_servers, index):
            before = Scrape(two_api_servers)(TOKENS)
    for index, count in enumerate((3, 40)):
        with served_by(two_api_servers, index):
            two_api_servers.complete("a", max_tokens=count, ignore_eos=True)
            total = Scrape(two_api_servers)(TOKENS)
    assert total == before + 43

    worker = two_api_servers.worker
    with served_by(two_api_servers, 0):
        made = two_api_servers.ask("/v1/responses", {"input": "hello", "max_output_tokens": 1})
    with served_by(two_api_servers, 1):
        connection, stream = two_api_servers.open_stream("a", max_tokens=300, ignore_eos=True)
    with closing(connection), two_api_servers.recovering():
        two_api_servers.children("api")[0].kill()
        assert stream.read().endswith(b"[DONE]\n\n")
    assert two_api_servers.worker == worker
    two_api_servers.kill_worker()
    for index in (0, 1):
        with served_by(two_api_servers, index):
            assert two_api_servers.get(f"/v1/responses/{made['id']}").json == made
            wait_until(lambda: Scrape(two_api_servers)(TOKENS) >= total + 300)
            assert Scrape(two_api_servers)("stoker_worker_restarts_total") == 1

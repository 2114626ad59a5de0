"""Several fronts on one port behave as one."""

import json
from contextlib import closing, contextmanager

import pytest

from tests.support.metrics import Scrape
from tests.support.server import COMPLETIONS, JSON, Server, wait_until

TOKENS = "vllm:generation_tokens_total"


@pytest.fixture(scope="module")
def fronts(tiny):
    with Server(tiny(), "-asc", 2, "--max-num-queued-reqs", 2, "--seed", 1) as server:
        yield server


@contextmanager
def only(server, index):
    """The other is frozen, so this one takes every connection."""
    other = server.children("api")[1 - index]
    other.suspend()
    try:
        yield
    finally:
        other.resume()


def test_with_a_seed_they_do_not_repeat_each_other_s_samples(fronts):
    samples = []
    for index in (0, 1):
        with only(fronts, index):
            samples += [fronts.complete("a", ignore_eos=True)["text"] for _ in range(10)]
    assert len(set(samples)) == 20


def test_a_stored_response_is_found_and_deleted_at_either(fronts):
    with only(fronts, 0):
        made = fronts.ask("/v1/responses", {"input": "hello", "max_output_tokens": 3})
    path = f"/v1/responses/{made['id']}"
    with only(fronts, 1):
        assert fronts.get(path).json == made
        assert fronts.request("DELETE", path).status == 200
    with only(fronts, 0):
        assert fronts.get(path).status == 404


def test_they_share_one_queue_limit(fronts):
    fronts.worker.suspend()
    with only(fronts, 0):
        connections = [fronts.connect() for _ in range(2)]
        for connection in connections:
            body = json.dumps({"prompt": "a", "n": 2, "seed": 1})
            connection.request("POST", COMPLETIONS, body, JSON)
        wait_until(lambda: Scrape(fronts)("vllm:num_requests_waiting") == 4)
    with only(fronts, 1):
        refusal = fronts.post(COMPLETIONS, {"prompt": "b"})
    fronts.worker.resume()
    assert "holds 2 requests" in refusal.text
    for connection in connections:
        with closing(connection):
            assert connection.getresponse().status == 200


def test_metrics_add_up_and_outlive_a_front(fronts):
    for index in (0, 1):
        with only(fronts, index):
            before = Scrape(fronts)(TOKENS)
    for index, count in enumerate((3, 40)):
        with only(fronts, index):
            fronts.complete("a", max_tokens=count, ignore_eos=True)
            total = Scrape(fronts)(TOKENS)
    assert total == before + 43

    worker = fronts.worker
    with only(fronts, 0):
        made = fronts.ask("/v1/responses", {"input": "hello", "max_output_tokens": 1})
    with only(fronts, 1):
        connection, stream = fronts.open_stream("a", max_tokens=300, ignore_eos=True)
    with closing(connection), fronts.recovering():
        fronts.children("api")[0].kill()
        assert stream.read().endswith(b"[DONE]\n\n")
    assert fronts.worker == worker
    fronts.kill_worker()
    for index in (0, 1):
        with only(fronts, index):
            assert fronts.get(f"/v1/responses/{made['id']}").json == made
            wait_until(lambda: Scrape(fronts)(TOKENS) >= total + 300)
            assert Scrape(fronts)("stoker_worker_restarts_total") == 1

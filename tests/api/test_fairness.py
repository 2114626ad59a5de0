"""A request with many choices counts as one request, in the queue and in the scheduler."""

import pytest

from tests.support.faults import HARMLESS_TOKEN_IDS, Stream, fault_hooks_env, marks
from tests.support.metrics import Scrape
from tests.support.server import COMPLETIONS, Server, wait_until

ENDLESS = {"max_tokens": 900, "ignore_eos": True, "allowed_token_ids": HARMLESS_TOKEN_IDS}


@pytest.fixture(scope="module")
def limited_server(tiny):
    flags = ["--max-num-batched-tokens", 160, "--max-num-queued-tokens", 500]
    with Server(tiny(), *flags, env=fault_hooks_env()) as running:
        yield running


@pytest.fixture
def before(limited_server):
    """The metrics once the server is idle."""
    wait_until(lambda: limited_server.get("/load").json == {"server_load": 0})
    return Scrape(limited_server)


@pytest.mark.full
@pytest.mark.parametrize(
    "large",
    [
        {"prompt": [1], "n": 1024},
        {"prompt": [[i] * 20 for i in range(256)], "n": 4},
    ],
)
def test_others_are_served_while_two_requests_of_1024_choices_run(limited_server, before, large):
    alone = limited_server.complete([5, 6], max_tokens=2, seed=1, logprobs=1)
    streams = [limited_server.open_stream(**large | ENDLESS) for _ in range(2)]
    wait_until(lambda: Scrape(limited_server).since(before)("vllm:generation_tokens_total") > 256)

    assert limited_server.complete([5, 6], max_tokens=2, seed=1, logprobs=1) == alone
    assert (
        len(limited_server.ask(COMPLETIONS, {"prompt": [5], "n": 3, "max_tokens": 2})["choices"])
        == 3
    )

    finished = Scrape(limited_server).since(before)("vllm:request_success_total")
    for connection, _ in streams:
        connection.close()
    assert finished == 5


def test_at_the_queue_limit_for_choices_only_the_largest_requests_are_refused(
    limited_server, before
):
    limited_server.worker.suspend()
    try:
        streams = [limited_server.open_stream([1], n=1024, **ENDLESS) for _ in range(15)]
        refusal = limited_server.post(COMPLETIONS, {"prompt": [1], "n": 1024})
        streams += [limited_server.open_stream([1], n=n, **ENDLESS) for n in (1, 100)]
    finally:
        limited_server.worker.resume()
    statuses = {response.status for _, response in streams}
    for connection, _ in streams:
        connection.close()

    assert statuses == {200}
    assert refusal.status == 503
    assert "smaller n" in refusal.text


def test_a_stuck_request_gets_an_error_and_a_log_line(limited_server, before):
    stuck = Stream(limited_server, {"prompt": [1, 2, marks.STUCK, 3], "n": 128})
    assert (
        limited_server.complete([5, 6], max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
    )

    choices, (error,) = stuck.result()

    assert (choices, error["code"]) == ({}, 500)
    assert "made no progress" in error["message"]
    wait_until(lambda: "A request made no progress at token 2 of 4" in limited_server.log)
    assert Scrape(limited_server).since(before)("stoker_worker_restarts_total") == 0

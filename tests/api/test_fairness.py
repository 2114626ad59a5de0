"""A request with many choices is one request: in the queue, and among those that run."""

import pytest

from tests.support.faults import UNMARKED, Stream, hooked, marks
from tests.support.metrics import Scrape
from tests.support.server import COMPLETIONS, Server, wait_until

ENDLESS = {"max_tokens": 900, "ignore_eos": True, "allowed_token_ids": UNMARKED}


@pytest.fixture(scope="module")
def shared(tiny):
    flags = ["--max-num-batched-tokens", 160, "--max-num-queued-tokens", 500]
    with Server(tiny(), *flags, env=hooked()) as running:
        yield running


@pytest.fixture
def before(shared):
    wait_until(lambda: shared.get("/load").json == {"server_load": 0})
    return Scrape(shared)


@pytest.mark.parametrize(
    "large", [{"prompt": [1], "n": 1024}, {"prompt": [[i] * 20 for i in range(256)], "n": 4}]
)
def test_others_are_served_while_two_requests_of_1024_choices_run(shared, before, large):
    alone = shared.complete([5, 6], max_tokens=2, seed=1, logprobs=1)
    held = [shared.open_stream(**large | ENDLESS) for _ in range(2)]
    wait_until(lambda: Scrape(shared).since(before)("vllm:generation_tokens_total") > 256)

    assert shared.complete([5, 6], max_tokens=2, seed=1, logprobs=1) == alone
    assert len(shared.ask(COMPLETIONS, {"prompt": [5], "n": 3, "max_tokens": 2})["choices"]) == 3

    finished = Scrape(shared).since(before)("vllm:request_success_total")
    for connection, _ in held:
        connection.close()
    assert finished == 5


def test_past_the_room_for_choices_only_the_largest_requests_are_refused(shared, before):
    shared.worker.suspend()
    try:
        held = [shared.open_stream([1], n=1024, **ENDLESS) for _ in range(15)]
        refusal = shared.post(COMPLETIONS, {"prompt": [1], "n": 1024})
        held += [shared.open_stream([1], n=n, **ENDLESS) for n in (1, 100)]
    finally:
        shared.worker.resume()
    statuses = {response.status for _, response in held}
    for connection, _ in held:
        connection.close()

    assert statuses == {200}
    assert (refusal.status, "smaller n" in refusal.text) == (503, True)


def test_a_stuck_request_gets_an_error_and_a_log_line(shared, before):
    stuck = Stream(shared, {"prompt": [1, 2, marks.STUCK, 3], "n": 128})
    assert shared.complete([5, 6], max_tokens=2, ignore_eos=True)["finish_reason"] == "length"

    choices, (error,) = stuck.result()

    assert (choices, error["code"]) == ({}, 500)
    assert "made no progress" in error["message"]
    wait_until(lambda: "A request made no progress at token 2 of 4" in shared.log)
    assert Scrape(shared).since(before)("stoker_worker_restarts_total") == 0

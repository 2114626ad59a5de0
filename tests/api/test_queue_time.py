"""`--max-queue-time` refuses a request that has not begun to run, and cuts off no other."""

import pytest

from tests.support.faults import fault_hooks_env, frozen, midstream, varied_body
from tests.support.hooks.sitecustomize import SLOW, SLOW_SECONDS
from tests.support.metrics import Scrape
from tests.support.server import CHAT, COMPLETIONS, Server, in_parallel, wait_until
from tests.support.tiny_pooling import tiny_pooling_model

LIMIT_SECONDS = SLOW_SECONDS - 1
REJECTIONS = "vllm:admission_rejections_total"
MESSAGES = [{"role": "user", "content": "a"}]
BODIES = {
    COMPLETIONS: {"prompt": "a", "n": 2},
    CHAT: {"messages": MESSAGES},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"model": "m", "messages": MESSAGES, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--max-queue-time", LIMIT_SECONDS, "--max-num-seqs", 1
    with Server(tiny(), *flags, env=fault_hooks_env()) as running:
        yield running


def test_those_that_wait_get_503_and_one_that_has_begun_goes_on(server):
    requests = [
        (path, body | {"stream": stream})
        for path, body in BODIES.items()
        for stream in (False, True)
    ]
    before = Scrape(server)
    # The second choice waits for the first, and the worker is lost after the limit has passed.
    with midstream(server, varied_body(2, max_tokens=600)) as (stream,):
        replies = in_parallel(lambda request: server.post(*request), requests)
        server.kill_worker()
    choices, errors = stream.result()

    for reply in replies:
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        assert f"limit of {LIMIT_SECONDS} s" in reply.json["error"]["message"]
    assert ([len(chunks) for chunks in choices.values()], errors) == ([600, 600], [])
    assert Scrape(server).since(before)(REJECTIONS, reason="max_queue_time") == len(requests)


@pytest.mark.full
def test_a_first_step_may_take_longer_than_the_limit(server):
    assert server.complete([SLOW], max_tokens=1)["token_ids"]


@pytest.mark.full
def test_a_request_does_not_wait_longer_for_a_worker_that_hangs(server):
    with frozen(server.worker):
        queued = server.ask("/v1/responses", {"input": "a", "background": True})
        assert server.post(COMPLETIONS, {"prompt": "a", "stream": True}).status == 503
        wait_until(lambda: server.get(f"/v1/responses/{queued['id']}").json["status"] == "failed")


@pytest.mark.full
def test_an_encoder_has_the_limit_too(tmp_path):
    model = tiny_pooling_model(tmp_path, "bert_embed")
    with Server(model, "--max-queue-time", LIMIT_SECONDS) as server:
        with frozen(server.worker):
            assert server.post("/v1/embeddings", {"input": ["a", "b"]}).status == 503
        assert server.ask("/v1/embeddings", {"input": "a"})["data"]

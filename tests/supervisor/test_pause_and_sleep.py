"""Pauses and sleep on real servers: what becomes of requests, of memory and of the probes."""

import signal

import pytest

from tests.support import training
from tests.support.faults import Stream, frozen, midstream
from tests.support.metrics import Scrape
from tests.support.server import CHAT, COMPLETIONS, wait_until
from tests.support.tiny import write_checkpoint
from tests.support.training import (
    BODY,
    LONG_BODY,
    answer,
    cached_tokens,
    call,
    error_of,
    in_background,
    serve,
    update,
    wait_for_waiting,
)

MESSAGES = [{"role": "user", "content": "the fire"}]


@pytest.fixture(scope="module")
def running_server(tiny):
    with serve(tiny()) as server:
        yield server


@pytest.fixture
def server(running_server):
    yield running_server
    call(running_server, "/wake_up")


@pytest.fixture(scope="module")
def expected(running_server):
    return Stream(running_server, LONG_BODY).result()


def probes(server):
    return server.get("/health").status, server.get("/ready").status


def sleep_state(server):
    scrape = Scrape(server)
    states = ("awake", "weights_offloaded", "discard_all")
    (state,) = [each for each in states if scrape("vllm:engine_sleep_state", sleep_state=each)]
    return state


def test_an_abort_ends_requests_with_what_they_have_and_new_ones_wait(server, expected):
    with midstream(server, LONG_BODY) as (stream,):
        call(server, "/pause?mode=abort")
    choices, errors = stream.result()
    assert not errors
    for index, chunks in choices.items():
        assert chunks[-1]["finish_reason"] == "abort"
        assert chunks[:-1] == expected[0][index][: len(chunks) - 1]
    held = Stream(server, LONG_BODY)
    wait_for_waiting(server, 2)
    assert (probes(server), server.get("/ready").text) == ((200, 503), "The server is paused.")
    assert not held.choices
    call(server, "/resume")
    assert held.result() == expected
    assert probes(server) == (200, 200)


def test_each_protocol_says_that_a_request_was_aborted_before_it_ran(server):
    call(server, "/pause")
    chat = {"messages": MESSAGES, "max_tokens": 5}
    for path, body, key, value in [
        (COMPLETIONS, BODY | {"echo": True, "prompt_logprobs": 1}, "finish_reason", "abort"),
        (CHAT, chat, "finish_reason", "abort"),
        ("/v1/messages", chat, "stop_reason", "pause_turn"),
        ("/v1/responses", {"input": "the fire"}, "status", "cancelled"),
    ]:
        with in_background(server.ask, path, body) as done:
            wait_for_waiting(server, 1)
            call(server, "/abort_requests")
            reply = done.result()
        assert reply.get("choices", [reply])[0][key] == value


def test_a_pause_can_wait_for_the_running_requests(server, expected):
    with (
        midstream(server, LONG_BODY) as (stream,),
        in_background(call, server, "/pause?mode=wait") as paused,
    ):
        wait_until(lambda: server.get("/is_paused").json["is_paused"])
        assert not paused.done()
    paused.result()
    assert stream.result() == expected


@pytest.mark.parametrize("path", ["/pause?mode=keep", "/sleep?level=1&mode=keep"])
def test_kept_requests_go_on_with_the_same_bits(server, expected, path):
    with midstream(server, LONG_BODY) as (stream,):
        call(server, path)
    wait_for_waiting(server, 2)
    assert not stream.done
    call(server, "/wake_up")
    assert stream.result() == expected


def test_a_sleep_ends_only_when_every_tag_is_woken(server):
    before = answer(server)
    worker = server.worker
    call(server, "/sleep")
    assert not worker.is_running()
    assert (probes(server), sleep_state(server)) == ((200, 503), "weights_offloaded")
    assert call(server, "/wake_up?tags=weights")["status"] == "sleeping"
    call(server, "/resume")
    assert probes(server) == (200, 503)
    assert call(server, "/wake_up?tags=kv_cache")["status"] == "awake"
    assert (probes(server), sleep_state(server)) == ((200, 200), "awake")
    assert cached_tokens(server) == 0
    assert answer(server) == before
    assert "ERROR" not in server.log


@pytest.mark.full
def test_a_sleep_gives_back_the_memory_that_it_says(tmp_path):
    model = write_checkpoint(tmp_path, "llama", hidden_size=1024, intermediate_size=8192)
    weight_bytes = sum(shard.stat().st_size for shard in model.glob("*.safetensors"))
    with serve(model) as server:
        for level, least in (1, 1 << 20), (2, weight_bytes):
            update(server, model)
            answer(server)
            before = training.memory_of(training.descendants(server))
            freed = call(server, f"/sleep?level={level}")["freed_bytes"]
            measured = before - training.memory_of(training.descendants(server))
            # Other tests' processes change the shares of the libraries' pages.
            assert least < freed == pytest.approx(measured, abs=48 << 20)
            call(server, "/wake_up")
        assert server.log.count("gave back") == 2


@pytest.mark.full
def test_all_api_servers_reset_and_sleep_together_and_a_new_one_knows(tiny):
    with serve(tiny(), "--api-server-count", 2) as server:
        first, second = server.children("api")
        before = answer(server)
        for other in first, second:
            call(server, "/reset_prefix_cache")
            with frozen(other):
                assert cached_tokens(server) == 0
        assert cached_tokens(server) == 64

        call(server, "/sleep")
        first.kill()
        wait_until(lambda: "Recovered after" in server.log)
        with frozen(second):
            assert (probes(server), server.get("/ready").text) == (
                (200, 503),
                "The server is asleep.",
            )
        call(server, "/wake_up")
        with frozen(second):
            assert answer(server) == before


@pytest.mark.full
def test_a_held_request_obeys_the_limit_on_waiting(tiny):
    with serve(tiny(), "--max-queue-time", 0.2) as server:
        call(server, "/pause")
        assert "did not begin to run" in error_of(server.post(COMPLETIONS, BODY), 503)


@pytest.mark.full
def test_held_requests_do_not_delay_a_shutdown(tiny):
    with serve(tiny(), "--shutdown-timeout", 600) as server:
        call(server, "/sleep")
        held = Stream(server, BODY)
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in held.result()[1][0]["message"]
        assert server.process.wait(120) == 0

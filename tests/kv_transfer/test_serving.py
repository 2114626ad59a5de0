"""Prefill and decode on separate servers: the blocks arrive, and no fault changes a bit."""

import json
import re
import shutil

import pytest

from tests.support.images import noise, part, question, text
from tests.support.kv_transfer import (
    PREFILL_PARAMS,
    cached_tokens,
    frozen,
    new_body,
    prefill,
    pulls,
    running,
    start,
    wait_for_transfer,
)
from tests.support.metrics import Scrape
from tests.support.server import CHAT, COMPLETIONS, JSON, in_parallel, wait_until


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    """A prefill and a decode server with no API key, which share the user's secret."""
    env = {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}
    producer = start(tiny(), "kv_producer", "--kv-offloading-size", 0.0005, env=env)
    with running(producer, start(tiny(), "kv_consumer", env=env)) as both:
        yield both


def test_the_decode_server_loads_the_prompt_and_gives_the_bits_of_one_server(servers, server):
    producer, consumer = servers
    wait_for_transfer(producer, consumer, server)
    assert Scrape(consumer)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
    wait_until(lambda: pulls(consumer, "complete"))
    wait_until(lambda: Scrape(producer)("stoker_kv_transfer_bytes_total", direction="sent"))
    assert Scrape(producer)("stoker_kv_transfer_tickets_total", outcome="issued")
    assert all("Both ends must be Stoker" in each.log for each in servers)


def test_only_the_prefill_server_listens_and_only_on_loopback(servers):
    def addresses(server):
        connections = wait_until(lambda: server.child("store")).net_connections()
        return [each.laddr for each in connections if each.status == "LISTEN"]

    producer, consumer = servers
    params = prefill(producer, new_body())["kv_transfer_params"]
    assert wait_until(lambda: addresses(producer)) == [("127.0.0.1", params["remote_port"])]
    assert addresses(consumer) == []


def test_blocks_in_the_prefix_cache_of_the_prefill_server_are_sent_too(servers, server):
    producer, consumer = servers

    def cached_body():
        body = new_body()
        producer.ask(COMPLETIONS, body)  # With no transfer, so that nothing is saved.
        return body

    wait_for_transfer(producer, consumer, server, make_body=cached_body)


def test_a_prompt_may_be_larger_than_the_prefill_servers_host_memory(servers, server):
    wait_for_transfer(*servers, server, tokens=992, make_body=lambda: new_body(1000))


def test_streams_choices_and_several_prompts_are_unchanged(servers, server):
    producer, consumer = servers
    prompts = [new_body(length)["prompt"] for length in (5, 16, 17, 70)]
    extras = [{"n": 3}, {"prompt": prompts}, {"echo": True}, {"cache_salt": "pepper"}]
    for body in [new_body() | extra for extra in extras]:
        reply = consumer.ask(COMPLETIONS, prefill(producer, body))
        assert reply["choices"] == server.ask(COMPLETIONS, body)["choices"]
    body = new_body() | {"stream": True}
    events = consumer.ask(COMPLETIONS, prefill(producer, body))
    expected = server.ask(COMPLETIONS, body)
    assert [each["choices"] for each in events] == [each["choices"] for each in expected]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_every_chat_protocol_carries_a_ticket(servers, path):
    producer, consumer = servers
    messages = [{"role": "user", "content": f"{path} one fire " * 10}]
    body = {"model": "m", "max_tokens": 4, "messages": messages}
    if path == "/v1/responses":
        body = {"model": "m", "max_output_tokens": 4, "input": messages}
    before = Scrape(consumer)
    consumer.ask(path, prefill(producer, body, path))
    since = Scrape(consumer).since(before)
    assert since("stoker_kv_transfer_tickets_total", outcome="accepted") == 1


def test_a_request_that_a_server_cannot_play_its_part_in_says_why(servers, server):
    producer, consumer = servers
    first = new_body() | {"kv_transfer_params": PREFILL_PARAMS}
    second = prefill(producer, new_body())
    of_vllm = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 5600}
    for target, body, words in [
        (server, first, "NixlConnector"),
        (consumer, first, "its kv_role is kv_consumer"),
        (producer, second, "its kv_role is kv_producer"),
        (consumer, second | {"kv_transfer_params": of_vllm}, "Both ends must be Stoker"),
        (consumer, second | {"kv_transfer_params": "yes"}, "Invalid kv_transfer_params"),
    ]:
        response = target.post(COMPLETIONS, body)
        assert (response.status, response.json["error"]["param"]) == (400, "kv_transfer_params")
        assert words in response.text


def test_a_frozen_prefill_server_costs_a_recompute(servers, server):
    producer, consumer = servers
    body = new_body()
    second = prefill(producer, body)
    with frozen(producer):
        reply = consumer.ask(COMPLETIONS, second)
    assert reply["choices"] == server.ask(COMPLETIONS, body)["choices"]
    assert cached_tokens(reply) == 0
    wait_for_transfer(producer, consumer, server)


def test_a_ticket_outlives_the_store_process_of_its_prefill_server(servers, server):
    producer, consumer = servers
    bodies = [new_body() for _ in range(20)]
    seconds = [prefill(producer, body) for body in bodies]
    producer.child("store").kill()
    wait_until(lambda: producer.log.count("The KV store keeps") == 2)
    wait_for_transfer(producer, consumer, server)
    replies = [consumer.ask(COMPLETIONS, second) for second in seconds]
    assert 96 in map(cached_tokens, replies)
    for body, reply in zip(bodies, replies, strict=True):
        assert reply["choices"] == server.ask(COMPLETIONS, body)["choices"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "flags", "tokens"),
    [("qwen3_next", "-tp 2", 80), ("glm_moe_dsa", "-dp 2 -asc 2", 96)],
)
def test_states_shards_and_replicas_blocks_are_transferred(tiny, family, flags, tokens):
    launched = [start(tiny(family), "kv_both", *flags.split()) for _ in range(2)]
    with running(*launched) as (producer, consumer):
        # The prefill server also stands in for a single one, which it is to a plain request.
        wait_for_transfer(producer, consumer, producer, tokens)
        bodies = [new_body(length) for length in range(30, 330, 23)]
        replies = in_parallel(lambda b: consumer.ask(COMPLETIONS, prefill(producer, b)), bodies)
        for body, reply in zip(bodies, replies, strict=True):
            assert reply["choices"] == producer.ask(COMPLETIONS, body)["choices"]


@pytest.mark.full
def test_sliding_windows_and_images_are_transferred(tiny):
    launched = [start(tiny("gemma3"), "kv_both", "--no-enable-prefix-caching") for _ in range(2)]
    with running(*launched) as (producer, consumer):
        wait_for_transfer(producer, consumer, producer, 288, lambda: new_body(300))
        seeds = iter(range(10_000))

        def transfers():
            body = question(part(noise(56, 56, next(seeds))), text("one fire " * 40))
            reply = consumer.ask(CHAT, prefill(producer, body, CHAT))
            assert reply["choices"] == producer.ask(CHAT, body)["choices"]
            return cached_tokens(reply) >= reply["usage"]["prompt_tokens"] - 16

        wait_until(transfers)


@pytest.mark.full
def test_servers_with_another_secret_or_model_say_so(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-3}))
    launched = [start(tiny(), "kv_both"), start(tiny(), "kv_both", env={}), start(model, "kv_both")]
    with running(*launched) as (producer, *consumers):
        second = prefill(producer, new_body())
        patterns = ["another secret.*STOKER_KV_TRANSFER_SECRET", "differ in the model.*Start both"]
        for consumer, pattern in zip(consumers, patterns, strict=True):
            response = consumer.post(COMPLETIONS, second)
            assert response.status == 400
            assert re.search(pattern, response.text)
            assert re.search(f"ERROR.*{pattern}", consumer.log)


@pytest.mark.full
def test_no_request_fails_while_api_keys_are_rotated(tiny, tmp_path):
    files = [tmp_path / "prefill-keys", tmp_path / "decode-keys"]
    for file in files:
        file.write_text("old\n")

    def as_tenant(key):
        return {"headers": JSON | {"Authorization": f"Bearer {key}"}}

    def set_keys(index, keys):
        files[index].write_text("\n".join(keys) + "\n")
        for key in ("old", "new"):
            status = 200 if key in keys else 401
            wait_until(
                lambda key=key, status=status: (
                    launched[index].get("/v1/models", **as_tenant(key)).status == status
                )
            )

    def count_loaded(key):
        second = prefill(launched[0], new_body(), **as_tenant(key))
        response = launched[1].post(COMPLETIONS, second, **as_tenant(key))
        assert response.status == 200, response.text
        return cached_tokens(response.json)

    launched = [start(tiny(), "kv_both", "--api-key-file", file, env={}) for file in files]
    with running(*launched):
        wait_until(lambda: count_loaded("old") == 96)
        set_keys(0, ["old", "new"])
        assert count_loaded("old") == 0
        assert "other API keys than this one" in launched[1].log
        set_keys(1, ["old", "new"])
        wait_until(lambda: count_loaded("old") == count_loaded("new") == 96)
        set_keys(1, ["new"])
        assert count_loaded("new") == 0
        set_keys(0, ["new"])
        wait_until(lambda: count_loaded("new") == 96)

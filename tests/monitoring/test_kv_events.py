"""KV cache events of real servers, as a subscriber over ZeroMQ receives them."""

import itertools
import random
import signal
import socket
import subprocess

import msgspec
import pytest
import zmq

from tests.support.faults import midstream, slow_steps_env
from tests.support.kv_events import CacheView, Subscriber, events_flags, find_endpoints, replay
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, STOKER, Server, fail_to_start, wait_until

NUM_BLOCKS = 40
BUFFER_STEPS = 8
FLAGS = ("--max-model-len", 512, "--num-gpu-blocks-override", NUM_BLOCKS)
PREFIXES = [random_ids(16 * (3 + seed), seed) for seed in range(8)]  # More than fit together.

_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def publishing(tiny):
    flags = (*events_flags(topic="kv@m", buffer_steps=BUFFER_STEPS), *FLAGS)
    with Server(tiny(), *flags, "--enable-prompt-tokens-details", env=slow_steps_env()) as server:
        yield server


@pytest.fixture
def subscriber(publishing):
    with Subscriber(*find_endpoints(publishing)) as joined:
        yield joined.wait_joined()


def compute(server, subscriber, prefix=()):
    """Compute a prefix and a new block, wait for that block's event, and return the cache hit."""
    prompt = [*prefix, *random_ids(17, next(_seeds))]
    reply = server.ask(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})
    subscriber.follow_until(lambda: subscriber.count_cached(prompt) == len(prompt) - 1)
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def assert_predicts_hits(server, subscriber, count=25):
    """The subscriber must know exactly how much of each prompt the server has cached."""
    compute(server, subscriber)  # Once its event has come, so have all earlier ones.
    for prefix in random.Random(count).choices(PREFIXES, k=count):
        expected = subscriber.count_cached(prefix)
        assert compute(server, subscriber, prefix) == expected
        assert len(subscriber.blocks) <= NUM_BLOCKS


def view_of(batches):
    view = CacheView()
    for batch in batches:
        view.apply(*batch)
    return view


def test_the_wire_format(publishing, subscriber):
    prompt = random_ids(40, 99)
    publishing.complete(prompt, max_tokens=1)
    subscriber.follow_until(lambda: subscriber.count_cached(prompt) == 32)
    timestamp, (stored, *_), data_parallel_rank = subscriber.batches[subscriber.last_number]
    assert (type(timestamp), data_parallel_rank, subscriber.topics) == (float, 0, {b"kv@m"})
    assert [0 <= each < 2**64 for each in stored.pop("block_hashes")] == [True, True]
    assert stored == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": prompt[:32],
        "block_size": 16,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "kv_cache_spec_sliding_window": None,
    }


def test_a_subscriber_follows_evictions(publishing, subscriber):
    assert_predicts_hits(publishing, subscriber, 60)
    assert any(event["type"] == "BlockRemoved" for event in subscriber.events_since(-1))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSEGV])
def test_a_subscriber_follows_a_recovery(publishing, subscriber, fault):
    assert_predicts_hits(publishing, subscriber, 5)
    before = subscriber.last_number
    body = {"prompt": PREFIXES[0], "max_tokens": 300, "ignore_eos": True}
    with midstream(publishing, body) as (stream,), publishing.recovering():
        publishing.worker.send_signal(fault)
    stream.result()
    assert_predicts_hits(publishing, subscriber)
    assert {"type": "AllBlocksCleared"} not in subscriber.events_since(before)


def test_blocks_that_a_new_worker_adopts_are_not_announced_again(publishing, subscriber):
    compute(publishing, subscriber, PREFIXES[1])
    before = subscriber.last_number
    publishing.kill_worker()
    assert compute(publishing, subscriber, PREFIXES[1]) == len(PREFIXES[1])
    stored = [each for each in subscriber.events_since(before) if each["type"] == "BlockStored"]
    assert [len(each["block_hashes"]) for each in stored] == [1]


def test_a_late_subscriber_is_told_the_whole_cache(publishing, subscriber):
    assert_predicts_hits(publishing, subscriber, 10)
    expected = dict(subscriber.blocks)
    with Subscriber(find_endpoints(publishing)[0]) as late:
        assert late.wait_joined().blocks == expected


def test_replay_gives_the_missed_batches_or_else_the_whole_cache(publishing, subscriber):
    assert_predicts_hits(publishing, subscriber, BUFFER_STEPS + 2)
    endpoint, last = find_endpoints(publishing)[1], subscriber.last_number
    with zmq.Context.instance().socket(zmq.DEALER) as confused:
        confused.connect(endpoint)
        confused.send_multipart([b"", b"not a number"])
    oldest = last + 1 - BUFFER_STEPS
    replayed = {number: msgspec.msgpack.decode(data) for number, data in replay(endpoint, oldest)}
    assert replayed == {number: subscriber.batches[number] for number in range(oldest, last + 1)}
    assert replay(endpoint, last + 1) == replay(endpoint, 2**64 - 1) == []
    whole = view_of(replay(endpoint, oldest - 1))
    assert (list(whole.batches), whole.blocks) == ([last], subscriber.blocks)


@pytest.mark.full
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_new_publisher_counts_on_at_the_same_address(tiny, tmp_path, fault):
    events = events_flags(endpoint=f"ipc://{tmp_path}/events", replay_endpoint=None)
    flags = (*events, *FLAGS, "--enable-prompt-tokens-details", "--stall-timeout", 5)
    with Server(tiny(), *flags) as server, Subscriber(*find_endpoints(server)) as subscriber:
        assert_predicts_hits(server, subscriber.wait_joined(), 10)
        server.child("event publisher").send_signal(fault)
        for prefix in PREFIXES:
            server.complete(prefix, max_tokens=20)
        assert_predicts_hits(server, subscriber)
        assert server.log.count("The publisher of KV cache events") == 1


@pytest.mark.full
def test_it_connects_to_a_subscriber_that_binds(tiny):
    with Subscriber("tcp://127.0.0.1:*", binds=True) as subscriber:
        flags = events_flags(endpoint=subscriber.endpoint, replay_endpoint=None)
        with Server(tiny(), *flags, env={"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}) as server:
            compute(server, subscriber.wait_joined())
    assert [len(block_hash) for _, block_hash in subscriber.blocks] == [32]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "kind", "window"),
    [("gemma3_text", "sliding_window", 24), ("qwen3_next", "mamba", None)],
)
def test_each_kv_cache_group_has_its_own_events(tiny, family, kind, window):
    with (
        Server(tiny(family), *events_flags(), *FLAGS) as server,
        Subscriber(*find_endpoints(server)) as subscriber,
    ):
        subscriber.wait_joined()
        for prefix in PREFIXES:
            server.complete(prefix, max_tokens=40, ignore_eos=True)
        server.kill_worker()
        compute(server, subscriber, PREFIXES[0])
    kinds = {
        (each["group_idx"], each["kv_cache_spec_kind"], each["kv_cache_spec_sliding_window"])
        for each in subscriber.events_since(-1)
        if each["type"] == "BlockStored"
    }
    assert kinds == {(0, "full_attention", None), (1, kind, window)}


@pytest.mark.full
def test_each_replica_has_its_own_stream(tiny):
    with (
        Server(tiny(), *events_flags(), *FLAGS, "-dp", 2) as server,
        Subscriber(*find_endpoints(server, 0)) as first,
        Subscriber(*find_endpoints(server, 1)) as second,
    ):
        subscribers = first.wait_joined(), second.wait_joined()
        server.ask(COMPLETIONS, {"prompt": PREFIXES[:4], "max_tokens": 1})

        def are_all_announced():
            for each in subscribers:
                each.follow_until(lambda: True)
            counts = [first.count_cached(each) + second.count_cached(each) for each in PREFIXES[:4]]
            return counts == list(map(len, PREFIXES[:4]))

        wait_until(are_all_announced)
    for rank, each in enumerate(subscribers):
        assert each.blocks
        assert {batch[2] for batch in each.batches.values()} == {rank}


def test_a_port_in_use_fails_at_start_up(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        status, log = fail_to_start(tiny(), *events_flags(replay_endpoint=address))
    assert status == 1
    assert f"{address} is already in use" in log
    assert "choose another address in --kv-events-config" in log


@pytest.mark.full
def test_check_refuses_a_path_that_holds_a_file(tiny, tmp_path):
    (tmp_path / "file").write_text("kept")
    flags = events_flags(endpoint=f"ipc://{tmp_path}/file")
    command = [*STOKER, "check", tiny(), "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "file").read_text()) == (1, "kept")
    assert "already in use" in result.stderr

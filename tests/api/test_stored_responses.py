"""The store of responses: isolation between keys, expiry, shared prefixes and limits on reads."""

import json
import os
import random
import time
from contextlib import contextmanager

import pytest

from stoker import system
from stoker.api.responses import partition as partition_module
from stoker.api.responses import store as store_module
from stoker.api.responses.protocol import ResponsesInput
from stoker.api.responses.request import parse_input, translate_request
from stoker.api.responses.store import Record, ResponseStore
from stoker.api.responses.stored_items import COST_LIMIT, StoredItemReader, item_id, output_lines
from stoker.config import HttpConfig, Secret
from stoker.engine.shared_state import SharedState
from stoker.engine.tenant import current_tenant
from stoker.errors import NotFound, TooLarge
from tests.support.server import JSON, Server, wait_until

PATH = "/v1/responses"
KEYS = (Secret("alice"), Secret("bob"))


class TwoStores:
    """The stores of two API servers, in one process."""

    def __init__(self, keys=()):
        self.file = system.create_anonymous_file("test")
        self._http = HttpConfig(api_keys=keys)
        self.stores = [self.start(0), self.start(1)]

    def start(self, server_index):
        return ResponseStore(SharedState(os.dup(self.file), server_index, 2), self._http)

    @property
    def memory(self):
        return os.fstat(self.file).st_blocks * 512

    def holds(self, text):
        return text.encode() in os.pread(self.file, os.fstat(self.file).st_size, 0)


@pytest.fixture
def small_capacity(monkeypatch):
    """Limit each tenant to 64 blocks."""
    monkeypatch.setattr(store_module, "CAPACITY_BYTES", 0)
    monkeypatch.setattr(store_module, "MIN_SHARE_BYTES", 256 << 10)


@contextmanager
def as_tenant(name):
    token = current_tenant.set(name)
    yield
    current_tenant.reset(token)


def read(store, **body):
    fields = {name: value for name, value in body.items() if value is not None}
    request = parse_input(fields, ResponsesInput)
    return translate_request(request, StoredItemReader(store, 2048), supports_images=True)


def respond(store, answer="ok", **body):
    """Store a turn as the route does, and return its id."""
    name = store.new_id()
    part = {"type": "output_text", "text": answer}
    item = {"id": item_id("msg", name, 0), "type": "message", "role": "assistant"}
    outputs = output_lines([item | {"content": [part]}])
    assert store.put(name, Record(read(store, **body).input_lines, outputs, name.encode()))
    return name


def texts(store, **body):
    messages = read(store, **body).conversation.messages
    return [part["text"] for message in messages for part in message["content"]]


def is_stored(store, name):
    try:
        return bool(store.check(name, "id"))
    except NotFound:
        return False


@pytest.mark.parametrize("releases_pages", [True, pytest.param(False, marks=pytest.mark.full)])
def test_records_stay_intact_through_evictions_deletions_and_restarts(
    small_capacity, monkeypatch, releases_pages
):
    if not releases_pages:
        monkeypatch.setattr(partition_module, "_CAN_RELEASE_PAGES", False)
    pair = TwoStores()
    rng = random.Random(0)
    kept = {}
    for _ in range(400):
        server_index = rng.randrange(2)
        store = pair.stores[server_index]
        if rng.random() < 0.05:
            with store._lock:
                store._owned = None  # A dead API server sweeps no more.
            pair.stores[server_index] = pair.start(server_index)
        elif kept and rng.random() < 0.2:
            store.delete(name := rng.choice(list(kept)), "id")
            assert not any(is_stored(each, name) for each in pair.stores)
        else:
            prefix = rng.choice([b"", *kept.values()])[:100_000]
            added = b"PRIVATE" * rng.choice([1, 585, 3000]) + rng.randbytes(rng.randrange(3))
            name = store.new_id()
            assert store.put(name, Record(prefix, added, name.encode()))
            kept[name] = prefix + added
            assert is_stored(pair.stores[1 - server_index], name)
        reader = rng.choice(pair.stores)
        kept = {name: data for name, data in kept.items() if is_stored(reader, name)}
        for name, data in kept.items():
            start = rng.randrange(len(data))
            assert reader.read(name, "id", start, len(data)) == data[start:]
            assert reader.read_response(name, "id") == name.encode()
    assert pair.holds("PRIVATE")
    for name in kept:
        pair.stores[0].delete(name, "id")
    for store in pair.stores:
        store.sweep()
    assert not pair.holds("PRIVATE")


def test_one_key_cannot_evict_another(small_capacity):
    store = TwoStores(KEYS).stores[0]
    alice, bob = "alice", "bob"
    with as_tenant(alice):
        hers = respond(store, input="a")
    with as_tenant(bob):
        his = [respond(store, input=str(n) * 100_000) for n in range(9)]
        assert [is_stored(store, name) for name in his] == [False] * 4 + [True] * 5
        assert not store.put(store.new_id(), Record(bytes(300_000), b"", b""))
        assert is_stored(store, his[-1])
    with as_tenant(alice):
        assert is_stored(store, hers)


def test_a_key_that_joins_takes_room_from_the_one_that_holds_the_most(small_capacity):
    pair = TwoStores()  # As with a key file, the memory is not sized by the number of keys.
    store = pair.stores[0]
    with as_tenant("alice"):
        hers = respond(store, input="a")
    with as_tenant("bob"):
        his = [respond(store, input=str(n) * 100_000) for n in range(2)]
    store._owned = None
    store = pair.start(0)
    with as_tenant("carol"):
        assert not is_stored(store, hers)
        respond(store, input="1" * 100_000)  # It shares no block with the same text of another's.
    with as_tenant("bob"):
        assert [is_stored(store, name) for name in his] == [False, True]
    with as_tenant("alice"):
        assert is_stored(store, hers)


@pytest.mark.parametrize("resend", [False, True])
def test_a_conversation_holds_its_history_once_at_each_api_server(resend):
    pair = TwoStores()
    name = None
    history = []
    before = pair.memory
    for turn in range(100):
        history.append({"role": "user", "content": f"{turn:04}" * 2500})
        body = {"input": history} if resend else {"input": history[-1:]}
        body["previous_response_id"] = None if resend else name
        name = respond(pair.stores[turn % 2], **body)
    assert pair.memory - before < 4 << 20  # A copy at each turn would be 50 MB.
    history_texts = texts(pair.stores[0], previous_response_id=name)
    assert [text for text in history_texts if text != "ok"] == [each["content"] for each in history]


def test_a_conversation_outlives_the_eviction_of_its_first_turns(small_capacity):
    store = TwoStores().stores[0]
    names = [None]
    for turn in range(20):
        names.append(respond(store, input=f"{turn:02}" * 1500, previous_response_id=names[-1]))
        respond(store, input=f"{turn:03}" * 30_000)
    assert not is_stored(store, names[1])
    history_texts = texts(store, previous_response_id=names[-1])
    assert history_texts[::2] == [f"{turn:02}" * 1500 for turn in range(20)]


def test_responses_expire_and_are_cleared_with_no_further_request(monkeypatch):
    now = time.time()
    monkeypatch.setattr(store_module, "CAPACITY_BYTES", 0)
    monkeypatch.setattr(store_module, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(time, "time", lambda: now)
    pair = TwoStores()
    here, there = pair.stores
    first, alone = respond(here, input="first" * 2000), respond(here, input="forgotten")
    now += store_module.TTL_SECONDS - 1
    second = respond(here, input="second", previous_response_id=first)
    now += 1
    assert [is_stored(there, name) for name in (first, alone, second)] == [False, False, True]
    wait_until(lambda: not pair.holds("forgotten"))
    assert texts(there, previous_response_id=second) == ["first" * 2000, "ok", "second", "ok"]
    now += store_module.TTL_SECONDS
    wait_until(lambda: not pair.holds("first") and not pair.holds("second"))


def test_many_references_to_one_large_item_are_refused():
    store = TwoStores().stores[0]
    reference = {"id": item_id("msg", respond(store, "a" * 100_000, input="a"), 0)}
    assert texts(store, input=[reference] * 2) == ["a" * 100_000] * 2
    with pytest.raises(TooLarge, match="bytes of text"):
        read(store, input=[reference] * 300)


@pytest.mark.parametrize(
    ("items", "unit"),
    [
        ([{"role": "user", "content": "a"}] * COST_LIMIT.items, "items"),
        ([{"role": "user", "content": "a" * 100_000}] * 30, "bytes of text"),
        ([{"role": "user", "content": "a" * 100_000}] * 200, "bytes"),
        ([{"role": "user", "content": "a", "extra": [[]] * 1000}] * 60, "opening brackets"),
        ([{"role": "user", "content": "a", "extra": [0] * 1000}] * 300, "commas"),
    ],
    ids=range(5),
)
def test_a_chain_past_a_limit_is_refused_or_truncated(items, unit):
    store = TwoStores().stores[0]
    name = respond(store, "last", input=items)
    with pytest.raises(TooLarge, match=f"{unit}\\. Set truncation"):
        read(store, input="next", previous_response_id=name)
    history_texts = texts(store, input="next", previous_response_id=name, truncation="auto")
    assert history_texts[-3:] == [items[0]["content"], "last", "next"]
    assert len(history_texts) < 0.6 * len(items)


def test_a_truncated_chain_keeps_its_instructions_and_begins_with_no_result():
    store = TwoStores().stores[0]
    items = [{"role": "developer", "content": "Work."}]
    for number in range(COST_LIMIT.items // 3 + 1):
        items.append({"type": "function_call", "call_id": str(number), "name": "f"})
        items += [{"type": "function_call_output", "call_id": str(number), "output": "a"}] * 2
    name = respond(store, input=items)
    translated = read(store, input="next", previous_response_id=name, truncation="auto")
    roles = [message["role"] for message in translated.conversation.messages]
    assert roles[:4] == ["developer", "assistant", "tool", "tool"]
    assert len(roles) < 0.6 * len(items)


def test_images_do_not_count_as_text():
    store = TwoStores().stores[0]
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * (5 << 20)}
    name = respond(store, input=[{"role": "user", "content": [image]}])
    assert len(read(store, input="next", previous_response_id=name).conversation.messages) == 3


def test_another_keys_response_looks_like_one_that_is_gone(tiny):
    with Server(tiny(), "--api-key", "alice", "bob", "--api-server-count", 2) as server:

        def send(key, method, path, body=None):
            headers = JSON | {"Authorization": f"Bearer {key}"}
            reply = server.request(method, PATH + path, body, headers)
            return reply.status, reply.json

        def attempts(key, made):
            continued = {"input": "b", "max_output_tokens": 1, "previous_response_id": made["id"]}
            referred = {"input": [{"id": made["output"][0]["id"]}], "max_output_tokens": 1}
            return [
                send(key, "GET", f"/{made['id']}"),
                *(
                    send(key, "POST", path, body)
                    for path in ("", "/input_tokens")
                    for body in (continued, referred)
                ),
                send(key, "POST", f"/{made['id']}/cancel", {}),
                send(key, "DELETE", f"/{made['id']}"),
            ]

        for stream in (False, True):
            body = {"input": "a", "stream": stream, "structured_outputs": {"choice": ["b"]}}
            text = server.post(PATH, body, headers=JSON | {"x-api-key": "alice"}).text
            made = json.loads(text.rpartition("data: ")[2])
            made = made.get("response", made)
            assert made["store"] is True
            foreign = attempts("bob", made)
            assert [status for status, _ in attempts("alice", made)] == [200] * 5 + [400, 200]
            assert foreign == attempts("alice", made)
            assert {status for status, _ in foreign} == {404}

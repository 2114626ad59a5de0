"""The event logs of background responses: their stored form, their limits and a new owner."""

import asyncio
import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import system
from stoker.api.responses import background as background_module
from stoker.api.responses.background import BackgroundResponses
from stoker.api.responses.event_log import NUM_SLOTS, map_log_tables
from stoker.api.responses.events import (
    MAX_INFLATED_BYTES,
    EventDeflater,
    EventInflater,
    pack_events,
)
from stoker.api.responses.store import ResponseStore
from stoker.config import HttpConfig, Secret
from stoker.engine.shared_state import SharedState
from stoker.engine.tenant import Tenants, current_tenant
from stoker.errors import GenerationFailed, NotFound, TooLarge, Unavailable
from stoker.ipc.control_messages import ApiKeys

NUM_KEYS = 32
SHARE_BYTES = 4 << 20
HTTP = HttpConfig(api_keys=tuple(Secret(f"key{index}") for index in range(NUM_KEYS)))
QUEUED_EVENTS = pack_events(b"data: 0\n\ndata: 1\n\n")


class ApiServer:
    """One of two API servers' background responses, in this process."""

    def __init__(self, file, index, http=HTTP):
        shared_state = SharedState(os.dup(file), index, 2)
        tables = map_log_tables(shared_state)
        self.store = ResponseStore(shared_state, http)
        self.tenants = Tenants(http)
        self.background = BackgroundResponses(tables, index, self.store, self.tenants)

    def start(self, inputs=b"{}\n"):
        response = {"id": self.store.new_id(), "status": "queued", "output": []}
        return self.background.start(response, inputs, QUEUED_EVENTS)

    def response(self, job):
        return json.loads(self.background.read_response(job.log.response_id))


@pytest.fixture
def file(monkeypatch):
    monkeypatch.setattr(background_module, "MARK_POLL_SECONDS", 3600)
    fd = system.create_anonymous_file("test")
    yield fd
    os.close(fd)


def on_a_loop(test):
    """Run a test's coroutine, as a job needs a task."""

    def run(file):
        asyncio.run(test(file))

    return run


@given(
    sizes=st.lists(
        st.sampled_from([1, 300, MAX_INFLATED_BYTES - 2, 3 * MAX_INFLATED_BYTES]), max_size=5
    ),
    first_number=st.integers(0, 8),
    read_bytes=st.sampled_from([61, 4096, 1 << 20]),
)
def test_events_come_back_whole_from_any_one_on(sizes, first_number, read_bytes):
    events = [b"%c" % (65 + index) * size + b"\n\n" for index, size in enumerate([9, *sizes, 9])]
    deflater = EventDeflater()
    middle = b"".join(map(deflater.deflate, events[1:-1]))
    stored = pack_events(events[0]) + middle + pack_events(events[-1])
    inflater = EventInflater(first_number)
    pieces = []
    for start in range(0, len(stored), read_bytes):
        pieces.append(inflater.inflate(stored[start : start + read_bytes]))
        while inflater.has_more:
            pieces.append(inflater.inflate(b""))
    assert b"".join(pieces) == b"".join(events[first_number:])
    assert all(piece.endswith(b"\n\n") for piece in pieces if piece)


@on_a_loop
async def test_logs_that_grow_side_by_side_stay_intact_and_leave_no_memory(file):
    owner, other = ApiServer(file, 0), ApiServer(file, 1)
    rng = random.Random(0)
    written = {}
    for _ in range(600):
        if len(written) < 4:
            written[owner.start()] = QUEUED_EVENTS
        job = rng.choice(list(written))
        data = rng.randbytes(rng.choice([1, 4096, 30_000]))
        owner.background.append(job, data, 1)
        written[job] += data
        log = other.background.find(job.log.response_id)
        assert log.read(log.header.response_end, 1 << 30) == written[job]
        if rng.random() < 0.1:
            owner.background.close(job)
            del written[job]
            assert log.read(0, 1) is None
    for job in written:
        owner.background.close(job)
    assert os.fstat(file).st_blocks * 512 < 2 << 20  # The tables, of about 7 MiB that were written.


@on_a_loop
async def test_a_tenant_at_its_limit_of_responses_leaves_room_for_the_others(file):
    server = ApiServer(file, 0)
    jobs = [server.start() for _ in range(NUM_SLOTS // NUM_KEYS)]
    with pytest.raises(Unavailable, match="limit is 32 for an API key"):
        server.start()
    server.background.close(jobs[0])
    server.start()
    current_tenant.set("another")
    server.start()


@on_a_loop
async def test_bytes_are_limited_for_a_request_a_response_and_a_tenant(file):
    server = ApiServer(file, 0)
    with pytest.raises(TooLarge, match="limit is 1 MiB"):
        server.start(bytes(SHARE_BYTES // 4))
    jobs = [server.start() for _ in range(3)]
    most = bytes(SHARE_BYTES * 2 // 5)
    server.background.append(jobs[0], most, 1)
    with pytest.raises(GenerationFailed, match="more than 2 MiB"):
        server.background.append(jobs[0], most, 1)
    server.background.append(jobs[1], most, 1)
    with pytest.raises(Unavailable, match="filled their memory"):
        server.background.append(jobs[2], most, 1)
    with pytest.raises(Unavailable, match="filled their memory"):
        server.start()

    item = {"type": "function_call", "arguments": "a" * SHARE_BYTES}
    server.background.finish(jobs[0], {"status": "completed", "output": [item]})
    assert "takes more than 4 MiB" in server.response(jobs[0])["error"]["message"]
    current_tenant.set("another")
    server.start()


@on_a_loop
async def test_a_new_owner_ends_what_was_running_as_it_was_marked(file):
    owner, other = ApiServer(file, 0), ApiServer(file, 1)
    current_tenant.set("a tenant")
    running, cancelled, deleted, stored = (owner.start() for _ in range(4))
    other.background.find(cancelled.log.response_id).mark("cancel")
    other.background.delete(deleted.log.response_id)
    owner.background.finish(stored, {"status": "completed", "output": []})

    ApiServer(file, 0)

    statuses = [other.response(job)["status"] for job in (running, cancelled, stored)]
    assert statuses == ["failed", "cancelled", "completed"]
    with pytest.raises(NotFound):
        other.response(deleted)


@on_a_loop
async def test_keys_that_join_cut_off_no_response_and_lower_the_limit_of_a_request(file):
    http = HttpConfig(api_keys=HTTP.api_keys[:1], api_key_file="keys")
    server = ApiServer(file, 0, http)
    job = server.start(bytes(SHARE_BYTES))
    server.tenants.replace_keys(ApiKeys(HTTP.api_keys))
    server.background.append(job, b"more", 1)
    server.background.close(job)
    with pytest.raises(TooLarge, match="limit is 2"):
        server.start(bytes(SHARE_BYTES // 2))
    server.start(bytes(SHARE_BYTES // 2 - 8192))

"""Background responses: those that this API server runs, and what it can see of the others'.

A running one is an event log. When it ends, its owner stores it, with its events, and only then
closes the log. So whoever looks for the log first, and then in the store, always finds it.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

import msgspec

from stoker.api.responses.event_log import NUM_BLOCKS, NUM_SLOTS, EventLog, LogTable, LogWriter
from stoker.api.responses.events import pack_last_event
from stoker.api.responses.partition import BLOCK_BYTES
from stoker.api.responses.store import (
    Record,
    ResponseStore,
    owner_index,
    record_key,
)
from stoker.api.responses.stored_items import output_lines
from stoker.api.wire import Json, encode
from stoker.engine.tenant import Tenants, current_tenant
from stoker.errors import GenerationFailed, NotFound, RequestError, TooLarge, Unavailable
from stoker.logs import format_bytes

MAX_SHARES = 32  # The limits are divided equally among the API keys, up to this many.
MARK_POLL_SECONDS = 0.05
CANCEL_WAIT_SECONDS = 1  # For the owner to store a cancelled response. It may be frozen.
NUM_QUEUED_EVENTS = 2  # `response.created` and `response.queued`.

_OWNER_DIED = GenerationFailed("The API server that ran this response died.", "Send it again.")
_USE_LESS = "Ask for fewer tokens or logprobs, or stream it without background."


@dataclass(eq=False)
class Job:
    """A background response that this API server runs."""

    log: EventLog
    task: asyncio.Task[object]
    tenant_bytes: int  # Its tenant's share when it started. Keys that join later do not cut it off.
    is_stopping: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def notify(self) -> None:
        """Wake the readers that wait at this API server."""
        self.changed.set()
        self.changed.clear()


class BackgroundResponses:
    """Keeps background responses within their limits, and finds, cancels and deletes them.

    It acts for the current tenant. Only `find` and the two reads may be called off the event loop.
    """

    def __init__(
        self, tables: list[LogTable], server_index: int, store: ResponseStore, tenants: Tenants
    ) -> None:
        """Take over the table at `server_index`, and end the responses that were left in it."""
        self._store = store
        self._tenants = tenants
        self._jobs: dict[str, Job] = {}
        self._num_jobs: Counter[str] = Counter()  # By tenant, as is the next.
        self._num_bytes: Counter[str] = Counter()
        self._mark_watcher: asyncio.Task[None] | None = None
        self._tables = tables
        own_table = tables[server_index]
        for log in own_table.open_logs():
            Context().run(self._store_orphan, log)
        self._writer = LogWriter(own_table)

    def find(self, response_id: str) -> EventLog | None:
        """The log of a response that has not ended."""
        index = owner_index(response_id)
        if index is None or index >= len(self._tables):
            return None
        log = self._tables[index].find(record_key(response_id))
        if log is None or log.has_mark("delete") or self._store.has(response_id):
            return None
        return log

    def read_response(self, response_id: str) -> bytes:
        """The response object of any response, running or stored."""
        if (log := self.find(response_id)) and (response := describe(log)):
            return encode(response)
        return self._store.read_response(response_id, "response_id")

    def read_inputs(self, response_id: str) -> bytes:
        """The input items of any response, running or stored, as JSON lines."""
        if (log := self.find(response_id)) and (lines := log.read(0, log.header.inputs_end)):
            return lines
        header = self._store.check(response_id, "response_id")
        return self._store.read(response_id, "response_id", 0, header.inputs_end)

    async def wait_for_change(self, response_id: str, seconds: float) -> None:
        """Wait this long, or until this API server adds to the response's events."""
        if job := self._jobs.get(response_id):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await job.changed.wait()
        else:
            await asyncio.sleep(seconds)

    async def cancel(self, response_id: str) -> bytes:
        """Cancel a response, and return its response object. Cancelling it again does no harm."""
        if (log := self.find(response_id)) and not log.is_orphaned:
            log.mark("cancel")
            self._stop_marked_jobs()
            deadline = time.monotonic() + CANCEL_WAIT_SECONDS
            while log.is_open and time.monotonic() < deadline:
                await self.wait_for_change(response_id, MARK_POLL_SECONDS)
        response = self.read_response(response_id)
        if (status := msgspec.json.decode(response, type=_Status).status) != "cancelled":
            raise RequestError(
                f"The response has finished, with the status {status}.",
                "Only a background response that is queued or in progress can be cancelled.",
            )
        return response

    def delete(self, response_id: str) -> None:
        """Delete any response. One that is running is stopped, and not stored."""
        if log := self.find(response_id):
            log.mark("delete")
            self._stop_marked_jobs()
            with suppress(NotFound):  # Its owner may have stored it before the mark.
                self._store.delete(response_id, "response_id")
        else:
            self._store.delete(response_id, "response_id")

    def start(self, response: Json, inputs: bytes, events: bytes) -> Job:
        """Open a log for the current task, with the events of a response that is queued."""
        task = asyncio.current_task()
        assert task
        encoded = encode(response)
        self._check_room_to_start(len(inputs) + len(encoded) + len(events))
        response_id, tenant = response["id"], current_tenant.get()
        log = self._writer.open(record_key(response_id), response_id, tenant, inputs, encoded)
        self._writer.append(log, events, NUM_QUEUED_EVENTS)
        self._num_jobs[tenant] += 1
        self._num_bytes[tenant] += log.length
        job = self._jobs[response_id] = Job(log, task, self._tenant_bytes)
        if self._mark_watcher is None or self._mark_watcher.done():
            self._mark_watcher = asyncio.create_task(self._watch_marks(), context=Context())
        return job

    def append(self, job: Job, events: bytes, num_events: int) -> None:
        """Add deflated events to a job's log. Raises if that would exceed a limit."""
        tenant = job.log.tenant
        limit = self._store.max_record_bytes // 2
        if job.log.length + len(events) > limit:
            raise GenerationFailed(
                f"The response's inputs and events take more than {format_bytes(limit)}.", _USE_LESS
            )
        if len(events) > self._room_bytes(tenant, max(job.tenant_bytes, self._tenant_bytes)):
            raise self._out_of_room()
        self._writer.append(job.log, events, num_events)
        self._num_bytes[tenant] += len(events)
        job.notify()

    def finish(self, job: Job, response: Json) -> Json:
        """Store a job's last response object with its events. Return the object that was stored."""
        if not (job.log.has_mark("delete") or self._store_log(job.log, response)):
            limit = format_bytes(self._store.max_record_bytes)
            error = GenerationFailed(f"The response takes more than {limit}.", _USE_LESS)
            response = response | {"output": []} | failure_fields(error)
            self._store_log(job.log, response)
        return response

    def close(self, job: Job) -> None:
        """Close a job's log, whether or not its response was stored."""
        log = job.log
        del self._jobs[log.response_id]
        self._num_jobs[log.tenant] -= 1
        self._num_bytes[log.tenant] -= log.length
        self._writer.close(log)
        job.notify()

    @property
    def _num_shares(self) -> int:
        return min(len(set(self._tenants.api_keys.keys)), MAX_SHARES) or 1

    @property
    def _tenant_bytes(self) -> int:
        return NUM_BLOCKS * BLOCK_BYTES // self._num_shares

    def _room_bytes(self, tenant: str, share_bytes: int) -> int:
        """The bytes that a tenant's logs may still grow by."""
        return min(share_bytes - self._num_bytes[tenant], self._writer.free_bytes)

    def _check_room_to_start(self, num_bytes: int) -> None:
        """Refuse a new response unless those that run keep room to grow."""
        tenant = current_tenant.get()
        share_bytes = self._tenant_bytes
        limit = min(self._store.max_record_bytes // 4, share_bytes // 2 - BLOCK_BYTES)
        if num_bytes > limit:
            raise TooLarge(
                f"The request takes {format_bytes(num_bytes)} as a background response, "
                f"and the limit is {format_bytes(limit)}.",
                "Stream it without background.",
                param="background",
            )
        max_jobs = NUM_SLOTS // self._num_shares
        if self._num_jobs[tenant] >= max_jobs or not self._writer.num_free_slots:
            raise Unavailable(
                f"Too many background responses are running: the limit is {max_jobs:,} for an "
                f"API key and {NUM_SLOTS:,} in all.",
                "Try again later, or cancel some.",
            )
        if num_bytes + BLOCK_BYTES + share_bytes // 2 > self._room_bytes(tenant, share_bytes):
            raise self._out_of_room()

    def _out_of_room(self) -> Unavailable:
        return Unavailable(
            "The background responses that are running have filled their memory, of which an API "
            f"key has {format_bytes(self._tenant_bytes)}.",
            "Try again later, or cancel some.",
        )

    def _store_log(self, log: EventLog, response: Json) -> bool:
        """Store a response with its log and a last event. Return False if it is too large."""
        inputs = log.read(0, log.header.inputs_end)
        events = log.read(log.header.response_end, log.length)
        assert inputs is not None
        assert events is not None
        events += pack_last_event(response, log.num_events)
        # A failed response may end in a malformed call, which no later prompt should repeat.
        outputs = b"" if response["status"] == "failed" else output_lines(response["output"])
        is_stored = self._store.put(
            log.response_id, Record(inputs, outputs, encode(response), events)
        )
        if log.has_mark("delete"):
            with suppress(NotFound):
                self._store.delete(log.response_id, "response_id")
        return is_stored

    def _store_orphan(self, log: EventLog) -> None:
        """End a response that this API server's predecessor was running."""
        current_tenant.set(log.tenant)
        if not self._store.has(log.response_id) and (response := describe_orphan(log)):
            self._store_log(log, response)

    async def _watch_marks(self) -> None:
        while self._jobs:
            await asyncio.sleep(MARK_POLL_SECONDS)
            self._stop_marked_jobs()

    def _stop_marked_jobs(self) -> None:
        for job in self._jobs.values():
            if not job.is_stopping and (job.log.has_mark("cancel") or job.log.has_mark("delete")):
                job.is_stopping = True
                job.task.cancel()


class _Status(msgspec.Struct):
    """A response's status, which is read without decoding the rest of it."""

    status: str


def failure_fields(error: RequestError) -> Json:
    """The fields of a response object that say that it failed, and why."""
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    return {"status": "failed", "error": {"code": code, "message": str(error)}}


def describe(log: EventLog) -> Json | None:
    """The response object of a log, with no output. None if the log was closed meanwhile."""
    if log.is_orphaned:
        return describe_orphan(log)
    if log.has_mark("cancel"):
        return _with_fields(log, {"status": "cancelled"})
    is_queued = log.num_events <= NUM_QUEUED_EVENTS
    return _with_fields(log, {"status": "queued" if is_queued else "in_progress"})


def describe_orphan(log: EventLog) -> Json | None:
    """The last response object of a log whose owner has died.

    Every API server derives the same one, so none has to wait for the owner's replacement.
    """
    is_cancelled = log.has_mark("cancel")
    fields = {"status": "cancelled"} if is_cancelled else failure_fields(_OWNER_DIED)
    return _with_fields(log, fields)


def _with_fields(log: EventLog, fields: Json) -> Json | None:
    if (encoded := log.read_response()) is None:
        return None
    # What the client sent is not decoded, as it may be large.
    return {**msgspec.json.decode(encoded, type=dict[str, msgspec.Raw]), "output": [], **fields}

"""A non-blocking client for a pool of grammar helper processes, which start on demand.

A process that has work and uses no CPU time for FROZEN_SECONDS is killed. One that is only slow, or
starved of CPU, still uses some. A pool belongs to one thread, and its processes exit with that
thread.
"""

import ctypes
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
import weakref
from contextlib import suppress

import msgspec

from stoker import system
from stoker.ipc.channel import BufferedChannel, Channel, ChannelClosed, wait_readable
from stoker.ipc.engine_messages import Vocabulary
from stoker.structured_output.protocol import (
    ForkHelper,
    HelperExit,
    HelperForked,
    HelperRequest,
    HelperRequestBatch,
    HelperResponse,
    KillHelper,
    Ping,
    ReleaseMatcher,
    describe_shortage,
)

log = logging.getLogger(__name__)

FROZEN_SECONDS = 3.0
CHECK_INTERVAL_SECONDS = 0.25


class HelperStartError(Exception):
    """No helper can be started at present. The message names the exhausted resource."""


class _FreezeDetector:
    """Tracks how long a process with pending work has gone without using CPU time."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last_cpu_seconds = -1.0
        self._last_progress_time = 0.0

    def is_frozen(self, has_work: bool, seconds: float) -> bool:
        cpu_seconds = _process_cpu_seconds(self._pid)
        now = time.monotonic()
        if not has_work or cpu_seconds != self._last_cpu_seconds:
            self._last_cpu_seconds = cpu_seconds if has_work else -1.0
            self._last_progress_time = now
        return now - self._last_progress_time > seconds


class HelperHandle:
    """The pool's side of one helper process.

    The pool reports its exit with a `HelperExit`, and its pending requests are then lost.
    """

    def __init__(self, helper_id: int, connection: socket.socket) -> None:
        self.helper_id = helper_id
        self.matcher_ids: set[int] = set()  # The ids of the matchers that it holds.
        self.pending_ids: set[int] = set()  # The matchers that wait for a response.
        self.freeze_detector: _FreezeDetector | None = None  # Set once it has been forked.
        self.channel: BufferedChannel[HelperResponse] | None  # None once it is stopped.
        self.channel = BufferedChannel(connection, HelperResponse)
        self.cause: str | None = None  # Why the pool stopped it, if it did.
        self.has_responded = False
        self.outbox: list[HelperRequest] = []

    def send(self, request: HelperRequest) -> None:
        """Queue a request, to be written at the pool's next `flush` or `poll`."""
        self.outbox.append(request)
        if isinstance(request, ReleaseMatcher):
            self.matcher_ids.discard(request.matcher_id)
            self.pending_ids.discard(request.matcher_id)
        else:
            self.matcher_ids.add(request.matcher_id)
            self.pending_ids.add(request.matcher_id)

    def disconnect(self) -> None:
        if self.channel:
            self.channel.shutdown()
            self.channel.close()
            self.channel = None


PoolEvent = tuple[HelperHandle, HelperResponse | HelperExit]


class MatcherPool:
    """Starts, polls and stops the helper processes that run llguidance's matchers."""

    def __init__(self) -> None:
        self._server: _ForkServerHandle | None = None
        self._helpers: dict[int, HelperHandle] = {}
        self._helper_ids = itertools.count(1)
        self._startup_timeout_seconds = FROZEN_SECONDS
        self._last_check_time = 0.0
        weakref.finalize(self, _disconnect_all, self._helpers)

    @property
    def is_busy(self) -> bool:
        """Whether any helper, or the fork server, has yet to respond to something."""
        return self._server_has_work() or any(
            helper.pending_ids for helper in self._helpers.values()
        )

    def start(self, vocabulary: Vocabulary) -> HelperHandle:
        """Start a helper, which can be sent requests at once. A pool has only one vocabulary."""
        helper_id = next(self._helper_ids)
        try:
            self._server = self._server or _ForkServerHandle(vocabulary)
            parent_end, child_end = socket.socketpair()
            with parent_end, child_end:
                with suppress(ChannelClosed):  # `poll` detects the closed channel too.
                    self._server.control.send(ForkHelper(helper_id), [child_end.fileno()])
                self._helpers[helper_id] = HelperHandle(
                    helper_id, socket.socket(fileno=parent_end.detach())
                )
        except (OSError, MemoryError) as error:
            raise HelperStartError(describe_shortage(error) or str(error)) from None
        return self._helpers[helper_id]

    def stop(self, helper: HelperHandle, cause: str | None = None) -> None:
        """Kill a helper. If `cause` is given, its `HelperExit` reports that as the cause."""
        if helper.channel and self._server:
            helper.cause = cause
            self._server.send(KillHelper(helper.helper_id))
        helper.disconnect()

    def close(self) -> None:
        self._drop_server("the pool was closed")

    def flush(self) -> None:
        """Write each helper's queued requests, without blocking."""
        for helper in self._helpers.values():
            requests, helper.outbox = helper.outbox, []
            if requests and helper.channel:
                try:
                    helper.channel.send_nowait(HelperRequestBatch(requests))
                except RuntimeError as error:  # No thread could be started to write a long message.
                    self.stop(helper, describe_shortage(error))

    def poll(self, timeout: float) -> list[PoolEvent]:
        """Flush, wait up to `timeout` seconds, and return the responses and exits that arrived."""
        self.flush()
        channels = [helper.channel for helper in self._helpers.values() if helper.channel]
        server = self._server
        readable = wait_readable([*channels, server.control] if server else [], timeout)
        events: list[PoolEvent] = []
        for helper in self._helpers.values():
            if helper.channel and helper.channel.fileno() in readable:
                events += self._read_helper(helper)
        if server and server.control.fileno() in readable:
            events += self._read_server(server)
        if self._server and time.monotonic() - self._last_check_time > CHECK_INTERVAL_SECONDS:
            events += self._check_for_freezes(self._server)
        return events

    def _read_helper(self, helper: HelperHandle) -> list[PoolEvent]:
        try:
            responses = helper.channel.receive_pending() if helper.channel else []
        except ChannelClosed:
            self.stop(helper)
            return []
        helper.has_responded = helper.has_responded or bool(responses)
        responses = [
            response for response in responses if response.matcher_id in helper.pending_ids
        ]
        helper.pending_ids.difference_update(response.matcher_id for response in responses)
        return [(helper, response) for response in responses]

    def _read_server(self, server: "_ForkServerHandle") -> list[PoolEvent]:
        try:
            messages = server.control.receive_pending()
        except ChannelClosed:
            return self._drop_server("the helpers' fork server ended")
        events: list[PoolEvent] = []
        for message in messages:
            server.is_ready = True
            self._startup_timeout_seconds = FROZEN_SECONDS
            if isinstance(message, Ping):
                server.is_ping_pending = False
            elif isinstance(message, HelperForked):
                self._helpers[message.helper_id].freeze_detector = _FreezeDetector(message.pid)
            elif not message.helper_id:
                return events + self._drop_server(message.cause)
            else:
                helper = self._helpers.pop(message.helper_id)
                events += self._read_helper(helper)
                helper.disconnect()
                message.cause = helper.cause or message.cause
                events.append((helper, message))
        return events

    def _check_for_freezes(self, server: "_ForkServerHandle") -> list[PoolEvent]:
        """Kill frozen processes, and ping the fork server while any helper holds a matcher."""
        self._last_check_time = time.monotonic()
        for helper in self._helpers.values():
            has_work = bool(helper.pending_ids and helper.channel)
            detector = helper.freeze_detector
            if detector and detector.is_frozen(has_work, FROZEN_SECONDS):
                log.warning("A grammar helper froze for %g s, and is replaced", FROZEN_SECONDS)
                self.stop(helper, "the helper froze")
        seconds = FROZEN_SECONDS if server.is_ready else self._startup_timeout_seconds
        if server.freeze_detector.is_frozen(self._server_has_work(), seconds):
            log.warning("The grammar helpers' fork server froze for %g s, and is replaced", seconds)
            # It may be waiting for a slow disk, or for a tokenizer conversion.
            if not server.is_ready:
                self._startup_timeout_seconds *= 2
            return self._drop_server("the helpers' fork server froze")
        has_matchers = any(helper.matcher_ids for helper in self._helpers.values())
        if has_matchers and not server.is_ping_pending:
            server.is_ping_pending = True
            server.send(Ping())
        return []

    def _server_has_work(self) -> bool:
        is_starting_or_stopping = any(
            not (each.freeze_detector and each.channel) for each in self._helpers.values()
        )
        return is_starting_or_stopping or (
            self._server is not None and self._server.is_ping_pending
        )

    def _drop_server(self, cause: str) -> list[PoolEvent]:
        """Kill the fork server, and report an exit for each helper, since they die with it."""
        events: list[PoolEvent] = [
            (each, HelperExit(each.helper_id, cause)) for each in self._helpers.values()
        ]
        _disconnect_all(self._helpers)
        if self._server:
            self._server.terminate()
            self._server = None
        return events


class _ForkServerHandle:
    """The pool's side of the fork server process.

    Control messages are tiny, and there are only a few for each helper, so a send never blocks.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        parent_end, child_end = socket.socketpair()
        arguments = [child_end.fileno(), os.getpid(), msgspec.json.encode(vocabulary).decode()]
        with parent_end, child_end:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "stoker.structured_output.fork_server",
                    *map(str, arguments),
                ],
                # Output is discarded: a write to a full pipe would block, and a Rust panic would
                # print the client's text.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # Only the parent should receive Ctrl-C.
            )
            connection = socket.socket(fileno=parent_end.detach())
        self.control = Channel[HelperForked | HelperExit | Ping](
            connection, HelperForked | HelperExit | Ping
        )
        self.freeze_detector = _FreezeDetector(self.process.pid)
        self.is_ready = False
        self.is_ping_pending = False
        self.terminate = weakref.finalize(self, _terminate, connection, self.process)

    def send(self, message: KillHelper | Ping) -> None:
        with suppress(ChannelClosed):  # `poll` detects the closed channel too.
            self.control.send(message)


def _terminate(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # It cannot die during I/O on a hung disk.
        process.wait(CHECK_INTERVAL_SECONDS)


def _disconnect_all(helpers: dict[int, HelperHandle]) -> None:
    while helpers:
        helpers.popitem()[1].disconnect()


def _process_cpu_seconds(pid: int) -> float:
    """Read a process's CPU clock. Unlike reading /proc, this needs no file descriptor."""
    if not system.LINUX:
        return time.monotonic()  # This always advances, so no process counts as frozen.
    clock = ctypes.c_int()
    with suppress(OSError):
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return time.clock_gettime(clock.value)
    return 0.0

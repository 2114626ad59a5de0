"""Helper processes as their user sees them. No call waits for one, and none starts unneeded.

A process that owes an answer and uses no CPU time for FROZEN_SECONDS is killed. One that is merely
slow, or short of a processor, still uses some. A pool belongs to one thread, with which its
processes end.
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
    Answer,
    Exit,
    Fork,
    Forked,
    Kill,
    Ping,
    Question,
    Questions,
    Release,
    shortage,
)

log = logging.getLogger(__name__)

FROZEN_SECONDS = 3.0
CHECK_SECONDS = 0.25


class CannotStart(Exception):
    """No helper can be started now. The message says what ran out."""


class _Deadline:
    """The time since a process that owes something last used the processor."""

    def __init__(self, pid: int) -> None:
        self._pid, self._used, self._since = pid, -1.0, 0.0

    def passed(self, owing: bool, seconds: float) -> bool:
        used, now = _cpu_seconds(self._pid), time.monotonic()
        if not owing or used != self._used:
            self._used, self._since = used if owing else -1.0, now
        return now - self._since > seconds


class Helper:
    """One process. It ends with an `Exit` from the pool, and what it owed is then lost."""

    def __init__(self, number: int, connection: socket.socket) -> None:
        self.number = number
        self.sequences: set[int] = set()
        self.owed: set[int] = set()
        self.deadline: _Deadline | None = None  # Once it has been forked.
        self.channel: BufferedChannel[Answer] | None = BufferedChannel(
            connection, Answer
        )  # Until it is stopped.
        self.cause: str | None = None  # Why it was stopped from this side.
        self.answered = False
        self.outbox: list[Question] = []

    def ask(self, question: Question) -> None:
        """It is sent with the pool's next `flush` or `poll`."""
        self.outbox.append(question)
        if isinstance(question, Release):
            self.sequences.discard(question.sequence)
            self.owed.discard(question.sequence)
        else:
            self.sequences.add(question.sequence)
            self.owed.add(question.sequence)

    def disconnect(self) -> None:
        if self.channel:
            self.channel.shutdown()
            self.channel.close()
            self.channel = None


Event = tuple[Helper, Answer | Exit]


class Pool:
    def __init__(self) -> None:
        self._server: _ForkServer | None = None
        self._helpers: dict[int, Helper] = {}
        self._numbers = itertools.count(1)
        self._start_seconds = FROZEN_SECONDS
        self._checked = 0.0
        weakref.finalize(self, _disconnect_all, self._helpers)

    @property
    def busy(self) -> bool:
        """Whether any process owes something."""
        return self._server_owes() or any(helper.owed for helper in self._helpers.values())

    def start(self, vocabulary: Vocabulary) -> Helper:
        """A helper that may be asked at once. A pool has one vocabulary."""
        number = next(self._numbers)
        try:
            self._server = self._server or _ForkServer(vocabulary)
            ours, theirs = socket.socketpair()
            with ours, theirs:
                with suppress(ChannelClosed):  # Polling finds that out too.
                    self._server.control.send(Fork(number), [theirs.fileno()])
                self._helpers[number] = Helper(number, socket.socket(fileno=ours.detach()))
        except (OSError, MemoryError) as error:
            raise CannotStart(shortage(error) or str(error)) from None
        return self._helpers[number]

    def stop(self, helper: Helper, cause: str | None = None) -> None:
        if helper.channel and self._server:
            helper.cause = cause
            self._server.tell(Kill(helper.number))
        helper.disconnect()

    def close(self) -> None:
        self._lose_server("the pool was closed")

    def flush(self) -> None:
        for helper in self._helpers.values():
            questions, helper.outbox = helper.outbox, []
            if questions and helper.channel:
                try:
                    helper.channel.send_nowait(Questions(questions))
                except RuntimeError as error:  # A long message needs a thread.
                    self.stop(helper, shortage(error))

    def poll(self, seconds: float) -> list[Event]:
        """What has happened, as soon as anything has or after this long."""
        self.flush()
        channels = [helper.channel for helper in self._helpers.values() if helper.channel]
        server = self._server
        readable = wait_readable([*channels, server.control] if server else [], seconds)
        events: list[Event] = []
        for helper in self._helpers.values():
            if helper.channel and helper.channel.fileno() in readable:
                events += self._read_helper(helper)
        if server and server.control.fileno() in readable:
            events += self._read_server(server)
        if self._server and time.monotonic() - self._checked > CHECK_SECONDS:
            events += self._check_deadlines(self._server)
        return events

    def _read_helper(self, helper: Helper) -> list[Event]:
        try:
            answers = helper.channel.receive_pending() if helper.channel else []
        except ChannelClosed:
            self.stop(helper)
            return []
        helper.answered = helper.answered or bool(answers)
        answers = [answer for answer in answers if answer.sequence in helper.owed]
        helper.owed.difference_update(answer.sequence for answer in answers)
        return [(helper, answer) for answer in answers]

    def _read_server(self, server: "_ForkServer") -> list[Event]:
        try:
            messages = server.control.receive_pending()
        except ChannelClosed:
            return self._lose_server("the helpers' fork server ended")
        events: list[Event] = []
        for message in messages:
            server.ready, self._start_seconds = True, FROZEN_SECONDS
            if isinstance(message, Ping):
                server.pinged = False
            elif isinstance(message, Forked):
                self._helpers[message.helper].deadline = _Deadline(message.pid)
            elif not message.helper:
                return events + self._lose_server(message.cause)
            else:
                helper = self._helpers.pop(message.helper)
                events += self._read_helper(helper)
                helper.disconnect()
                message.cause = helper.cause or message.cause
                events.append((helper, message))
        return events

    def _check_deadlines(self, server: "_ForkServer") -> list[Event]:
        self._checked = time.monotonic()
        for helper in self._helpers.values():
            owing = bool(helper.owed and helper.channel)
            if helper.deadline and helper.deadline.passed(owing, FROZEN_SECONDS):
                log.warning("A grammar helper froze for %g s, and is replaced", FROZEN_SECONDS)
                self.stop(helper, "the helper froze")
        seconds = FROZEN_SECONDS if server.ready else self._start_seconds
        if server.deadline.passed(self._server_owes(), seconds):
            log.warning("The grammar helpers' fork server froze for %g s, and is replaced", seconds)
            if not server.ready:  # It may be waiting for a slow disk, or for a conversion.
                self._start_seconds *= 2
            return self._lose_server("the helpers' fork server froze")
        if not server.pinged and any(helper.sequences for helper in self._helpers.values()):
            server.pinged = True
            server.tell(Ping())
        return []

    def _server_owes(self) -> bool:
        changing = any(not (each.deadline and each.channel) for each in self._helpers.values())
        return changing or (self._server is not None and self._server.pinged)

    def _lose_server(self, cause: str) -> list[Event]:
        events: list[Event] = [(h, Exit(h.number, cause)) for h in self._helpers.values()]
        _disconnect_all(self._helpers)
        if self._server:
            self._server.end()
            self._server = None
        return events


class _ForkServer:
    """Its messages are tiny and at most a few for each helper, so sending one never waits."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ours, theirs = socket.socketpair()
        arguments = [theirs.fileno(), os.getpid(), msgspec.json.encode(vocabulary).decode()]
        with ours, theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "stoker.structured_output.process",
                    *map(str, arguments),
                ],
                # A write to a full pipe would wait, and a panic would print the client's text.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # Ctrl-C is for the caller to act on.
            )
            connection = socket.socket(fileno=ours.detach())
        self.control = Channel[Forked | Exit | Ping](connection, Forked | Exit | Ping)
        self.deadline = _Deadline(self.process.pid)
        self.ready = self.pinged = False
        self.end = weakref.finalize(self, _end, connection, self.process)

    def tell(self, message: Kill | Ping) -> None:
        with suppress(ChannelClosed):  # Polling finds that out too.
            self.control.send(message)


def _end(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # Inside a call to a stuck disk, it cannot die yet.
        process.wait(CHECK_SECONDS)


def _disconnect_all(helpers: dict[int, Helper]) -> None:
    while helpers:
        helpers.popitem()[1].disconnect()


def _cpu_seconds(pid: int) -> float:
    """Unlike /proc, this needs no file descriptor."""
    if not system.LINUX:
        return time.monotonic()  # So no process is ever taken for frozen.
    clock = ctypes.c_int()
    with suppress(OSError):
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return time.clock_gettime(clock.value)
    return 0.0

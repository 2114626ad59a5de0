"""Matchers' processes as their user sees them. None is started until one is needed."""

import os
import socket
import subprocess
import sys
import threading
import weakref

import msgspec

from stoker import system
from stoker.channel import Channel, Closed
from stoker.grammar.protocol import Begin, Opening, Reply
from stoker.messages import Grammar, Vocabulary

Matcher = Channel[Reply]


class Pool:
    """Keeps some matchers between sequences, and with them the grammars that they compiled."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._idle: dict[Matcher, Grammar | None] = {}  # With what each last had, oldest first.
        self._parent: _Parent | None = None
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._idle)

    def begin(self, opening: Opening) -> Matcher:
        """A matcher that owes its first reply. This does not wait for a process to start."""
        with open(system.anonymous_file("stoker-grammar"), "w+b") as file, self._lock:
            file.write(msgspec.msgpack.encode(opening))
            file.seek(0)
            while True:
                reused = self._reuse(opening.guidance.grammar)
                matcher = reused or self._fork(opening.guidance.vocabulary)
                try:
                    matcher.send(Begin(), [file.fileno()])
                except Closed:
                    if reused:  # It was idle for too long.
                        matcher.close()
                        continue
                return matcher

    def keep(self, matcher: Matcher, grammar: Grammar | None) -> None:
        """Take back one that owes nothing."""
        with self._lock:
            self._idle[matcher] = grammar
            if len(self._idle) > self._kept:
                oldest = next(iter(self._idle))
                del self._idle[oldest]
                oldest.close()

    def _reuse(self, grammar: Grammar | None) -> Matcher | None:
        alike = (matcher for matcher, last in self._idle.items() if last == grammar)
        matcher = next(alike, None) or next(iter(self._idle), None)
        if matcher:
            del self._idle[matcher]
        return matcher

    def _fork(self, vocabulary: Vocabulary) -> Matcher:
        if self._parent is None or self._parent.process.poll() is not None:
            self._parent = _Parent(vocabulary)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._parent.control, [b"."], [theirs.fileno()])
        return Channel(ours, Reply)


class _Parent:
    """It ends when its socket closes, and its matchers with it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.control, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), msgspec.json.encode(vocabulary).decode()]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stoker.grammar.process", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # Ctrl-C is for the caller to act on.
            )
        weakref.finalize(self, _end, self.control, self.process)


def _end(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    process.kill()
    process.wait()


def _close_all(matchers: dict[Matcher, Grammar | None]) -> None:
    for matcher in matchers:
        matcher.close()

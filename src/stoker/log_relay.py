"""The relay between a server's processes and its standard error, which may stop taking writes.

The first process puts a pipe in place of its standard error, and its descendants inherit that. One
thread always empties the pipe into a bounded buffer, and another writes the buffer out. So only
that thread can wait for a stuck reader or disk, and no other process needs a thread to log.
"""

import fcntl
import os
import re
import select
import struct
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stoker import system

BUFFER_BYTES = 1 << 20
PIPE_BYTES = 1 << 20
FLUSH_SECONDS = 1

_STDERR = 2
_USUAL_COLUMNS = 80
# Tells descendants of the relay: the pipe's inode, its capacity, and the terminal's columns or 0.
_VARIABLE = "_STOKER_LOG_RELAY"
# Lines that are for the relay itself. Log text never has a NUL, which `printable` escapes.
_DROPPED = re.compile(rb"\0dropped (\d+)\n")
_END = b"\0end\n"


class Relay:
    """Moves bytes from `source` to `target`, and counts the lines for which there was no room."""

    def __init__(self, source: int, target: int, notice: Callable[[int], str]) -> None:
        """`notice` makes the line that says how many were dropped."""
        self.dropped_lines = 0
        self._source, self._target, self._notice = source, target, notice
        self._buffer = bytearray()
        self._unreported = 0
        self._skipping = False  # The start of the current line was dropped.
        self._ended = False
        self._rest = b""  # Of a line that a full disk took only the start of.
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write, name="log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="log-reader", daemon=True).start()

    def join(self, seconds: float) -> None:
        self._writer.join(seconds)

    def _read(self) -> None:
        # After the end it only discards, for a descendant that is slow to die.
        while chunk := os.read(self._source, PIPE_BYTES):
            chunk, end, _ = chunk.partition(_END)
            with self._changed:
                self._count_dropped(sum(map(int, _DROPPED.findall(chunk))))
                self._keep(_DROPPED.sub(b"", chunk))
                self._ended = self._ended or bool(end)
                self._changed.notify()
        os.close(self._source)
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _keep(self, chunk: bytes) -> None:
        """Whole lines are kept or dropped, so that a JSON log stays readable."""
        if self._skipping:
            _, newline, chunk = chunk.partition(b"\n")
            self._skipping = not newline
        if len(self._buffer) < BUFFER_BYTES:
            self._buffer += chunk
            return
        if not self._buffer.endswith(b"\n") and len(self._buffer) < 2 * BUFFER_BYTES:
            rest, newline, chunk = chunk.partition(b"\n")
            self._buffer += rest + newline
        if chunk:
            self._skipping = not chunk.endswith(b"\n")
            self._count_dropped(len(chunk.splitlines()))

    def _count_dropped(self, lines: int) -> None:
        self.dropped_lines += lines
        self._unreported += lines

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._buffer or self._ended)
                data, self._buffer = bytes(self._buffer), bytearray()
                reported = self._unreported if data.endswith(b"\n") else 0
                self._unreported -= reported
            if not data:
                os.close(self._target)
                return
            unwritten = self._write_lines(data)
            notice = f"{self._notice(reported)}\n".encode() if reported else b""
            if unwritten or self._write_lines(notice):
                with self._changed:
                    self._unreported += reported
                    self._count_dropped(unwritten.count(b"\n"))

    def _write_lines(self, data: bytes) -> bytes:
        """Returns the lines that are lost. One that was begun is finished by a later call."""
        self._rest = self._write_out(self._rest)
        unwritten = data if self._rest else self._write_out(data)
        if 0 < len(unwritten) < len(data) and not data.endswith(b"\n" + unwritten):
            rest, newline, unwritten = unwritten.partition(b"\n")
            self._rest = rest + newline
        return unwritten

    def _write_out(self, data: bytes) -> bytes:
        """Returns what a closed pipe, a lost terminal or a full disk did not take."""
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._target, view) :]
            except BlockingIOError:  # Whoever shares the descriptor made it non-blocking.
                select.select([], [self._target], [])
            except OSError:
                break
        return bytes(view)


_own: Relay | None = None


@contextmanager
def relaying(notice: Callable[[int], str]) -> Iterator[None]:
    """Relay this process's standard error, unless an ancestor already does."""
    global _own
    system.open_standard_streams()
    if _inherited():
        yield
        return
    columns = 0
    if os.isatty(_STDERR):
        columns = os.get_terminal_size(_STDERR).columns or _USUAL_COLUMNS
    source, sink = os.pipe()
    capacity = system.enlarge_pipe(sink, PIPE_BYTES)
    original = os.dup(_STDERR)
    _own = Relay(source, os.dup(_STDERR), notice)
    os.environ[_VARIABLE] = f"{os.fstat(sink).st_ino} {capacity} {columns}"
    os.dup2(sink, _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
        del os.environ[_VARIABLE]
        os.write(sink, _END)
        os.close(sink)
        _own.join(FLUSH_SECONDS)


def dropped_lines() -> int:
    """By all processes, if this is the one that relays."""
    return _own.dropped_lines if _own else 0


def terminal_columns() -> int:
    """The width of the terminal behind the relay, or 0 if there is no relay or no terminal."""
    return (_inherited() or (0, 0))[1]


class Backpressure:
    """Tells a process when to drop its own lines, since the relay's process has been stopped."""

    def __init__(self) -> None:
        self._capacity = (_inherited() or (0, 0))[0]
        self._dropped = 0

    def admits_line(self) -> bool:
        if self._capacity and _unread_bytes() > self._capacity // 2:
            self._dropped += 1
            return False
        if self._dropped:
            os.write(_STDERR, b"\0dropped %d\n" % self._dropped)
            self._dropped = 0
        return True


def _unread_bytes() -> int:
    with suppress(OSError):  # The relay has ended, and this is no pipe.
        return int(struct.unpack("i", fcntl.ioctl(_STDERR, termios.FIONREAD, bytes(4)))[0])
    return 0


def _inherited() -> tuple[int, int] | None:
    """The pipe's capacity and the terminal's columns, if standard error is a relay's pipe."""
    inode, capacity, columns = map(int, os.environ.get(_VARIABLE, "0 0 0").split())
    return (capacity, columns) if inode and inode == os.fstat(_STDERR).st_ino else None

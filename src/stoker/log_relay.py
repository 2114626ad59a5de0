"""Relays the output of the server's processes to standard error, so that none can block on it.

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
from typing import NamedTuple

from stoker import system

BUFFER_BYTES = 1 << 20
PIPE_BYTES = 1 << 20
FLUSH_SECONDS = 1

_STDERR = 2
_DEFAULT_COLUMNS = 80
# Tells descendants the relay pipe's inode, its capacity, and the terminal's columns or 0.
_ENV_VAR = "_STOKER_LOG_RELAY"
# Control lines for the relay itself. Log text has no NUL, since `escape_control_chars` escapes it.
_DROPPED_MARKER = re.compile(rb"\0dropped (\d+)\n")
_END_MARKER = b"\0end\n"


class Relay:
    """Copies bytes from the fd `source` to the fd `target`, and counts the lines that it drops."""

    def __init__(self, source: int, target: int, format_notice: Callable[[int], str]) -> None:
        """Start relaying. `format_notice` makes the line that says how many lines were dropped."""
        self.dropped_lines = 0
        self._source = source
        self._target = target
        self._format_notice = format_notice
        self._buffer = bytearray()
        self._unreported = 0  # Dropped lines that no notice has counted yet.
        self._is_skipping_line = False  # The start of the current line was dropped.
        self._has_ended = False
        self._unfinished_line = b""  # The rest of a line of which a full disk took only the start.
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write_loop, name="log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read_loop, name="log-reader", daemon=True).start()

    def join(self, seconds: float) -> None:
        """Wait up to `seconds` for the buffer to be written, once the source has ended."""
        self._writer.join(seconds)

    def _read_loop(self) -> None:
        # Reading goes on after the end marker, so that a descendant that exits late cannot block.
        while chunk := os.read(self._source, PIPE_BYTES):
            chunk, end, _ = chunk.partition(_END_MARKER)
            with self._changed:
                self._count_dropped(sum(map(int, _DROPPED_MARKER.findall(chunk))))
                self._buffer_chunk(_DROPPED_MARKER.sub(b"", chunk))
                self._has_ended = self._has_ended or bool(end)
                self._changed.notify()
        os.close(self._source)
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def _buffer_chunk(self, chunk: bytes) -> None:
        """Buffer a chunk, or drop it if the buffer is full.

        Only whole lines are dropped, so that a JSON log stays readable.
        """
        if self._is_skipping_line:
            _, newline, chunk = chunk.partition(b"\n")
            self._is_skipping_line = not newline
        if len(self._buffer) < BUFFER_BYTES:
            self._buffer += chunk
            return
        if not self._buffer.endswith(b"\n") and len(self._buffer) < 2 * BUFFER_BYTES:
            rest, newline, chunk = chunk.partition(b"\n")
            self._buffer += rest + newline
        if chunk:
            self._is_skipping_line = not chunk.endswith(b"\n")
            self._count_dropped(len(chunk.splitlines()))

    def _count_dropped(self, lines: int) -> None:
        self.dropped_lines += lines
        self._unreported += lines

    def _write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._buffer or self._has_ended)
                data = bytes(self._buffer)
                self._buffer = bytearray()
                reported = self._unreported if data.endswith(b"\n") else 0
                self._unreported -= reported
            if not data:
                os.close(self._target)
                return
            unwritten = self._write_lines(data)
            notice = f"{self._format_notice(reported)}\n".encode() if reported else b""
            if unwritten or self._write_lines(notice):
                with self._changed:
                    self._unreported += reported
                    self._count_dropped(unwritten.count(b"\n"))

    def _write_lines(self, data: bytes) -> bytes:
        """Write `data`, and return the lines that failed. A later call finishes a partial line."""
        self._unfinished_line = self._write_bytes(self._unfinished_line)
        unwritten = data if self._unfinished_line else self._write_bytes(data)
        if 0 < len(unwritten) < len(data) and not data.endswith(b"\n" + unwritten):
            rest, newline, unwritten = unwritten.partition(b"\n")
            self._unfinished_line = rest + newline
        return unwritten

    def _write_bytes(self, data: bytes) -> bytes:
        """Write `data`, and return what a closed pipe, a lost terminal or a full disk refused."""
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._target, view) :]
            except BlockingIOError:  # Whoever shares the descriptor made it non-blocking.
                select.select([], [self._target], [])
            except OSError:
                break
        return bytes(view)


_relay: Relay | None = None


@contextmanager
def relay_stderr(format_notice: Callable[[int], str]) -> Iterator[None]:
    """Relay this process's standard error, unless an ancestor already does."""
    global _relay
    system.open_standard_streams()
    if _find_relay_pipe():
        yield
        return
    columns = 0
    if os.isatty(_STDERR):
        columns = os.get_terminal_size(_STDERR).columns or _DEFAULT_COLUMNS
    source, sink = os.pipe()
    capacity = system.enlarge_pipe(sink, PIPE_BYTES)
    original = os.dup(_STDERR)
    _relay = Relay(source, os.dup(_STDERR), format_notice)
    os.environ[_ENV_VAR] = f"{os.fstat(sink).st_ino} {capacity} {columns}"
    os.dup2(sink, _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
        del os.environ[_ENV_VAR]
        os.write(sink, _END_MARKER)
        os.close(sink)
        _relay.join(FLUSH_SECONDS)


def dropped_lines() -> int:
    """The lines dropped in all of the server's processes, or 0 if this one runs no relay."""
    return _relay.dropped_lines if _relay else 0


def terminal_columns() -> int:
    """The width of the terminal behind the relay, or 0 if there is no relay or no terminal."""
    pipe = _find_relay_pipe()
    return pipe.terminal_columns if pipe else 0


class Backpressure:
    """Makes a process drop its own log lines while the relay is not reading, as after SIGSTOP."""

    def __init__(self) -> None:
        pipe = _find_relay_pipe()
        self._capacity = pipe.capacity_bytes if pipe else 0
        self._dropped = 0

    def can_write_line(self) -> bool:
        """Whether the pipe has room. If not, the line is counted, and reported once it has."""
        if self._capacity and _unread_bytes() > self._capacity // 2:
            self._dropped += 1
            return False
        if self._dropped:
            os.write(_STDERR, b"\0dropped %d\n" % self._dropped)
            self._dropped = 0
        return True


def _unread_bytes() -> int:
    """The bytes that wait in the relay's pipe."""
    with suppress(OSError):  # The relay has ended, and standard error is no longer a pipe.
        return int(struct.unpack("i", fcntl.ioctl(_STDERR, termios.FIONREAD, bytes(4)))[0])
    return 0


class _RelayPipe(NamedTuple):
    """What a process knows of the relay that reads its standard error."""

    capacity_bytes: int
    terminal_columns: int


def _find_relay_pipe() -> _RelayPipe | None:
    """Describe the relay's pipe, or return None if standard error is not such a pipe."""
    inode, capacity, columns = map(int, os.environ.get(_ENV_VAR, "0 0 0").split())
    if inode and inode == os.fstat(_STDERR).st_ino:
        return _RelayPipe(capacity, columns)
    return None

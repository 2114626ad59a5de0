"""A file of results, changed only in ways that a kill at any point leaves readable and complete.

Appending and erasing need no second copy and no rename, so a run resumes on a nearly full disk and
on a bind-mounted file. Only putting the results in order needs room.
"""

import codecs
import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.offline.batch.records import FORMAT_VERSION, Record, read_record

_CHUNK = 1 << 16
_OPENING = b'{"id":"stoker-'
_VERSION = re.compile(rb'"stoker-(\d{1,9})-')
_ERASING = b"\x18"  # ASCII's "cancel": the first byte of a line that is being erased.
# The last line while a sorted copy at the end of the file is copied to its start.
_COMMIT = b'{"id":"stoker-2-sorting","start":%d,"size":%d}\n'
_COMMITTED = re.compile(rb'\n\{"id":"stoker-2-sorting","start":(\d+),"size":(\d+)\}\n\Z')


class Span(NamedTuple):
    """A line's bytes, with its newline."""

    start: int
    end: int


class Entry(NamedTuple):
    span: Span
    data: bytes  # Empty for a line that holds nothing any more.
    record: Record | None  # None for that, and for a damaged result.


Spans = Callable[[], Iterable[Span]]  # Can be gone through more than once.


class ResultsFile:
    def __init__(self, path: Path, mode: int = 0o666) -> None:
        """Creates it if need be, locks it, and completes a sort that was interrupted."""
        self.path = path
        self._draft = path.with_name(f".{path.name[:200]}.stoker-draft")
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        try:
            self._lock()
            with suppress(OSError):
                self._draft.unlink()
            tail = os.pread(self._fd, 128, max(0, self.size - 128))
            if commit := _COMMITTED.search(tail):
                self._copy_to_start(int(commit[1]), int(commit[2]))
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    @property
    def mode(self) -> int:
        return stat.S_IMODE(os.fstat(self._fd).st_mode)

    def scan(self) -> Iterator[Entry]:
        """Every line but a torn last one. A file that holds anything else is refused."""
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            number = 1
            while piece := file.readline(_CHUNK):
                if data := piece.removeprefix(codecs.BOM_UTF8).lstrip():
                    start = file.tell() - len(data)
                    if not data.endswith(b"\n"):
                        data += file.readline(_CHUNK)
                    # Another kind of file may be one huge line, so its start is looked at first.
                    if not data.endswith(b"\n") and _may_be_a_result(data):
                        data += file.readline()
                    if entry := self._entry(Span(start, file.tell()), data, number):
                        yield entry
                if (data or piece).endswith(b"\n"):
                    number += 1

    def read(self, span: Span) -> bytes:
        return os.pread(self._fd, span.end - span.start, span.start).rstrip() + b"\n"

    def append(self, line: bytes) -> Span:
        """All of it or, if the disk is full, none of it."""
        start = self.size
        try:
            _write(self._fd, line, start)
        except OSError:
            os.ftruncate(self._fd, start)
            raise
        return Span(start, start + len(line))

    def truncate(self, end: int) -> None:
        """Ends the file with the line that ends there."""
        if end < self.size:
            os.ftruncate(self._fd, end)
        if end and os.pread(self._fd, 1, end - 1) != b"\n":
            self.append(b"\n")

    def erase(self, spans: Spans) -> None:
        """Turns each line into spaces before the next one, which any JSON reader skips.

        A kill can cut a long write short, so one byte first marks the line as being erased.
        """
        for span in spans():
            _write(self._fd, _ERASING, span.start)
        self.sync()
        for span in spans():
            _write(self._fd, b" " * (span.end - span.start - 2), span.start + 1)
        self.sync()
        for span in spans():
            _write(self._fd, b" ", span.start)
            _write(self._fd, b" ", span.end - 1)

    def rewrite(self, spans: Spans) -> None:
        """Leaves just these lines, in this order. The last thing to do with the file."""
        disk = os.fstatvfs(self._fd)
        needed = sum(span.end - span.start for span in spans())
        if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            self._rewrite_by_rename(spans)
        except OSError:  # A bind-mounted file, or one in a folder that we may not change.
            self._rewrite_in_place(spans)

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _entry(self, span: Span, data: bytes, number: int) -> Entry | None:
        if data.startswith((_ERASING + b'"', _ERASING + b" ")):
            return Entry(span, b"", None)
        if span.start and data.startswith(b"\0"):  # Power was lost before it reached the disk.
            return Entry(span, b"", None)
        if record := read_record(data):
            return Entry(span, data.rstrip(), record)
        version = _VERSION.search(data[:_CHUNK])
        if version and int(version[1]) > FORMAT_VERSION:
            raise StokerError(
                f"{self.path} has results of format {int(version[1])}, from a later Stoker.",
                "Nothing was changed. Resume with that version, or choose another --output-file.",
            )
        opening = data[: len(_OPENING)]
        if not _OPENING.startswith(opening.rstrip(b"\0") if span.start else opening):
            raise StokerError(
                f"{self.path} exists, and its line {number} is not a result of run-batch.",
                "Nothing was changed. Move it, or choose another --output-file.",
            )
        return Entry(span, data.rstrip(), None) if data.endswith(b"\n") else None

    def _rewrite_by_rename(self, spans: Spans) -> None:
        old = os.fstat(self._fd)
        try:
            with self._draft.open("xb") as draft:
                os.fchmod(draft.fileno(), self.mode)
                os.fchown(draft.fileno(), old.st_uid, old.st_gid)
                draft.writelines(map(self.read, spans()))
                draft.flush()
                os.fsync(draft.fileno())
            self._draft.replace(self.path)
        finally:
            with suppress(OSError):
                self._draft.unlink()

    def _rewrite_in_place(self, spans: Spans) -> None:
        """The end of the file is the journal. Until its commit line, it only repeats results."""
        start = self.size
        try:
            for span in spans():
                self.append(self.read(span))
            size = self.size - start
            self.sync()
            self.append(_COMMIT % (start, size))
            self.sync()
        except BaseException:
            os.ftruncate(self._fd, start)
            raise
        self._copy_to_start(start, size)

    def _copy_to_start(self, start: int, size: int) -> None:
        """The two ranges never overlap, so it can be done again after a kill."""
        for offset in range(0, size, _CHUNK):
            _write(self._fd, os.pread(self._fd, min(_CHUNK, size - offset), start + offset), offset)
        self.sync()
        os.ftruncate(self._fd, size)
        self.sync()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.path.samestat(os.fstat(self._fd), self.path.stat())
        except OSError as error:
            taken = isinstance(error, BlockingIOError)  # Some network file systems have no locks.
        if taken:
            raise StokerError(f"Another run is writing {self.path}.", "Wait for it, or stop it.")


def _may_be_a_result(start: bytes) -> bool:
    return start.startswith((_ERASING, b"\0")) or b'"stoker-' in start


def _write(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)

"""A crash-safe file of results: a kill at any point leaves it readable and loses no result.

Appending and erasing need no second copy and no rename, so a run resumes on a nearly full disk and
on a bind-mounted file. Only sorting the results needs free space.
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

from stoker.batch.records import FORMAT_VERSION, ResultSummary, parse_summary
from stoker.errors import StokerError

_CHUNK_BYTES = 1 << 16
_RESULT_PREFIX = b'{"id":"stoker-'
_VERSION = re.compile(rb'"stoker-(\d{1,9})-')
_ERASING = b"\x18"  # ASCII's "cancel": the first byte of a line that is being erased.
# The last line while a sorted copy at the end of the file is copied to its start.
_COMMIT = b'{"id":"stoker-2-sorting","start":%d,"size":%d}\n'
_COMMITTED = re.compile(rb'\n\{"id":"stoker-2-sorting","start":(\d+),"size":(\d+)\}\n\Z')


class ByteRange(NamedTuple):
    """Where a line lies in the file, with its newline."""

    start: int
    end: int


class Entry(NamedTuple):
    """One line of the file."""

    byte_range: ByteRange
    data: bytes  # Empty for an erased line.
    summary: ResultSummary | None  # None for an erased line or a damaged result.


ByteRanges = Callable[[], Iterable[ByteRange]]  # A function, so that it can be iterated again.


class OutputFile:
    """An open and locked file of results, one JSON object per line."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        """Open or create the file, lock it, and complete a sort that was interrupted."""
        self.path = path
        self._temporary_path = path.with_name(f".{path.name[:200]}.stoker-draft")
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        try:
            self._lock()
            with suppress(OSError):
                self._temporary_path.unlink()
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
        """Yield every line but a torn last one. Raises StokerError for any other kind of file."""
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            number = 1
            while piece := file.readline(_CHUNK_BYTES):
                if data := piece.removeprefix(codecs.BOM_UTF8).lstrip():
                    start = file.tell() - len(data)
                    if not data.endswith(b"\n"):
                        data += file.readline(_CHUNK_BYTES)
                    # Another kind of file may be one huge line, so its start is looked at first.
                    if not data.endswith(b"\n") and _may_be_a_result(data):
                        data += file.readline()
                    if entry := self._parse_entry(ByteRange(start, file.tell()), data, number):
                        yield entry
                if (data or piece).endswith(b"\n"):
                    number += 1

    def read(self, byte_range: ByteRange) -> bytes:
        return (
            os.pread(self._fd, byte_range.end - byte_range.start, byte_range.start).rstrip() + b"\n"
        )

    def append(self, line: bytes) -> ByteRange:
        """Append all of the line or, if the disk is full, none of it."""
        start = self.size
        try:
            _write_all(self._fd, line, start)
        except OSError:
            os.ftruncate(self._fd, start)
            raise
        return ByteRange(start, start + len(line))

    def truncate(self, end: int) -> None:
        """Cut the file after the line that ends at `end`, adding its newline if that is missing."""
        if end < self.size:
            os.ftruncate(self._fd, end)
        if end and os.pread(self._fd, 1, end - 1) != b"\n":
            self.append(b"\n")

    def erase(self, byte_ranges: ByteRanges) -> None:
        """Overwrite lines with spaces, which any JSON reader skips before the next line.

        A kill can cut a long write short, so one byte first marks the line as being erased.
        """
        for byte_range in byte_ranges():
            _write_all(self._fd, _ERASING, byte_range.start)
        self.sync()
        for byte_range in byte_ranges():
            _write_all(
                self._fd, b" " * (byte_range.end - byte_range.start - 2), byte_range.start + 1
            )
        self.sync()
        for byte_range in byte_ranges():
            _write_all(self._fd, b" ", byte_range.start)
            _write_all(self._fd, b" ", byte_range.end - 1)

    def rewrite(self, byte_ranges: ByteRanges) -> None:
        """Keep only these lines, in this order. Afterwards the file may only be closed."""
        disk = os.fstatvfs(self._fd)
        needed = sum(byte_range.end - byte_range.start for byte_range in byte_ranges())
        if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            self._rewrite_by_rename(byte_ranges)
        except OSError:  # A bind-mounted file, or one in a read-only directory.
            self._rewrite_in_place(byte_ranges)

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _parse_entry(self, byte_range: ByteRange, data: bytes, number: int) -> Entry | None:
        """Classify a line. Returns None for a torn last line, and refuses one that is no result."""
        if data.startswith((_ERASING + b'"', _ERASING + b" ")):
            return Entry(byte_range, b"", None)
        if byte_range.start and data.startswith(
            b"\0"
        ):  # Power was lost before it reached the disk.
            return Entry(byte_range, b"", None)
        if summary := parse_summary(data):
            return Entry(byte_range, data.rstrip(), summary)
        version = _VERSION.search(data[:_CHUNK_BYTES])
        if version and int(version[1]) > FORMAT_VERSION:
            raise StokerError(
                f"{self.path} has results of format {int(version[1])}, from a later Stoker.",
                "Nothing was changed. Resume with that version, or choose another --output-file.",
            )
        prefix = data[: len(_RESULT_PREFIX)]
        if not _RESULT_PREFIX.startswith(prefix.rstrip(b"\0") if byte_range.start else prefix):
            raise StokerError(
                f"{self.path} exists, and its line {number} is not a result of run-batch.",
                "Nothing was changed. Move it, or choose another --output-file.",
            )
        return Entry(byte_range, data.rstrip(), None) if data.endswith(b"\n") else None

    def _rewrite_by_rename(self, byte_ranges: ByteRanges) -> None:
        old = os.fstat(self._fd)
        try:
            with self._temporary_path.open("xb") as temporary:
                os.fchmod(temporary.fileno(), self.mode)
                os.fchown(temporary.fileno(), old.st_uid, old.st_gid)
                temporary.writelines(map(self.read, byte_ranges()))
                temporary.flush()
                os.fsync(temporary.fileno())
            self._temporary_path.replace(self.path)
        finally:
            with suppress(OSError):
                self._temporary_path.unlink()

    def _rewrite_in_place(self, byte_ranges: ByteRanges) -> None:
        """Append a sorted copy and a commit line, and then move the copy to the start.

        Until the commit line is written, the copy only repeats results, so a kill does no harm.
        """
        start = self.size
        try:
            for byte_range in byte_ranges():
                self.append(self.read(byte_range))
            size = self.size - start
            self.sync()
            self.append(_COMMIT % (start, size))
            self.sync()
        except BaseException:
            os.ftruncate(self._fd, start)
            raise
        self._copy_to_start(start, size)

    def _copy_to_start(self, start: int, size: int) -> None:
        """Move the sorted copy to the start. The ranges never overlap, so a retry is safe."""
        for offset in range(0, size, _CHUNK_BYTES):
            _write_all(
                self._fd,
                os.pread(self._fd, min(_CHUNK_BYTES, size - offset), start + offset),
                offset,
            )
        self.sync()
        os.ftruncate(self._fd, size)
        self.sync()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = not os.path.samestat(os.fstat(self._fd), self.path.stat())
        except OSError as error:
            is_taken = isinstance(
                error, BlockingIOError
            )  # Some network file systems have no locks.
        if is_taken:
            raise StokerError(f"Another run is writing {self.path}.", "Wait for it, or stop it.")


def _may_be_a_result(start: bytes) -> bool:
    return start.startswith((_ERASING, b"\0")) or b'"stoker-' in start


def _write_all(fd: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)

"""A batch's output file, which is also its only record of what is done.

A result is appended as soon as it exists. Its id holds a digest of the model's name and of its
line, so the next run knows which lines are left, and whether the file is its own at all. At the
end the file is put in the order of the input. The index is on disk, so memory does not grow.
"""

import fcntl
import logging
import os
import re
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from stoker.errors import StokerError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STANDARD_OUTPUT = ("-", "/dev/stdout")

_PREFIX = f"stoker-{FORMAT_VERSION}-"
_OPENING = b'{"id":"%b' % _PREFIX.encode()
_ID = re.compile(rf"{_PREFIX}\d+-([0-9a-f]+)")
_ELSEWHERE = "Nothing was changed. Delete it, or choose another --output-file."


class Result(msgspec.Struct):
    id: str
    custom_id: str | int | None
    response: Any
    error: dict[str, Any] | None


class _Written(msgspec.Struct):
    id: str
    error: dict[str, Any] | None


def result_id(number: int, digest: str) -> str:
    return f"{_PREFIX}{number}-{digest}"


class Results:
    def __init__(self, path: Path | None, file: IO[bytes], index: sqlite3.Connection) -> None:
        """Without a path the file is a stream, which can be neither resumed nor sorted."""
        self._path, self._file, self._index = path, file, index
        index.execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT, start INTEGER)")

    def resume(self, lines: Iterable[tuple[int, str]]) -> int:
        """Takes each line's number and digest, and says how many of them are done already.

        Failures and a torn last line are dropped, so that their lines run again.
        """
        self._index.executemany("INSERT INTO lines VALUES (?, ?, NULL)", lines)
        if self._path is None:
            return 0
        self._index.execute("CREATE INDEX by_digest ON lines (digest, start)")
        done = kept_bytes = 0
        for number, start, data, digest in self._read():
            found = self._index.execute(
                "UPDATE lines SET start = ? WHERE number = "
                "(SELECT number FROM lines WHERE digest = ? AND start IS NULL LIMIT 1)",
                (start, digest),
            )
            if not found.rowcount:
                raise StokerError(
                    f"{self._path} holds results of another input or model: its line {number} "
                    "answers no line of this one.",
                    _ELSEWHERE,
                )
            done, kept_bytes = done + 1, kept_bytes + len(data.removesuffix(b"\n")) + 1
            end = start + len(data) if data.endswith(b"\n") else None
        self._index.execute("DROP INDEX by_digest")
        if done and end != kept_bytes:
            self._rewrite()
        else:  # All that must go is at the end, which needs no room on a full disk.
            self._file.truncate(kept_bytes)
        return done

    def is_due(self, number: int, digest: str) -> bool:
        query = "SELECT digest, start FROM lines WHERE number = ?"
        row = self._index.execute(query, (number,)).fetchone()
        if row is None or row[0] != digest:
            raise StokerError("The input changed during the run.", "Run it again to go on.")
        return row[1] is None

    def add(self, number: int, result: Result) -> None:
        start = self._file.seek(0, os.SEEK_END) if self._path else 0
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._index.execute("UPDATE lines SET start = ? WHERE number = ?", (start, number))

    def finish(self) -> None:
        if self._path is None:
            return
        os.fsync(self._file.fileno())
        query = (
            "SELECT 1 FROM (SELECT start < lag(start) OVER (ORDER BY number) AS early FROM lines) "
            "WHERE early LIMIT 1"
        )
        if self._index.execute(query).fetchone():
            try:
                self._rewrite()
            except OSError as error:
                log.warning("The results are all there, but not in order: %s", error.strerror)

    def close(self) -> None:
        with suppress(OSError):  # The write that failed has been reported.
            self._file.close()

    def _read(self) -> Iterator[tuple[int, int, bytes, str]]:
        """Of each success, its line number, its offset, its bytes and its digest."""
        file, number = self._file, 0
        file.seek(0)
        while opening := file.readline(len(_OPENING)):  # Another file may be one huge line.
            number, start = number + 1, file.tell() - len(opening)
            if not opening.strip():
                continue
            # A machine that lost power can leave zeros in place of the last writes.
            ours = _OPENING.startswith(opening.rstrip(b"\0") if start else opening)
            data = opening + file.readline() if ours else b""
            try:
                written = msgspec.json.decode(data, type=_Written)
            except (ValueError, RecursionError):
                if ours and not data.endswith(b"\n"):
                    return
                written = _Written("", None)
            if not (named := _ID.fullmatch(written.id)):
                raise StokerError(
                    f"{self._path} exists, and its line {number} is not a result of run-batch.",
                    _ELSEWHERE,
                )
            if written.error is None:
                yield number, start, data, named[1]

    def _rewrite(self) -> None:
        """In order, and atomically: a kill leaves the old file or the new."""
        assert self._path
        draft = self._path.with_name(f".{self._path.name[:200]}.stoker-draft")
        draft.unlink(missing_ok=True)
        new = draft.open("x+b")
        try:
            shutil.copymode(self._path, draft)
            _lock(new, draft)
            query = "SELECT number, start FROM lines WHERE start NOT NULL ORDER BY number"
            for number, start in self._index.execute(query):
                self._file.seek(start)
                self._index.execute(
                    "UPDATE lines SET start = ? WHERE number = ?", (new.tell(), number)
                )
                new.write(self._file.readline().removesuffix(b"\n") + b"\n")
            new.flush()
            os.fsync(new.fileno())
            draft.replace(self._path)
            self._file, new = new, self._file
        finally:
            draft.unlink(missing_ok=True)
            new.close()


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        taken = isinstance(error, BlockingIOError)  # Some network file systems have no locks.
    if taken:
        raise StokerError(f"Another run is writing {path}.", "Wait for it, or stop it.")


@contextmanager
def open_results(name: str) -> Iterator[Results]:
    path: Path | None = None
    try:
        given = Path(name).expanduser()
        if name in STANDARD_OUTPUT:
            file: IO[bytes] = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
        elif given.exists() and not given.is_file():
            file = given.open("wb")
        else:
            path = given.resolve()
            file = path.open("a+b")
        with closing(sqlite3.connect("")) as index, closing(Results(path, file, index)) as results:
            if path:
                _lock(file, path)
            yield results
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StokerError(f"Cannot write {name}: {error.strerror}.") from None
    except sqlite3.Error as error:
        raise StokerError(
            f"Cannot keep an index of the batch: {error}.", "Set TMPDIR to a folder with room."
        ) from None

"""Which result answers which line. It is a temporary database, so that memory stays bounded."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.offline.batch.lines import Line
from stoker.offline.batch.output import Span
from stoker.offline.batch.records import Record, line_digest
from stoker.offline.batch.request import BatchRequest

# Past this the database spills into the temporary directory, which may be on the full disk.
CACHE_KIB = 128 << 10

_SCHEMA = f"""
PRAGMA cache_size = -{CACHE_KIB};
PRAGMA journal_mode = OFF;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, text_hash, request, repeat, digest, custom_id, unserved_model,
    start, end, truncated
);
CREATE INDEX by_request ON lines (request, repeat);
CREATE TABLE digests (digest, number, PRIMARY KEY (digest, number)) WITHOUT ROWID;
CREATE TABLE seen (checksum PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE unwanted (start INTEGER PRIMARY KEY, end, superseded);
"""


class Repeats(NamedTuple):
    lines: int
    first: int | None


class Index:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add_line(
        self, line: Line, request: BatchRequest | None, unserved_model: str | None
    ) -> None:
        """Without a request, the line cannot be read and no result answers it."""
        content = request.digest()[:16] if request else b""
        repeat = self._one("SELECT max(repeat) + 1 FROM lines WHERE request = ?", content) or 0
        digest = line_digest(content, repeat)
        custom_id = _checksum(repr(request.custom_id).encode()) if request else None
        self._db.execute(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, 0)",
            (line.number, hash(line.text), content, repeat, digest, custom_id, unserved_model),
        )
        if request:
            self.add_digests(line.number, [digest])

    def add_digests(self, number: int, digests: Iterable[str]) -> None:
        """A result with any of these answers the line."""
        self._db.executemany("INSERT INTO digests VALUES (?, ?)", ((d, number) for d in digests))

    def claim(self, record: Record) -> int | None:
        """The number of a line that the result answers, and that has no other.

        A line that names a model which is not served now would fail, so it keeps only a result
        that this name gave.
        """
        query = "SELECT number FROM digests WHERE digest = ? ORDER BY number LIMIT 1"
        while (number := self._one(query, record.digest)) is not None:
            self._db.execute(
                "DELETE FROM digests WHERE digest = ? AND number = ?", (record.digest, number)
            )
            if self._one(
                "SELECT 1 FROM lines WHERE number = ? AND start IS NULL "
                "AND (unserved_model IS NULL OR unserved_model = ?)",
                *(number, record.model),
            ):
                return number
        return None

    def set_result(self, number: int, span: Span, truncated: bool) -> None:
        query = "UPDATE lines SET start = ?, end = ?, truncated = ? WHERE number = ?"
        self._db.execute(query, (*span, truncated, number))

    def due_digest(self, line: Line) -> str | None:
        """The line's digest, unless it has a result."""
        query = "SELECT text_hash, digest, start FROM lines WHERE number = ?"
        row = self._db.execute(query, (line.number,)).fetchone()
        if row is None or row[0] != hash(line.text):
            raise input_changed()
        return row[1] if row[2] is None else None

    def first_sight(self, data: bytes) -> bool:
        """Whether these bytes are new since `forget_sights`."""
        query = "INSERT OR IGNORE INTO seen VALUES (?)"
        return self._db.execute(query, (_checksum(data),)).rowcount == 1

    def forget_sights(self) -> None:
        self._db.execute("DELETE FROM seen")

    def add_unwanted(self, span: Span, *, superseded: bool) -> None:
        """A line that must leave the output. A superseded one is saved elsewhere first."""
        self._db.execute("INSERT INTO unwanted VALUES (?, ?, ?)", (*span, superseded))

    def superseded(self) -> Iterator[Span]:
        return self._spans("SELECT start, end FROM unwanted WHERE superseded ORDER BY start")

    def unwanted_before(self, end: int) -> Iterator[Span]:
        return self._spans("SELECT start, end FROM unwanted WHERE start < ? ORDER BY start", end)

    def results(self) -> Iterator[Span]:
        """In the order of the input."""
        return self._spans("SELECT start, end FROM lines WHERE start NOT NULL ORDER BY number")

    def count_results(self) -> int:
        return self._one("SELECT count(start) FROM lines") or 0

    def count_truncated(self) -> int:
        return self._one("SELECT sum(truncated) FROM lines") or 0

    def repeated_custom_ids(self) -> Repeats:
        query = (
            "SELECT count(*), min(number) FROM lines WHERE custom_id NOT NULL "
            "AND number NOT IN (SELECT min(number) FROM lines GROUP BY custom_id)"
        )
        return Repeats(*self._db.execute(query).fetchone())

    def _one(self, query: str, *values: object) -> int | None:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _spans(self, query: str, *values: object) -> Iterator[Span]:
        return (Span(*row) for row in self._db.execute(query, values))


def input_changed() -> StokerError:
    return StokerError("The input changed during the run.", "Run it again to go on.")


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]

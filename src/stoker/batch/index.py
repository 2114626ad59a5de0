"""Maps a batch's input lines to their results, in a temporary database that bounds memory."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stoker.batch.input_file import Line
from stoker.batch.output_file import ByteRange
from stoker.batch.records import ResultSummary, line_digest
from stoker.batch.request import BatchRequest
from stoker.errors import StokerError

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


class RepeatedIds(NamedTuple):
    """How many lines repeat an earlier line's custom_id, and the first one that does."""

    lines: int
    first: int | None


class ResultIndex:
    """The input's lines, the result that each has so far, and the results to be removed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add_line(
        self, line: Line, request: BatchRequest | None, unserved_model: str | None
    ) -> None:
        """Record an input line. `request` is None if it is invalid, and then no result matches it.

        `unserved_model` is the model that it names, if this run does not serve that name.
        """
        content = request.digest()[:16] if request else b""
        repeat = (
            self._query_value("SELECT max(repeat) + 1 FROM lines WHERE request = ?", content) or 0
        )
        digest = line_digest(content, repeat)
        custom_id = _checksum(repr(request.custom_id).encode()) if request else None
        self._db.execute(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, 0)",
            (line.number, hash(line.text), content, repeat, digest, custom_id, unserved_model),
        )
        if request:
            self.add_digests(line.number, [digest])

    def add_digests(self, number: int, digests: Iterable[str]) -> None:
        """Let a result with any of these digests match line `number`."""
        self._db.executemany("INSERT INTO digests VALUES (?, ?)", ((d, number) for d in digests))

    def claim(self, summary: ResultSummary) -> int | None:
        """Return the number of a line that this result matches and that has no result yet.

        A line that names a model which is not served in this run would fail, so it keeps only a
        result that came from that name.
        """
        query = "SELECT number FROM digests WHERE digest = ? ORDER BY number LIMIT 1"
        while (number := self._query_value(query, summary.digest)) is not None:
            self._db.execute(
                "DELETE FROM digests WHERE digest = ? AND number = ?", (summary.digest, number)
            )
            if self._query_value(
                "SELECT 1 FROM lines WHERE number = ? AND start IS NULL "
                "AND (unserved_model IS NULL OR unserved_model = ?)",
                *(number, summary.model),
            ):
                return number
        return None

    def set_result(self, number: int, byte_range: ByteRange, truncated: bool) -> None:
        query = "UPDATE lines SET start = ?, end = ?, truncated = ? WHERE number = ?"
        self._db.execute(query, (*byte_range, truncated, number))

    def pending_digest(self, line: Line) -> str | None:
        """Return the line's digest if it still has to run, and None if it has a result."""
        query = "SELECT text_hash, digest, start FROM lines WHERE number = ?"
        row = self._db.execute(query, (line.number,)).fetchone()
        if row is None or row[0] != hash(line.text):
            raise input_changed_error()
        return row[1] if row[2] is None else None

    def mark_seen(self, data: bytes) -> bool:
        """Record these bytes, and return whether they are new since `clear_seen`."""
        query = "INSERT OR IGNORE INTO seen VALUES (?)"
        return self._db.execute(query, (_checksum(data),)).rowcount == 1

    def clear_seen(self) -> None:
        self._db.execute("DELETE FROM seen")

    def add_unwanted(self, byte_range: ByteRange, *, superseded: bool) -> None:
        """Mark a result for removal from the output. A superseded one is saved elsewhere first."""
        self._db.execute("INSERT INTO unwanted VALUES (?, ?, ?)", (*byte_range, superseded))

    def superseded(self) -> Iterator[ByteRange]:
        return self._query_ranges("SELECT start, end FROM unwanted WHERE superseded ORDER BY start")

    def unwanted_before(self, end: int) -> Iterator[ByteRange]:
        return self._query_ranges(
            "SELECT start, end FROM unwanted WHERE start < ? ORDER BY start", end
        )

    def results(self) -> Iterator[ByteRange]:
        """Yield the byte ranges of the results, in the order of the input."""
        return self._query_ranges(
            "SELECT start, end FROM lines WHERE start NOT NULL ORDER BY number"
        )

    def count_results(self) -> int:
        return self._query_value("SELECT count(start) FROM lines") or 0

    def count_truncated(self) -> int:
        return self._query_value("SELECT sum(truncated) FROM lines") or 0

    def repeated_custom_ids(self) -> RepeatedIds:
        query = (
            "SELECT count(*), min(number) FROM lines WHERE custom_id NOT NULL "
            "AND number NOT IN (SELECT min(number) FROM lines GROUP BY custom_id)"
        )
        return RepeatedIds(*self._db.execute(query).fetchone())

    def _query_value(self, query: str, *values: object) -> int | None:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _query_ranges(self, query: str, *values: object) -> Iterator[ByteRange]:
        return (ByteRange(*row) for row in self._db.execute(query, values))


def input_changed_error() -> StokerError:
    return StokerError("The input changed during the run.", "Run it again to resume.")


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]

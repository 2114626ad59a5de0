"""A batch's output, which is also its only record of what is done.

A result is appended as soon as it exists, and the file is put in the order of the input at the end.
A later run keeps the results that answer one of its lines under its own weights and flags. Other
successes move to a second file, and come back if a run matches them again.
"""

import logging
import os
import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import msgspec

from stoker.config import ModelConfig
from stoker.errors import StokerError
from stoker.logs import printable, size
from stoker.offline.batch.index import Index
from stoker.offline.batch.lines import Source
from stoker.offline.batch.output import ResultsFile, Span
from stoker.offline.batch.records import Result, read_record, version_1_digests

log = logging.getLogger(__name__)

STANDARD_OUTPUT = ("-", "/dev/stdout")
SUPERSEDED_SUFFIX = ".superseded"


class Results(ABC):
    def __init__(self, index: Index) -> None:
        self.index = index

    def add(self, number: int, result: Result) -> None:
        line = msgspec.json.encode(result) + b"\n"
        span, record = self._write(line), read_record(line)
        self.index.set_result(number, span, record is not None and record.truncated)

    @abstractmethod
    def resume(self, source: Source, model: ModelConfig, setup: str) -> None:
        """Enters the results that still hold in the index, which has the input's lines by now."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def _write(self, line: bytes) -> Span: ...


class StreamResults(Results):
    def __init__(self, stream: IO[bytes], index: Index) -> None:
        super().__init__(index)
        self._stream = stream

    def resume(self, source: Source, model: ModelConfig, setup: str) -> None:
        """A stream cannot be read back."""

    def finish(self) -> None:
        """Nor can it be sorted."""

    def _write(self, line: bytes) -> Span:
        self._stream.write(line)
        self._stream.flush()
        return Span(0, 0)


class FileResults(Results):
    def __init__(self, file: ResultsFile, index: Index, existed: bool) -> None:
        """Reads the file through, so that one of another kind is refused before a model loads."""
        super().__init__(index)
        self._file, self._existed = file, existed
        self._aside_path = file.path.with_name(file.path.name + SUPERSEDED_SUFFIX)
        self._setups: set[str | None] = set()
        self._version_1_models: set[str] = set()
        for record in (entry.record for entry in file.scan() if entry.record):
            self._setups.add(record.setup)
            if record.setup is None and record.model:
                self._version_1_models.add(record.model)

    def resume(self, source: Source, model: ModelConfig, setup: str) -> None:
        setups: set[str | None] = {setup}
        if None in self._setups and self._version_1_may_match(model, setup):
            setups.add(None)
            names = self._version_1_names(model, setup)
            for line in source:
                digests = version_1_digests(names, model.revision, line.text)
                self.index.add_digests(line.number, digests)
        end = self._match(setups)
        if next(self.index.superseded(), None):
            self._set_aside()
        self._file.truncate(end)
        self._file.erase(lambda: self.index.unwanted_before(end))
        # Whoever deleted the output wants a fresh start.
        if self._existed and os.path.isfile(self._aside_path):
            self._restore(setup)

    def finish(self) -> None:
        self._file.sync()
        results = self.index.results
        in_order = all(first.start < second.start for first, second in pairwise(results()))
        needed = sum(span.end - span.start for span in results())
        if in_order and needed == self._file.size:
            return
        try:
            self._file.rewrite(results)
        except OSError as error:
            if not in_order:
                log.warning(
                    "The results are all there, but not in the input's order: %s. "
                    "With %s free, the same command sorts them",
                    *(error.strerror, size(needed)),
                )

    def _write(self, line: bytes) -> Span:
        return self._file.append(line)

    def _version_1_may_match(self, model: ModelConfig, setup: str) -> bool:
        """Version 1 names its model but not its weights, so look for signs that they changed."""
        if self._setups - {None, setup}:
            return False
        written = self._file.path.stat().st_mtime
        weights = Path(model.name).glob("*.safetensors")
        return all(file.stat().st_mtime <= written for file in weights if file.is_file())

    def _version_1_names(self, model: ModelConfig, setup: str) -> set[str]:
        """The model's name, and the path that the replies give if its folder was moved from there.

        That the old folder is gone is not enough: it may have been deleted, and this be another.
        """
        if not os.path.isdir(model.name):
            return {model.name}
        folder, written = Path(model.name).resolve(), self._file.path.stat().st_mtime
        # A move changes a folder's ctime and not its mtime.
        moved_since = folder.stat().st_mtime <= written < folder.stat().st_ctime
        accepted_before = setup in self._setups
        names = {str(folder)}
        for old in self._version_1_models:
            is_gone = not os.path.isdir(old) or folder.samefile(old)  # Or a link was left there.
            if is_gone and (moved_since or accepted_before or Path(old).name == folder.name):
                names |= {os.path.abspath(old), os.path.realpath(old)}
        return names

    def _match(self, setups: set[str | None]) -> int:
        """Gives each result to its line or marks it unwanted. Returns the end of the last kept."""
        end = unchecked = other_setup = other_line = damaged = 0
        for span, data, record in self._file.scan():
            # A sort that was killed leaves second copies. Failed lines run again.
            if not data or (record and record.failed) or not self.index.first_sight(data):
                self.index.add_unwanted(span, superseded=False)
                continue
            if record is None:
                damaged += 1
            elif record.setup not in setups:
                other_setup += 1
            elif number := self.index.claim(record):
                self.index.set_result(number, span, record.truncated)
                end = span.end
                if record.setup is None:
                    unchecked += 1
                continue
            else:
                other_line += 1
            self.index.add_unwanted(span, superseded=True)
        for count, finding in (
            (other_setup, "are of other weights or flags"),
            (other_line, "answer no line of this input and model"),
            (damaged, "are damaged"),
            (unchecked, "are kept by the model's name: format 1 records no weights or flags"),
        ):
            if count:
                log.warning("%s earlier results %s", f"{count:,}", finding)
        return end

    def _set_aside(self) -> None:
        """They are on the disk in the second file before any of them leaves the output."""
        path = self._aside_path
        try:
            with closing(ResultsFile(path, self._file.mode)) as aside:
                self._copy_superseded(aside)
        except OSError as error:
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
            needed = sum(span.end - span.start for span in self.index.superseded())
            raise StokerError(
                f"Cannot move the results that no longer match to {path}: {error.strerror}.",
                f"Nothing was changed. Make room for {size(needed)} there, go back to the earlier "
                "input, model and flags, or choose another --output-file.",
            ) from None
        log.warning("The results that no longer match were moved to %s", printable(str(path)))
        if path.stat().st_dev != self._file.path.stat().st_dev:
            log.warning("That file is outside the output's mount: copy it out of a container")

    def _copy_superseded(self, aside: ResultsFile) -> None:
        end = 0
        self.index.forget_sights()
        for entry in aside.scan():
            self.index.first_sight(entry.data)
            end = entry.span.end
        aside.truncate(end)
        try:
            for line in map(self._file.read, self.index.superseded()):
                if self.index.first_sight(line.rstrip()):
                    aside.append(line)
            aside.sync()
        except OSError:
            aside.truncate(end)
            raise

    def _restore(self, setup: str) -> None:
        count = 0
        with closing(ResultsFile(self._aside_path)) as aside:
            for _, data, record in aside.scan():
                if not record or record.failed or record.setup != setup:
                    continue
                if number := self.index.claim(record):
                    self.index.set_result(number, self._write(data + b"\n"), record.truncated)
                    count += 1
        if count:
            where = printable(str(self._aside_path))
            log.info("%s results match again, and were copied back from %s", f"{count:,}", where)


@contextmanager
def open_results(name: str) -> Iterator[Results]:
    resumable = False
    try:
        with ExitStack() as stack:
            index, path = stack.enter_context(closing(Index())), Path(name).expanduser()
            if name in STANDARD_OUTPUT:
                stream = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
                yield StreamResults(stack.enter_context(stream), index)
            elif (existed := path.exists()) and not path.is_file():
                yield StreamResults(stack.enter_context(path.open("wb")), index)
            else:
                file = stack.enter_context(closing(ResultsFile(path.resolve())))
                resumable = True
                yield FileResults(file, index, existed)
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = "The results so far are kept, and the same command goes on." if resumable else ""
        raise StokerError(f"Cannot write {name}: {error.strerror}.", remedy) from None
    except sqlite3.Error as error:
        raise StokerError(
            f"Cannot keep an index of the batch: {error}.", "Set TMPDIR to a folder with room."
        ) from None

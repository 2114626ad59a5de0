"""Writes and resumes a batch's output, which is also its only record of what is done.

A result is appended as soon as it exists, and the file is sorted into the order of the input at the
end. A later run keeps the results that match one of its lines under its own weights and flags.
Other successful results move to OUTPUT.superseded, and come back if a run matches them again.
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

from stoker.batch.index import ResultIndex
from stoker.batch.input_file import InputFile
from stoker.batch.output_file import ByteRange, OutputFile
from stoker.batch.records import BatchRequestOutput, parse_summary, version_1_digests
from stoker.config import ModelConfig
from stoker.errors import StokerError
from stoker.logs import escape_control_chars, format_bytes

log = logging.getLogger(__name__)

STANDARD_OUTPUT = ("-", "/dev/stdout")
SUPERSEDED_SUFFIX = ".superseded"


class ResultWriter(ABC):
    """Where a batch's results go: a file, which can be resumed, or a stream."""

    def __init__(self, index: ResultIndex) -> None:
        self.index = index

    def add(self, number: int, result: BatchRequestOutput) -> None:
        line = msgspec.json.encode(result) + b"\n"
        byte_range = self._write(line)
        summary = parse_summary(line)
        self.index.set_result(number, byte_range, summary is not None and summary.truncated)

    @abstractmethod
    def resume(self, input_file: InputFile, model: ModelConfig, setup: str) -> None:
        """Record in the index the earlier results that are still valid.

        The input's lines must already be in the index. `setup` is this run's `setup_digest`.
        """

    @abstractmethod
    def finish(self) -> None:
        """Sort the results into the order of the input, if that is possible."""

    @abstractmethod
    def _write(self, line: bytes) -> ByteRange: ...


class StreamResultWriter(ResultWriter):
    """Results written to standard output, a pipe or a device."""

    def __init__(self, stream: IO[bytes], index: ResultIndex) -> None:
        super().__init__(index)
        self._stream = stream

    def resume(self, input_file: InputFile, model: ModelConfig, setup: str) -> None:
        """Do nothing, since a stream cannot be read back."""

    def finish(self) -> None:
        """Do nothing, since a stream cannot be sorted."""

    def _write(self, line: bytes) -> ByteRange:
        self._stream.write(line)
        self._stream.flush()
        return ByteRange(0, 0)


class FileResultWriter(ResultWriter):
    """Results written to a regular file."""

    def __init__(self, file: OutputFile, index: ResultIndex, existed: bool) -> None:
        """Scan the file, so that another kind of file is refused before the model loads."""
        super().__init__(index)
        self._file = file
        self._existed = existed
        self._superseded_path = file.path.with_name(file.path.name + SUPERSEDED_SUFFIX)
        self._setups: set[str | None] = set()
        self._version_1_models: set[str] = set()
        for summary in (entry.summary for entry in file.scan() if entry.summary):
            self._setups.add(summary.setup)
            if summary.setup is None and summary.model:
                self._version_1_models.add(summary.model)

    def resume(self, input_file: InputFile, model: ModelConfig, setup: str) -> None:
        setups: set[str | None] = {setup}
        if None in self._setups and self._version_1_may_match(model, setup):
            setups.add(None)
            names = self._version_1_names(model, setup)
            for line in input_file:
                digests = version_1_digests(names, model.revision, line.text)
                self.index.add_digests(line.number, digests)
        end = self._match_results(setups)
        if next(self.index.superseded(), None):
            self._move_superseded()
        self._file.truncate(end)
        self._file.erase(lambda: self.index.unwanted_before(end))
        # Whoever deleted the output wants a fresh start.
        if self._existed and os.path.isfile(self._superseded_path):
            self._restore(setup)

    def finish(self) -> None:
        self._file.sync()
        results = self.index.results
        is_sorted = all(first.start < second.start for first, second in pairwise(results()))
        needed_bytes = sum(byte_range.end - byte_range.start for byte_range in results())
        if is_sorted and needed_bytes == self._file.size:
            return
        try:
            self._file.rewrite(results)
        except OSError as error:
            if not is_sorted:
                log.warning(
                    "The results are all there, but not in the input's order: %s. "
                    "With %s free, the same command sorts them",
                    *(error.strerror, format_bytes(needed_bytes)),
                )

    def _write(self, line: bytes) -> ByteRange:
        return self._file.append(line)

    def _version_1_may_match(self, model: ModelConfig, setup: str) -> bool:
        """Whether nothing suggests that the weights changed, which version 1 does not record."""
        if self._setups - {None, setup}:
            return False
        written = self._file.path.stat().st_mtime
        weights = Path(model.name).glob("*.safetensors")
        return all(file.stat().st_mtime <= written for file in weights if file.is_file())

    def _version_1_names(self, model: ModelConfig, setup: str) -> set[str]:
        """Return the model's name, and any earlier path that its directory was moved from.

        That the old directory is gone is not enough: it may have been deleted, and this may be
        another model.
        """
        if not os.path.isdir(model.name):
            return {model.name}
        directory = Path(model.name).resolve()
        written = self._file.path.stat().st_mtime
        # A move changes a directory's ctime and not its mtime.
        moved_since = directory.stat().st_mtime <= written < directory.stat().st_ctime
        accepted_before = setup in self._setups
        names = {str(directory)}
        for old in self._version_1_models:
            is_gone = not os.path.isdir(old) or directory.samefile(old)  # Or a link was left there.
            if is_gone and (moved_since or accepted_before or Path(old).name == directory.name):
                names |= {os.path.abspath(old), os.path.realpath(old)}
        return names

    def _match_results(self, setups: set[str | None]) -> int:
        """Assign each result to its line or mark it unwanted. Returns the end of the last kept."""
        end = unchecked = other_setup = other_line = damaged = 0
        for byte_range, data, summary in self._file.scan():
            # A sort that was killed leaves second copies. Failed lines run again.
            if not data or (summary and summary.failed) or not self.index.mark_seen(data):
                self.index.add_unwanted(byte_range, superseded=False)
                continue
            if summary is None:
                damaged += 1
            elif summary.setup not in setups:
                other_setup += 1
            elif number := self.index.claim(summary):
                self.index.set_result(number, byte_range, summary.truncated)
                end = byte_range.end
                if summary.setup is None:
                    unchecked += 1
                continue
            else:
                other_line += 1
            self.index.add_unwanted(byte_range, superseded=True)
        for count, finding in (
            (other_setup, "are of other weights or flags"),
            (other_line, "match no line of this input and model"),
            (damaged, "are damaged"),
            (unchecked, "are kept by the model's name: format 1 records no weights or flags"),
        ):
            if count:
                log.warning("%s earlier results %s", f"{count:,}", finding)
        return end

    def _move_superseded(self) -> None:
        """Copy the superseded results to their file, and sync it before any leaves the output."""
        path = self._superseded_path
        try:
            with closing(OutputFile(path, self._file.mode)) as superseded_file:
                self._copy_superseded(superseded_file)
        except OSError as error:
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
            needed_bytes = sum(
                byte_range.end - byte_range.start for byte_range in self.index.superseded()
            )
            raise StokerError(
                f"Cannot move the results that no longer match to {path}: {error.strerror}.",
                f"Nothing was changed. Free {format_bytes(needed_bytes)} there, go back to the "
                "earlier "
                "input, model and flags, or choose another --output-file.",
            ) from None
        log.warning(
            "The results that no longer match were moved to %s", escape_control_chars(str(path))
        )
        if path.stat().st_dev != self._file.path.stat().st_dev:
            log.warning("That file is outside the output's mount: copy it out of a container")

    def _copy_superseded(self, superseded_file: OutputFile) -> None:
        """Append the superseded results that the file lacks: all of them, or on an error none."""
        end = 0
        self.index.clear_seen()
        for entry in superseded_file.scan():
            self.index.mark_seen(entry.data)
            end = entry.byte_range.end
        superseded_file.truncate(end)
        try:
            for line in map(self._file.read, self.index.superseded()):
                if self.index.mark_seen(line.rstrip()):
                    superseded_file.append(line)
            superseded_file.sync()
        except OSError:
            superseded_file.truncate(end)
            raise

    def _restore(self, setup: str) -> None:
        """Copy back from OUTPUT.superseded the results that match this run."""
        count = 0
        with closing(OutputFile(self._superseded_path)) as superseded_file:
            for _, data, summary in superseded_file.scan():
                if not summary or summary.failed or summary.setup != setup:
                    continue
                if number := self.index.claim(summary):
                    self.index.set_result(number, self._write(data + b"\n"), summary.truncated)
                    count += 1
        if count:
            where = escape_control_chars(str(self._superseded_path))
            log.info("%s results match again, and were copied back from %s", f"{count:,}", where)


@contextmanager
def open_results(name: str) -> Iterator[ResultWriter]:
    """Open the output, and turn errors of the file or the index into StokerErrors."""
    is_resumable = False
    try:
        with ExitStack() as stack:
            index = stack.enter_context(closing(ResultIndex()))
            path = Path(name).expanduser()
            if name in STANDARD_OUTPUT:
                stream = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
                yield StreamResultWriter(stack.enter_context(stream), index)
            elif (existed := path.exists()) and not path.is_file():
                yield StreamResultWriter(stack.enter_context(path.open("wb")), index)
            else:
                file = stack.enter_context(closing(OutputFile(path.resolve())))
                is_resumable = True
                yield FileResultWriter(file, index, existed)
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = (
            "The results so far are kept, and the same command resumes." if is_resumable else ""
        )
        raise StokerError(f"Cannot write {name}: {error.strerror}.", remedy) from None
    except sqlite3.Error as error:
        raise StokerError(
            f"Cannot keep an index of the batch: {error}.",
            "Set TMPDIR to a directory with free space.",
        ) from None

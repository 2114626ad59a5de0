"""Checksums of a model's files, which prove that a restarted process reads the same content."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from stoker.checkpoint import filenames
from stoker.checkpoint.files import ReadFailed, read_error
from stoker.checkpoint.sentence_transformers import settings_files
from stoker.checkpoint.source import needs_conversion
from stoker.config import Config
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import FILES_CHANGED, Checksums

_ABSENT = b""  # The checksum of an optional file that is not there.
_MAX_CHANGES_SHOWN = 4


class FilesChanged(CheckpointError):
    """The model's files differ from those of the first load.

    Restarting the process cannot help, so the supervisor does not try.
    """

    def __init__(self, details: str) -> None:
        super().__init__(
            f"{FILES_CHANGED}: {details}",
            "\nPut the files back, or restart the server to use the new ones.",
        )


def model_checksums(directories: Iterable[Path]) -> Checksums:
    """Hash the small files that a weight holder reads."""
    paths = []
    for directory in directories:
        paths += [directory / name for name in ("config.json", *filenames.QUANTIZATION)]
        paths += [directory / name for name in settings_files(directory)]
        paths += sorted(directory.glob(filenames.ASCEND_QUANTIZATION))
    return _hash_files(paths)


def api_server_checksums(config: Config, model: Path, tokenizer: Path | None) -> Checksums:
    """Hash the files that an API server reads."""
    paths = [model / name for name in filenames.MODEL]
    if config.sampling.generation_config not in ("auto", "vllm"):
        paths.append(Path(config.sampling.generation_config, "generation_config.json"))
    if tokenizer:
        paths += [tokenizer / name for name in filenames.TOKENIZER]
        if needs_conversion(tokenizer, config.model.tokenizer_mode):
            paths += [tokenizer / name for name in filenames.SLOW_TOKENIZER]
        if not config.chat.chat_template:
            paths += [tokenizer / name for name in filenames.TEMPLATE]
        if config.multimodal.is_enabled:
            paths += [model / name for name in filenames.PROCESSOR]
    return _hash_files(paths)


def tokenizer_checksums(checksums: Checksums) -> Checksums:
    """Select the checksums of the tokenizer's files."""
    tokenizer_files = filenames.TOKENIZER + filenames.SLOW_TOKENIZER
    return {
        path: checksum for path, checksum in checksums.items() if Path(path).name in tokenizer_files
    }


def verify(expected: Checksums) -> None:
    """Hash these small files again, and raise FilesChanged if any differs."""
    compare(expected, _hash_files(map(Path, expected)))


@contextmanager
def verify_after_reading(expected: Checksums) -> Iterator[None]:
    """Verify the files after a `with` block that reads them.

    If one has changed, FilesChanged replaces any error that the change caused in the block.
    """
    try:
        yield
    finally:
        verify(expected)


def compare(expected: Checksums, found: Checksums) -> None:
    """Raise FilesChanged, naming the files, if two sets of checksums differ."""
    changes = []
    for path in sorted(expected.keys() | found.keys()):
        before, now = expected.get(path, _ABSENT), found.get(path, _ABSENT)
        if before == now:
            continue
        if before == _ABSENT:
            changes.append(f"{path} is new")
        elif now == _ABSENT:
            changes.append(f"{path} is gone")
        else:
            changes.append(f"{path} has other content")
    if changes:
        raise FilesChanged(format_changes(changes))


@contextmanager
def report_errors_as_changes() -> Iterator[None]:
    """Wrap a second read of files that were once valid, so that a fault is reported as a change.

    An I/O error passes through, since it says nothing about the content.
    """
    try:
        yield
    except (FilesChanged, ReadFailed):
        raise
    except CheckpointError as error:
        raise FilesChanged(str(error)) from None


def format_changes(changes: list[str]) -> str:
    """Join the first few changes into one sentence, and count the rest."""
    num_hidden = len(changes) - _MAX_CHANGES_SHOWN
    more = f", and {num_hidden} more" if num_hidden > 0 else ""
    return f"{', '.join(changes[:_MAX_CHANGES_SHOWN])}{more}."


def _hash_files(paths: Iterable[Path]) -> Checksums:
    checksums = {}
    for path in paths:
        try:
            checksums[str(path)] = blake3(path.read_bytes()).digest()
        except FileNotFoundError:
            checksums[str(path)] = _ABSENT
        except OSError as error:
            raise read_error(path, error) from None
    return checksums

"""Checksums of a model's files, by which a process knows that it reads what the first one read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from stoker.checkpoint import names
from stoker.checkpoint.files import ReadFailed, cannot_read
from stoker.checkpoint.source import needs_conversion
from stoker.config import Config
from stoker.control import FILES_CHANGED, Checksums
from stoker.errors import CheckpointError

ABSENT = b""  # The checksum of an optional file that is not there.
MAX_NAMED = 4


class FilesChanged(CheckpointError):
    """Starting the process again cannot help, so the supervisor does not try."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"{FILES_CHANGED}: {how}",
            "\nPut the files back, or restart the server to use the new ones.",
        )


def model_checksums(folders: Iterable[Path]) -> Checksums:
    """Of the small files that a weight holder reads."""
    paths = []
    for folder in folders:
        paths += [folder / name for name in ("config.json", *names.QUANTIZATION)]
        paths += sorted(folder.glob(names.ASCEND_QUANTIZATION))
    return _checksums(paths)


def front_checksums(config: Config, model: Path, tokenizer: Path | None) -> Checksums:
    """Of the files that an API server reads."""
    paths = [model / name for name in names.MODEL]
    if config.sampling.generation_config not in ("auto", "vllm"):
        paths.append(Path(config.sampling.generation_config, "generation_config.json"))
    if tokenizer:
        paths += [tokenizer / name for name in names.TOKENIZER]
        if needs_conversion(tokenizer, config.model.tokenizer_mode):
            paths += [tokenizer / name for name in names.OTHER_TOKENIZER]
        if not config.chat.template:
            paths += [tokenizer / name for name in names.TEMPLATE]
        if config.media.enabled:
            paths += [model / name for name in names.PROCESSOR]
    return _checksums(paths)


def of_tokenizer(checksums: Checksums) -> Checksums:
    own = names.TOKENIZER + names.OTHER_TOKENIZER
    return {path: checksum for path, checksum in checksums.items() if Path(path).name in own}


def verify(expected: Checksums) -> None:
    """Read these small files, and raise if any has changed."""
    compare(expected, _checksums(map(Path, expected)))


@contextmanager
def unchanged(expected: Checksums) -> Iterator[None]:
    """For a block that reads these files. A change is reported in place of what it caused."""
    try:
        yield
    finally:
        verify(expected)


def compare(expected: Checksums, found: Checksums) -> None:
    changes = []
    for path in sorted(expected.keys() | found.keys()):
        before, now = expected.get(path, ABSENT), found.get(path, ABSENT)
        if before == now:
            continue
        if before == ABSENT:
            changes.append(f"{path} is new")
        elif now == ABSENT:
            changes.append(f"{path} is gone")
        else:
            changes.append(f"{path} has other content")
    if changes:
        raise FilesChanged(listed(changes))


@contextmanager
def read_before() -> Iterator[None]:
    """For reading files that were once found to be good, so that any fault in them is a change."""
    try:
        yield
    except (FilesChanged, ReadFailed):
        raise
    except CheckpointError as error:
        raise FilesChanged(str(error)) from None


def listed(changes: list[str]) -> str:
    others = len(changes) - MAX_NAMED
    more = f", and {others} more" if others > 0 else ""
    return f"{', '.join(changes[:MAX_NAMED])}{more}."


def _checksums(paths: Iterable[Path]) -> Checksums:
    checksums = {}
    for path in paths:
        try:
            checksums[str(path)] = blake3(path.read_bytes()).digest()
        except FileNotFoundError:
            checksums[str(path)] = ABSENT
        except OSError as error:
            raise cannot_read(path, error) from None
    return checksums

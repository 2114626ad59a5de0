"""Finds an adapter's files, in a directory or on the Hugging Face Hub."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from stoker.checkpoint.filenames import ADAPTER_CONFIG
from stoker.checkpoint.source import is_hub_id
from stoker.config import HubConfig
from stoker.errors import CheckpointError

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # In order of preference.

_NANOSECONDS = 10**9
_COARSE_CLOCK_SECONDS = 2

# The inode, size and times of each file.
FileStates = tuple[tuple[int, ...], ...]


def locate_adapter(name: str) -> str:
    """Return the absolute path that `name` means, or `name` itself if it is a model id."""
    path = os.path.expanduser(name)
    is_on_hub = is_hub_id(name) and not os.path.exists(path)
    return name if is_on_hub else str(Path(path).absolute())


def find_adapter(
    name: str, hub: HubConfig, before_download: Callable[[int], None]
) -> tuple[Path, Path]:
    """Return the adapter's config and weight file. `before_download` gets the bytes to fetch."""
    directory = Path(locate_adapter(name))
    if not directory.is_absolute():
        directory = _download(name, hub, before_download)
    if not directory.is_dir():
        problem = "is not a directory" if directory.exists() else "does not exist"
        raise CheckpointError(
            f"{name} {problem}.", f"Name the directory that holds {ADAPTER_CONFIG}, or a model id."
        )
    present = [file for file in (ADAPTER_CONFIG, *WEIGHT_FILES) if (directory / file).is_file()]
    return directory / ADAPTER_CONFIG, directory / _choose_weight_file(name, present)


def stat_adapter(name: str) -> FileStates:
    """A value that changes whenever an adapter's files do. It is empty if there are none here."""
    states = []
    for file in (ADAPTER_CONFIG, *WEIGHT_FILES):
        with suppress(OSError):
            stat = Path(name, file).stat()
            states.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return tuple(states)


def could_change_unseen(states: FileStates) -> bool:
    """Whether a file is so new that a file system with whole seconds would hide another write."""
    return any(
        ctime_ns % _NANOSECONDS == 0
        and abs(time.time() - ctime_ns / _NANOSECONDS) <= _COARSE_CLOCK_SECONDS
        for *_, ctime_ns in states
    )


def _choose_weight_file(name: str, files: Collection[str]) -> str:
    if ADAPTER_CONFIG not in files:
        raise CheckpointError(
            f"{name} has no {ADAPTER_CONFIG}.", "Name an adapter that PEFT has saved."
        )
    for file in WEIGHT_FILES:
        if file in files:
            return file
    raise CheckpointError(f"{name} has no {WEIGHT_FILES[0]}.")


def _download(name: str, hub: HubConfig, before_download: Callable[[int], None]) -> Path:
    # Imported here: huggingface_hub takes longer to import than an adapter takes to read.
    from stoker.checkpoint.hub import Repository, Snapshot, open_snapshot

    def required_files(snapshot: Snapshot) -> list[str]:
        return [ADAPTER_CONFIG, _choose_weight_file(name, snapshot.files)]

    before_download(0)
    snapshot = open_snapshot(Repository(name, "main", hub), required_files)
    files = required_files(snapshot)
    before_download(sum(snapshot.files[file] for file in snapshot.missing_files(files)))
    snapshot.fetch(files)
    snapshot.record_revision()
    return snapshot.directory

"""Reads a checkpoint's small text and JSON files: UTF-8, with any line endings."""

import json
from pathlib import Path
from typing import Any

from stoker.errors import CheckpointError

LFS_MAGIC = b"version https://git-lfs"


class ReadFailed(CheckpointError):
    """An I/O error. It says nothing about the file's content, and may be temporary."""


def read_error(path: Path, error: OSError, remedy: str = "") -> CheckpointError:
    """The error for a failed read. Only a missing file counts as the checkpoint's fault."""
    error_class = CheckpointError if isinstance(error, FileNotFoundError) else ReadFailed
    return error_class(f"Cannot read {path}: {error.strerror}.", remedy)


def lfs_pointer_error(path: Path) -> CheckpointError:
    """The error to raise for a Git LFS pointer that is in a file's place."""
    return CheckpointError(
        f"{path} is a Git LFS pointer, not the file itself.",
        "Run `git lfs pull` in that directory.",
    )


def read_model_text(path: Path) -> str:
    """Read a text file of a checkpoint. Any failure is a CheckpointError."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise read_error(path, error) from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    if text.startswith(LFS_MAGIC.decode()):
        raise lfs_pointer_error(path)
    return text


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a file that holds a JSON object. A missing `optional` file gives an empty one."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_model_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value

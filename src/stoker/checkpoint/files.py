"""Reading the small files that people edit, however their editors saved them."""

import json
from pathlib import Path
from typing import Any

from stoker.errors import CheckpointError

LFS_MAGIC = b"version https://git-lfs"


class ReadFailed(CheckpointError):
    """A fault of the disk or the system, which says nothing of the file's content and may pass."""


def cannot_read(path: Path, error: OSError, remedy: str = "") -> CheckpointError:
    kind = CheckpointError if isinstance(error, FileNotFoundError) else ReadFailed
    return kind(f"Cannot read {path}: {error.strerror}.", remedy)


def encoding_of(start: bytes) -> str:
    """The codec for a text file that begins with these bytes."""
    found = json.detect_encoding(start)  # By a BOM, or by the zeros of a first ASCII character.
    return "utf-8-sig" if found == "utf-8" else found


def read_text(path: Path) -> str:
    """Raises OSError or UnicodeDecodeError; the caller knows what the file is for."""
    data = path.read_bytes()
    return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")


def lfs_pointer(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in that folder."
    )


def read_model_text(path: Path) -> str:
    try:
        text = read_text(path)
    except OSError as error:
        raise cannot_read(path, error) from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    if text.startswith(LFS_MAGIC.decode()):
        raise lfs_pointer(path)
    return text


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_model_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value

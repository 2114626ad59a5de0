"""Reads file: URLs, but only from under --allowed-local-media-path."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stoker import system
from stoker.multimodal.inputs import InvalidImage

MAX_PATH_CHARACTERS = 4096


def read_local_file(url: str, directory: Path, max_bytes: int) -> bytes:
    """Read up to `max_bytes` of a regular file under `directory`. It may block indefinitely."""
    try:
        root = Path(os.path.realpath(directory))
        path = Path(os.path.realpath(_path_of(url)))
        # This check comes first, so that no error reveals which files exist elsewhere.
        if root not in path.parents:
            raise InvalidImage("is outside the directory of --allowed-local-media-path.")
        with open(_open_below(root, path.relative_to(root).parts), "rb") as file:
            status = os.fstat(file.fileno())
            _check_regular(status)
            return file.read(min(status.st_size, max_bytes))
    except OSError as error:
        if system.is_out_of_files(error):
            raise
        raise InvalidImage(f"cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise InvalidImage("is not a valid file URL, such as file:///photos/a.jpg.") from None


def _path_of(url: str) -> str:
    parts = urlsplit(url[: MAX_PATH_CHARACTERS + 1])
    is_local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
    if not is_local or len(url) > MAX_PATH_CHARACTERS:
        raise ValueError
    return unquote(parts.path, errors="surrogateescape")


def _open_below(root: Path, names: tuple[str, ...]) -> int:
    """Open a path below `root` one component at a time, and return its descriptor.

    No symlink is followed: the path was already resolved, so any link was put there after the
    check.
    """
    directory_flags = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
    parent = os.open(root, directory_flags)
    try:
        for name in names[:-1]:
            grandparent = parent
            parent = os.open(name, directory_flags, dir_fd=grandparent)
            os.close(grandparent)
        # Check before opening, since opening a device file can have side effects.
        _check_regular(os.stat(names[-1], dir_fd=parent, follow_symlinks=False))
        return os.open(names[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    finally:
        os.close(parent)


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise InvalidImage("is not a regular file.")

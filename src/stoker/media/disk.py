"""Reading `file:` URLs from the one folder that the operator allows."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stoker import system
from stoker.media.failure import BadImage

MAX_PATH_CHARACTERS = 4096


def read_file(url: str, folder: Path, limit: int) -> bytes:
    """At most `limit` bytes. It may block for ever, as any file system can."""
    try:
        root, path = Path(os.path.realpath(folder)), Path(os.path.realpath(_path_of(url)))
        # Before any other complaint, so that nothing is told of what exists elsewhere.
        if root not in path.parents:
            raise BadImage("is outside the folder of --allowed-local-media-path.")
        with open(_open_below(root, path.relative_to(root).parts), "rb") as file:
            status = os.fstat(file.fileno())
            _check_regular(status)
            return file.read(min(status.st_size, limit))
    except OSError as error:
        if system.is_out_of_files(error):
            raise
        raise BadImage(f"cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise BadImage("is not a valid file URL, such as file:///photos/a.jpg.") from None


def _path_of(url: str) -> str:
    parts = urlsplit(url[: MAX_PATH_CHARACTERS + 1])
    local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
    if not local or len(url) > MAX_PATH_CHARACTERS:
        raise ValueError
    return unquote(parts.path, errors="surrogateescape")


def _open_below(root: Path, names: tuple[str, ...]) -> int:
    """Follows no link: any that is there now was put in after the path was checked."""
    folders = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
    parent = os.open(root, folders)
    try:
        for name in names[:-1]:
            parent, above = os.open(name, folders, dir_fd=parent), parent
            os.close(above)
        # Merely opening a device can act on it.
        _check_regular(os.stat(names[-1], dir_fd=parent, follow_symlinks=False))
        return os.open(names[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    finally:
        os.close(parent)


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise BadImage("is not a regular file.")

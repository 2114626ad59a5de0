"""Writes files so that a failed write, as on a full disk, leaves the old contents intact."""

import errno
import fcntl
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

_CANNOT_RENAME = (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS)


def holds_data(path: Path) -> bool:
    """Whether the path is a regular file that is not empty."""
    return path.is_file() and not _is_stream(path) and path.stat().st_size > 0


def check_writable(path: Path) -> None:
    """Raise OSError if the path cannot be written. Leaves no new file behind."""
    if _is_stream(path):
        return  # Opening and closing a pipe would end its reader.
    existed = path.exists()
    path.open("ab").close()
    if not existed:
        path.resolve().unlink()


def replace(path: Path, data: bytes) -> None:
    """Replace a file's contents, keeping its mode and any symbolic link to it."""
    if _is_stream(path):
        _write_stream(path, data)
        return
    path = path.resolve()  # Write through a symbolic link.
    temporary = path.with_name(f".stoker-{os.urandom(8).hex()}.part")
    try:
        _create(temporary, data)
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        _overwrite(path, data)  # A bind-mounted file, or one in a read-only directory.
    finally:
        with suppress(OSError):
            temporary.unlink()


def create_numbered(path: Path, data: bytes) -> Path:
    """Write to the first free name of NAME.json, NAME-2.json and so on, and return it."""
    numbers = count(2)
    candidate = path
    while True:
        try:
            _create(candidate, data)
            return candidate
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(numbers)}")


def append_line(path: Path, line: bytes) -> None:
    """Append a line. As in vLLM, a newline goes before each line but the first."""
    if _is_stream(path):
        _write_stream(path, line)
        return
    with path.open("a+b", buffering=0) as file:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        _extend(file.fileno(), size, line)


def _create(path: Path, data: bytes) -> None:
    with path.open("xb", buffering=0) as file:
        try:
            _extend(file.fileno(), 0, data)
        except BaseException:
            path.unlink()
            raise


def _overwrite(path: Path, data: bytes) -> None:
    """Overwrite in place. The new tail is written first, so a full disk changes no old byte."""
    with path.open("r+b") as file:
        size = os.fstat(file.fileno()).st_size
        _extend(file.fileno(), size, data[size:])
        file.write(data[:size])
        file.truncate(len(data))


def _extend(fd: int, size: int, data: bytes) -> None:
    """Append all of `data` to a file of that size, or none of it."""
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(fd, data[written:], size + written)
        os.fsync(fd)
    except BaseException:
        os.ftruncate(fd, size)
        raise


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device, or where this command's own output goes."""
    if not path.exists() or path.is_dir():
        return False
    own = (Path("/dev/stdout"), Path("/dev/stderr"))
    return not path.is_file() or any(each.exists() and each.samefile(path) for each in own)


def _write_stream(path: Path, data: bytes) -> None:
    with path.open("ab") as stream:
        stream.write(data + b"\n")

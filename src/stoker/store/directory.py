"""Our files in one directory. Any call may block for ever, and none takes a lock."""

import errno
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from stoker.store import entry
from stoker.store.line import Bytes
from stoker.store.permissions import PermissionCheck, default_directory

FOLDER = f"stoker-kv-v{entry.VERSION}"
BUCKETS = 256
ABANDONED_SECONDS = 600  # A temporary file this old has lost its writer.

_PIECE = 4 << 20
_ENTRY = re.compile(r"[0-9a-f]{64}\.kv")
_TEMPORARY = re.compile(r"[0-9a-f]{32}\.part")
_DIRECT = getattr(os, "O_DIRECT", 0)
# Blocks give away their prompts, so other users get nothing, whatever the umask.
_FILE_MODE, _FOLDER_MODE, _PRIVATE_MODE = 0o660, 0o770, 0o700
# On a network file system, another host's deletion shows as a stale handle.
_GONE = (errno.ENOENT, errno.ESTALE)


class File(NamedTuple):
    used: float
    size: int
    path: str

    @property
    def name(self) -> bytes | None:
        """None for a temporary file."""
        base = os.path.basename(self.path)
        return bytes.fromhex(base.removesuffix(".kv")) if base.endswith(".kv") else None

    @property
    def abandoned(self) -> bool:
        return self.name is None and time.time() - self.used > ABANDONED_SECONDS


class Directory:
    """Long calls `tick` as they advance. If `checked`, reads and writes may raise UnsafePath."""

    def __init__(
        self,
        path: str,
        *,
        direct: bool = False,
        tick: Callable[[], None] = lambda: None,
        checked: bool = False,
    ) -> None:
        self.root, self.direct, self.tick = os.path.join(path, FOLDER), direct, tick
        self._check: Callable[[], None] = PermissionCheck(self.root) if checked else lambda: None
        self._folder_mode = _PRIVATE_MODE if path == default_directory() else _FOLDER_MODE

    def path_of(self, name: bytes) -> str:
        return f"{self.root}/{name[:1].hex()}/{name.hex()}.kv"

    def look(self, path: str) -> File | None:
        try:
            status = os.lstat(path)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise
        regular = stat.S_ISREG(status.st_mode)
        return File(status.st_mtime, status.st_size, path) if regular else None

    def read(self, name: bytes, size: int) -> memoryview | None:
        """From a file of `size` bytes. None if there is none. Raises Corrupt."""
        try:
            descriptor = self._open(self.path_of(name), os.O_RDONLY, self.direct)
            try:
                self._check()  # After opening, so that a folder planted in between is seen.
                data, count = entry.buffer(size + entry.PAGE), 0
                while got := os.readv(descriptor, [data[count : count + _PIECE]]):
                    count += got
                    self.tick()
                    if count >= size or (self.direct and count % entry.PAGE):
                        break
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise
        return entry.decode(name, data[:count])

    def write(self, name: bytes, payload: Bytes) -> None:
        self.replace(self.path_of(name), entry.encode(name, payload), direct=self.direct)

    def replace(self, path: str, data: Bytes, *, direct: bool = False) -> None:
        """Whole or not at all. There is no fsync: what a power cut tears fails its checksum."""
        folder, flags = os.path.dirname(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        temporary = f"{folder}/{secrets.token_hex(16)}.part"
        self._check()
        try:
            try:
                descriptor = self._open(temporary, flags, direct)
            except FileNotFoundError:
                self._make_folders(folder)
                descriptor = self._open(temporary, flags, direct)
            try:
                self._check()
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(descriptor, rest[:_PIECE]) :]
                    self.tick()
            finally:
                os.close(descriptor)
            os.replace(temporary, path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def touch(self, name: bytes) -> bool:
        """Mark it as used now, if we may. False if it is not there."""
        try:
            os.utime(self.path_of(name), follow_symlinks=False)
        except OSError as error:
            return error.errno not in _GONE
        return True

    def remove(self, path: str) -> bool:
        """Of several who try at once, it is true for one."""
        try:
            os.unlink(path)
        except OSError as error:
            if error.errno in _GONE:
                return False
            raise
        self.tick()
        return True

    def scan(self) -> Iterator[File]:
        """Entries and temporary files. Whatever else lies here is someone else's."""
        for bucket in self.buckets():
            for found in self.listing(bucket.path):
                ours = _ENTRY.fullmatch(found.name) and found.name.startswith(bucket.name)
                if (ours or _TEMPORARY.fullmatch(found.name)) and (file := self.look(found.path)):
                    yield file

    def buckets(self) -> Iterator[os.DirEntry[str]]:
        names = {f"{number:02x}" for number in range(BUCKETS)}
        for found in self.listing(self.root):
            if found.name in names and found.is_dir(follow_symlinks=False):
                yield found

    def listing(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError), os.scandir(folder) as found:
            for each in found:
                self.tick()
                yield each

    def _make_folders(self, folder: str) -> None:
        """Unlike os.makedirs, it gives the parents that it makes the same mode."""
        parent = os.path.dirname(folder)
        if parent and not os.path.lexists(parent):
            self._make_folders(parent)
        with suppress(FileExistsError):
            os.mkdir(folder, self._folder_mode)

    def _open(self, path: str, flags: int, direct: bool) -> int:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | _DIRECT * direct, _FILE_MODE)

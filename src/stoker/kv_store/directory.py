"""The KV store's files in one directory."""

import errno
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from stoker.kv_store import entry
from stoker.kv_store.bulk_channel import Bytes
from stoker.kv_store.permissions import PermissionCheck, default_directory

ROOT_NAME = f"stoker-kv-v{entry.VERSION}"
NUM_BUCKETS = 256  # Subdirectories, named for the first byte of a key.
ABANDONED_SECONDS = 600  # A temporary file this old has lost its writer.

_CHUNK_BYTES = 4 << 20
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_TEMPORARY_NAME = re.compile(r"[0-9a-f]{32}\.part")
_O_DIRECT = getattr(os, "O_DIRECT", 0)
# A prompt can be recovered from its blocks, so other users get no access, whatever the umask.
_FILE_MODE = 0o660
_DIRECTORY_MODE = 0o770
_PRIVATE_DIRECTORY_MODE = 0o700
# On a network file system, another host's deletion shows as a stale handle.
_MISSING_ERRNOS = (errno.ENOENT, errno.ESTALE)


class StoreFile(NamedTuple):
    """A regular file in the store. These sort with the least recently used first."""

    last_used: float  # Its modification time.
    size: int
    path: str

    @property
    def key(self) -> bytes | None:
        """The entry's key, or None for a temporary file."""
        base = os.path.basename(self.path)
        return bytes.fromhex(base.removesuffix(".kv")) if base.endswith(".kv") else None

    @property
    def is_abandoned(self) -> bool:
        """Whether it is a temporary file whose writer has died."""
        return self.key is None and time.time() - self.last_used > ABANDONED_SECONDS


class StoreDirectory:
    """Reads, writes and lists entries. Any call may block for ever, and none takes a lock."""

    def __init__(
        self,
        path: str,
        *,
        direct_io: bool = False,
        tick: Callable[[], None] = lambda: None,
        check_permissions: bool = False,
    ) -> None:
        """Long calls `tick` as they advance. With `check_permissions`, I/O may raise UnsafePath."""
        self.root = os.path.join(path, ROOT_NAME)
        self.direct_io = direct_io
        self._tick = tick
        self._check_permissions: Callable[[], None] = (
            PermissionCheck(self.root) if check_permissions else lambda: None
        )
        is_private = path == default_directory()
        self._directory_mode = _PRIVATE_DIRECTORY_MODE if is_private else _DIRECTORY_MODE

    def path_of(self, key: bytes) -> str:
        return f"{self.root}/{key[:1].hex()}/{key.hex()}.kv"

    def stat(self, path: str) -> StoreFile | None:
        """Describe the file at `path`, or return None if there is no regular file."""
        try:
            status = os.lstat(path)
        except OSError as error:
            if error.errno in _MISSING_ERRNOS:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        return StoreFile(status.st_mtime, status.st_size, path)

    def read(self, key: bytes, file_bytes: int) -> memoryview | None:
        """Return an entry's payload, or None if it is missing. Raises CorruptEntry.

        `file_bytes` is the size that its file should have.
        """
        try:
            fd = self._open(self.path_of(key), os.O_RDONLY, self.direct_io)
            try:
                # After opening, so that a directory planted in between is seen.
                self._check_permissions()
                # A page more than is needed, so that a file that has grown is noticed.
                data = entry.aligned_buffer(file_bytes + entry.PAGE_BYTES)
                total = 0
                while received := os.readv(fd, [data[total : total + _CHUNK_BYTES]]):
                    total += received
                    self._tick()
                    if total >= file_bytes or (self.direct_io and total % entry.PAGE_BYTES):
                        break
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in _MISSING_ERRNOS:
                return None
            raise
        return entry.decode(key, data[:total])

    def write(self, key: bytes, payload: Bytes) -> None:
        self.write_atomically(
            self.path_of(key), entry.encode(key, payload), direct_io=self.direct_io
        )

    def write_atomically(self, path: str, data: Bytes, *, direct_io: bool = False) -> None:
        """Write a temporary file and rename it to `path`.

        There is no fsync, since an entry that a power cut tears fails its checksum.
        """
        parent = os.path.dirname(path)
        temporary = f"{parent}/{secrets.token_hex(16)}.part"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._check_permissions()
        try:
            try:
                fd = self._open(temporary, flags, direct_io)
            except FileNotFoundError:
                self._make_directories(parent)
                fd = self._open(temporary, flags, direct_io)
            try:
                self._check_permissions()
                unwritten = memoryview(data)
                while unwritten:
                    unwritten = unwritten[os.write(fd, unwritten[:_CHUNK_BYTES]) :]
                    self._tick()
            finally:
                os.close(fd)
            os.replace(temporary, path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def touch(self, key: bytes) -> bool:
        """Mark an entry as just used, if permissions allow. Returns False if it is missing."""
        try:
            os.utime(self.path_of(key), follow_symlinks=False)
        except OSError as error:
            return error.errno not in _MISSING_ERRNOS
        return True

    def remove(self, path: str) -> bool:
        """Delete a file. Returns False if it is missing, so only one of several callers wins."""
        try:
            os.unlink(path)
        except OSError as error:
            if error.errno in _MISSING_ERRNOS:
                return False
            raise
        self._tick()
        return True

    def scan(self) -> Iterator[StoreFile]:
        """Yield the entries and temporary files. Files with any other name are not the store's."""
        for bucket in self.list_buckets():
            for found in self.list_directory(bucket.path):
                is_entry = _ENTRY_NAME.fullmatch(found.name) and found.name.startswith(bucket.name)
                is_ours = is_entry or _TEMPORARY_NAME.fullmatch(found.name)
                if is_ours and (file := self.stat(found.path)):
                    yield file

    def list_buckets(self) -> Iterator[os.DirEntry[str]]:
        names = {f"{number:02x}" for number in range(NUM_BUCKETS)}
        for found in self.list_directory(self.root):
            if found.name in names and found.is_dir(follow_symlinks=False):
                yield found

    def list_directory(self, path: str) -> Iterator[os.DirEntry[str]]:
        """Yield what a directory holds, or nothing if it does not exist."""
        with suppress(FileNotFoundError), os.scandir(path) as listing:
            for found in listing:
                self._tick()
                yield found

    def _make_directories(self, path: str) -> None:
        """Create a directory and its parents. Unlike os.makedirs, give them all the same mode."""
        parent = os.path.dirname(path)
        if parent and not os.path.lexists(parent):
            self._make_directories(parent)
        with suppress(FileExistsError):
            os.mkdir(path, self._directory_mode)

    def _open(self, path: str, flags: int, direct_io: bool) -> int:
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        if direct_io:
            flags |= _O_DIRECT
        return os.open(path, flags, _FILE_MODE)

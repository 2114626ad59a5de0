"""Refuses a KV store directory that another user could have planted, or can write to.

Whoever can write entries can change the server's answers.
"""

import errno
import os
import stat
import tempfile
from pathlib import PurePath

TEMPORARY_DIRECTORIES = ("/tmp", "/private/tmp", "/var/tmp", "/dev/shm")
_MAX_LINKS = 40
_SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IWGRP


def default_directory() -> str:
    """The directory for a KV connector that names none. This does not touch the disk."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(cache, "stoker", "kv"))


class UnsafePath(OSError):
    """Another user could tamper with the store's directory.

    It has no errno, so that the tier goes offline, and not merely read-only.
    """


class PermissionCheck:
    """Checks the path to a store's root directory. A call may block for ever.

    The rules hold only below a world-writable directory. Anywhere else the operator chose who may
    write, as for a volume that several users share.
    """

    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)
        self._is_protected = False  # Whether the path is safe for good, and needs no more checks.
        self._new_file_stats: dict[int, os.stat_result] = {}  # By device.

    def __call__(self) -> None:
        """Raise UnsafePath if the path is unsafe.

        Call it on every use, since a cleaner of /tmp may free the name for someone else to take.
        """
        if self._is_protected:
            return
        pending = list(reversed(PurePath(self._root).parts[1:]))
        parent = "/"
        num_links = 0
        is_exposed = False
        while pending:
            path = os.path.normpath(os.path.join(parent, pending.pop()))
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                return
            if os.stat(parent).st_mode & stat.S_IWOTH:
                is_exposed = True
                self._check_owner(path, status)
            if stat.S_ISLNK(status.st_mode):
                num_links += 1
                if num_links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                pending += reversed(PurePath(os.readlink(path)).parts)
                continue
            # The last two are the directory that was named, and the store's root in it.
            if len(pending) < 2 and _is_below_world_writable(path):
                self._check_mode(path, status)
            parent = path
        self._is_protected = not is_exposed

    def _check_owner(self, path: str, status: os.stat_result) -> None:
        """Refuse a path in a world-writable directory if it belongs to another user."""
        if status.st_uid in (0, os.geteuid()) or _is_shared_with_us(path, status):
            return
        # NFS may map our user to another.
        ours = self._stat_new_file(os.path.dirname(path))
        if ours is None or ours.st_uid != status.st_uid:
            raise UnsafePath(
                f"{path} belongs to user {status.st_uid}, in a directory that anyone can write. "
                "Choose a private directory"
            )

    def _check_mode(self, path: str, status: os.stat_result) -> None:
        """Refuse a world-writable directory."""
        if not status.st_mode & stat.S_IWOTH:
            return
        # A file system without permissions, such as SMB or a bucket, shows one mode for all files.
        ours = self._stat_new_file(os.path.dirname(path))
        if ours is None or not ours.st_mode & stat.S_IWOTH:
            raise UnsafePath(
                f"anyone can write {path}, and so change answers. "
                "Choose a private directory, or empty this one and run chmod o-w on it"
            )

    def _stat_new_file(self, directory: str) -> os.stat_result | None:
        """The owner and mode that a new private file gets here, or None if none can be made."""
        device = os.stat(directory).st_dev
        if device not in self._new_file_stats:
            try:
                with tempfile.TemporaryFile(dir=directory) as file:
                    self._new_file_stats[device] = os.fstat(file.fileno())
            except OSError:
                return None
        return self._new_file_stats[device]


def _is_below_world_writable(path: str) -> bool:
    return any(os.stat(parent).st_mode & stat.S_IWOTH for parent in PurePath(path).parents)


def _is_shared_with_us(path: str, status: os.stat_result) -> bool:
    """Whether it is a setgid directory for one of our groups, as on a cluster's scratch disk."""
    temporary = (*TEMPORARY_DIRECTORIES, os.environ.get("TMPDIR") or "/tmp")
    return (
        status.st_mode & (_SHARED_WITH_GROUP | stat.S_IWOTH) == _SHARED_WITH_GROUP
        and status.st_gid in (os.getegid(), *os.getgroups())
        and not any(map(PurePath(path).is_relative_to, temporary))
    )

"""Refusing a store that another user could have planted, or can write: entries decide answers."""

import errno
import os
import stat
import tempfile
from pathlib import PurePath

TEMPORARY_DIRECTORIES = ("/tmp", "/private/tmp", "/var/tmp", "/dev/shm")
_MAX_LINKS = 40
_SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IWGRP


def default_directory() -> str:
    """For a connector that names none. Touches no disk."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(cache, "stoker", "kv"))


class UnsafePath(OSError):
    """It has no errno, so the store is set aside, and not merely taken for read-only."""


class PermissionCheck:
    """Checks the path to a store's folder. A call may block for ever.

    The rules hold only below a world-writable directory. Anywhere else the operator chose who may
    write, as for a volume that several users share.
    """

    def __init__(self, folder: str) -> None:
        self._folder = os.path.abspath(folder)
        self._is_protected = False
        self._new_files: dict[int, os.stat_result] = {}  # By device.

    def __call__(self) -> None:
        """Raises UnsafePath. Cheap enough for every use: a cleaner of /tmp may free the name."""
        if self._is_protected:
            return
        pending = list(reversed(PurePath(self._folder).parts[1:]))
        parent, links, exposed = "/", 0, False
        while pending:
            path = os.path.normpath(os.path.join(parent, pending.pop()))
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                return
            if os.stat(parent).st_mode & stat.S_IWOTH:
                exposed = True
                self._check_owner(path, status)
            if stat.S_ISLNK(status.st_mode):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                pending += reversed(PurePath(os.readlink(path)).parts)
                continue
            # The last two are the directory that was named, and our folder in it.
            if len(pending) < 2 and _is_below_world_writable(path):
                self._check_mode(path, status)
            parent = path
        self._is_protected = not exposed

    def _check_owner(self, path: str, status: os.stat_result) -> None:
        if status.st_uid in (0, os.geteuid()) or _is_shared_with_us(path, status):
            return
        # NFS may map our user to another.
        ours = self._new_file(os.path.dirname(path))
        if ours is None or ours.st_uid != status.st_uid:
            raise UnsafePath(
                f"{path} belongs to user {status.st_uid}, in a directory that anyone can write. "
                "Choose a private directory"
            )

    def _check_mode(self, path: str, status: os.stat_result) -> None:
        if not status.st_mode & stat.S_IWOTH:
            return
        # A file system without permissions, such as SMB or a bucket, shows one mode for all files.
        ours = self._new_file(os.path.dirname(path))
        if ours is None or not ours.st_mode & stat.S_IWOTH:
            raise UnsafePath(
                f"anyone can write {path}, and so change answers. "
                "Choose a private directory, or empty this one and run chmod o-w on it"
            )

    def _new_file(self, directory: str) -> os.stat_result | None:
        """How a private file of ours appears there."""
        device = os.stat(directory).st_dev
        if device not in self._new_files:
            try:
                with tempfile.TemporaryFile(dir=directory) as file:
                    self._new_files[device] = os.fstat(file.fileno())
            except OSError:
                return None
        return self._new_files[device]


def _is_below_world_writable(path: str) -> bool:
    return any(os.stat(parent).st_mode & stat.S_IWOTH for parent in PurePath(path).parents)


def _is_shared_with_us(path: str, status: os.stat_result) -> bool:
    """A colleague's setgid folder for one of our groups, such as on a cluster's scratch disk."""
    temporary = (*TEMPORARY_DIRECTORIES, os.environ.get("TMPDIR") or "/tmp")
    return (
        status.st_mode & (_SHARED_WITH_GROUP | stat.S_IWOTH) == _SHARED_WITH_GROUP
        and status.st_gid in (os.getegid(), *os.getgroups())
        and not any(map(PurePath(path).is_relative_to, temporary))
    )

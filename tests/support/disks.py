"""Small disks and bind-mounted files, in a mount namespace that ends with the test."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

PAGE = os.sysconf("SC_PAGE_SIZE")

_UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")


class MountNamespace:
    """A private mount namespace.

    A command sees its mounts if it is prefixed with `enter`. The test does at `outside(path)`.
    """

    def __init__(self):
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("unshare and nsenter are needed")
        command = [*_UNSHARE, "sh", "-c", "echo ready; exec cat"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._process.stdout.readline():
            self._process.communicate()
            pytest.skip("this user may not make a mount namespace")
        target = f"--target={self._process.pid}"
        self.enter = ["nsenter", target, "--user", "--mount", "--preserve-credentials"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def outside(self, path):
        return Path(f"/proc/{self._process.pid}/root{path}")

    def tmpfs(self, directory, size):
        directory.mkdir(exist_ok=True)
        self._mount("-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory)

    def bind(self, file, mount_point):
        mount_point.touch()
        self._mount("--bind", file, mount_point)

    def fill(self, directory, free=0):
        """Fill a disk until `free` bytes remain, in whole pages. Returns the file that fills it."""
        filler = self.outside(directory / "filler")
        disk = shutil.disk_usage(self.outside(directory))
        filler.write_bytes(b"x" * (disk.free - free))
        return filler

    def _mount(self, *arguments):
        subprocess.run([*self.enter, "mount", *arguments], check=True)

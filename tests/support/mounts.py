"""A FUSE mount that can be frozen, to stand in for a network file system that hangs."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager


def can_mount():
    return bool(shutil.which("bindfs")) and os.access("/dev/fuse", os.R_OK | os.W_OK)


class Mount:
    """Mounts the directory `behind` at `path`. Only `behind` may be read while it is frozen."""

    def __init__(self, directory, *options):
        self.behind = directory / "behind"
        self.path = directory / "mount"
        for each in (self.behind, self.path):
            each.mkdir(parents=True, exist_ok=True)
        command = ["bindfs", "-f", "--no-allow-other", *options, self.behind, self.path]
        self._process = subprocess.Popen(command)
        while not os.path.ismount(self.path):
            if self._process.poll() is not None:
                raise OSError(f"bindfs could not mount {self.path}")
            time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

"""Reads the key file again while the server runs.

The supervisor does this for all API servers, so they agree, a problem is logged once, and a
replacement starts with the last good keys whatever state the file is in.
"""

import logging
import threading
import time

from stoker.config import Secret
from stoker.config.key_file import parse_keys, read_key_file
from stoker.errors import UsageError
from stoker.ipc.control_messages import ApiKeys

log = logging.getLogger(__name__)

READ_INTERVAL_SECONDS = 1.0
STALL_SECONDS = 10.0


class KeyFileWatcher:
    """Holds the last good keys. Only its own thread touches the file, since a disk may stall."""

    def __init__(self, path: str, keys: tuple[Secret, ...]) -> None:
        self.latest = ApiKeys(keys)
        self._path = path
        # The file's bytes or the error, once two reads in a row have agreed on them.
        self._settled: bytes | str | None = None
        self._applied: bytes | str | None = None
        self._read_started: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._read_until_closed, name="key-file", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def update(self) -> None:
        """Apply what has been read since the last call to `latest`. It never blocks."""
        reading = self._settled
        started = self._read_started
        if started is not None and time.monotonic() - started > STALL_SECONDS:
            reading = f"A read of the key file {self._path} has taken over {STALL_SECONDS:g} s."
        if reading is None or reading == self._applied:
            return
        self._applied = reading
        if isinstance(reading, str):
            self._keep_keys(reading)
            return
        try:
            self._replace_keys(parse_keys(self._path, reading, self.latest.keys))
        except UsageError as error:
            self._keep_keys(str(error))

    def _keep_keys(self, problem: str) -> None:
        log.error("%s The last good keys stay in use.", problem)
        self.latest = ApiKeys(self.latest.keys, is_stale=True)

    def _replace_keys(self, keys: tuple[Secret, ...]) -> None:
        if ApiKeys(keys) == self.latest:
            return
        old, new = set(self.latest.keys), set(keys)
        counts = len(new), len(new - old), len(old - new)
        log.info("Read the key file %s: %d in use, %d added, %d removed", self._path, *counts)
        self.latest = ApiKeys(keys)

    def _read_until_closed(self) -> None:
        """Read the file at intervals. What one read alone sees may be a write in progress."""
        previous: bytes | str | None = None
        while not self._closed.wait(READ_INTERVAL_SECONDS):
            self._read_started = time.monotonic()
            try:
                reading: bytes | str = read_key_file(self._path)
            except UsageError as error:
                reading = str(error)
            self._read_started = None
            if reading == previous:
                self._settled = reading
            previous = reading

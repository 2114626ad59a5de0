"""Writing incident files, the JSON records of failures, of which the newest few are kept."""

import atexit
import logging
import os
import queue
import threading
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

MAX_FILES = 20
FLUSH_SECONDS = 0.5


def state_directory() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stoker")


def incident_directory() -> Path:
    return state_directory() / "incidents"


class IncidentWriter:
    """Writes incident files on a thread, so that a stalled disk holds up no recovery."""

    def __init__(self) -> None:
        self._queue = queue.Queue[tuple[Path, bytes] | None](MAX_FILES)
        self._thread: threading.Thread | None = None
        # Two counters, so that each has only one thread that changes it.
        self._num_refused = 0
        self._num_failed = 0

    @property
    def num_dropped(self) -> int:
        return self._num_refused + self._num_failed

    def save(self, path: Path, content: bytes) -> bool:
        """Queue a file. Returns False if it is dropped, as too many still wait for the disk."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_loop, name="incidents", daemon=True)
            self._thread.start()
            atexit.register(self.close)
        try:
            self._queue.put_nowait((path, content))
        except queue.Full:
            self._num_refused += 1
            return False
        return True

    def close(self) -> None:
        """Give the last files a moment to be written."""
        if self._thread:
            atexit.unregister(self.close)
            with suppress(queue.Full):
                self._queue.put_nowait(None)
            self._thread.join(FLUSH_SECONDS)

    def _write_loop(self) -> None:
        for path, content in iter(self._queue.get, None):
            try:
                _write(path, content)
            except OSError as error:
                self._num_failed += 1
                log.warning("The incident file %s cannot be written: %s", path, error.strerror)


def _write(path: Path, content: bytes) -> None:
    """Write one file atomically, and delete the oldest beyond MAX_FILES."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for old in sorted(path.parent.glob("incident-*.json"))[:-MAX_FILES]:
        old.unlink(missing_ok=True)

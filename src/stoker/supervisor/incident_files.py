"""The writer of incident files. It has a thread, so that a stalled disk stalls no recovery."""

import atexit
import logging
import os
import queue
import threading
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

KEPT_FILES = 20
FLUSH_SECONDS = 0.5


def incident_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stoker", "incidents")


class IncidentFiles:
    def __init__(self) -> None:
        self._queue = queue.Queue[tuple[Path, bytes] | None](KEPT_FILES)
        self._writer: threading.Thread | None = None
        self._refused = self._failed = 0  # Each is counted by one thread.

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def save(self, path: Path, content: bytes) -> bool:
        """False if it was dropped, since too many earlier ones still wait for the disk."""
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_all, name="incidents", daemon=True)
            self._writer.start()
            atexit.register(self.close)
        try:
            self._queue.put_nowait((path, content))
        except queue.Full:
            self._refused += 1
            return False
        return True

    def close(self) -> None:
        """Give the last files a moment to be written."""
        if self._writer:
            atexit.unregister(self.close)
            with suppress(queue.Full):
                self._queue.put_nowait(None)
            self._writer.join(FLUSH_SECONDS)

    def _write_all(self) -> None:
        for path, content in iter(self._queue.get, None):
            try:
                _write(path, content)
            except OSError as error:
                self._failed += 1
                log.warning("The incident file %s cannot be written: %s", path, error.strerror)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for old in sorted(path.parent.glob("incident-*.json"))[:-KEPT_FILES]:
        old.unlink(missing_ok=True)

"""When to restart a process that the server can do without."""

import time

STABLE_SECONDS = 60  # A process that ran this long is restarted without backoff.
MAX_BACKOFF_SECONDS = 60


class RestartBackoff:
    """Restarts at once after a first failure, and ever later after those that follow it soon."""

    def __init__(self) -> None:
        self._started_at = 0.0
        self._restart_at = 0.0
        self._seconds = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._restart_at

    def record_start(self) -> None:
        self._started_at = time.monotonic()

    def record_failure(self) -> str:
        """Schedule the next start, and say for the log when that is."""
        now = time.monotonic()
        seconds = 0 if now - self._started_at > STABLE_SECONDS else self._seconds
        self._restart_at = now + seconds
        self._seconds = min(2 * seconds + 1, MAX_BACKOFF_SECONDS)
        return f"in {seconds:g} s" if seconds else "now"

"""Logging for all of the server's processes, and helpers that format text for logs."""

import json
import logging
import re
import sys
import time
from contextlib import AbstractContextManager
from datetime import UTC, datetime

from stoker import log_relay
from stoker.config import LogConfig

_CONTROL_CHARS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class ThrottledLog:
    """Logs each kind of message at most once a minute, for what could happen on every request."""

    INTERVAL_SECONDS = 60

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._next_times: dict[str, float] = {}

    def warning(self, kind: str, text: str) -> None:
        self._write(logging.WARNING, kind, text)

    def error(self, kind: str, text: str) -> None:
        self._write(logging.ERROR, kind, text)

    def _write(self, level: int, kind: str, text: str) -> None:
        if (now := time.monotonic()) >= self._next_times.get(kind, now):
            self._next_times[kind] = now + self.INTERVAL_SECONDS
            self._log.log(level, "%s", escape_control_chars(text))


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON. A caller adds keys with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {"time": when, "level": record.levelname, "logger": record.name}
        fields |= {"pid": record.process, "message": super().format(record)}
        return json.dumps(fields | getattr(record, "fields", {}))


class _StderrStream:
    """A stream that writes to the current sys.stderr, unless the log relay has stopped reading.

    It looks sys.stderr up each time, since a progress bar replaces it to keep lines above itself.
    """

    def __init__(self) -> None:
        self._backpressure = log_relay.Backpressure()

    def write(self, text: str) -> None:
        if self._backpressure.can_write_line():
            sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


def configure(config: LogConfig) -> None:
    """Send this process's logs and warnings to standard error, in the configured format."""
    handler = logging.StreamHandler(_StderrStream())
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if config.format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("stoker").setLevel(config.level)


def relay_stderr() -> AbstractContextManager[None]:
    """Relay standard error, so that neither this process nor its descendants can block on it."""
    return log_relay.relay_stderr(_format_dropped_notice)


def _format_dropped_notice(lines: int) -> str:
    """Format the log line that says how many lines the relay has dropped."""
    text = f"{lines:,} log lines were dropped, since standard error did not take them in time"
    record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, text, None, None)
    record.fields = {"dropped_lines": lines}
    handlers = logging.getLogger().handlers
    return handlers[0].format(record) if handlers else text


def is_json() -> bool:
    """Whether this process logs in JSON."""
    return any(isinstance(h.formatter, _JsonFormatter) for h in logging.getLogger().handlers)


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which file names and exceptions can hold and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def escape_control_chars(text: str) -> str:
    """Escape control characters, with which a client could forge a log line or drive a terminal."""
    return _CONTROL_CHARS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_bytes(num_bytes: float) -> str:
    """Format a number of bytes in binary units, such as "690 MiB" or "5.6 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(num_bytes) < 1024:
            return f"{num_bytes:.0f} {unit}" if unit != "GiB" else f"{num_bytes:.1f} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.1f} TiB"

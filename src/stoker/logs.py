"""One log format for all of the server's processes."""

import json
import logging
import re
import sys
from contextlib import AbstractContextManager
from datetime import UTC, datetime

from stoker import log_relay
from stoker.config import LogConfig

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _JsonLines(logging.Formatter):
    """One object a line. A call adds keys to it with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {"time": when, "level": record.levelname, "logger": record.name}
        fields |= {"pid": record.process, "message": super().format(record)}
        return json.dumps(fields | getattr(record, "fields", {}))


class _Stderr:
    """Whatever sys.stderr is now: a progress bar replaces it, to keep lines above itself."""

    def __init__(self) -> None:
        self._backpressure = log_relay.Backpressure()

    def write(self, text: str) -> None:
        if self._backpressure.admits_line():
            sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


def configure(config: LogConfig) -> None:
    handler = logging.StreamHandler(_Stderr())
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonLines() if config.format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("stoker").setLevel(config.level)


def relayed() -> AbstractContextManager[None]:
    """Within it, neither this process nor its descendants wait for standard error."""
    return log_relay.relaying(_dropped_notice)


def _dropped_notice(lines: int) -> str:
    text = f"{lines:,} log lines were dropped, since standard error did not take them in time"
    record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, text, None, None)
    record.fields = {"dropped_lines": lines}
    handlers = logging.getLogger().handlers
    return handlers[0].format(record) if handlers else text


def is_json() -> bool:
    return any(isinstance(h.formatter, _JsonLines) for h in logging.getLogger().handlers)


def encodable(text: str) -> str:
    """File names and exceptions can hold surrogates, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escape what would let a client's text start a log line or drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}" if unit != "GiB" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"

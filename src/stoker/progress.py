"""Progress through many bytes: a bar on a terminal, and an occasional line in a pipe."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker.logs import is_json, size

log = logging.getLogger(__name__)

LINE_SECONDS = 3.0

Advance = Callable[[int], None]


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Advance]:
    """A total of 0 is unknown: some mirrors of the hub give no sizes."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and not is_json():
        with _bar(label, total) as advance:
            yield advance
    else:
        yield _lines(label, total)


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich import console, markup, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(markup.escape(label), total=total or None)
        yield lambda count: bar.advance(task, count)


def _lines(label: str, total: int) -> Advance:
    done, due = 0, time.monotonic() + LINE_SECONDS

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_SECONDS
            log.info("%s: %s%s", label, size(done), f" of {size(total)}" if total else "")

    return advance

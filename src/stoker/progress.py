"""Progress through long work: a bar on a terminal, and an occasional line in a pipe."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

from stoker import log_relay
from stoker.logs import is_json, size

log = logging.getLogger(__name__)

LINE_SECONDS = 3.0

Advance = Callable[[int], None]


def byte_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """A total of 0 is unknown: some mirrors of the hub give no sizes."""
    if _is_watched():
        return _bar(label, total, 0, of_bytes=True)
    whole = f" of {size(total)}" if total else ""
    return nullcontext(_lines(label, lambda done, _: size(done) + whole))


def count_progress(label: str, total: int, before: int) -> AbstractContextManager[Advance]:
    """`before` were done earlier, and say nothing of the speed."""

    def describe(done: int, seconds: float) -> str:
        left = timedelta(seconds=round((total - before - done) * seconds / done))
        return f"{before + done:,} of {total:,}, {done / seconds:.1f} a second, {left} left"

    if _is_watched():
        return _bar(label, total, before, of_bytes=False)
    return nullcontext(_lines(label, describe))


def _is_watched() -> bool:
    terminal = sys.stderr.isatty() or log_relay.terminal_columns() > 0
    return terminal and log.isEnabledFor(logging.INFO) and not is_json()


@contextmanager
def _bar(label: str, total: int, before: int, of_bytes: bool) -> Iterator[Advance]:
    from rich import console, markup, progress

    amounts: list[progress.ProgressColumn] = [progress.MofNCompleteColumn()]
    if of_bytes:
        amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
    )
    width = log_relay.terminal_columns() or None
    screen = console.Console(stderr=True, force_terminal=True, width=width)
    with progress.Progress(*columns, console=screen, transient=True) as bar:
        task = bar.add_task(markup.escape(label), total=total or None, completed=before)
        yield lambda count: bar.advance(task, count)


def _lines(label: str, describe: Callable[[int, float], str]) -> Advance:
    began = time.monotonic()
    done, due = 0, began + LINE_SECONDS

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if (now := time.monotonic()) >= due:
            due = now + max(LINE_SECONDS, min((now - began) / 20, 60))  # Rarer as hours pass.
            log.info("%s: %s", label, describe(done, now - began))

    return advance

"""Progress on standard error: a bar on a terminal, a plain line now and then in a pipe."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from stoker.bench.reply import Reply

LINE_SECONDS = 10.0

OnReply = Callable[[Reply], None]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, *, shown: bool) -> Iterator[OnReply]:
    if not shown:
        yield lambda reply: None
        return
    display = _bar if sys.stderr.isatty() else _lines
    with display(title, total) as on_reply:
        yield on_reply


@contextmanager
def _bar(title: str, total: int) -> Iterator[OnReply]:
    failed = 0

    def on_reply(reply: Reply) -> None:
        nonlocal failed
        failed += bool(reply.error)
        bar.update(task, advance=1, failed=f"{failed} failed" if failed else "")

    bar = Progress(
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[failed]}", style="red"),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=2,  # Drawing competes with timing chunks for the interpreter.
    )
    task = bar.add_task(title, total=total, failed="")
    with bar:
        yield on_reply


@contextmanager
def _lines(title: str, total: int) -> Iterator[OnReply]:
    done = failed = 0
    start, over = time.monotonic(), threading.Event()

    def on_reply(reply: Reply) -> None:
        nonlocal done, failed
        done += 1
        failed += bool(reply.error)

    def show() -> None:
        say(f"{title}: {done}/{total} done, {failed} failed, {time.monotonic() - start:.0f} s")

    def tick() -> None:
        # By the clock and not by replies, so that a stalled server shows.
        while not over.wait(LINE_SECONDS):
            show()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield on_reply
    finally:
        over.set()
        ticker.join()
    show()

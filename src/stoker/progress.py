"""Progress reporting on standard error: a tqdm bar on a terminal, and occasional lines otherwise.

tqdm is imported only when a bar is drawn, since every process imports this module at start-up.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, redirect_stderr
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from stoker import log_relay
from stoker.logs import format_bytes, is_json

if TYPE_CHECKING:
    from stoker.outputs import PoolingRequestOutput, RequestOutput

log = logging.getLogger(__name__)

MIN_LOG_INTERVAL_SECONDS = 3.0
MAX_LOG_INTERVAL_SECONDS = 60.0
PIPE_INTERVAL_SECONDS = 10.0
# Drawing competes for the interpreter with the benchmark's timing of chunks.
BENCH_REDRAW_SECONDS = 0.5

Advance = Callable[[int], None]
UseTqdm = bool | Callable[..., Any]


def print_status(text: str) -> None:
    """Print a line on standard error, for a command that has no log."""
    print(text, file=sys.stderr, flush=True)


def byte_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """Report on a download or a load. A total of 0 is unknown: some Hub mirrors give no sizes."""
    if _should_draw_bar():
        return _transient_bar(label, total or None, unit="B", unit_scale=True, unit_divisor=1024)
    of_total = f" of {format_bytes(total)}" if total else ""
    return nullcontext(_log_lines(label, lambda done, _: format_bytes(done) + of_total))


def count_progress(label: str, total: int, initial: int) -> AbstractContextManager[Advance]:
    """Report on `total` items. The `initial` ones were done earlier, and do not affect the rate."""

    def describe(done: int, seconds: float) -> str:
        left = timedelta(seconds=round((total - initial - done) * seconds / done))
        return f"{initial + done:,} of {total:,}, {done / seconds:.1f} a second, {left} left"

    if _should_draw_bar():
        return _transient_bar(label, total, initial=initial)
    return nullcontext(_log_lines(label, describe))


@contextmanager
def prompt_progress(
    use_tqdm: UseTqdm, total: int
) -> Iterator[Callable[["RequestOutput | PoolingRequestOutput[Any]"], None]]:
    """Report on a call of `LLM`. As in vLLM, `use_tqdm` may be a function that makes the bar."""
    if not (use_tqdm and total):
        yield lambda output: None
        return
    options = {"total": total, "desc": "Processed prompts", "dynamic_ncols": True}
    if callable(use_tqdm):
        bar = use_tqdm(**options)
    else:
        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        interval = 0.1 if is_interactive else PIPE_INTERVAL_SECONDS
        bar = _make_bar(**options, unit="prompt", mininterval=interval)
    start = time.monotonic()
    num_input_tokens = num_output_tokens = 0

    def advance(output: "RequestOutput | PoolingRequestOutput[Any]") -> None:
        nonlocal num_input_tokens, num_output_tokens
        num_input_tokens += len(output.prompt_token_ids)
        seconds = time.monotonic() - start
        rates = f"{num_input_tokens / seconds:.0f} tokens/s in"
        if isinstance(output.outputs, list):
            num_output_tokens += sum(len(choice.token_ids) for choice in output.outputs)
            rates += f", {num_output_tokens / seconds:.0f} out"
        bar.postfix = rates
        bar.update(1)

    with closing(bar):
        yield advance


@contextmanager
def request_progress(label: str, total: int) -> Iterator[Callable[[bool], None]]:
    """Report on a benchmark. Call the result as each request ends, with whether it failed.

    A thread reports by the clock and not as requests end, so that a stalled server shows.
    """
    num_done = num_failed = 0
    start = time.monotonic()
    stopped = threading.Event()
    bar = _make_bar(desc=label, total=total, unit="req") if sys.stderr.isatty() else None
    interval = PIPE_INTERVAL_SECONDS if bar is None else BENCH_REDRAW_SECONDS

    def record(has_failed: bool) -> None:
        nonlocal num_done, num_failed
        num_done += 1
        if has_failed:
            num_failed += 1

    def report() -> None:
        if bar is None:
            seconds = time.monotonic() - start
            print_status(f"{label}: {num_done}/{total} done, {num_failed} failed, {seconds:.0f} s")
        else:
            bar.n = num_done
            bar.set_postfix_str(f"{num_failed} failed" if num_failed else "")

    def report_until_stopped() -> None:
        while not stopped.wait(interval):
            report()

    reporter = threading.Thread(target=report_until_stopped, daemon=True)
    reporter.start()
    try:
        yield record
    finally:
        stopped.set()
        reporter.join()
        report()
        if bar is not None:
            bar.close()


def _make_bar(**options: Any) -> Any:
    """Make a tqdm bar that starts no thread and no semaphore, since the weight holder forks."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        """A tqdm without the monitor thread."""

        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    # Without the monitor thread, a bar that slows down must check the clock at every update.
    return Bar(**options, miniters=1)


def _should_draw_bar() -> bool:
    is_terminal = sys.stderr.isatty() or log_relay.terminal_columns() > 0
    return is_terminal and log.isEnabledFor(logging.INFO) and not is_json()


@contextmanager
def _transient_bar(label: str, total: int | None, **options: Any) -> Iterator[Advance]:
    """Draw a bar that keeps this process's log lines above it, and is erased at the end."""
    from tqdm.contrib import DummyTqdmFile  # type: ignore[import-untyped]

    # Behind the log relay, standard error is a pipe, which tqdm cannot ask for its width.
    columns = log_relay.terminal_columns()
    ncols = columns - 1 if columns else None
    bar = _make_bar(desc=label, total=total, leave=False, ncols=ncols, **options)
    with closing(bar), redirect_stderr(DummyTqdmFile(sys.stderr)):
        yield bar.update


def _log_lines(label: str, describe: Callable[[int, float], str]) -> Advance:
    """Log `describe(done, seconds)` now and then, and less often the longer the work takes."""
    start = time.monotonic()
    next_log_time = start + MIN_LOG_INTERVAL_SECONDS
    done = 0

    def advance(count: int) -> None:
        nonlocal done, next_log_time
        done += count
        if (now := time.monotonic()) >= next_log_time:
            interval = min((now - start) / 20, MAX_LOG_INTERVAL_SECONDS)
            next_log_time = now + max(MIN_LOG_INTERVAL_SECONDS, interval)
            log.info("%s: %s", label, describe(done, now - start))

    return advance

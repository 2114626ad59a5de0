"""Progress reporting, on a terminal and in a pipe."""

import io
import logging
import sys
import threading

import pytest

from stoker import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def log_info(caplog):
    caplog.set_level(logging.INFO, "stoker")


def test_a_bar_starts_no_thread_and_keeps_other_lines_whole(monkeypatch):
    """The weight holder draws one, and must have no thread when it forks."""
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    threads = set(threading.enumerate())

    with progress.byte_progress("Loading weights", 4 << 20) as advance:
        advance(1 << 20)
        print("a log line", file=sys.stderr)
        assert set(threading.enumerate()) <= threads

    assert sys.stderr is terminal
    assert "\ra log line\n\rLoading weights:  25%" in terminal.getvalue()


def test_a_pipe_gets_log_lines_and_no_bar(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "MIN_LOG_INTERVAL_SECONDS", 0)

    with progress.count_progress("Lines", 10, initial=4) as advance:
        advance(1)

    assert caplog.messages[0].startswith("Lines: 5 of 10, ")
    assert "\r" not in capsys.readouterr().err


def test_a_benchmarks_bar_counts_failures(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)

    with progress.request_progress("Requests", 2) as record:
        record(False)
        record(True)

    last = terminal.getvalue().split("\r")[-1]
    assert "2/2" in last
    assert "1 failed" in last

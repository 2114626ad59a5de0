"""Trials of new grammars: their queue, their cancellation and their processes."""

import asyncio
import errno
import resource
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import psutil
import pytest

from stoker.engine import threads
from stoker.errors import CheckpointError, Unavailable
from stoker.ipc.engine_messages import Grammar, Vocabulary
from stoker.structured_output import checker as module
from stoker.structured_output import pool
from stoker.structured_output.checker import Checker
from stoker.structured_output.protocol import shortage
from stoker.text.tokenizer import Tokenizer
from tests.support.grammars import SPINNING, is_alive, no_free_descriptors
from tests.support.server import wait_until
from tests.support.tiny import write_tokenizer


class Checking:
    def __init__(self, folder):
        ends = tuple(Tokenizer(folder).encode("</s>", special=False))
        self.vocabulary, self.checker = Vocabulary(str(folder), ends), Checker()
        self.trials = self.checker._trials

    def regex(self, pattern):
        return self.checker.fault(self.vocabulary, Grammar("regex", pattern, ""))

    def spinning(self, number):
        return self.checker.fault(self.vocabulary, Grammar("grammar", f"{SPINNING}// {number}", ""))

    @property
    def fork_server(self):
        return psutil.Process(self.trials._pool._server.process.pid)


@pytest.fixture
def checking(tmp_path):
    write_tokenizer(tmp_path, byte_level=True)
    yield (made := Checking(tmp_path))
    made.trials.close()


def test_a_burst_of_quick_grammars_is_served_by_a_few_processes(checking):
    verdicts = [checking.regex(f"a{i}+") for i in range(300)]
    assert [verdict.result(60) for verdict in verdicts] == [None] * 300
    assert "regex parse error" in checking.regex("(").result(60)
    assert len(checking.fork_server.children()) <= 4


def test_slow_grammars_shut_out_no_quick_or_known_one(checking, monkeypatch):
    monkeypatch.setattr(checking.trials._slow, "limit", 1e6)
    monkeypatch.setattr(module, "QUEUE_SECONDS", 1e6)
    assert checking.regex("known").result(60) is None
    slow = [checking.spinning(i) for i in range(4)]
    wait_until(lambda: len(checking.trials._slow.waiting) == 2)
    slow += [checking.spinning(i) for i in range(4, 100)]
    assert checking.regex("known").result(0) is None
    assert checking.regex("new").result(60) is None
    assert len(checking.trials._quick.waiting) > 50
    assert not any(verdict.done() for verdict in slow)


def test_the_queue_of_slow_grammars_is_bounded(checking, monkeypatch):
    monkeypatch.setattr(checking.trials._quick, "limit", 0.02)
    monkeypatch.setattr(checking.trials._slow, "limit", 0.3)
    monkeypatch.setattr(module, "QUEUE_SECONDS", 0.2)
    slow = [checking.spinning(i) for i in range(20)]
    wait(slow, 120)
    refused = [verdict.exception() for verdict in slow if verdict.exception()]
    assert len(refused) >= 8
    assert all(isinstance(error, Unavailable) and "slow" in str(error) for error in refused)
    assert {v.result() for v in slow if not v.exception()} == {module._TOO_MUCH}


def test_a_trial_stops_once_nobody_waits_and_its_time_is_accounted(checking, monkeypatch):
    monkeypatch.setattr(checking.trials._slow, "limit", 1e6)
    first, second, others = checking.spinning(0), checking.spinning(0), []
    wait_until(lambda: any(helper.owed for helper in checking.trials._slow.helpers))
    others += [checking.spinning(i) for i in range(1, 20)]
    for verdict in (first, *others):
        verdict.cancel()
    wait_until(lambda: len(checking.trials._trials) == 1)
    assert not second.done()

    second.cancel()
    wait_until(lambda: not checking.trials._slow.helpers and not checking.trials._pool.busy)
    assert sum(checking.fork_server.cpu_times()[2:4]) >= module.QUICK_SECONDS / 2


def test_frozen_processes_are_replaced(checking, monkeypatch):
    assert checking.regex("a").result(60) is None
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 0.3)
    frozen = [checking.fork_server, *checking.fork_server.children()]
    for each in frozen:
        each.suspend()
    assert checking.regex("b").result(60) is None
    wait_until(lambda: not any(map(is_alive, frozen)))


def test_a_lack_of_descriptors_is_no_verdict(checking):
    with no_free_descriptors():
        error = checking.regex("a").exception(60)
    assert isinstance(error, Unavailable)
    assert "file descriptors" in str(error)
    assert checking.regex("a").result(60) is None


def test_a_fork_server_that_lacks_descriptors_gives_no_verdict(checking):
    assert checking.regex("a").result(60) is None
    server = checking.fork_server
    limits = server.rlimit(resource.RLIMIT_NOFILE)
    server.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    for each in server.children():
        each.kill()
    assert "file descriptors" in str(checking.regex("b").exception(60))
    server.rlimit(resource.RLIMIT_NOFILE, limits)
    assert checking.regex("b").result(60) is None


def test_a_shortage_is_found_behind_another_error():
    error = CheckpointError("tokenizer.json cannot be read.")
    error.__context__ = OSError(errno.ENFILE, "")
    assert "file descriptors" in shortage(error)
    assert shortage(FileNotFoundError(errno.ENOENT, "")) is None


@pytest.mark.parametrize("still_working", [False, True])
def test_cancelling_a_request_cancels_what_it_waits_for(still_working):
    owed, began, go_on = Future(), threading.Event(), threading.Event()

    def work():
        began.set()
        go_on.wait()
        threads.finish_with(owed, print)

    async def leave():
        with ThreadPoolExecutor(1) as executor:
            task = asyncio.create_task(threads.run_in_executor(executor, work))
            await asyncio.to_thread(began.wait)
            if not still_working:
                go_on.set()
                await asyncio.wrap_future(executor.submit(int))
            task.cancel()
            await asyncio.wait([task])
            go_on.set()

    asyncio.run(leave())
    assert owed.cancelled()


def test_a_burst_of_validations_gets_each_its_own_verdict(checking):
    schema = '{"multipleOf": 3}'
    verdicts = [checking.checker.violation(checking.vocabulary, schema, str(i)) for i in range(600)]
    for verdict in verdicts[1::3]:
        verdict.cancel()
    assert [verdict.result(60) for verdict in verdicts[::3]] == [None] * 200
    assert all("#/multipleOf" in verdict.result(60) for verdict in verdicts[2::3])


def test_a_validation_that_backtracks_without_end_fails_alone(checking, monkeypatch):
    monkeypatch.setattr(checking.trials._validations.slower, "limit", 0.3)

    def check(text):
        return checking.checker.violation(checking.vocabulary, '{"pattern": "^(a+)+$"}', text)

    endless = [check(f'"{"a" * length}!"') for length in range(60, 66)]
    others = [check(f'"{"a" * length}"') for length in range(1, 20)]
    assert [verdict.result(60) for verdict in others] == [None] * 19
    assert {verdict.result(60) for verdict in endless} == {module._TOO_MUCH_TO_VALIDATE}

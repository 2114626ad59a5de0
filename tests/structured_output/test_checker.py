"""Trial runs of new grammars and validation of outputs: queues, cancellation and processes."""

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
from stoker.structured_output.checker import GrammarChecker
from stoker.structured_output.protocol import describe_shortage
from stoker.text.tokenizer import Tokenizer
from tests.support.grammars import SPINNING, is_alive, no_free_descriptors
from tests.support.server import wait_until
from tests.support.tiny import write_tokenizer


class CheckerHarness:
    """A grammar checker with a tiny tokenizer, and access to its scheduler and fork server."""

    def __init__(self, directory):
        eos_token_ids = tuple(Tokenizer(directory).encode("</s>", special=False))
        self.vocabulary = Vocabulary(str(directory), eos_token_ids)
        self.checker = GrammarChecker()
        self.scheduler = self.checker._scheduler

    def regex(self, pattern):
        return self.checker.check_grammar(self.vocabulary, Grammar("regex", pattern, ""))

    def spinning(self, number):
        return self.checker.check_grammar(
            self.vocabulary, Grammar("grammar", f"{SPINNING}// {number}", "")
        )

    @property
    def fork_server(self):
        return psutil.Process(self.scheduler._pool._server.process.pid)


@pytest.fixture
def harness(tmp_path):
    write_tokenizer(tmp_path, byte_level=True)
    instance = CheckerHarness(tmp_path)
    yield instance
    instance.scheduler.close()


def test_a_burst_of_quick_grammars_is_served_by_a_few_processes(harness):
    results = [harness.regex(f"a{i}+") for i in range(300)]
    assert [result.result(60) for result in results] == [None] * 300
    assert "regex parse error" in harness.regex("(").result(60)
    assert len(harness.fork_server.children()) <= 4


def test_slow_grammars_do_not_block_fast_or_cached_ones(harness, monkeypatch):
    monkeypatch.setattr(harness.scheduler._slow_trials, "cpu_limit_seconds", 1e6)
    monkeypatch.setattr(module, "QUEUE_SECONDS", 1e6)
    assert harness.regex("known").result(60) is None
    slow = [harness.spinning(i) for i in range(4)]
    wait_until(lambda: len(harness.scheduler._slow_trials.waiting) == 2)
    slow += [harness.spinning(i) for i in range(4, 100)]
    assert harness.regex("known").result(0) is None
    assert harness.regex("new").result(60) is None
    assert len(harness.scheduler._fast_trials.waiting) > 50
    assert not any(result.done() for result in slow)


def test_the_queue_of_slow_grammars_is_bounded(harness, monkeypatch):
    monkeypatch.setattr(harness.scheduler._fast_trials, "cpu_limit_seconds", 0.02)
    monkeypatch.setattr(harness.scheduler._slow_trials, "cpu_limit_seconds", 0.3)
    monkeypatch.setattr(module, "QUEUE_SECONDS", 0.2)
    slow = [harness.spinning(i) for i in range(20)]
    wait(slow, 120)
    refused = [result.exception() for result in slow if result.exception()]
    assert len(refused) >= 8
    assert all(isinstance(error, Unavailable) and "slow" in str(error) for error in refused)
    assert {v.result() for v in slow if not v.exception()} == {module._GRAMMAR_TOO_COSTLY}


def test_a_trial_stops_once_nobody_waits_and_its_time_is_accounted(harness, monkeypatch):
    monkeypatch.setattr(harness.scheduler._slow_trials, "cpu_limit_seconds", 1e6)
    first, second = harness.spinning(0), harness.spinning(0)
    wait_until(lambda: any(helper.pending_ids for helper in harness.scheduler._slow_trials.helpers))
    others = [harness.spinning(i) for i in range(1, 20)]
    for result in (first, *others):
        result.cancel()
    wait_until(lambda: len(harness.scheduler._checks) == 1)
    assert not second.done()

    second.cancel()
    wait_until(
        lambda: not harness.scheduler._slow_trials.helpers and not harness.scheduler._pool.is_busy
    )
    assert sum(harness.fork_server.cpu_times()[2:4]) >= module.FAST_LIMIT_SECONDS / 2


def test_frozen_processes_are_replaced(harness, monkeypatch):
    assert harness.regex("a").result(60) is None
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 0.3)
    frozen = [harness.fork_server, *harness.fork_server.children()]
    for each in frozen:
        each.suspend()
    assert harness.regex("b").result(60) is None
    wait_until(lambda: not any(map(is_alive, frozen)))


def test_a_lack_of_descriptors_is_not_cached_as_a_result(harness):
    with no_free_descriptors():
        error = harness.regex("a").exception(60)
    assert isinstance(error, Unavailable)
    assert "file descriptors" in str(error)
    assert harness.regex("a").result(60) is None


def test_a_fork_server_without_descriptors_fails_the_check_and_recovers(harness):
    assert harness.regex("a").result(60) is None
    server = harness.fork_server
    limits = server.rlimit(resource.RLIMIT_NOFILE)
    server.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    for each in server.children():
        each.kill()
    assert "file descriptors" in str(harness.regex("b").exception(60))
    server.rlimit(resource.RLIMIT_NOFILE, limits)
    assert harness.regex("b").result(60) is None


def test_a_shortage_is_found_behind_another_error():
    error = CheckpointError("tokenizer.json cannot be read.")
    error.__context__ = OSError(errno.ENFILE, "")
    assert "file descriptors" in describe_shortage(error)
    assert describe_shortage(FileNotFoundError(errno.ENOENT, "")) is None


@pytest.mark.parametrize("still_working", [False, True])
def test_cancelling_a_request_cancels_what_it_waits_for(still_working):
    pending, started, resume = Future(), threading.Event(), threading.Event()

    def work():
        started.set()
        resume.wait()
        threads.finish_with(pending, print)

    async def leave():
        with ThreadPoolExecutor(1) as executor:
            task = asyncio.create_task(threads.run_in_executor(executor, work))
            await asyncio.to_thread(started.wait)
            if not still_working:
                resume.set()
                await asyncio.wrap_future(executor.submit(int))
            task.cancel()
            await asyncio.wait([task])
            resume.set()

    asyncio.run(leave())
    assert pending.cancelled()


def test_each_validation_in_a_burst_gets_its_own_result(harness):
    schema = '{"multipleOf": 3}'
    results = [
        harness.checker.validate_output(harness.vocabulary, schema, str(i)) for i in range(600)
    ]
    for result in results[1::3]:
        result.cancel()
    assert [result.result(60) for result in results[::3]] == [None] * 200
    assert all("#/multipleOf" in result.result(60) for result in results[2::3])


def test_a_validation_that_backtracks_without_end_fails_alone(harness, monkeypatch):
    monkeypatch.setattr(harness.scheduler._validations.slow_queue, "cpu_limit_seconds", 0.3)

    def check(text):
        return harness.checker.validate_output(harness.vocabulary, '{"pattern": "^(a+)+$"}', text)

    endless = [check(f'"{"a" * length}!"') for length in range(60, 66)]
    others = [check(f'"{"a" * length}"') for length in range(1, 20)]
    assert [result.result(60) for result in others] == [None] * 19
    assert {result.result(60) for result in endless} == {module._VALIDATION_TOO_COSTLY}

"""The periodic line, and the gauges while there is no worker."""

import asyncio
import itertools
import logging
import math
import socket
from types import SimpleNamespace

import pytest

from stoker.channel import frame
from stoker.config import ParallelConfig
from stoker.control import Lost
from stoker.engine import history
from stoker.engine import metrics as metrics_module
from stoker.engine.commons import Commons
from stoker.engine.journal import Entry, Journal
from stoker.engine.metrics import Load, Metrics, Trace
from stoker.messages import Output, Prefill, Sampling, Stepped, Work


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("logged", [True, False])
def test_sampling_and_its_line_end_with_the_work(monkeypatch, caplog, logged):
    monkeypatch.setattr(history, "SAMPLE_SECONDS", 0.001)
    caplog.set_level(logging.INFO, "stoker")
    metrics, loads = Metrics(), iter([Load(2, 1, 0.5)] * 15)
    record = history.History(metrics, lambda: next(loads, Load(0, 0, 0)), logged=logged)

    async def work():
        record.wake()
        record.wake()
        trace = Trace(40, 1, 1, 1)
        metrics.stepped(Work(prefills=[Prefill(0, 10, 40)]), lambda _: trace)
        metrics.advanced(trace, token=5, output=Output(0, cached=10), when=2)
        await until(lambda: len(record.samples) >= 20)
        await asyncio.sleep(0.05)

    asyncio.run(work())
    assert [sample.prompt_tokens for sample in record.samples] == [30] + [0] * 19
    assert len(caplog.messages) == 2 * logged
    if logged:
        busy, idle = caplog.messages
        assert busy.endswith(
            "Running: 2 reqs, Waiting: 1 reqs, GPU KV cache usage: 50.0%, "
            "Prefix cache hit rate: 25.0%"
        )
        assert "Avg generation throughput: 0.0 tokens/s, Running: 0 reqs" in idle


def test_nothing_runs_between_a_death_and_the_next_workers_first_step():
    async def recover():
        journal, (ours, theirs) = Journal(print, ParallelConfig(), Commons()), socket.socketpair()
        sampling = Sampling(max_tokens=1)
        journal.run([Entry([1], sampling, b"", None, 0, print, Trace(1, 1, 1, 1)) for _ in "abc"])
        await journal.attach(0, ours)
        with theirs:
            theirs.send(frame(Stepped([], Work(running=2, waiting=1, cache_usage=0.5))))
            await until(lambda: journal.load == (2, 1, 0.5))
        await until(lambda: not journal.up)
        assert journal.load == (0, 3, 0)

        await journal.detach(Lost([], True, "killed"))
        ours, theirs = socket.socketpair()
        with theirs:
            await journal.attach(0, ours)
            assert journal.load == (0, 3, 0)
        await journal.detach(Lost([], True, "killed"))

    asyncio.run(recover())


def test_throughput_is_level_through_a_long_prompt_whose_steps_outlast_a_sample(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: tick / 10)
    monkeypatch.setattr(metrics_module, "time", clock)
    metrics, totals = Metrics(), []
    for tick in range(1, 120):
        if tick % 14 == 0:
            prefill = Prefill(0, 10 * (tick - 14), 10 * tick)
            metrics.stepped(Work(prefills=[prefill], prefill_seconds=1.4), lambda _: None)
        if tick % 10 == 0:
            totals.append(metrics.computed_tokens(tick / 10))
    rates = [after - before for before, after in itertools.pairwise(totals[1:])]
    assert rates == pytest.approx([100] * 9, abs=1)


def test_a_prompt_counts_as_it_is_computed_once_though_replayed_and_also_if_cancelled():
    async def serve():
        journal = Journal(print, ParallelConfig(), Commons())
        metrics = journal.metrics
        entry = Entry([1] * 99, Sampling(max_tokens=1), b"", None, 0, print, Trace(99, 1, 1, 1))
        journal.run([entry])
        number, counts = entry.number, []

        async def compute(start, stop):
            before = metrics.computed_tokens(math.inf)
            theirs.send(frame(Stepped([], Work(prefills=[Prefill(number, start, stop)]))))
            await until(lambda: metrics.computed_tokens(math.inf) > before)
            counts.append((metrics.prompt_tokens, metrics.cached_tokens))

        for replayed in (False, True):
            ours, theirs = socket.socketpair()
            with theirs:
                await journal.attach(0, ours)
                await compute(*(0, 30) if replayed else (16, 40))
                if replayed:
                    await compute(30, 60)
                    journal.withdraw([entry])
                    await compute(60, 90)  # It was under way.
            await journal.detach(Lost([], True, "killed"))
        return counts

    assert asyncio.run(serve()) == [(40, 16), (40, 16), (60, 16), (90, 16)]

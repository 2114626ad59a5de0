"""The periodic line, and the gauges while there is no worker."""

import asyncio
import logging
import socket

import pytest

from stoker.channel import frame
from stoker.config import ParallelConfig
from stoker.control import Lost
from stoker.engine import history
from stoker.engine.commons import Commons
from stoker.engine.journal import Entry, Journal
from stoker.engine.metrics import Load, Metrics, Trace
from stoker.messages import Output, Sampling, Stepped, Work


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
        metrics.advanced(Trace(40, 1, 1, 1), token=5, output=Output(0, cached=10), when=2)
        await until(lambda: len(record.samples) >= 20)
        await asyncio.sleep(0.05)

    asyncio.run(work())
    assert [sample.prompt_tokens for sample in record.samples] == [40] + [0] * 19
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

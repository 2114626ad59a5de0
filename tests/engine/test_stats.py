"""The periodic log line, the counts of prompt tokens, and the gauges while no worker is up."""

import asyncio
import itertools
import logging
import math
import socket
from types import SimpleNamespace

import pytest

from stoker.config import ParallelConfig
from stoker.engine.journal import Journal, JournalEntry
from stoker.engine.shared_state import SharedState
from stoker.engine.stats import EngineStats, QueueStats, RequestStats
from stoker.engine.stats_window import StatsWindow
from stoker.ipc.channel import encode_frame
from stoker.ipc.control_messages import WorkerLost
from stoker.ipc.engine_messages import (
    EngineCoreOutput,
    EngineCoreOutputs,
    PrefillChunk,
    ResolvedSampling,
    SchedulerStats,
)


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("log_stats", [True, False])
def test_sampling_and_logging_stop_when_the_engine_is_idle(monkeypatch, caplog, log_stats):
    monkeypatch.setattr("stoker.engine.stats_window.SAMPLE_SECONDS", 0.001)
    caplog.set_level(logging.INFO, "stoker")
    stats = EngineStats()
    loads = iter([QueueStats(2, 1, 0.5)] * 15)
    window = StatsWindow(stats, lambda: next(loads, QueueStats(0, 0, 0)), log_stats=log_stats)

    async def work():
        window.start_sampling()
        window.start_sampling()
        request_stats = RequestStats(40, 1, 1, 1)
        stats.record_step(
            SchedulerStats(prefill_chunks=[PrefillChunk(0, 10, 40)]), lambda _: request_stats
        )
        stats.record_output(
            request_stats, 5, EngineCoreOutput(0, num_cached_tokens=10), output_time=2
        )
        await wait_until(lambda: len(window.samples) >= 20)
        await asyncio.sleep(0.05)

    asyncio.run(work())
    assert [sample.prompt_tokens for sample in window.samples] == [30] + [0] * 19
    assert len(caplog.messages) == (2 if log_stats else 0)
    if log_stats:
        busy, idle = caplog.messages
        assert busy.endswith(
            "Running: 2 reqs, Waiting: 1 reqs, GPU KV cache usage: 50.0%, "
            "Prefix cache hit rate: 25.0%"
        )
        assert "Avg generation throughput: 0.0 tokens/s, Running: 0 reqs" in idle


def test_nothing_counts_as_running_between_a_crash_and_the_next_workers_first_step():
    async def recover():
        journal = Journal(print, ParallelConfig(), SharedState())
        own_socket, worker_socket = socket.socketpair()
        sampling = ResolvedSampling(max_tokens=1)
        journal.submit(
            [
                JournalEntry([1], sampling, b"", None, 0, print, RequestStats(1, 1, 1, 1))
                for _ in "abc"
            ]
        )
        await journal.attach_replica(0, own_socket)
        with worker_socket:
            worker_socket.send(
                encode_frame(
                    EngineCoreOutputs(
                        [],
                        SchedulerStats(num_running_reqs=2, num_waiting_reqs=1, kv_cache_usage=0.5),
                    )
                )
            )
            await wait_until(lambda: journal.queue_stats == (2, 1, 0.5))
        await wait_until(lambda: not journal.live_replicas)
        assert journal.queue_stats == (0, 3, 0)

        await journal.handle_worker_lost(WorkerLost([], True, "killed"))
        own_socket, worker_socket = socket.socketpair()
        with worker_socket:
            await journal.attach_replica(0, own_socket)
            assert journal.queue_stats == (0, 3, 0)
        await journal.handle_worker_lost(WorkerLost([], True, "killed"))

    asyncio.run(recover())


def test_throughput_is_level_through_a_long_prompt_whose_steps_outlast_a_sample(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: tick / 10)
    monkeypatch.setattr("stoker.engine.stats.time", clock)
    stats = EngineStats()
    totals = []
    for tick in range(1, 120):
        if tick % 14 == 0:
            prefill = PrefillChunk(0, 10 * (tick - 14), 10 * tick)
            stats.record_step(
                SchedulerStats(prefill_chunks=[prefill], prefill_seconds=1.4), lambda _: None
            )
        if tick % 10 == 0:
            totals.append(stats.computed_prompt_tokens(tick / 10))
    rates = [after - before for before, after in itertools.pairwise(totals[1:])]
    assert rates == pytest.approx([100] * 9, abs=1)


def test_prompt_tokens_count_once_even_if_they_are_recomputed_or_aborted():
    async def serve():
        journal = Journal(print, ParallelConfig(), SharedState())
        stats = journal.stats
        entry = JournalEntry(
            [1] * 99, ResolvedSampling(max_tokens=1), b"", None, 0, print, RequestStats(99, 1, 1, 1)
        )
        journal.submit([entry])
        request_id = entry.request_id
        counts = []

        async def compute(start, stop):
            before = stats.computed_prompt_tokens(math.inf)
            worker_socket.send(
                encode_frame(
                    EngineCoreOutputs(
                        [], SchedulerStats(prefill_chunks=[PrefillChunk(request_id, start, stop)])
                    )
                )
            )
            await wait_until(lambda: stats.computed_prompt_tokens(math.inf) > before)
            counts.append((stats.prompt_tokens, stats.cached_tokens))

        for is_resubmitted in (False, True):
            own_socket, worker_socket = socket.socketpair()
            with worker_socket:
                await journal.attach_replica(0, own_socket)
                await compute(*(0, 30) if is_resubmitted else (16, 40))
                if is_resubmitted:
                    await compute(30, 60)
                    journal.withdraw([entry])
                    await compute(60, 90)  # This step had begun before the abort.
            await journal.handle_worker_lost(WorkerLost([], True, "killed"))
        return counts

    assert asyncio.run(serve()) == [(40, 16), (40, 16), (60, 16), (90, 16)]

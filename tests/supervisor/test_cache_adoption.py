"""A new worker adopts the KV cache of one that was killed, and never that of one that crashed."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.faults import fault_hooks_env, marks, midstream, stream_all, varied_body
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until

BODIES = [varied_body(i, 250) for i in (0, 1, 3)]
FLAGS = ("--max-model-len", 512, "--num-gpu-blocks-override", 512)
RECOMPUTED = "stoker_recomputed_prompt_tokens_total"
full = pytest.mark.full


def stream_through(server, fault):
    with midstream(server, *BODIES) as streams, server.recovering():
        for stream in streams:
            stream.wait_decoding()
        fault()
    return [stream.result() for stream in streams]


def last_outcome(server):
    return re.findall(r"Outcome: .*; (.*)", server.log)[-1]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ""),
        ("qwen3_next", ""),
        pytest.param("qwen3_next", "-tp 2", marks=full),
        pytest.param("qwen3_next", "--async-scheduling", marks=full),
        pytest.param("gemma3_text", "-pp 2", marks=full),
        pytest.param("glm_moe_dsa", "-dp 2 -ep", marks=full),
    ],
)
def test_a_killed_workers_cache_is_adopted_and_a_crashed_ones_is_not(tiny, tmp_path, family, flags):
    # Without a prefix cache, a stream goes on either from its own blocks or from its first token.
    flags = [*FLAGS, "--no-enable-prefix-caching", *flags.split()]
    is_parallel = "2" in flags
    with Server(tiny(family), *flags, env=fault_hooks_env(OVERWRITE_DIR=str(tmp_path))) as server:
        expected = stream_all(server, BODIES)
        for rank in range(1 + is_parallel):
            worker = server.rank(rank) if is_parallel else server.worker
            assert stream_through(server, worker.kill) == expected
            assert last_outcome(server) == "the KV cache is kept"
        assert Scrape(server)(RECOMPUTED) == 0

        order = tmp_path / str(int(is_parallel))
        for mark in marks.SEGFAULT, marks.RAISE:
            assert stream_through(server, lambda m=mark: order.write_text(str(m))) == expected
            assert last_outcome(server) == "the KV cache is lost"
        assert Scrape(server)(RECOMPUTED) > 0


def test_the_prefix_cache_outlives_a_kill_or_a_freeze_but_not_a_hang(tiny, tmp_path):
    env = fault_hooks_env(OVERWRITE_DIR=str(tmp_path))
    body = {"prompt": random_ids(100, 1), "max_tokens": 1, "seed": 1, "logprobs": 2}
    flags = [*FLAGS, "--stall-timeout", 3, "--enable-prompt-tokens-details"]
    with Server(tiny(), *flags, env=env) as server:
        expected = server.ask(COMPLETIONS, body)["choices"]

        def num_cached_tokens():
            reply = server.ask(COMPLETIONS, body)
            assert reply["choices"] == expected
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        for number in signal.SIGKILL, signal.SIGSTOP:
            with server.recovering():
                server.worker.send_signal(number)
            assert num_cached_tokens() == 96
        (tmp_path / "0").write_text(str(marks.HANG))
        assert num_cached_tokens() == 0
        assert last_outcome(server) == "the KV cache is lost"


@full
def test_streams_wait_for_their_own_replica_if_its_cache_is_kept(tiny):
    flags = [*FLAGS, "--no-enable-prefix-caching", "-dp", 2]
    with Server(tiny(), *flags, env=fault_hooks_env()) as server:
        expected = stream_all(server, BODIES)
        for rank in range(2):
            assert stream_through(server, server.rank(rank).kill) == expected
        metrics = Scrape(server)
        assert metrics("stoker_requests_resumed_total") > 0
        assert metrics(RECOMPUTED) == 0


@full
def test_one_crashed_rank_spoils_the_cache_of_a_killed_one(tiny):
    with Server(tiny(), *FLAGS, "-tp", 2) as server:
        supervisor = psutil.Process(server.process.pid)
        for second, outcome in (signal.SIGKILL, "kept"), (signal.SIGSEGV, "lost"):
            workers = [server.rank(0), server.rank(1)]
            with server.recovering():
                supervisor.suspend()  # So that it finds both dead at once.
                try:
                    for worker, number in zip(workers, (signal.SIGKILL, second), strict=True):
                        worker.send_signal(number)
                        wait_until(lambda worker=worker: not worker.is_running())
                finally:
                    supervisor.resume()
            assert last_outcome(server) == f"the KV cache is {outcome}"


def test_memory_is_committed_as_it_is_used_and_a_lost_cache_is_freed(tiny):
    def cache_mapping(process):
        lines = Path(f"/proc/{process.pid}/smaps").read_text()
        found = re.findall(
            r"rw-s \S+ \S+ (\d+) +/dev/zero.*\nSize: +(\d+)(?s:.*?)Rss: +(\d+)", lines
        )
        ((inode, rss_kib),) = [(inode, int(rss)) for inode, size, rss in found if int(size) > 1e6]
        return inode, rss_kib << 10

    with Server(tiny(), "--kv-cache-memory-bytes", "2G") as server:
        server.complete(random_ids(100, 1), max_tokens=1)
        inode, num_bytes = cache_mapping(server.worker)
        assert 0 < num_bytes < 32 << 20
        server.kill_worker()
        assert cache_mapping(server.worker)[0] == inode
        with server.recovering():
            server.worker.send_signal(signal.SIGSEGV)
        holder = server.child("weight holder")
        assert cache_mapping(holder)[0] == cache_mapping(server.worker)[0] != inode

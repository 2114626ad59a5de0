"""The report of a failure names the right rank, and no reply is changed by it."""

import re
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.support.faults import fault_hooks_env, marks, midstream, stream_all, varied_body
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until

BODIES = [varied_body(i, 250) for i in range(5)]
FLAGS = ("--max-model-len", 512, "--stall-timeout", 2, "--num-gpu-blocks-override", 512)
ALL_FAULTS = [(rank, name) for rank in range(4) for name in ("KILL", "STOP")]
# The family, the flags, and which ranks get which signal.
CASES = [
    pytest.param("llama", "-tp 2", [(0, "KILL"), (1, "STOP")], id="tp2"),
    pytest.param("gemma3_text", "-tp 4", ALL_FAULTS, id="tp4", marks=pytest.mark.full),
    pytest.param("llama", "-tp 2 -pp 2", ALL_FAULTS, id="tp2-pp2", marks=pytest.mark.full),
    pytest.param("qwen3_next", "-tp 2 -dp 2", ALL_FAULTS, id="tp2-dp2", marks=pytest.mark.full),
    pytest.param(
        "glm_moe_dsa", "-tp 2 -dp 2 -ep", ALL_FAULTS, id="tp2-dp2-ep", marks=pytest.mark.full
    ),
]


def blamed_ranks(server):
    return [int(rank) for rank in re.findall(r"The [\w ]+ \(rank (\d+), pid", server.log)]


def stream_through(server, fault):
    """Call `fault` while BODIES are streaming, and return their results after the recovery."""
    with server.recovering(), midstream(server, *BODIES) as streams:
        assert not all(stream.done for stream in streams)
        fault()
    return [stream.result() for stream in streams]


@pytest.mark.parametrize(("family", "flags", "faults"), CASES)
def test_a_rank_that_dies_freezes_or_skips_a_step(tiny, tmp_path, family, flags, faults):
    last_rank = max(rank for rank, _ in faults)
    env = fault_hooks_env(SKIP_DIR=str(tmp_path))
    with Server(tiny(family), *FLAGS, *flags.split(), env=env) as server:
        expected = stream_all(server, BODIES)
        for rank, name in faults:
            send = partial(server.rank(rank).send_signal, signal.Signals[f"SIG{name}"])
            assert stream_through(server, send) == expected
        assert stream_through(server, (tmp_path / str(last_rank)).touch) == expected
        assert blamed_ranks(server) == [rank for rank, _ in faults] + [last_rank], server.log
        frozen = re.findall(r"as a signal had stopped it(.*?)Incident file", server.log, re.S)
        assert "stoker/worker/" in frozen[0]
        # The last is not a driver. A driver may freeze between steps, when no rank waits for it.
        assert "Ranks that only waited" in frozen[-1]


@pytest.fixture(scope="module")
def replicas(tiny):
    with Server(tiny(), *FLAGS, "-dp", 2, env=fault_hooks_env()) as server:
        yield server


def test_streams_move_to_another_replica_while_theirs_reloads(replicas):
    # While they overlap, each replica gets some of the prompts, which later return to it.
    with midstream(replicas, *BODIES) as undisturbed:
        assert not all(stream.done for stream in undisturbed)
    expected = [stream.result() for stream in undisturbed]
    other = replicas.rank(0)
    worker = replicas.rank(1)
    holder = worker.parent()
    # Until it dies, the orphaned worker is the supervisor's child, with a holder's command line.
    known = (other.ppid(), holder.pid, worker.pid)
    with replicas.recovering():
        with midstream(replicas, *BODIES) as streams:
            holder.kill()
        # Freeze the new weight holder, so that only the other replica can finish the streams.
        successor = wait_until(lambda: newest_holder(replicas, known))
        successor.suspend()
        assert Scrape(replicas)("stoker_replicas_up") == 1
        assert replicas.get("/ready").status == 200
        assert [stream.result() for stream in streams] == expected
        with suppress(psutil.NoSuchProcess):  # It may have been taken for hung, and replaced.
            successor.resume()
    assert replicas.rank(0) == other
    assert Scrape(replicas)("stoker_requests_resumed_total") > 0


def newest_holder(server, known):
    return next((each for each in server.children("weight holder") if each.pid not in known), None)


def test_a_poison_request_never_reaches_the_second_replica(replicas):
    before = len(blamed_ranks(replicas))
    response = replicas.post(COMPLETIONS, {"prompt": [1, marks.SEGFAULT], "max_tokens": 1})
    assert "killed the model's worker" in response.text
    wait_until(lambda: "1 failed as the cause" in replicas.log)
    assert len(set(blamed_ranks(replicas)[before:])) == 1


def test_conversations_return_to_the_replica_that_has_them(replicas):
    wait_until(lambda: Scrape(replicas)("stoker_replicas_up") == 2)
    before = Scrape(replicas)
    for length in (128, 256, 384):  # An odd number of them, so that taking turns would miss.
        for seed in range(3):
            replicas.complete(random_ids(400, 900 + seed)[: length + 1], max_tokens=1)
    assert Scrape(replicas).since(before)("vllm:prefix_cache_hits_total") == 3 * (128 + 256)

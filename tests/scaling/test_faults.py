"""Whichever rank fails is the one that is named, and no reply shows that it did."""

import os
import re
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.support.faults import Stream, hooked, marks, run_all, varied
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until

BODIES = [varied(i, 250) for i in range(5)]
FLAGS = ("--max-model-len", 512, "--stall-timeout", 2, "--num-gpu-blocks-override", 512)
# The family, the flags, and which ranks get which signal.
CASES = {"tp2-pp2": ("llama", "-tp 2 -pp 2", [(3, "KILL"), (2, "STOP"), (0, "KILL")])}
if os.environ.get("WHOLE_GRID"):
    EACH = [(rank, name) for rank in range(4) for name in ("KILL", "STOP")]
    CASES = {
        "tp4": ("gemma3_text", "-tp 4", EACH),
        "tp2-pp2": ("llama", "-tp 2 -pp 2", EACH),
        "tp2-dp2": ("qwen3_next", "-tp 2 -dp 2", EACH),
        "tp2-dp2-ep": ("glm_moe_dsa", "-tp 2 -dp 2 -ep", EACH),
    }


def blamed(server):
    return [int(rank) for rank in re.findall(r"The [\w ]+ \(rank (\d+), pid", server.log)]


def through(server, fault):
    streams = [Stream(server, body) for body in BODIES]
    streams[-1].started()
    with server.recovering():
        assert not all(stream.done for stream in streams)
        fault()
    return [stream.result() for stream in streams]


@pytest.mark.parametrize("case", CASES)
def test_a_rank_that_dies_freezes_or_skips_a_step(tiny, tmp_path, case):
    family, layout, faults = CASES[case]
    env = hooked(SKIP_FOLDER=str(tmp_path))
    with Server(tiny(family), *FLAGS, *layout.split(), env=env) as server:
        expected = run_all(server, BODIES)
        for rank, name in faults:
            send = partial(server.rank(rank).send_signal, signal.Signals[f"SIG{name}"])
            assert through(server, send) == expected
        assert through(server, (tmp_path / "3").touch) == expected
        assert blamed(server) == [rank for rank, _ in faults] + [3], server.log
        frozen = re.findall(r"as a signal had stopped it(.*?)Incident file", server.log, re.S)
        assert "stoker/replica/" in frozen[0]
        # The last is a follower. A leader may freeze between steps, when no rank waits for it.
        assert "Ranks that only waited" in frozen[-1]


@pytest.fixture(scope="module")
def replicas(tiny):
    with Server(tiny(), *FLAGS, "-dp", 2, env=hooked()) as server:
        yield server


def test_streams_move_to_another_replica_while_theirs_reloads(replicas):
    expected = run_all(replicas, BODIES)
    streams = [Stream(replicas, body).started() for body in BODIES]
    other, holder = replicas.rank(0), replicas.rank(1).parent()
    with replicas.recovering():
        holder.kill()
        # Frozen, its successor cannot be what finishes the streams.
        successor = wait_until(lambda: newest_holder(replicas, (other.ppid(), holder.pid)))
        successor.suspend()
        assert Scrape(replicas)("stoker_replicas_up") == 1
        assert replicas.get("/ready").status == 200
        assert [stream.result() for stream in streams] == expected
        with suppress(psutil.NoSuchProcess):  # It may have been taken for hung, and replaced.
            successor.resume()
    assert replicas.rank(0) == other
    assert Scrape(replicas)("stoker_requests_resumed_total") > 0


def newest_holder(server, known):
    return next((each for each in server.children("replica") if each.pid not in known), None)


def test_a_deadly_request_never_reaches_the_second_replica(replicas):
    before = len(blamed(replicas))
    response = replicas.post(COMPLETIONS, {"prompt": [1, marks.SEGFAULT], "max_tokens": 1})
    assert "killed the model's worker" in response.text
    wait_until(lambda: "1 failed as the cause" in replicas.log)
    assert len(set(blamed(replicas)[before:])) == 1


def test_conversations_return_to_the_replica_that_has_them(replicas):
    wait_until(lambda: Scrape(replicas)("stoker_replicas_up") == 2)
    before = Scrape(replicas)
    for length in (128, 256, 384):  # An odd number of them, so that taking turns would miss.
        for seed in range(3):
            replicas.complete(random_ids(400, 900 + seed)[: length + 1], max_tokens=1)
    assert Scrape(replicas).since(before)("vllm:prefix_cache_hits_total") == 3 * (128 + 256)

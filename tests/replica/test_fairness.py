"""Giving way to other requests changes no bit, and only a sequence that is stuck is ended."""

import itertools
import logging
from collections import defaultdict
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from stoker.messages import Abort, Picture, Sibling
from stoker.replica import watchdog
from stoker.replica.request import unpack
from stoker.scheduler.sequence import Sequence, Span
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids

RULES = {"max_tokens": 24, "logprobs": 1, "repetition_penalty": 1.2}


def step(replica, outputs):
    for output in itertools.chain.from_iterable(replica.step()):
        outputs[output.id].append(output)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_choices_that_are_paused_or_preempted_give_the_bits_that_they_give_alone(tiny, family):
    choices = [submit(i, random_ids(37, 0), seed=i, **RULES) for i in range(12)]
    shorts = [
        submit(20 + i, random_ids(3 + 9 * i, i), **RULES | {"max_tokens": 2}) for i in range(4)
    ]
    expected = list(map(answer, run(load_replica(tiny(family)), *choices, *shorts)))
    siblings = [Sibling(each.id, each.sampling.seed) for each in choices[1:]]

    for options in ({"seqs": 4}, {"seqs": 4, "overlap": True}, {"blocks": 14, "max_len": 128}):
        replica, outputs = load_replica(tiny(family), **options), defaultdict(list)
        replica.scheduler._pace = None  # Steps are counted here, so the clock must not cut them.
        replica.take(replace(choices[0], group=0, siblings=siblings))
        for short in shorts:
            for _ in range(5):
                step(replica, outputs)
            replica.take(short)
            for _ in range(2):
                step(replica, outputs)
            assert outputs[short.id]
        while replica.busy:
            step(replica, outputs)

        replica.scheduler.audit()
        assert [answer(outputs[each.id]) for each in (*choices, *shorts)] == expected


def test_siblings_have_their_own_keys_and_hash_their_prompt_once():
    first = submit(0, random_ids(37, 0), "salt", max_tokens=99)
    first.siblings = [Sibling(1, 1, random_ids(30, 1)), Sibling(2, 2, random_ids(30, 2))]
    _, one, other = unpack(first)
    for sibling in (one, other):
        assert sibling.key(3, 16) == Sequence(0, sibling.tokens, salt="salt").key(3, 16)
    assert one.key(1, 16) is other.key(1, 16)


@pytest.fixture
def slow_steps(monkeypatch):
    """Each takes a minute on the watchdog's clock."""
    minutes = itertools.count(60, 60)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: next(minutes)))


@pytest.mark.usefixtures("slow_steps")
@pytest.mark.parametrize("beside", [0, 2])
@pytest.mark.parametrize("cause", ["a picture that nothing encodes", "steps that keep nothing"])
def test_a_stuck_request_is_ended_and_harms_no_other(tiny, caplog, cause, beside):
    replica, stuck = load_replica(tiny()), submit(9, random_ids(9, 0), max_tokens=5)
    if "picture" in cause:
        stuck.pictures = [Picture(2, 6, b"", b"")]
    else:
        plan, commit = replica.scheduler.plan, replica.scheduler.commit
        replica.scheduler.plan = lambda: [
            Span(s, start, 3 if s.number == 9 else stop) for s, start, stop in plan()
        ]
        replica.scheduler.commit = lambda spans: commit(
            [Span(s, start, start if s.number == 9 else stop) for s, start, stop in spans]
        )
    others = [submit(i, [i], max_tokens=60) for i in range(beside)]

    ended, *rest = run(replica, stuck, *others)

    assert [output.ending for output in ended] == ["stalled"]
    assert [len(outputs) for outputs in rest] == [60] * beside
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "made no progress" in record.message


def test_the_worker_rests_while_a_stuck_request_is_all_that_it_has(tiny):
    replica = load_replica(tiny())
    replica.take(submit(0, [1] * 9, pictures=[Picture(2, 6, b"", b"")], max_tokens=5))
    for _ in range(3):
        assert not any(replica.step())
    assert 0 < replica.rest < 1
    replica.take(submit(1, [1], max_tokens=5))
    assert any(list(replica.step()))
    assert replica.rest == 0


def test_a_request_that_can_never_be_admitted_is_ended_and_the_worker_lives(tiny):
    replica = load_replica(tiny(), blocks=8, max_len=128)
    replica.scheduler.caches[0].pool.size = 2
    (ended,), served = run(
        replica, submit(0, [1] * 100, max_tokens=5), submit(1, [1], max_tokens=5)
    )
    assert (ended.ending, len(served)) == ("stalled", 5)


@pytest.mark.usefixtures("slow_steps")
def test_one_that_waits_its_turn_behind_slow_steps_is_never_ended(tiny):
    replica, outputs = load_replica(tiny(), chunk=8, seqs=4, policy="priority"), defaultdict(list)
    requests = [submit(i, random_ids(600, i), max_tokens=50) for i in range(3)]
    replica.take(replace(requests[0], group=0, siblings=[Sibling(10 + i, i) for i in range(3)]))
    step(replica, outputs)
    for urgent in requests[1:]:  # The first now waits with a slot, and the third in the queue.
        replica.take(replace(urgent, priority=-1))
    while replica.busy:
        step(replica, outputs)
    assert [len(each) for each in outputs.values()] == [50] * 6


@pytest.mark.parametrize("overlap", [False, True])
def test_the_steps_of_a_cancelled_prompt_are_reported(tiny, overlap):
    replica = load_replica(tiny(), chunk=16, overlap=overlap)
    replica.take(submit(0, random_ids(100, 0), max_tokens=5))
    for _ in range(3):
        assert not any(replica.step())
    replica.take(Abort([0]))
    assert [prefill[1:3] for prefill in replica.report().prefills] == [(0, 16), (16, 32), (32, 48)]

"""Pausing and preemption change no bit, and only a sequence that is truly stalled is ended."""

import itertools
import logging
from collections import defaultdict
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from stoker.ipc.engine_messages import MultiModalItem, SiblingRequest
from stoker.scheduler import watchdog
from stoker.scheduler.sequence import Sequence, make_sequences
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids

SAMPLING = {"max_tokens": 24, "logprobs": 1, "repetition_penalty": 1.2}


def step(core, outputs):
    for output in itertools.chain.from_iterable(core.step()):
        outputs[output.request_id].append(output)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_choices_that_are_paused_or_preempted_give_the_bits_that_they_give_alone(tiny, family):
    choices = [make_request(i, random_ids(37, 0), seed=i, **SAMPLING) for i in range(12)]
    shorts = [
        make_request(20 + i, random_ids(3 + 9 * i, i), **SAMPLING | {"max_tokens": 2})
        for i in range(4)
    ]
    expected = list(
        map(client_view, run_requests(load_engine_core(tiny(family)), *choices, *shorts))
    )
    siblings = [SiblingRequest(each.request_id, each.sampling.seed) for each in choices[1:]]

    for options in (
        {"seqs": 4},
        {"seqs": 4, "async_scheduling": True},
        {"blocks": 14, "max_len": 128},
    ):
        core = load_engine_core(tiny(family), **options)
        outputs = defaultdict(list)
        core.scheduler.time_model = None  # Steps are counted here, so the clock must not cut them.
        core.add_request(replace(choices[0], group_id=0, siblings=siblings))
        for short in shorts:
            for _ in range(5):
                step(core, outputs)
            core.add_request(short)
            for _ in range(2):
                step(core, outputs)
            assert outputs[short.request_id]
        while core.has_requests:
            step(core, outputs)

        core.scheduler.check_invariants()
        assert [client_view(outputs[each.request_id]) for each in (*choices, *shorts)] == expected


def test_siblings_have_their_own_block_hashes_and_hash_their_prompt_once():
    request = make_request(0, random_ids(37, 0), "salt", max_tokens=99)
    request.siblings = [
        SiblingRequest(1, 1, random_ids(30, 1)),
        SiblingRequest(2, 2, random_ids(30, 2)),
    ]
    _, one, other = make_sequences(request)
    for sibling in (one, other):
        unrelated = Sequence(make_request(9, sibling.token_ids.tolist(), "salt", max_tokens=1))
        assert sibling.block_hash(3, 16) == unrelated.block_hash(3, 16)
    assert one.block_hash(1, 16) is other.block_hash(1, 16)


@pytest.fixture
def slow_steps(monkeypatch):
    """Make each step take a minute on the watchdog's clock."""
    minutes = itertools.count(60, 60)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: next(minutes)))


@pytest.mark.usefixtures("slow_steps")
@pytest.mark.parametrize("beside", [0, 2])
@pytest.mark.parametrize("cause", ["an image that nothing encodes", "steps that keep nothing"])
def test_a_stuck_request_is_ended_and_harms_no_other(tiny, caplog, cause, beside):
    core = load_engine_core(tiny())
    stuck = make_request(9, random_ids(9, 0), max_tokens=5)
    if "image" in cause:
        stuck.mm_items = [MultiModalItem(2, 6, b"", {})]
    else:
        build_step = core.scheduler._build_step

        def lose_progress():
            """Compute the stuck request's first three tokens again and again."""
            if sequence := core.scheduler.sequences.get(stuck.request_id):
                sequence.num_computed_tokens = 0
            return [s._replace(stop=3) if s.sequence is sequence else s for s in build_step()]

        core.scheduler._build_step = lose_progress
    others = [make_request(i, [i], max_tokens=60) for i in range(beside)]

    ended, *served = run_requests(core, stuck, *others)

    assert [output.finish_reason for output in ended] == ["stalled"]
    assert [len(outputs) for outputs in served] == [60] * beside
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "made no progress" in record.message


def test_the_worker_sleeps_while_a_stuck_request_is_all_that_it_has(tiny):
    core = load_engine_core(tiny())
    core.add_request(
        make_request(0, [1] * 9, mm_items=[MultiModalItem(2, 6, b"", {})], max_tokens=5)
    )
    for _ in range(3):
        assert not any(core.step())
    assert 0 < core.idle_timeout < 1
    core.add_request(make_request(1, [1], max_tokens=5))
    assert any(list(core.step()))
    assert core.idle_timeout == 0


def test_a_request_that_can_never_be_admitted_is_ended_and_the_worker_lives(tiny):
    core = load_engine_core(tiny(), blocks=8, max_len=128)
    core.scheduler.managers[0].pool.num_blocks = 2
    (ended,), served = run_requests(
        core, make_request(0, [1] * 100, max_tokens=5), make_request(1, [1], max_tokens=5)
    )
    assert (ended.finish_reason, len(served)) == ("stalled", 5)


@pytest.mark.usefixtures("slow_steps")
def test_a_request_that_waits_its_turn_behind_slow_steps_is_never_ended(tiny):
    core = load_engine_core(tiny(), chunk=8, seqs=4, policy="priority")
    outputs = defaultdict(list)
    requests = [make_request(i, random_ids(600, i), max_tokens=50) for i in range(3)]
    core.add_request(
        replace(requests[0], group_id=0, siblings=[SiblingRequest(10 + i, i) for i in range(3)])
    )
    step(core, outputs)
    for urgent in requests[1:]:  # The first now waits with a slot, and the third in the queue.
        core.add_request(replace(urgent, priority=-1))
    while core.has_requests:
        step(core, outputs)
    assert [len(each) for each in outputs.values()] == [50] * 6


@pytest.mark.parametrize("is_async", [False, True])
def test_the_steps_of_an_aborted_prompt_are_reported(tiny, is_async):
    core = load_engine_core(tiny(), chunk=16, async_scheduling=is_async)
    core.add_request(make_request(0, random_ids(100, 0), max_tokens=5))
    for _ in range(3):
        assert not any(core.step())
    core.abort_requests([0])
    assert [prefill[1:3] for prefill in core.scheduler.make_stats().prefill_chunks] == [
        (0, 16),
        (16, 32),
        (32, 48),
    ]

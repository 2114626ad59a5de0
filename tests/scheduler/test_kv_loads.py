"""The scheduler against a KV store that is late, silent or repeats itself, on a fake clock."""

import itertools
import random

import pytest

from stoker.config import KVStoreConfig
from stoker.scheduler.budget import StepTimeModel
from stoker.scheduler.load_deadlines import MIN_HEAD_START_SECONDS, LoadDeadlines
from tests.scheduler.helpers import (
    BLOCK_SIZE,
    add_request,
    make_scheduler,
    paged_group,
    recurrent_group,
    run_batch,
)

FULL = paged_group(40, blocks_per_request=16)
WINDOW = paged_group(20, window=9, blocks_per_request=6)
RECURRENT = recurrent_group(6)


class Harness:
    """A scheduler with a KV store, on a machine that computes ten tokens a second."""

    def __init__(self, groups=(FULL,), prefix_caching=True):
        self.now = 0.0
        time_model = StepTimeModel(1e12)
        time_model.observe(100, 100, 10)
        self.scheduler = make_scheduler(
            groups=groups,
            max_num_seqs=6,
            policy="priority",
            prefix_caching=prefix_caching,
            token_budget=24,
            store=KVStoreConfig(),
        )
        waiters = self.scheduler.remote_kv
        self.loads = LoadDeadlines(waiters, time_model, BLOCK_SIZE, lambda: self.now)


def test_others_run_while_one_waits_for_a_tenth_of_its_time_to_recompute():
    harness = Harness()
    scheduler, loads = harness.scheduler, harness.loads
    add_request(scheduler, 0, range(41))
    add_request(scheduler, 1, [7, 7])
    (fetch_id,) = loads.start_loads()
    assert scheduler.schedule().request_ids == [1]
    assert loads.seconds_to_next_deadline == pytest.approx(0.4)
    harness.now = 0.41
    assert loads.expire_overdue() == [fetch_id]
    assert 0 in scheduler.schedule().request_ids


def test_a_load_goes_on_while_it_is_ahead_of_recomputing():
    harness = Harness()
    scheduler, loads = harness.scheduler, harness.loads
    sequence = add_request(scheduler, 0, range(41))
    (fetch_id,) = loads.start_loads()
    loads.on_found(fetch_id, end=10, num_shared_blocks=10, num_blocks=10)
    loads.on_blocks(fetch_id, 0, [sequence.block_hash(index, BLOCK_SIZE) for index in range(5)])
    assert loads.seconds_to_next_deadline == pytest.approx(0.4 + 2)
    harness.now = 2.5
    assert loads.expire_overdue() == [fetch_id]
    assert loads.on_blocks(fetch_id, 0, [sequence.block_hash(5, BLOCK_SIZE)]) == {}
    assert scheduler.schedule().tokens.starts == [20]
    assert (sequence.num_cached_tokens, sequence.num_external_tokens) == (20, 20)


def test_a_silent_store_gets_the_minimum_head_start_only_once():
    harness = Harness()
    scheduler, loads = harness.scheduler, harness.loads
    waits = []
    for request_id in range(3):
        add_request(scheduler, request_id, [request_id] * 5)
        (fetch_id,) = loads.start_loads()
        waits.append(loads.seconds_to_next_deadline)
        harness.now += 1
        loads.expire_overdue()
        scheduler.finish_request(request_id)
        if request_id == 1:
            loads.on_done(fetch_id)
    assert waits == pytest.approx([MIN_HEAD_START_SECONDS, 0.04, MIN_HEAD_START_SECONDS])


def test_a_shared_prefix_is_asked_for_once_and_only_by_requests_that_fit():
    harness = Harness()
    for request_id in range(9):
        add_request(harness.scheduler, request_id, [1] * 8 + [request_id] * 21)
    (fetch_id,) = harness.loads.start_loads()
    assert len(harness.scheduler.remote_kv.waiting) == 5
    harness.loads.on_done(fetch_id)
    assert harness.loads.start_loads() == {}


@pytest.mark.parametrize("seed", range(12))
def test_nothing_leaks_and_all_finish_whatever_the_store_does(seed):
    rng = random.Random(seed)
    groups = [(FULL,), (FULL, WINDOW), (FULL, RECURRENT)][seed % 3]
    harness = Harness(groups, prefix_caching=seed % 2 == 0)
    scheduler, loads = harness.scheduler, harness.loads
    request_ids = itertools.count()
    asked = {}
    num_finished = 0

    for turn in range(3000):
        harness.now += rng.random() / 4
        if turn < 500 and len(scheduler.sequences) < 12 and rng.random() < 0.4:
            prompt = [rng.randrange(3)] * rng.randrange(1, 30) + [turn] * rng.randrange(12)
            options = {"priority": rng.randrange(3), "group": turn, "max_tokens": 13}
            for _ in range(rng.choice([1, 1, 1, 5])):
                add_request(scheduler, next(request_ids), prompt, **options)
        if scheduler.sequences and rng.random() < 0.05:
            aborted = rng.choice(list(scheduler.sequences.values()))
            loads.drop(aborted)
            scheduler.finish_request(aborted.request_id)
        for fetch_id, missing in list(asked.items())[-6:]:
            end = rng.choice(missing.ends)
            loads.on_found(fetch_id, end, end, end)
            for group_id, manager in enumerate(scheduler.managers):
                indices = manager.blocks_of_hit(end * BLOCK_SIZE)
                hashes = [missing.sequence.block_hash(index, BLOCK_SIZE) for index in indices]
                blocks = loads.on_blocks(
                    fetch_id, group_id, hashes[: rng.randrange(2 * len(hashes))]
                )
                assert not any(map(manager.pool.is_held, blocks.values()))
            if rng.random() < 0.3:
                loads.on_done(fetch_id)
        loads.expire_overdue()
        asked |= loads.start_loads()
        batch = scheduler.schedule()
        assert batch or scheduler.is_waiting_for_input or not scheduler.sequences
        num_finished += len(run_batch(scheduler, batch))
        scheduler.check_invariants()
        if turn > 500 and not scheduler.sequences:
            break
    assert not scheduler.sequences
    assert not loads
    assert scheduler.kv_cache_usage == 0
    assert num_finished > 30

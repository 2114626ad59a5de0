import itertools
import random

import pytest

from stoker.config import CacheConfig, SchedulerConfig
from stoker.scheduler.budget import MIN_CHUNK, STREAMING_SECONDS, Pace
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence

BLOCK = 4


def make(blocks=1000, tokens=1000, caching=True, pace=None, **config):
    cache = CacheConfig(block_size=BLOCK, prefix_caching=caching)
    return Scheduler(SchedulerConfig(**config), cache, blocks=blocks, step_tokens=tokens, pace=pace)


def add(scheduler, number, length, **options):
    sequence = Sequence(number, [number] * length, **options)
    scheduler.add(sequence)
    return sequence


def step(scheduler, seconds=lambda spans: 1.0):
    spans = scheduler.plan()
    scheduler.commit(spans, seconds(spans))
    for span in spans:
        if not span.sequence.pending:
            span.sequence.tokens.append(0)
    return [(span.sequence.number, span.start, span.stop) for span in spans]


@pytest.mark.parametrize("seed", range(150))
def test_random_histories_lose_no_block_and_read_only_their_own_keys(seed):
    rng = random.Random(seed)
    blocks, budget, seqs = rng.randint(3, 20), rng.randint(1, 40), rng.randint(1, 8)
    scheduler = make(
        blocks,
        budget,
        caching=rng.random() < 0.8,
        max_seqs=seqs,
        policy=rng.choice(["fcfs", "priority"]),
        long_prefill_threshold=rng.choice([0, 5]),
    )
    memory = {}  # For each slot, all that its key was computed from.
    live = {}

    def slots(sequence, stop):
        salt = live[sequence][0]
        for p in range(stop):
            slot = sequence.blocks[p // BLOCK], p % BLOCK
            yield slot, (salt, sequence.tokens[: p + 1].tobytes())

    def leave(sequence, sound=True):
        del live[sequence]
        scheduler.remove(sequence, sound=sound)

    for turn in itertools.count():
        if turn < 150 and rng.random() < 0.4:
            final, salt = rng.randint(2, blocks * BLOCK), rng.choice([None, None, "salt"])
            tokens = rng.choices([0, 1], [9, 1], k=rng.randint(1, final - 1))
            sequence = Sequence(turn, tokens, priority=rng.randint(0, 2), salt=salt)
            live[sequence] = salt, final
            scheduler.add(sequence)
        if live and turn < 150 and rng.random() < 0.1:
            leave(rng.choice(list(live)), sound=rng.random() < 0.5)
        if not live and turn >= 150:
            break
        assert turn < 20000

        spans = scheduler.plan()
        assert bool(spans) == bool(live)
        assert len(spans) <= seqs
        assert sum(stop - start for _, start, stop in spans) <= budget
        for sequence, start, stop in spans:
            assert sequence.computed == start < stop <= len(sequence.tokens)
            assert all(memory[slot] == content for slot, content in slots(sequence, start))
        for sequence, _, stop in spans:
            memory.update(slots(sequence, stop))
        scheduler.commit(spans, 1.0)
        for sequence, _, _ in spans:
            if not sequence.pending:
                sequence.tokens.append(rng.random() < 0.1)
                if len(sequence.tokens) == live[sequence][1]:
                    leave(sequence)
        scheduler.audit()
    assert (len(scheduler), scheduler.pool.available) == (0, blocks)


def test_a_long_prompt_takes_only_what_the_streams_leave():
    scheduler = make(tokens=10)
    add(scheduler, 1, 3)
    step(scheduler)
    add(scheduler, 2, 100)
    assert step(scheduler) == [(1, 3, 4), (2, 0, 9)]
    assert step(scheduler) == [(1, 4, 5), (2, 9, 18)]


def test_the_threshold_lets_a_short_prompt_in_beside_a_long_one():
    scheduler = make(tokens=20, long_prefill_threshold=8)
    add(scheduler, 1, 100)
    assert step(scheduler) == [(1, 0, 20)]
    add(scheduler, 2, 5)
    assert step(scheduler) == [(1, 20, 28), (2, 0, 5)]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [1, 2, 3]), ("priority", [2, 3, 1])])
def test_order_of_admission(policy, order):
    scheduler = make(policy=policy)
    for number, priority in ((1, 5), (2, -1), (3, -1)):
        add(scheduler, number, 2, priority=priority)
    assert [number for number, _, _ in step(scheduler)] == order


def test_a_more_urgent_arrival_takes_the_place_of_a_running_one():
    scheduler = make(policy="priority", max_seqs=1)
    add(scheduler, 1, 9, priority=1)
    step(scheduler)
    urgent = add(scheduler, 2, 2)
    assert step(scheduler) == [(2, 0, 2)]
    scheduler.remove(urgent)
    assert step(scheduler) == [(1, 8, 10)]


def test_a_shared_prompt_is_computed_once():
    scheduler = make()
    for number in range(3):
        scheduler.add(Sequence(number, range(41)))
    assert step(scheduler) == [(0, 0, 41)]
    assert step(scheduler) == [(0, 41, 42), (1, 40, 41), (2, 40, 41)]


def test_fresh_blocks_are_used_before_the_oldest_cached_one_is_evicted():
    scheduler = make(blocks=5)

    def hit(number):
        sequence = add(scheduler, number, 9)
        step(scheduler)
        scheduler.remove(sequence)
        return sequence.cached

    assert [hit(number) for number in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("speed", [200, 2000])
def test_steps_are_cut_to_time_however_fast_the_machine_is(speed):
    pace, times = Pace(keys_per_token=2500), []

    def seconds(spans):
        times.append(0.02 + sum(pace.work(a, b - a) for _, a, b in spans) / speed)
        return times[-1]

    scheduler = make(blocks=2000, tokens=2048, pace=pace)
    add(scheduler, 1, 3)
    step(scheduler, seconds)
    prompt = add(scheduler, 2, 4096)
    while prompt.computed < 4096:
        stream, (_, start, stop) = step(scheduler, seconds)
        assert stream[0] == 1
        assert stop - start >= min(MIN_CHUNK, 4096 - start)

    assert max(times) < 1.2 * STREAMING_SECONDS
    assert sum(times) < 1.15 * pace.work(0, 4096) / speed

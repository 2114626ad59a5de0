"""The scheduler against a store that is late, silent or repeats itself, on a clock of our own."""

import random

import pytest

from stoker.config import CacheConfig, SchedulerConfig, StoreConfig
from stoker.messages import PoolPlan
from stoker.scheduler.budget import Pace
from stoker.scheduler.loads import MOMENT_SECONDS, Loads
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence

BLOCK = 4
FULL = PoolPlan(unit_bytes=1, units=40, request_units=16)
WINDOW = PoolPlan(window=9, unit_bytes=1, units=20, request_units=6)
STATE = PoolPlan(recurrent=True, unit_bytes=1, units=6, request_units=2)


class Rig:
    """Computes ten tokens a second."""

    def __init__(self, pools=(FULL,), caching=True):
        self.now, pace = 0.0, Pace(1e12)
        pace.observe(100, 100, 10)
        self.scheduler = Scheduler(
            SchedulerConfig(max_seqs=6, policy="priority"),
            CacheConfig(block_size=BLOCK, prefix_caching=caching),
            pools=pools,
            step_tokens=24,
            store=StoreConfig(),
        )
        self.loads = Loads(self.scheduler, pace, BLOCK, lambda: self.now)

    def add(self, number, tokens, **options):
        self.scheduler.add(sequence := Sequence(number, tokens, **options))
        return sequence


def test_others_run_while_one_waits_for_a_tenth_of_its_time():
    rig = Rig()
    long, short = rig.add(0, range(41)), rig.add(1, [7, 7])
    (ticket,) = rig.loads.begin()
    assert [span.sequence for span in rig.scheduler.plan()] == [short]
    assert rig.loads.patience == pytest.approx(0.4)
    rig.now = 0.41
    assert rig.loads.expire() == [ticket]
    assert long in [span.sequence for span in rig.scheduler.plan()]


def test_a_load_goes_on_while_it_is_ahead_of_computing():
    rig = Rig()
    sequence = rig.add(0, range(41))
    (ticket,) = rig.loads.begin()
    rig.loads.found(ticket, end=10, shared=10, units=10)
    rig.loads.deliver(ticket, 0, [sequence.key(block, BLOCK) for block in range(5)])
    assert rig.loads.patience == pytest.approx(0.4 + 2)
    rig.now = 2.5
    assert rig.loads.expire() == [ticket]
    assert rig.loads.deliver(ticket, 0, [sequence.key(5, BLOCK)]) == {}
    assert [span.start for span in rig.scheduler.plan()] == [20]
    assert (sequence.cached, sequence.loaded) == (20, 20)


def test_a_silent_store_is_given_a_moment_only_once():
    rig, waits = Rig(), []
    for number in range(3):
        sequence = rig.add(number, [number] * 5)
        (ticket,) = rig.loads.begin()
        waits.append(rig.loads.patience)
        rig.now += 1
        rig.loads.expire()
        rig.scheduler.remove(sequence)
        if number == 1:
            rig.loads.done(ticket)
    assert waits == pytest.approx([MOMENT_SECONDS, 0.04, MOMENT_SECONDS])


def test_a_shared_prefix_is_asked_for_once_and_only_those_with_room_ask():
    rig = Rig()
    for number in range(9):
        rig.add(number, [1] * 8 + [number] * 21)
    (ticket,) = rig.loads.begin()
    assert len(rig.scheduler._aside) == 5
    rig.loads.done(ticket)
    assert rig.loads.begin() == {}


@pytest.mark.parametrize("seed", range(12))
def test_nothing_leaks_and_all_finish_whatever_the_store_does(seed):
    draw = random.Random(seed)
    rig = Rig([(FULL,), (FULL, WINDOW), (FULL, STATE)][seed % 3], caching=seed % 2 == 0)
    scheduler, loads, live, asked, finished = rig.scheduler, rig.loads, {}, {}, 0

    def remove(sequence):
        loads.drop(sequence)
        scheduler.remove(sequence)
        del live[sequence]

    for turn in range(3000):
        rig.now += draw.random() / 4
        if turn < 500 and len(live) < 12 and draw.random() < 0.4:
            tokens = [draw.randrange(3)] * draw.randrange(1, 30) + [turn] * draw.randrange(12)
            options = {"priority": draw.randrange(3), "group": turn}
            for _ in range(draw.choice([1, 1, 1, 5])):
                live[rig.add(turn, tokens, **options)] = len(tokens) + 12
        if live and draw.random() < 0.05:
            remove(draw.choice(list(live)))
        for ticket, gap in list(asked.items())[-6:]:
            end = draw.choice(gap.ends)
            loads.found(ticket, end, end, end)
            for pool, cache in enumerate(scheduler.caches):
                keys = [gap.sequence.key(b, BLOCK) for b in cache.blocks_of_hit(end * BLOCK)]
                placed = loads.deliver(ticket, pool, keys[: draw.randrange(2 * len(keys))])
                assert not any(map(cache.pool.is_held, placed.values()))
            if draw.random() < 0.3:
                loads.done(ticket)
        loads.expire()
        asked |= loads.begin()
        spans = scheduler.plan()
        assert spans or scheduler.is_awaiting or not live
        scheduler.begin(spans)
        scheduler.commit(spans)
        for sequence, _, stop in spans:
            if stop == live[sequence]:
                remove(sequence)
                finished += 1
            elif stop == len(sequence.tokens):
                sequence.tokens.append(0)
        scheduler.audit()
        assert len(scheduler) == len(live)
        if turn > 500 and not live:
            break
    assert (len(live), bool(loads), scheduler.usage, finished > 30) == (0, False, 0, True)

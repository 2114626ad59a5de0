import pytest

from stoker.config import CacheConfig, SchedulerConfig
from stoker.messages import PoolPlan
from stoker.scheduler.budget import MIN_CHUNK, STREAMING_SECONDS, Pace
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence

BLOCK = 4


def pages(units, window=0, request_units=None):
    return PoolPlan(window=window, unit_bytes=1, units=units, request_units=request_units or units)


def states(units):
    return PoolPlan(recurrent=True, unit_bytes=1, units=units, request_units=2)


def make(blocks=1000, tokens=1000, caching=True, pace=None, pools=None, whole=False, **config):
    depth, store = config.pop("depth", 1), config.pop("store", None)
    return Scheduler(
        SchedulerConfig(**config),
        CacheConfig(block_size=BLOCK, prefix_caching=caching),
        pools=pools or [pages(blocks)],
        step_tokens=tokens,
        pace=pace,
        whole_pictures=whole,
        depth=depth,
        store=store,
    )


def add(scheduler, number, length, **options):
    sequence = Sequence(number, [number] * length, **options)
    scheduler.add(sequence)
    return sequence


def step(scheduler, seconds=lambda spans: 1.0):
    spans = scheduler.plan()
    scheduler.begin(spans)
    scheduler.commit(spans)
    scheduler.timed(spans, seconds(spans))
    for span in spans:
        if not span.sequence.pending:
            span.sequence.tokens.append(0)
    return [(span.sequence.number, span.start, span.stop) for span in spans]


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


@pytest.mark.parametrize("second", [pages(30, 8, 6), states(20)])
def test_a_shared_prefix_is_kept_where_requests_are_seen_to_part(second):
    scheduler, cached = make(pools=[pages(1000), second]), []
    for number in range(3):
        sequence = Sequence(number, [7] * 400 + [number] * 400)
        scheduler.add(sequence)
        while sequence.computed < 800:
            step(scheduler)
        scheduler.remove(sequence)
        cached.append(sequence.cached)
    # The second may find some blocks that the first left behind its window.
    assert cached[0] <= cached[1] < cached[2] == 400


def test_blocks_behind_a_window_are_given_back():
    scheduler = make(pools=[pages(6, 8, 6)])
    sequence = add(scheduler, 1, 1000)
    while sequence.computed < 1100:
        step(scheduler)
    assert scheduler.usage <= 3 / 6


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

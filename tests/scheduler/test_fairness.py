"""Batch slots, blocks and prefill are shared fairly, and waiting requests cost a step nothing."""

import itertools
import random
import sys
from collections import Counter, deque

import pytest

from stoker.config import KVStoreConfig
from stoker.scheduler.budget import StepTimeModel
from stoker.scheduler.load_deadlines import LoadDeadlines
from tests.scheduler.helpers import (
    BLOCK_SIZE,
    add_request,
    make_scheduler,
    paged_group,
    recurrent_group,
    rows_of,
    run_batch,
)

KV_CACHE_GROUPS = {
    "full": lambda num_blocks: [paged_group(num_blocks)],
    "window": lambda num_blocks: [paged_group(num_blocks), paged_group(20_000, 8, 6)],
    "state": lambda num_blocks: [paged_group(num_blocks), recurrent_group(140)],
}


class Traffic:
    """Runs named requests to their ends, and records what each step did for them."""

    def __init__(self, **options):
        self.scheduler = make_scheduler(**{"num_blocks": 100_000, "token_budget": 256} | options)
        time_model = StepTimeModel(1e12)
        self.loads = LoadDeadlines(self.scheduler.remote_kv, time_model, BLOCK_SIZE, lambda: 0)
        self.computed = Counter()  # Tokens, by name.
        self.finished = []  # A name for each sequence.
        self._names = {}  # By request id.
        self._ids = itertools.count(1)

    def request(self, name, length=2, *, n=1, prompts=1, output=1000, prompt=None, **options):
        """Add `prompts` different prompts of this length, each with `n` choices."""
        group = next(self._ids) if n * prompts > 1 else None
        for _ in range(prompts):
            token_ids = prompt or [next(self._ids)] * length
            for _ in range(n):
                self.add(name, token_ids, output=output, group=group, **options)

    def add(self, name, token_ids, *, output, **options):
        request_id = next(self._ids)
        self._names[request_id] = name
        add_request(self.scheduler, request_id, token_ids, max_tokens=output, **options)

    def step(self, count=1):
        """Run steps, and return how many sequences of each request were in the last."""
        for _ in range(count):
            for fetch_id in self.loads.start_loads():
                self.loads.on_done(fetch_id)
            batch = self.scheduler.schedule()
            self.run(batch)
        return Counter(self._names[request_id] for request_id, _, _ in rows_of(batch))

    def run(self, batch):
        for request_id, start, stop in rows_of(batch):
            self.computed[self._names[request_id]] += stop - start
        self.finished += [self._names[each] for each in run_batch(self.scheduler, batch)]

    def steps_until_it_starts(self, name):
        return next(count for count in range(1, 5000) if self.step()[name])


LARGE_REQUESTS = {
    "every slot": {"n": 128},
    "more than the slots": {"n": 1024},
    "one long prompt": {"n": 128, "length": 3000},
    "long prompts": {"prompts": 128, "length": 700},
    "prompts of a step each": {"prompts": 128, "length": 256, "output": 1},
    "short prompts": {"prompts": 1024, "length": 40, "output": 1},
}
SCHEDULERS = {
    "usual": {},
    "few blocks": {"num_blocks": 1000},
    "few slots": {"max_num_seqs": 4},
    "small steps": {"token_budget": 16},
    "no caching": {"prefix_caching": False},
    "pipeline": {"max_batches_in_flight": 2},
    "store": {"store": KVStoreConfig()},
    "window": {"groups": KV_CACHE_GROUPS["window"](100_000)},
    "state": {"groups": KV_CACHE_GROUPS["state"](100_000)},
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("large", LARGE_REQUESTS)
def test_behind_a_large_request_a_short_one_starts_within_two_steps(large, scheduler):
    traffic = Traffic(**SCHEDULERS[scheduler])
    traffic.request("large", **LARGE_REQUESTS[large])
    for turn in range(8):
        traffic.request(turn, length=2 + turn, output=1)
        assert traffic.steps_until_it_starts(turn) <= 2
        traffic.step(turn + 1)
    traffic.scheduler.check_invariants()


@pytest.mark.parametrize("large", LARGE_REQUESTS)
def test_behind_several_large_requests_many_short_ones_start_within_two_steps(large):
    traffic = Traffic()
    for name in "abc":
        traffic.request(name, **LARGE_REQUESTS[large])
    traffic.step(9)
    for name in range(20):
        traffic.request(name)
    assert set(traffic.step() + traffic.step()) >= set(range(20))


def test_requests_that_wait_for_one_long_prompt_hold_up_no_other():
    traffic = Traffic()
    for name in "ab":
        traffic.request(name, n=64, prompt=[0] * 3000)
    traffic.step(2)
    traffic.request("short")
    assert traffic.steps_until_it_starts("short") == 1
    assert traffic.step(15)["b"] > 60
    assert traffic.computed["a"] + traffic.computed["b"] < 3000 + 128 * (BLOCK_SIZE + 15)


def test_slots_are_shared_equally_and_come_back_with_nothing_recomputed():
    traffic = Traffic(prefix_caching=False)
    traffic.request("a", 50, n=128, output=100)
    assert traffic.step(50) == {"a": 128}
    traffic.request("b", n=128, output=10)
    traffic.request("c", n=2, output=10)
    assert traffic.step(4) == {"a": 63, "b": 63, "c": 2}
    while traffic.scheduler.sequences:
        traffic.step()
    assert traffic.computed["a"] == 128 * (50 + 99)
    assert traffic.scheduler.num_preemptions == 0


def test_a_large_request_gives_up_its_blocks_before_any_other():
    traffic = Traffic(num_blocks=300)
    traffic.request("large", n=128, output=200)
    traffic.step(20)
    traffic.request("single", output=200)
    assert all(traffic.step()["single"] for _ in range(200))
    assert traffic.scheduler.num_preemptions
    assert traffic.computed["single"] == 201


def test_a_request_that_needs_every_block_waits_only_for_the_choices_that_are_running():
    traffic = Traffic(num_blocks=100, max_num_seqs=8)
    traffic.request("large", n=1024, output=10)
    traffic.step(3)
    traffic.request("long", 390, output=1)
    assert traffic.steps_until_it_starts("long") < 40
    assert traffic.scheduler.num_preemptions == 0


@pytest.mark.parametrize("large", [{"n": 16, "length": 2000}, {"prompts": 16, "length": 300}])
def test_a_flood_of_single_requests_starves_no_large_one_and_keeps_its_order(large):
    traffic = Traffic(max_num_seqs=8)
    traffic.request("large", output=3, **large)
    for name in range(200):
        traffic.request(name, 300, output=3)
    while traffic.finished.count("large") < 16:
        traffic.step()
    singles = [name for name in traffic.finished if name != "large"]
    assert singles == list(range(len(singles)))
    assert 4 < len(singles) < 100


@pytest.mark.parametrize(
    ("limits", "n"),
    [({"num_blocks": 500}, 8), ({"num_blocks": 1500}, 32), ({"max_num_seqs": 8}, 8)],
    ids=str,
)
def test_an_overloaded_server_is_as_fast_as_if_it_ran_choices_in_order(limits, n):
    def work(grouped):
        traffic = Traffic(**limits)
        steps = 0
        for name in range(30):
            for choice in range(n):
                group = name if grouped else None
                traffic.add(name, [name] * 200, output=10 + choice % 5, group=group)
        while traffic.scheduler.sequences:
            traffic.step()
            steps += 1
        return steps, traffic.computed.total()

    for fair, in_order in zip(work(True), work(False), strict=True):
        assert fair < 1.15 * in_order


def test_a_small_request_passes_large_ones_that_are_held_back_by_their_size_class():
    traffic = Traffic()
    for name in range(9):
        traffic.request(name, n=200)
    assert traffic.step(9) == dict.fromkeys(range(4), 32)
    traffic.request("small", n=2)
    assert traffic.step(2)["small"] == 2


def test_long_prompts_get_their_blocks_though_small_requests_never_stop_coming():
    traffic = Traffic(num_blocks=100)
    traffic.request("long", 380, prompts=3, output=2)
    for name in range(300):
        traffic.request(name, 9, n=2, output=5)
        traffic.step()
    assert traffic.finished.count("long") == 3


@pytest.mark.parametrize("seed", range(20))
def test_in_a_pipeline_all_finish_and_none_is_preempted_while_in_flight(seed):
    rng = random.Random(seed)
    second_group = rng.choice([[], [paged_group(30, 8, 6)], [recurrent_group(8)]])
    traffic = Traffic(
        groups=[paged_group(40), *second_group],
        max_batches_in_flight=3,
        max_num_seqs=rng.randint(1, 9),
        token_budget=rng.randint(4, 40),
    )
    scheduler = traffic.scheduler
    in_flight = deque()
    for turn in range(20_000):
        if turn < 100 and rng.random() < 0.15:
            traffic.request(turn, rng.randint(1, 99), n=rng.choice([1, 1, 9]), output=9)
        if batch := scheduler.schedule():
            assert len(set(batch.request_ids)) == len(batch.request_ids)
            in_flight.append(batch)
        assert in_flight or not scheduler.sequences
        running_ids = {sequence.request_id for sequence in scheduler.running}
        assert all(running_ids.issuperset(each.request_ids) for each in in_flight)
        if in_flight and (len(in_flight) == 3 or not batch):
            traffic.run(in_flight.popleft())
        if turn > 100 and not scheduler.sequences:
            break
    assert not scheduler.sequences
    assert scheduler.kv_cache_usage == 0


def test_priority_comes_before_fairness():
    traffic = Traffic(policy="priority", max_num_seqs=4)
    traffic.request("urgent", n=8, priority=-1)
    traffic.step()
    traffic.request("usual")
    assert traffic.step(5) == {"urgent": 4}
    traffic.request("equal", priority=-1)
    assert traffic.step() == {"urgent": 3, "equal": 1}


def count_calls(work):
    """How many function calls and returns `work` makes, in Python or in C."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("groups", KV_CACHE_GROUPS)
@pytest.mark.parametrize("store", [None, KVStoreConfig()], ids=["", "store"])
@pytest.mark.parametrize("lacking", ["slots", "blocks", "budget"])
def test_a_step_costs_the_same_however_long_and_many_the_waiting_prompts(lacking, store, groups):
    def cost(length, count):
        blocks = length // BLOCK_SIZE + 60 if lacking == "blocks" else 100_000
        seqs = 1 if lacking == "slots" else 128
        traffic = Traffic(groups=KV_CACHE_GROUPS[groups](blocks), max_num_seqs=seqs, store=store)
        traffic.request("earlier", prompt=[0] * length, output=1)
        while traffic.scheduler.sequences:
            traffic.step()
        traffic.request("running", 9000 if lacking == "budget" else 100)
        traffic.step()
        traffic.request("waiting", prompt=[0] * (length + 200))
        traffic.request("behind", 100, n=count)
        traffic.step(2)
        calls = count_calls(lambda: traffic.step(16))
        assert not traffic.computed["waiting"]
        return calls

    if store and lacking == "budget":  # It looks ahead as far as there are slots.
        assert cost(8000, 1000) <= 1.05 * cost(400, 200)
    else:
        assert cost(8000, 1000) <= 1.05 * cost(400, 2)


def test_choices_that_wait_for_their_prompt_do_not_read_it_again_at_each_step():
    traffic = Traffic(token_budget=64)
    traffic.request("large", 20_000, n=4)
    traffic.request("beside", 20_000, n=4)
    traffic.step(8)
    early = count_calls(lambda: traffic.step(16))
    traffic.step(400)
    assert count_calls(lambda: traffic.step(16)) <= 1.05 * early

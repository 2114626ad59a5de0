"""Slots, blocks and prefill are shared among requests, and a step's cost follows none of them."""

import itertools
import random
import sys
from collections import Counter, deque

import pytest

from stoker.config import StoreConfig
from stoker.scheduler.budget import Pace
from stoker.scheduler.loads import Loads
from stoker.scheduler.sequence import Sequence
from tests.scheduler.test_scheduler import BLOCK, make, pages, states

POOLS = {
    "full": lambda blocks: [pages(blocks)],
    "window": lambda blocks: [pages(blocks), pages(20_000, 8, 6)],
    "state": lambda blocks: [pages(blocks), states(140)],
}


class Traffic:
    """Runs requests to their ends, and records what each step did for them."""

    def __init__(self, **options):
        self.scheduler = make(**{"blocks": 100_000, "tokens": 256, "max_seqs": 128} | options)
        self.loads = Loads(self.scheduler, Pace(1e12), BLOCK, lambda: 0)
        self.names, self.lengths, self.computed = {}, {}, Counter()
        self.finished, self._numbers = [], itertools.count(1)

    def request(self, name, length=2, *, n=1, prompts=1, output=1000, prompt=None, **options):
        group = next(self._numbers) if n * prompts > 1 else None
        for _ in range(prompts):
            tokens = prompt or [next(self._numbers)] * length
            for _ in range(n):
                self.add(name, tokens, output=output, group=group, **options)

    def add(self, name, tokens, *, output, **options):
        sequence = Sequence(next(self._numbers), tokens, **options)
        self.names[sequence], self.lengths[sequence] = name, len(tokens) + output
        self.scheduler.add(sequence)

    def step(self, count=1):
        """How many sequences of each request were in the last step."""
        for _ in range(count):
            for ticket in self.loads.begin():
                self.loads.done(ticket)
            spans = self.scheduler.plan()
            self.scheduler.begin(spans)
            self.commit(spans)
        return Counter(self.names[span.sequence] for span in spans)

    def commit(self, spans):
        self.scheduler.commit(spans)
        for sequence, start, stop in spans:
            self.computed[self.names[sequence]] += stop - start
            if not sequence.pending:
                sequence.tokens.append(sequence.number)
            if len(sequence.tokens) == self.lengths[sequence]:
                self.scheduler.remove(sequence)
                self.finished.append(self.names[sequence])

    def steps_until_it_starts(self, name):
        return next(count for count in range(1, 5000) if self.step()[name])


LARGE = {
    "every slot": {"n": 128},
    "more than the slots": {"n": 1024},
    "one long prompt": {"n": 128, "length": 3000},
    "long prompts": {"prompts": 128, "length": 700},
    "prompts of a step each": {"prompts": 128, "length": 256, "output": 1},
    "short prompts": {"prompts": 1024, "length": 40, "output": 1},
}
ENGINES = {
    "usual": {},
    "few blocks": {"blocks": 1000},
    "few slots": {"max_seqs": 4},
    "small steps": {"tokens": 16},
    "no caching": {"caching": False},
    "pipeline": {"depth": 2},
    "store": {"store": StoreConfig()},
    "window": {"pools": POOLS["window"](100_000)},
    "state": {"pools": POOLS["state"](100_000)},
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("large", LARGE)
def test_behind_a_large_request_a_short_one_starts_within_two_steps(large, engine):
    traffic = Traffic(**ENGINES[engine])
    traffic.request("large", **LARGE[large])
    for turn in range(8):
        traffic.request(turn, length=2 + turn, output=1)
        assert traffic.steps_until_it_starts(turn) <= 2
        traffic.step(turn + 1)
    traffic.scheduler.audit()


@pytest.mark.parametrize("large", LARGE)
def test_and_so_do_many_behind_several(large):
    traffic = Traffic()
    for name in "abc":
        traffic.request(name, **LARGE[large])
    traffic.step(9)
    for number in range(20):
        traffic.request(number)
    assert set(traffic.step() + traffic.step()) >= set(range(20))


def test_requests_that_wait_for_one_long_prompt_hold_up_no_other():
    traffic = Traffic()
    for name in "ab":
        traffic.request(name, n=64, prompt=[0] * 3000)
    traffic.step(2)
    traffic.request("short")
    assert traffic.steps_until_it_starts("short") == 1
    assert traffic.step(15)["b"] > 60
    assert traffic.computed["a"] + traffic.computed["b"] < 3000 + 128 * (BLOCK + 15)


def test_slots_are_shared_equally_and_come_back_with_nothing_computed_twice():
    traffic = Traffic(caching=False)
    traffic.request("a", 50, n=128, output=100)
    assert traffic.step(50) == {"a": 128}
    traffic.request("b", n=128, output=10)
    traffic.request("c", n=2, output=10)
    assert traffic.step(4) == {"a": 63, "b": 63, "c": 2}
    while len(traffic.scheduler):
        traffic.step()
    assert traffic.computed["a"] == 128 * (50 + 99)
    assert traffic.scheduler.preemptions == 0


def test_a_large_request_gives_up_its_blocks_before_any_other():
    traffic = Traffic(blocks=300)
    traffic.request("large", n=128, output=200)
    traffic.step(20)
    traffic.request("single", output=200)
    assert all(traffic.step()["single"] for _ in range(200))
    assert traffic.scheduler.preemptions
    assert traffic.computed["single"] == 201


def test_one_that_needs_the_whole_pool_waits_for_the_choices_that_run_and_no_more():
    traffic = Traffic(blocks=100, max_seqs=8)
    traffic.request("large", n=1024, output=10)
    traffic.step(3)
    traffic.request("long", 390, output=1)
    assert traffic.steps_until_it_starts("long") < 40
    assert traffic.scheduler.preemptions == 0


@pytest.mark.parametrize("large", [{"n": 16, "length": 2000}, {"prompts": 16, "length": 300}])
def test_a_flood_of_single_requests_starves_no_large_one_and_keeps_its_order(large):
    traffic = Traffic(max_seqs=8)
    traffic.request("large", output=3, **large)
    for number in range(200):
        traffic.request(number, 300, output=3)
    while traffic.finished.count("large") < 16:
        traffic.step()
    singles = [name for name in traffic.finished if name != "large"]
    assert singles == list(range(len(singles)))
    assert 4 < len(singles) < 100


@pytest.mark.parametrize(
    ("limits", "n"), [({"blocks": 500}, 8), ({"blocks": 1500}, 32), ({"max_seqs": 8}, 8)], ids=str
)
def test_an_overloaded_server_is_as_fast_as_if_it_ran_choices_in_order(limits, n):
    def work(grouped):
        traffic, steps = Traffic(**limits), 0
        for number in range(30):
            for choice in range(n):
                group = number if grouped else None
                traffic.add(number, [number] * 200, output=10 + choice % 5, group=group)
        while len(traffic.scheduler):
            traffic.step()
            steps += 1
        return steps, traffic.computed.total()

    for fair, in_order in zip(work(True), work(False), strict=True):
        assert fair < 1.15 * in_order


def test_a_small_request_passes_large_ones_that_wait_for_their_like():
    traffic = Traffic()
    for number in range(9):
        traffic.request(number, n=200)
    assert traffic.step(9) == dict.fromkeys(range(4), 32)
    traffic.request("small", n=2)
    assert traffic.step(2)["small"] == 2


def test_long_prompts_get_their_blocks_though_small_requests_never_stop_coming():
    traffic = Traffic(blocks=100)
    traffic.request("long", 380, prompts=3, output=2)
    for number in range(300):
        traffic.request(number, 9, n=2, output=5)
        traffic.step()
    assert traffic.finished.count("long") == 3


@pytest.mark.parametrize("seed", range(20))
def test_in_a_pipeline_all_finish_and_none_gives_way_while_in_flight(seed):
    rng, flights = random.Random(seed), deque()
    pools = rng.choice([[pages(40)], [pages(40), pages(30, 8, 6)], [pages(40), states(8)]])
    traffic = Traffic(pools=pools, depth=3, max_seqs=rng.randint(1, 9), tokens=rng.randint(4, 40))
    scheduler = traffic.scheduler
    for turn in range(20_000):
        if turn < 100 and rng.random() < 0.15:
            traffic.request(turn, rng.randint(1, 99), n=rng.choice([1, 1, 9]), output=9)
        if spans := scheduler.plan():
            assert len({span.sequence for span in spans}) == len(spans)
            scheduler.begin(spans)
            flights.append(spans)
        assert flights or not len(scheduler)
        assert all(span.sequence in scheduler.running for each in flights for span in each)
        if flights and (len(flights) == 3 or not spans):
            traffic.commit(flights.popleft())
        if turn > 100 and not len(scheduler):
            break
    assert (len(scheduler), scheduler.usage) == (0, 0)


def test_priority_comes_before_fairness():
    traffic = Traffic(policy="priority", max_seqs=4)
    traffic.request("urgent", n=8, priority=-1)
    traffic.step()
    traffic.request("usual")
    assert traffic.step(5) == {"urgent": 4}
    traffic.request("equal", priority=-1)
    assert traffic.step() == {"urgent": 3, "equal": 1}


def calls_in(work):
    """Of functions, in Python or in C."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("pools", POOLS)
@pytest.mark.parametrize("store", [None, StoreConfig()], ids=["", "store"])
@pytest.mark.parametrize("lacking", ["slots", "blocks", "budget"])
def test_a_step_costs_the_same_however_long_and_many_the_waiting_prompts(lacking, store, pools):
    def cost(length, count):
        blocks = length // BLOCK + 60 if lacking == "blocks" else 100_000
        seqs = 1 if lacking == "slots" else 128
        traffic = Traffic(pools=POOLS[pools](blocks), max_seqs=seqs, store=store)
        traffic.request("earlier", prompt=[0] * length, output=1)
        while len(traffic.scheduler):
            traffic.step()
        traffic.request("running", 9000 if lacking == "budget" else 100)
        traffic.step()
        traffic.request("waiting", prompt=[0] * (length + 200))
        traffic.request("behind", 100, n=count)
        traffic.step(2)
        calls = calls_in(lambda: traffic.step(16))
        assert not traffic.computed["waiting"]
        return calls

    if store and lacking == "budget":  # It looks ahead as far as there are slots.
        assert cost(8000, 1000) <= 1.05 * cost(400, 200)
    else:
        assert cost(8000, 1000) <= 1.05 * cost(400, 2)


def test_choices_that_wait_for_their_prompt_do_not_read_it_again_at_each_step():
    traffic = Traffic(tokens=64)
    traffic.request("large", 20_000, n=4)
    traffic.request("beside", 20_000, n=4)
    traffic.step(8)
    early = calls_in(lambda: traffic.step(16))
    traffic.step(400)
    assert calls_in(lambda: traffic.step(16)) <= 1.05 * early

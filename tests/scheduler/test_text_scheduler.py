"""The text encoder's scheduler, on integers alone: who goes first, with whom, and how much."""

import itertools
import math
import random
from collections import Counter

import pytest

from stoker.config import SchedulerConfig
from stoker.ipc.engine_messages import EngineCoreRequest, ResolvedPooling, ResolvedSampling
from stoker.scheduler.budget import POOLING_STEP_SECONDS, PREFILL_STEP_SECONDS, PoolingTimeModel
from stoker.scheduler.text_scheduler import TextScheduler

STEP_TOKENS = 400  # What two threads need.
EMBED, UNUSED = ResolvedPooling(task="embed"), ResolvedSampling(max_tokens=1)


class Harness:
    """A scheduler whose requests have names."""

    def __init__(self, max_tokens=2048, **config):
        time_model = PoolingTimeModel(math.inf, num_threads=2)
        self.scheduler = TextScheduler(SchedulerConfig(**config), max_tokens, time_model)
        self.names = {}
        self._ids = itertools.count()

    def add(self, name, lengths, **fields):
        group_id = next(self._ids) if len(lengths) > 1 else None
        ids = [next(self._ids) for _ in lengths]
        for request_id, length in zip(ids, lengths, strict=True):
            self.names[request_id] = name
            request = EngineCoreRequest(
                request_id, [1] * length, length, UNUSED, group_id=group_id, pooling=EMBED, **fields
            )
            self.scheduler.add_request(request)
        return ids

    def step(self):
        """Run a step, and return the name of each text's request."""
        self.batch = self.scheduler.schedule()
        for text in self.batch.texts:
            self.scheduler.finish_request(text.request_id)
        return [self.names[text.request_id] for text in self.batch.texts]


def test_a_query_goes_before_larger_requests_and_shares_no_step_with_them():
    harness = Harness()
    harness.add("bulk", [8] * 1000)
    assert harness.step() == ["bulk"] * 50
    harness.add("more bulk", [100] * 100)
    for _ in range(3):
        harness.add("passage", [150])
    harness.add("query", [12])
    harness.add("other query", [30])

    assert harness.step() == ["query", "other query"]
    assert harness.step() == ["passage"] * 3


def test_a_query_waits_for_no_step_however_long_a_bulk_request_has_run():
    harness = Harness()
    harness.add("bulk", [100] * 1000)
    for _ in range(200):
        assert harness.step() == ["bulk"] * 4
        harness.add("query", [12])
        assert harness.step() == ["query"]


def test_bulk_requests_take_turns_and_a_newcomer_has_the_next():
    harness = Harness()
    harness.add("first", [100] * 100)
    harness.step()
    harness.add("second", [50] * 100)

    assert [set(harness.step()) for _ in range(4)] == [{"second"}, {"first"}] * 2


@pytest.mark.parametrize("num_queries_a_step", [1, 100])
def test_a_flood_of_small_requests_starves_nobody(num_queries_a_step):
    harness = Harness()
    harness.add("bulk", [100] * 2000)
    tokens = Counter()
    for _ in range(500):
        for _ in range(num_queries_a_step):
            harness.add("query", [20])
        for _ in range(4):
            harness.add("passage", [100])
        (name,) = set(harness.step())
        tokens[name] += harness.batch.num_tokens

    assert min(tokens[name] for name in ("bulk", "query", "passage")) > 0.28 * tokens.total()


@pytest.mark.parametrize(("policy", "first"), [("priority", "urgent"), ("fcfs", "query")])
def test_priorities_count_under_their_policy(policy, first):
    harness = Harness(policy=policy)
    harness.add("query", [5], priority=1)
    harness.add("other", [100] * 5, priority=1)
    harness.add("urgent", [100] * 5)

    assert set(harness.step()) == {first}
    if policy == "priority":
        assert [harness.step(), harness.step()] == [["urgent"], ["query"]]


def test_a_suspect_has_a_step_of_its_own():
    harness = Harness()
    harness.add("before", [5])
    harness.add("suspect", [5, 5], isolated=True)
    harness.add("after", [5])

    steps = [harness.step() for _ in range(4)]

    assert sorted(steps) == [["after"], ["before"], ["suspect"], ["suspect"]]


@pytest.mark.parametrize(
    ("tokens_per_second", "expected"),
    [(1e6, 1e6 * POOLING_STEP_SECONDS), (5000, STEP_TOKENS), (200, 200 * PREFILL_STEP_SECONDS)],
)
def test_a_step_is_short_but_not_too_small_to_be_efficient(tokens_per_second, expected):
    harness = Harness(max_tokens=1 << 20, max_num_seqs=1000)
    harness.scheduler.time_model.observe(1000, 1000, 1000 / tokens_per_second)
    harness.add("bulk", [100] * 1000)
    harness.step()

    assert harness.batch.num_tokens == expected


def test_aborted_requests_leave_nothing_behind_even_if_their_queue_is_never_served():
    harness = Harness(policy="priority")
    harness.add("urgent", [400] * 1000)
    harness.add("patient", [5], priority=1)
    for _ in range(500):
        (request_id,) = harness.add("impatient", [5], priority=1)
        harness.step()
        harness.scheduler.finish_request(request_id)

    assert sum(len(queue.heap) for queue in harness.scheduler._queues) < 10


@pytest.mark.parametrize("seed", range(20))
def test_in_a_random_history_each_text_runs_once_and_within_the_limits(seed):
    rng = random.Random(seed)
    harness = Harness(max_tokens=450, max_num_seqs=16, policy="priority")
    scheduler, waiting = harness.scheduler, set()
    for turn in itertools.count():
        if turn < 200 and rng.random() < 0.5:
            lengths = [rng.choice([1, 9, 60, 500]) for _ in range(rng.choice([1, 1, 3, 30]))]
            fields = {"priority": rng.randrange(3), "isolated": rng.random() < 0.05}
            waiting.update(harness.add("any", lengths, **fields))
        for request_id in rng.sample(sorted(waiting), min(len(waiting), rng.randrange(3))):
            waiting.remove(request_id)
            scheduler.finish_request(request_id)
        assert scheduler.waiting.keys() == waiting
        if not waiting:
            if turn >= 200:
                return
        elif rng.random() < 0.1:
            scheduler.schedule()  # A step that fails.
        else:
            harness.step()
            texts = harness.batch.texts
            assert 0 < len(texts) <= 16
            if len(texts) > 1:
                assert harness.batch.num_tokens <= 450
                assert not any(text.is_isolated for text in texts)
            for text in texts:
                waiting.remove(text.request_id)

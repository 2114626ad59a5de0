"""The assignment of adapters to slots, with a model of the worker around it."""

import itertools
import random

import pytest

from stoker.ipc.engine_messages import INSTANCE_ID_SHIFT, EngineCoreRequest, ResolvedSampling
from stoker.ipc.lora_messages import AdapterPart, AdapterRef
from stoker.scheduler.lora_slots import FETCH_GIVE_WAY_SECONDS, FETCH_RETRY_SECONDS, LoraSlotManager
from stoker.scheduler.sequence import Sequence

NUM_PARTS = 3


class Worker:
    """Runs whatever the manager lets through, and checks what is in the slots."""

    def __init__(self, num_slots, num_matrix_slots=1):
        self.manager = LoraSlotManager(num_slots, num_matrix_slots)
        self.sequences = {}
        self.running = []
        self.in_transit = []
        self.num_loads = self.now = 0
        self._contents = [[] for _ in range(num_slots)]
        self._num_matrix_slots = num_matrix_slots
        self._ids = itertools.count()

    def add(self, name, priority=0, api_server=0):
        """An adapter whose name is in capitals replaces matrices."""
        adapter = AdapterRef(name.encode(), name, name.isupper())
        request_id = api_server << INSTANCE_ID_SHIFT | next(self._ids)
        request = EngineCoreRequest(request_id, [1], 1, ResolvedSampling(max_tokens=1))
        request.adapter = adapter
        sequence = self.sequences[request.request_id] = Sequence(request)
        self.manager.add(sequence, priority)
        return sequence

    def finish(self, sequence):
        del self.sequences[sequence.request_id]
        if sequence in self.running:
            self.running.remove(sequence)
        self.manager.remove(sequence)

    def step(self):
        self.running += self.manager.take_ready()
        self.in_transit += self.manager.take_fetches(self.now)
        for sequence in self.running:
            digest = sequence.adapter.digest
            assert self._contents[sequence.lora_slot] == [(digest, i) for i in range(NUM_PARTS)]
            if sequence.adapter.replaces_matrices:
                assert sequence.lora_slot < self._num_matrix_slots

    def answer(self):
        """Answer the oldest fetch, as an API server does: only while it has the request."""
        fetch = self.in_transit.pop(0)
        if sequence := self.sequences.get(fetch.request_id):
            part = AdapterPart(
                sequence.adapter.digest, fetch.index, fetch.index == NUM_PARTS - 1, []
            )
            if (slot := self.manager.slot_for(part)) is not None:
                if part.index == 0:
                    self._contents[slot] = []
                    self.num_loads += 1
                self._contents[slot].append((part.digest, part.index))
                self.running += self.manager.mark_loaded(part)

    def settle(self):
        self.step()
        while self.in_transit:
            self.answer()
            self.step()

    def use(self, name):
        sequence = self.add(name)
        self.settle()
        self.finish(sequence)


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_runs_with_its_own_whole_adapter(seed):
    rng = random.Random(seed)
    worker = Worker(rng.randint(1, 4))
    for _ in range(400):
        action = rng.random()
        if action < 0.25:
            worker.add(rng.choice("abcdeXY"), rng.randint(0, 1), rng.randint(0, 2))
        elif action < 0.45 and worker.sequences:  # It may be waiting, or the source of a load.
            worker.finish(rng.choice(list(worker.sequences.values())))
        elif action < 0.8 and worker.in_transit:
            worker.answer()
        else:
            worker.now += 3 * rng.random()
            worker.step()
    while worker.sequences:
        worker.settle()
        assert worker.running
        worker.finish(rng.choice(worker.running))
    assert not worker.manager.has_waiting


def test_popular_adapters_keep_no_other_waiting_and_only_one_of_them_pauses():
    worker = Worker(2, 2)
    for name in "aabbb":
        worker.add(name)
    worker.settle()
    late, more_of_a, more_of_b = worker.add("c"), worker.add("a"), worker.add("b")
    worker.settle()
    assert more_of_a not in worker.running
    for sequence in [each for each in worker.running if each.adapter.name == "a"]:
        worker.finish(sequence)
    worker.settle()
    assert late in worker.running
    assert more_of_b in worker.running


def test_a_stalled_api_server_holds_up_no_request_of_another():
    worker = Worker(1)
    worker.add("a")
    worker.add("a")
    other = worker.add("a", api_server=1)
    worker.step()
    worker.in_transit.clear()
    worker.now += FETCH_RETRY_SECONDS
    for _ in range(NUM_PARTS):
        worker.step()
        assert [fetch.request_id for fetch in worker.in_transit] == [other.request_id]
        worker.answer()
    assert other in worker.running


def test_a_stalled_load_gives_its_slot_to_another_adapter():
    worker = Worker(1)
    stalled, other = worker.add("a"), worker.add("b", api_server=1)
    worker.step()
    worker.in_transit.clear()
    worker.now += FETCH_GIVE_WAY_SECONDS
    worker.step()
    worker.settle()
    assert worker.running == [other]
    worker.finish(other)
    worker.settle()
    assert worker.running == [stalled]


def test_one_waiting_adapter_closes_only_one_slot():
    worker = Worker(4, 4)
    for name in "abcd":
        worker.add(name)
    worker.settle()
    worker.add("x")
    later = [worker.add(name) for name in "dcba"]
    worker.settle()
    assert sum(each in worker.running for each in later) == 3


def test_the_least_recently_used_adapter_is_swapped_out():
    worker = Worker(2, 2)
    for name in "abacab":
        worker.use(name)
    assert worker.num_loads == 4


def test_a_more_urgent_adapter_gets_the_next_slot():
    worker = Worker(1)
    first = worker.add("a")
    worker.settle()
    worker.add("b", priority=1)
    urgent = worker.add("c", priority=0)
    worker.finish(first)
    worker.settle()
    assert worker.running == [urgent]

"""Workers are killed at random lines, and their successors must read only what was really written.

The device runs launched work late, and a kill tears the work under way. Tokens are random, as on a
GPU that is not batch invariant, so a token that is lost is replaced by another.
"""

import itertools
import random
import sys
from collections import deque
from types import SimpleNamespace

import pytest

from stoker.config import KVStoreConfig
from stoker.ipc.engine_messages import EngineCoreRequest, ResolvedSampling
from stoker.scheduler import block_record, cache_recovery
from stoker.scheduler.block_record import BlockRecord
from stoker.scheduler.budget import DraftBudget
from stoker.scheduler.output import ModelRunnerOutput
from tests.scheduler.helpers import (
    BLOCK_SIZE,
    add_request,
    compute_prompt_logprobs,
    make_scheduler,
    paged_group,
    recurrent_group,
    rows_of,
    step,
    true_logprobs,
)

MAX_LEN = 40
MAX_NUM_SEQS = 4


def make_record(groups):
    plan = SimpleNamespace(kv_cache_groups=groups, block_size=BLOCK_SIZE, max_model_len=MAX_LEN)
    return BlockRecord(plan, MAX_NUM_SEQS)


class Killed(Exception):
    pass


class Device:
    """The KV cache's memory, in which each place holds the tokens that its entry depends on."""

    def __init__(self, rng):
        self.rng = rng
        self.places = {}
        self.queue = deque()  # Of the reads and writes of each piece of launched work.

    def run_until(self, work):
        while any(each is work for each in self.queue):
            reads, writes = self.queue.popleft()
            assert {place: self.places.get(place) for place in reads} == reads
            self.places |= writes

    def kill(self):
        if self.queue and self.rng.random() < 0.6:
            self.run_until(self.rng.choice(self.queue))
        if self.queue:
            _, writes = self.queue[0]
            self.places |= {place: "torn" for place in writes if self.rng.random() < 0.5}
        self.queue.clear()


class Worker:
    """Drives a scheduler in the order in which the engine core does."""

    def __init__(self, rng, device, journal, groups, mode, **options):
        self.rng, self.device, self.journal = rng, device, journal
        self.groups, self.mode = groups, mode
        self.scheduler = make_scheduler(
            groups=groups,
            max_num_seqs=MAX_NUM_SEQS,
            max_batches_in_flight=2 if mode == "pipeline" else 1,
            draft_budget=DraftBudget(3, cost=-0.3) if mode == "drafts" else None,
            **options,
        )
        self.tokens = {}  # By request id, with those that are still on the device.
        self.in_flight = deque()
        self.unsynced = None
        self.is_sending = True  # Otherwise its outputs stay in its buffers, and die with it.

    def submit(self, request_id):
        token_ids, prompt_length, length, logprobs = self.journal[request_id]
        num_top = [None, None, 1, 2][request_id % 4]
        sampling = ResolvedSampling(max_tokens=length - prompt_length, prompt_logprobs=num_top)
        self.tokens[request_id] = list(token_ids)
        request = EngineCoreRequest(request_id, list(token_ids), prompt_length, sampling)
        request.num_prompt_logprobs_sent = len(logprobs)
        self.scheduler.add_request(request)

    def step(self):
        self.load()
        if batch := self.scheduler.schedule():
            self.in_flight.append(self.launch(batch))
        if self.mode == "async":
            if self.unsynced:
                self.apply(*self.unsynced)
            self.unsynced = self.in_flight.popleft() if batch else None
            if batch:
                self.scheduler.trim(batch)
                result = self.unsynced[1]
                self.scheduler.commit_with_placeholders(batch, result.rows, result.prompt_logprobs)
        elif self.in_flight and (self.mode != "pipeline" or len(self.in_flight) == 2 or not batch):
            self.apply(*self.in_flight.popleft())
        self.scheduler.check_invariants()

    def load(self):
        """Answer each lookup in the KV store with some of the blocks that it lacks."""
        waiters = self.scheduler.remote_kv
        for missing in waiters.start_lookups():
            sequence, end = missing.sequence, self.rng.choice(missing.ends)
            for group_id, manager in enumerate(self.scheduler.managers):
                indices = manager.blocks_of_hit(end * BLOCK_SIZE)
                contents = [sequence.block_content(index, BLOCK_SIZE) for index in indices]
                writes = {}
                for which, block in waiters.allocate_loaded_blocks(group_id, contents).items():
                    first = indices[which] * BLOCK_SIZE
                    if manager.plan.is_recurrent:
                        writes[group_id, block] = sequence.token_ids[: first + BLOCK_SIZE].tolist()
                        continue
                    for offset in range(BLOCK_SIZE):
                        prefix = sequence.token_ids[: first + offset + 1]
                        writes[group_id, block, offset] = prefix.tolist()
                self.device.queue.append(({}, writes))
            waiters.finish_lookup(sequence)

    def launch(self, batch):
        reads, writes, result = {}, {}, ModelRunnerOutput()
        for row, (request_id, start, stop) in enumerate(rows_of(batch)):
            known = self.tokens[request_id]
            drafts = self.rng.choices(range(3), k=batch.num_draft_slots.get(row, 0))
            self.add_accesses(batch.tokens, row, start, known[:stop] + drafts, reads, writes)
            if stop == len(known):
                new = [*drafts[: self.rng.randint(0, len(drafts))], self.rng.randrange(3)]
                known += new
                result.rows += [row] * len(new)
                result.token_ids += new
                result.num_draft_tokens[row] = len(drafts)
        result.logprobs = [None] * len(result.rows)
        result.prompt_logprobs = compute_prompt_logprobs(self.scheduler, batch)
        self.device.queue.append((reads, writes))
        return batch, result, self.device.queue[-1]

    def add_accesses(self, batch, row, start, token_ids, reads, writes):
        for group_id, group in enumerate(self.groups):
            if group.is_recurrent:
                if start:
                    reads[group_id, batch.state_sources[row]] = token_ids[:start]
                for length, slot in batch.state_writes[row].items():
                    writes[group_id, slot] = token_ids[:length]
                continue
            block_ids, offsets = batch.block_tables[group_id]
            first = max(0, start + 1 - group.sliding_window) if group.sliding_window else 0
            for position in range(first, len(token_ids)):
                block = block_ids[offsets[row] + position // BLOCK_SIZE]
                accesses = reads if position < start else writes
                accesses[group_id, block, position % BLOCK_SIZE] = token_ids[: position + 1]

    def apply(self, batch, result, work):
        self.device.run_until(work)
        outputs = self.scheduler.update_from_output(batch, result, 1.0).outputs
        sequences = self.scheduler.sequences.copy()
        for output in outputs:
            if output.finish_reason:
                self.scheduler.finish_request(output.request_id)
        for output in outputs if self.is_sending else ():
            token_ids, _, _, logprobs = self.journal[output.request_id]
            logprobs += output.prompt_logprobs or ()
            if output.new_token_id is not None:
                sequence = sequences[output.request_id]
                is_first = len(token_ids) == sequence.num_prompt_tokens
                if is_first and sequence.sampling.prompt_logprobs:
                    assert logprobs == true_logprobs(sequence)
                token_ids.append(output.new_token_id)
            if output.finish_reason:
                del self.journal[output.request_id]


def kill_after_lines(count):
    """A trace function that raises Killed at a line of the code that writes the record."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (block_record.__file__, cache_recovery.__file__):
            return None
        if event == "line" and next(lines) == count:
            raise Killed
        return trace

    return trace


@pytest.mark.parametrize("mode", ["sync", "drafts", "async", "pipeline"])
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(10, 40))]
)
def test_a_new_worker_reads_nothing_that_is_torn_stale_or_unwritten(seed, mode):
    rng = random.Random(seed)
    full = paged_group(rng.randint(11, 40), blocks_per_request=10)
    window = paged_group(rng.randint(5, 20), window=rng.randint(2, 9), blocks_per_request=4)
    recurrent = recurrent_group(rng.randint(2, 24))
    groups = [[full], [window], [full, window], [full, recurrent], [recurrent]][seed % 5]
    options = {
        "record": make_record(groups),
        "prefix_caching": rng.random() < 0.7,
        "token_budget": rng.randint(4, 20),
        "store": rng.choice([None, KVStoreConfig()]),
    }
    device, journal, request_ids = Device(rng), {}, itertools.count()
    num_resumed = 0
    previous_trace = sys.gettrace()
    for _ in range(60):
        sys.settrace(kill_after_lines(rng.randrange(2000)))
        try:
            worker = Worker(rng, device, journal, groups, mode, **options)
            unsent = rng.sample(list(journal), len(journal))
            for _ in range(200):
                if len(journal) < 5 and rng.random() < 0.3:
                    prompt = rng.choices(range(3), [20, 1, 1], k=rng.randint(1, 25))
                    unsent.append(next(request_ids))
                    journal[unsent[-1]] = prompt, len(prompt), rng.randint(26, MAX_LEN), []
                while unsent and rng.random() < 0.8:  # Some API servers are slow to resubmit.
                    worker.submit(request_id := unsent.pop(0))
                    sequence = worker.scheduler.sequences[request_id]
                    assert sequence.num_uncomputed_tokens
                    num_resumed += sequence.num_computed_tokens > 0
                worker.is_sending = worker.is_sending and rng.random() > 0.02
                worker.step()
        except Killed:
            pass
        finally:
            sys.settrace(previous_trace)
        device.kill()
    has_spare_slots = recurrent not in groups or recurrent.num_blocks > 12
    assert num_resumed or not has_spare_slots


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    "groups",
    [[paged_group(40)], [paged_group(40, 5, 4)], [paged_group(40), recurrent_group(20)]],
    ids=["full", "window", "recurrent"],
)
def test_only_the_lost_step_is_computed_again(groups, prefix_caching):
    options = {"groups": groups, "prefix_caching": prefix_caching, "token_budget": 9}
    record = make_record(groups)
    scheduler = make_scheduler(record=record, **options)
    sequences = [add_request(scheduler, 0, [7] * 6), add_request(scheduler, 1, range(30))]
    for _ in range(3):
        step(scheduler)
    lost = rows_of(scheduler.schedule())
    assert lost == [(0, 8, 9), (1, 19, 27)]
    for _ in range(2):
        scheduler = make_scheduler(record=record, **options)
        for sequence in sequences:
            add_request(scheduler, sequence.request_id, sequence.token_ids)
        assert rows_of(scheduler.schedule()) == lost
        scheduler.check_invariants()


@pytest.mark.parametrize("num_steps", range(1, 9))
def test_a_recurrent_state_is_at_most_three_tokens_old(num_steps):
    groups = [recurrent_group(20)]
    record = make_record(groups)
    scheduler = make_scheduler(groups=groups, prefix_caching=False, record=record)
    sequence = add_request(scheduler, 0, [7] * 4)
    for _ in range(num_steps):
        step(scheduler)
    ((_, lost_start, lost_stop),) = rows_of(scheduler.schedule())
    scheduler = make_scheduler(groups=groups, prefix_caching=False, record=record)
    add_request(scheduler, 0, sequence.token_ids)
    assert step(scheduler) == [(0, lost_start // 4 * 4, lost_stop)]


def test_a_request_with_other_tokens_takes_nothing_from_one_with_its_id():
    record = make_record([paged_group(40)])
    scheduler = make_scheduler(num_blocks=40, record=record)
    add_request(scheduler, 0, [1, 2, 3])
    step(scheduler)
    scheduler.schedule()
    scheduler = make_scheduler(num_blocks=40, record=record)
    add_request(scheduler, 0, [1, 2, 4, 0])
    assert step(scheduler) == [(0, 0, 4)]


def test_an_adopted_prefix_is_evicted_after_all_that_follows_it():
    record = make_record([paged_group(8)])
    scheduler = make_scheduler(num_blocks=8, record=record)
    system = [1] * 8
    for request_id, prompt in enumerate([system + [2] * 8, [3] * 8, system + [4] * 4]):
        add_request(scheduler, request_id, [*prompt, 0], max_tokens=1)
        step(scheduler)
    scheduler = make_scheduler(num_blocks=8, record=record)
    add_request(scheduler, 3, [5] * 20, max_tokens=1)  # It evicts four of the seven blocks.
    step(scheduler)
    add_request(scheduler, 4, system + [4] * 5)
    assert step(scheduler) == [(4, 12, 13)]

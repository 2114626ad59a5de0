"""Random histories, against a model of the KV cache that knows where each entry came from."""

import itertools
import random

import pytest

from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import MultiModalItem, StructuredOutputSpec, Vocabulary
from stoker.scheduler.budget import DraftBudget
from stoker.scheduler.output import NO_SLOT, ModelRunnerOutput
from tests.scheduler.helpers import (
    BLOCK_SIZE,
    add_request,
    apply_output,
    compute_prompt_logprobs,
    make_scheduler,
    paged_group,
    recurrent_group,
    rows_of,
    true_logprobs,
)

IMAGE_TOKENS = 6
LAST_ARRIVAL_STEP = 120
STRUCTURED_OUTPUT = StructuredOutputSpec(Vocabulary("", ()), None)


class KVCacheModel:
    """Maps each place in the KV cache to the salt, tokens and images that its entry depends on."""

    def __init__(self, groups, long_threshold):
        self.long_threshold = long_threshold
        self.groups = groups
        self.entries = {}

    def run(self, batch, row, sequence, drafts):
        """Check every entry that a row of the batch reads, and return those that it writes."""
        start = batch.starts[row]
        token_ids = [*sequence.token_ids[: batch.stops[row]], *drafts]

        is_long = bool(batch.is_long and batch.is_long[row])
        if self.long_threshold:
            assert is_long == (len(sequence.token_ids) + len(drafts) > self.long_threshold)
            assert is_long == (len(sequence.token_ids) > self.long_threshold)

        def origin(length):
            images = [item.digest for item in sequence.mm_items if item.start < length]
            return sequence.salt_hash, is_long, token_ids[:length], images

        writes = {}
        for group_id, group in enumerate(self.groups):
            if group.is_recurrent:
                source = batch.state_sources[row]
                if start:
                    assert self.entries[group_id, source] == origin(start)
                else:
                    assert source == NO_SLOT
                for length, slot in batch.state_writes[row].items():
                    writes[group_id, slot] = origin(length)
                continue
            block_ids, offsets = batch.block_tables[group_id]
            first_visible = max(0, start + 1 - group.sliding_window) if group.sliding_window else 0
            if group.is_chunked:
                first_visible = start - start % group.sliding_window
            for position in range(first_visible, len(token_ids)):
                block = block_ids[offsets[row] + position // BLOCK_SIZE]
                place = group_id, block, position % BLOCK_SIZE
                if position < start:
                    assert self.entries[place] == origin(position + 1)
                else:
                    writes[place] = origin(position + 1)
        return writes


class SometimesLateMasks:
    """A mask provider whose masks are late at random."""

    def __init__(self, rng):
        self.rng = rng

    def prepare_masks(self, requests, *, has_other_work):
        return {each.request_id for each in requests if self.rng.random() < 0.15}, set()


def random_groups(rng, num_blocks):
    window = rng.randint(1, 12)
    min_blocks = ceil_div(window - 1 + IMAGE_TOKENS, BLOCK_SIZE) + 1
    full = paged_group(num_blocks)
    sliding = paged_group(min_blocks + rng.randint(0, 12), window, min_blocks)
    recurrent = recurrent_group(rng.randint(2, 9))
    chunked = paged_group(min_blocks + rng.randint(0, 12), window, min_blocks, is_chunked=True)
    local = rng.choice([sliding, chunked])
    return rng.choice([[full], [local], [full, local], [full, recurrent], [recurrent]])


def add_random_request(rng, scheduler, request_ids, max_len):
    """Add a request, and return the prompt logprobs that each of its sequences owes, by id."""
    final_length = rng.randint(2, max_len)
    length = rng.randint(1, final_length - 1)
    prompt = rng.choices([0, 1], [9, 1], k=length)
    starts = [s for s in (0, 7, 13, 30) if s + IMAGE_TOKENS < length and rng.random() < 0.2]
    n = rng.choice([1, 1, 1, 2, 6])
    options = {
        "max_tokens": final_length - length,
        "priority": rng.randint(0, 2),
        "salt": rng.choice([None, None, "salt"]),
        "images": [
            MultiModalItem(s, s + IMAGE_TOKENS, rng.choice([b"a", b"b"]), {}) for s in starts
        ],
        "group": next(request_ids) if n > 1 else None,
        "structured_output": rng.choice([None, STRUCTURED_OUTPUT]),
    }
    if rng.random() < 0.5:
        options["prompt_logprobs"] = rng.choice([0, 1, 1, 3])
        options["max_tokens"] = rng.choice([0, 1, options["max_tokens"]])
    owed = {}
    for request_id in itertools.islice(request_ids, n):
        num_sent = rng.choice([0, 0, 0, rng.randrange(length)])  # As after a worker's death.
        sequence = add_request(scheduler, request_id, prompt, num_logprobs_sent=num_sent, **options)
        owed[request_id] = true_logprobs(sequence, num_sent) if "prompt_logprobs" in options else []
    return owed


def run_model(rng, scheduler, batch, kv_cache):
    """Check a batch against the KV cache, and sample for it with random draft tokens accepted."""
    result = ModelRunnerOutput(prompt_logprobs=compute_prompt_logprobs(scheduler, batch))
    written = set()
    for row, (request_id, _, stop) in enumerate(rows_of(batch)):
        sequence = scheduler.sequences[request_id]
        drafts = [0] * batch.num_draft_slots.get(row, 0)
        writes = kv_cache.run(batch.tokens, row, sequence, drafts)
        assert written.isdisjoint(writes)
        written.update(writes)
        kv_cache.entries |= writes  # At once, as no other row may be reading them.
        if stop == len(sequence.token_ids) and sequence.sampling.max_tokens:
            num_accepted = rng.randint(0, len(drafts))
            last = 1 if num_accepted < len(drafts) or rng.random() < 0.1 else 0
            result.rows += [row] * (num_accepted + 1)
            result.token_ids += [*drafts[:num_accepted], last]
            result.num_draft_tokens[row] = len(drafts)
    result.logprobs = [None] * len(result.rows)
    return result


@pytest.mark.parametrize(
    "seed", [*range(80), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(80, 200))]
)
def test_no_block_is_lost_and_each_sequence_reads_only_its_own(seed, monkeypatch):
    rng = random.Random(seed)
    max_bytes = rng.choice([3000, 10**6, 10**6])
    monkeypatch.setattr("stoker.scheduler.running_batch.MAX_CACHED_LOGPROBS_BYTES", max_bytes)
    num_blocks = rng.randint(3, 16)
    max_num_seqs = rng.randint(1, 8)
    bidirectional_mm = rng.random() < 0.5
    token_budget = rng.randint(IMAGE_TOKENS if bidirectional_mm else 1, 40)
    groups = random_groups(rng, num_blocks)
    long_threshold = rng.choice([None, rng.randint(1, 40)])
    scheduler = make_scheduler(
        long_sequence_threshold=long_threshold,
        token_budget=token_budget,
        groups=groups,
        bidirectional_mm=bidirectional_mm,
        prefix_caching=rng.random() < 0.8,
        max_num_seqs=max_num_seqs,
        policy=rng.choice(["fcfs", "priority"]),
        long_prefill_threshold=rng.choice([0, 5]),
        draft_budget=DraftBudget(3, cost=-0.3),  # So that drafts go on however many are rejected.
        mask_provider=SometimesLateMasks(rng),
    )
    kv_cache = KVCacheModel(groups, long_threshold)
    request_ids = itertools.count()
    owed = {}

    for turn in itertools.count():
        assert turn < 20000
        if turn < LAST_ARRIVAL_STEP:
            if rng.random() < 0.15:
                owed |= add_random_request(rng, scheduler, request_ids, num_blocks * BLOCK_SIZE)
            if scheduler.sequences and rng.random() < 0.1:
                aborted = rng.choice(list(scheduler.sequences))
                scheduler.finish_request(aborted, is_cacheable=rng.random() < 0.5)
        elif not scheduler.sequences:
            break
        for sequence in scheduler.running:
            if (item := sequence.next_unencoded_item()) and rng.random() < 0.5:
                sequence.encoded_items.add(item.start)

        batch = scheduler.schedule()
        if batch is None:
            awaits_image = any(each.next_unencoded_item() for each in scheduler.running)
            assert not scheduler.sequences or awaits_image or scheduler.awaiting_masks
            continue
        assert len(batch.request_ids) <= max_num_seqs
        assert len(batch.tokens.token_ids) + sum(batch.num_draft_slots.values()) <= token_budget
        expected_token_ids = []
        for request_id, start, stop in rows_of(batch):
            sequence = scheduler.sequences[request_id]
            expected_token_ids += sequence.token_ids[start:stop]
            assert sequence.num_computed_tokens == start < stop <= len(sequence.token_ids)
            assert all(i.start in sequence.encoded_items for i in sequence.mm_items_in(start, stop))
            split = [*sequence.mm_items_in(start, start), *sequence.mm_items_in(stop, stop)]
            assert not (bidirectional_mm and split)
        assert list(batch.tokens.token_ids) == expected_token_ids

        for output in apply_output(scheduler, batch, run_model(rng, scheduler, batch, kv_cache)):
            for logprobs in output.prompt_logprobs or ():
                assert logprobs == owed[output.request_id].pop(0)
            if output.new_token_id is not None or output.finish_reason:
                assert not owed[output.request_id]
        scheduler.check_invariants()
    assert scheduler.kv_cache_usage == 0

"""Prompt logprobs are kept beside the prefix cache, so a scored prompt computes only its ending."""

import tracemalloc
from collections import defaultdict

import pytest

from stoker.config import KVStoreConfig
from stoker.scheduler.prompt_logprobs import ENTRY_OVERHEAD_BYTES, PromptLogprobsCache
from tests.scheduler.helpers import (
    add_request,
    apply_output,
    make_result,
    make_scheduler,
    paged_group,
    recurrent_group,
    rows_of,
    step,
    true_logprobs,
)

PREFIX = list(range(100, 118))  # Four blocks and a half.


def add_scored(scheduler, request_id, prompt, num_top=1, max_tokens=1, **options):
    return add_request(
        scheduler, request_id, prompt, prompt_logprobs=num_top, max_tokens=max_tokens, **options
    )


def run_all(scheduler):
    """Run every sequence, check its prompt logprobs, and return the rows of each step."""
    expected = {
        request_id: true_logprobs(sequence, sequence.prompt_logits_from)
        for request_id, sequence in scheduler.sequences.items()
        if sequence.prompt_logits_from is not None
    }
    found, steps = defaultdict(list), []
    while scheduler.sequences:
        batch = scheduler.schedule()
        steps.append(rows_of(batch))
        for output in apply_output(scheduler, batch, make_result(scheduler, batch)):
            if output.prompt_logprobs:
                found[output.request_id] += output.prompt_logprobs
        scheduler.check_invariants()
    assert found == expected
    return steps


def hit_of(scheduler, prompt, num_top=1, **options):
    sequence = add_scored(scheduler, 0, prompt, num_top, **options)
    run_all(scheduler)
    return sequence.num_cached_tokens


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("token_budget", [3, 100])
def test_a_hit_ends_where_the_next_token_is_known(max_tokens, token_budget):
    scheduler = make_scheduler(token_budget=token_budget)
    prompts = {
        (*PREFIX, 1): 0,
        (*PREFIX, 2): 16,
        (*PREFIX[:17],): 16,  # Its one token makes a decode batch.
        (*PREFIX[:16], 3, 4): 12,  # The fourth block is cached, but not the logprob of 3.
        (*PREFIX[:16], 3, 5): 16,
        (*PREFIX, 6): 16,
    }
    hits = [hit_of(scheduler, prompt, max_tokens=max_tokens) for prompt in prompts]
    assert hits == list(prompts.values())


def test_an_entry_serves_fewer_top_logprobs_and_is_replaced_for_more():
    scheduler = make_scheduler()
    hits = [hit_of(scheduler, PREFIX, num_top) for num_top in (None, 2, 0, 2, 5, 3, 5, None)]
    assert hits == [0, 0, 16, 16, 0, 16, 16, 16]
    assert hit_of(scheduler, PREFIX, salt="another tenant") == 0


def test_nothing_is_kept_without_prefix_caching():
    scheduler = make_scheduler(prefix_caching=False)
    assert [hit_of(scheduler, PREFIX) for _ in range(2)] == [0, 0]
    assert scheduler.prompt_logprobs.num_bytes == 0


def test_a_resubmitted_prompt_needs_only_the_logprobs_that_it_has_not_sent():
    scheduler = make_scheduler()
    hit_of(scheduler, PREFIX, None)
    assert hit_of(scheduler, PREFIX, num_logprobs_sent=6) == 4
    # That left the logprobs from position 8 on.
    assert hit_of(scheduler, PREFIX, num_logprobs_sent=9) == 16
    assert hit_of(scheduler, PREFIX, num_logprobs_sent=7) == 4
    assert hit_of(scheduler, PREFIX, num_logprobs_sent=7) == 4
    assert hit_of(scheduler, PREFIX) == 0


@pytest.mark.parametrize("group", [None, 7])
@pytest.mark.parametrize("is_cached", [False, True])
def test_prompts_sent_together_compute_their_common_prefix_once(group, is_cached):
    scheduler = make_scheduler()
    if is_cached:
        hit_of(scheduler, PREFIX, None)
    other = [token + 100 for token in PREFIX]
    for request_id in range(3):
        add_scored(scheduler, request_id, [*PREFIX, request_id], group=group)
    for request_id in range(3, 5):
        add_scored(scheduler, request_id, [*other, request_id])
    first, second = run_all(scheduler)
    assert first == [(0, 0, 19), (3, 0, 19)]
    assert sorted(second) == [(1, 16, 19), (2, 16, 19), (4, 16, 19)]


@pytest.mark.parametrize(
    "first",
    [
        {"num_top": None},
        {"num_top": 0},
        {"num_logprobs_sent": 1},
        {"prompt": [*PREFIX[:4], 0, *PREFIX]},
    ],
)
def test_a_prompt_does_not_wait_for_one_that_leaves_no_logprobs_for_it(first):
    scheduler = make_scheduler()
    add_scored(scheduler, 0, **{"prompt": PREFIX} | first)
    add_scored(scheduler, 1, PREFIX)
    (rows,) = run_all(scheduler)
    assert rows[1] == (1, 0, 18)


def test_logprobs_serve_the_step_that_async_scheduling_plans_before_their_output():
    scheduler = make_scheduler()
    for request_id in range(2):
        add_scored(scheduler, request_id, PREFIX)
    batch = scheduler.schedule()
    result = make_result(scheduler, batch)
    scheduler.commit_with_placeholders(batch, result.rows, result.prompt_logprobs)
    assert rows_of(scheduler.schedule()) == [(1, 16, 18)]


@pytest.mark.parametrize(
    "groups",
    [[paged_group(6, 5, 4)], [recurrent_group(9)], [paged_group(50), recurrent_group(9)]],
    ids=["window", "recurrent", "hybrid"],
)
def test_a_hit_has_the_logprobs_of_blocks_that_a_window_or_a_state_does_not_keep(groups):
    scheduler = make_scheduler(groups=groups)
    assert hit_of(scheduler, range(49)) == 0
    assert hit_of(scheduler, range(49)) >= 40


def test_logprobs_are_freed_with_their_blocks():
    scheduler = make_scheduler(num_blocks=8)
    hit_of(scheduler, PREFIX)
    assert scheduler.prompt_logprobs.num_bytes
    hit_of(scheduler, range(31), None)
    assert scheduler.prompt_logprobs.num_bytes == 0


def test_a_failed_sequence_leaves_no_logprobs():
    scheduler = make_scheduler(groups=[recurrent_group(9)])
    add_scored(scheduler, 0, PREFIX, max_tokens=5)
    step(scheduler)
    scheduler.finish_request(0, is_cacheable=False)
    assert scheduler.prompt_logprobs.num_bytes == 0


def test_past_the_limit_a_prefix_outlives_what_follows_it(monkeypatch):
    max_bytes = 4 * ENTRY_OVERHEAD_BYTES  # Three entries.
    monkeypatch.setattr("stoker.scheduler.running_batch.MAX_CACHED_LOGPROBS_BYTES", max_bytes)
    scheduler = make_scheduler()
    assert [hit_of(scheduler, each) for each in (PREFIX, PREFIX, range(5), PREFIX)] == [0, 12, 0, 8]


def test_the_count_of_bytes_covers_the_memory_that_entries_take():
    cache = PromptLogprobsCache(block_size=4, max_bytes=1 << 20)
    sequence = add_scored(make_scheduler(), 0, range(1000, 2400))
    logprobs = true_logprobs(sequence)
    tracemalloc.start()
    try:
        cache.add(sequence, logprobs)
        del sequence
        cache.unsent.clear()
        num_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cache.num_bytes / 2 < num_bytes <= cache.num_bytes


def test_a_hit_on_another_prompts_work_is_not_counted_as_the_kv_stores():
    scheduler = make_scheduler(store=KVStoreConfig())
    _, second = (add_scored(scheduler, request_id, PREFIX) for request_id in range(2))
    assert scheduler.remote_kv.start_lookups() == []  # The store has no logprobs.
    run_all(scheduler)
    assert (second.num_cached_tokens, second.num_external_tokens) == (16, 0)

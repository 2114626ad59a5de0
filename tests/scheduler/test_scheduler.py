"""What the scheduler puts in a step, and what it makes of the model runner's output."""

import pytest

from stoker.ipc.engine_messages import EngineCoreRequest, ResolvedSampling
from stoker.scheduler.budget import (
    DECODE_STEP_SECONDS,
    MIN_CHUNK_TOKENS,
    DraftBudget,
    StepTimeModel,
)
from stoker.scheduler.output import PLACEHOLDER_TOKEN, ModelRunnerOutput
from tests.scheduler.helpers import (
    add_request,
    make_scheduler,
    paged_group,
    recurrent_group,
    rows_of,
    run_batch,
    step,
)


def add(scheduler, request_id, length, **options):
    return add_request(scheduler, request_id, [request_id] * length, **options)


def sampled(*token_ids, **fields):
    """The output of a batch whose first row sampled these tokens."""
    count = len(token_ids)
    return ModelRunnerOutput([0] * count, list(token_ids), [None] * count, **fields)


def test_a_long_prompt_takes_only_what_the_decodes_leave():
    scheduler = make_scheduler(token_budget=10)
    add(scheduler, 1, 3)
    step(scheduler)
    add(scheduler, 2, 100)
    assert step(scheduler) == [(1, 3, 4), (2, 0, 9)]
    assert step(scheduler) == [(1, 4, 5), (2, 9, 18)]


def test_the_long_prefill_threshold_lets_a_short_prompt_in_beside_a_long_one():
    scheduler = make_scheduler(token_budget=20, long_prefill_threshold=8)
    add(scheduler, 1, 100)
    assert step(scheduler) == [(1, 0, 20)]
    add(scheduler, 2, 5)
    assert step(scheduler) == [(1, 20, 28), (2, 0, 5)]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [1, 2, 3]), ("priority", [2, 3, 1])])
def test_order_of_admission(policy, order):
    scheduler = make_scheduler(policy=policy)
    for request_id, priority in ((1, 5), (2, -1), (3, -1)):
        add(scheduler, request_id, 2, priority=priority)
    assert scheduler.schedule().request_ids == order


def test_a_more_urgent_arrival_preempts_a_running_request():
    scheduler = make_scheduler(policy="priority", max_num_seqs=1)
    add(scheduler, 1, 9, priority=1)
    step(scheduler)
    add(scheduler, 2, 2)
    assert step(scheduler) == [(2, 0, 2)]
    scheduler.finish_request(2)
    assert step(scheduler) == [(1, 8, 10)]


def test_a_request_is_described_once_and_its_preemption_is_announced():
    scheduler = make_scheduler(policy="priority", max_num_seqs=1)
    told = []

    def tell():
        batch = scheduler.schedule()
        told.append(([new.request_id for new in batch.new_requests], batch.suspended_ids))
        run_batch(scheduler, batch)

    add(scheduler, 1, 9, priority=1)
    tell()
    tell()
    add(scheduler, 2, 2, max_tokens=1)
    tell()
    tell()
    assert told == [([1], []), ([], []), ([2], [1]), ([], [])]


def test_a_suspected_poison_request_gets_its_own_batch_until_it_has_a_token():
    scheduler = make_scheduler()
    for request_id in range(4):
        is_suspect = request_id in (0, 2)
        sampling = ResolvedSampling(max_tokens=9)
        scheduler.add_request(
            EngineCoreRequest(request_id, [request_id], 1, sampling, isolated=is_suspect)
        )
    batches = [scheduler.schedule()]
    while scheduler.has_isolated_batches:
        batches.append(scheduler.schedule())
    assert [batch.request_ids for batch in batches] == [[1, 3], [0], [2]]
    assert [batch.is_isolated for batch in batches] == [False, True, True]
    for batch in batches:
        run_batch(scheduler, batch)
    assert scheduler.schedule().request_ids == [0, 1, 2, 3]


def test_async_scheduling_schedules_a_placeholder_and_then_replaces_it():
    scheduler = make_scheduler()
    sequence = add(scheduler, 1, 2)
    first = scheduler.schedule()
    scheduler.commit_with_placeholders(first, sampled_rows=[0], prompt_logprobs={})
    assert list(scheduler.schedule().tokens.token_ids) == [PLACEHOLDER_TOKEN]
    scheduler.update_from_output(first, sampled(7), 1.0)
    assert list(sequence.token_ids) == [1, 1, 7]


@pytest.mark.parametrize(("mid_grammar", "kept"), [(set(), [5, 9]), ({(0, 4)}, [5, 9, 6])])
def test_accepted_draft_tokens_end_at_a_stop_token_outside_a_grammar(mid_grammar, kept):
    scheduler = make_scheduler(draft_budget=DraftBudget(3, cost=0))
    scheduler.add_request(
        EngineCoreRequest(
            1, [1, 1], 2, ResolvedSampling(max_tokens=99, stop_token_ids=frozenset({9}))
        )
    )
    step(scheduler)
    batch = scheduler.schedule()
    assert batch.num_draft_slots == {0: 3}

    result = sampled(5, 9, 6, num_draft_tokens={0: 3}, mid_grammar=mid_grammar)
    outputs = scheduler.update_from_output(batch, result, 1.0).outputs

    assert [output.new_token_id for output in outputs] == kept
    assert outputs[-1].finish_reason == (None if mid_grammar else "stop")
    assert scheduler.sequences[1].num_computed_tokens == 2 + len(kept)


def test_fewer_draft_tokens_are_proposed_as_the_batch_grows_or_acceptance_falls():
    count = DraftBudget(8, cost=0, memory_bound_tokens=6).num_worth_proposing
    assert [count(0.9, batch_size, 0) for batch_size in (1, 8, 32, 64)] == [8, 5, 1, 0]
    assert [count(rate, 1, 0) for rate in (0.7, 0.3, 0.1)] == [5, 1, 0]


def test_fewer_draft_tokens_are_proposed_in_a_long_context_or_with_experts():
    count = DraftBudget(
        8, cost=0, memory_bound_tokens=6, break_even_context=5000
    ).num_worth_proposing
    assert [count(0.7, 1, position) for position in (0, 20_000, 100_000)] == [5, 2, 0]
    count = DraftBudget(8, cost=0, unshared_weights=0.6).num_worth_proposing
    assert [count(rate, 1, 0) for rate in (0.95, 0.7, 0.5)] == [8, 1, 0]


def test_a_shared_prompt_is_computed_once():
    scheduler = make_scheduler()
    for request_id in range(3):
        add_request(scheduler, request_id, range(41))
    assert step(scheduler) == [(0, 0, 41)]
    assert step(scheduler) == [(0, 41, 42), (1, 40, 41), (2, 40, 41)]


@pytest.mark.parametrize("second_group", [paged_group(30, 8, 6), recurrent_group(20)])
def test_a_shared_prefix_is_kept_where_requests_are_seen_to_diverge(second_group):
    scheduler = make_scheduler(groups=[paged_group(1000), second_group])
    hits = []
    for request_id in range(3):
        sequence = add_request(scheduler, request_id, [7] * 400 + [request_id] * 400)
        while sequence.num_computed_tokens < 800:
            step(scheduler)
        scheduler.finish_request(request_id)
        hits.append(sequence.num_cached_tokens)
    # The second may find some blocks that the first left behind its window.
    assert hits[0] <= hits[1] < hits[2] == 400


def test_blocks_behind_a_sliding_window_are_freed():
    scheduler = make_scheduler(groups=[paged_group(6, 8, 6)])
    sequence = add(scheduler, 1, 1000)
    while sequence.num_computed_tokens < 1100:
        step(scheduler)
    assert scheduler.kv_cache_usage <= 3 / 6


def test_untouched_blocks_are_used_before_the_oldest_cached_one_is_evicted():
    scheduler = make_scheduler(num_blocks=5)

    def hit(request_id):
        sequence = add(scheduler, request_id, 9, max_tokens=1)
        step(scheduler)
        return sequence.num_cached_tokens

    assert [hit(request_id) for request_id in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("tokens_per_second", [200, 2000])
def test_steps_keep_to_their_target_time_however_fast_the_machine_is(tokens_per_second):
    time_model = StepTimeModel(break_even_context=2500)
    scheduler = make_scheduler(num_blocks=2000, token_budget=2048, time_model=time_model)
    times = []

    def timed_step():
        batch = scheduler.schedule()
        work = sum(time_model.work(start, stop - start) for _, start, stop in rows_of(batch))
        times.append(0.02 + work / tokens_per_second)
        run_batch(scheduler, batch, times[-1])
        return rows_of(batch)

    add(scheduler, 1, 3)
    timed_step()
    prompt = add(scheduler, 2, 4096)
    while prompt.num_computed_tokens < 4096:
        (decoding_id, _, _), (_, start, stop) = timed_step()
        assert decoding_id == 1
        assert stop - start >= min(MIN_CHUNK_TOKENS, 4096 - start)

    assert max(times) < 1.2 * DECODE_STEP_SECONDS
    assert sum(times) < 1.15 * time_model.work(0, 4096) / tokens_per_second

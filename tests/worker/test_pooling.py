"""The engine cores of pooling models: nothing that the scheduler does changes a bit."""

import math
from functools import cache
from itertools import chain

import pytest
import torch

from stoker.ipc.engine_messages import AbortRequests, ResolvedPooling
from tests.support.in_process import load_engine_core, make_pooling_request, run_requests
from tests.support.kv_store import InProcessStore
from tests.support.oracle import random_ids
from tests.support.tiny_pooling import tiny_pooling_model

ENCODER, DECODER = "bert_embed", "qwen3_embed"
LAST_TOKEN, EVERY_TOKEN = ResolvedPooling(task="embed"), ResolvedPooling(task="token_embed")
LONGEST = random_ids(61, 0)
# Some share a prefix, one is a whole number of blocks, and one is a single token.
TEXTS = [LONGEST, LONGEST[:48], LONGEST[:33] + random_ids(9, 1), [7], random_ids(17, 2), LONGEST]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return cache(lambda name: tiny_pooling_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def load(model_dir):
    return lambda name, **options: load_engine_core(model_dir(name), max_len=64, **options)


@pytest.fixture(scope="module")
def alone(load):
    """A function from a model and its pooling to the results of TEXTS, each computed alone."""

    @cache
    def compute(name, pooling):
        core = load(name, prefix_caching=False)
        return [pool(core, [text], pooling)[0] for text in TEXTS]

    return compute


def make_requests(texts, pooling, first_id=0, **fields):
    return [
        make_pooling_request(first_id + index, text, pooling, **fields)
        for index, text in enumerate(texts)
    ]


def pool(core, texts, pooling, **fields):
    return results_of(run_requests(core, *make_requests(texts, pooling, **fields)))


def results_of(outputs):
    assert [(each.finish_reason, each.new_token_id) for (each,) in outputs] == [
        ("stop", None)
    ] * len(outputs)
    return [output.pooling_output for (output,) in outputs]


def step(core):
    return list(chain.from_iterable(core.step()))


def patch_pooler(monkeypatch, core, change):
    """Pass the hidden states through `change` before they are pooled."""
    pooler = getattr(core, "_pooler", None) or core._runner.encoder.pooler
    original = type(pooler).__call__
    monkeypatch.setattr(
        type(pooler), "__call__", lambda self, x, *rest: original(self, change(x, *rest), *rest)
    )


@pytest.mark.parametrize("pooling", [LAST_TOKEN, EVERY_TOKEN], ids=lambda each: each.task)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (ENCODER, {}),
        (ENCODER, {"seqs": 2}),
        (DECODER, {}),
        (DECODER, {"chunk": 7, "seqs": 3}),
        (DECODER, {"chunk": 20, "seqs": 3, "async_scheduling": True}),
        (DECODER, {"chunk": 20, "seqs": 3, "blocks": 6}),
        # A sliding window, and a recurrent state.
        pytest.param("mistral_embed", {"chunk": 7, "seqs": 3}, marks=pytest.mark.full),
        pytest.param("qwen3_next_embed", {"chunk": 7, "seqs": 3}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_batching_chunking_and_caching_change_no_bit(load, alone, name, options, pooling):
    core = load(name, **options)
    assert pool(core, TEXTS, pooling) == alone(name, pooling)
    assert pool(core, TEXTS, pooling, group_id=99) == alone(name, pooling)


@pytest.mark.parametrize("name", [ENCODER, DECODER])
def test_one_step_serves_several_tasks(load, alone, name):
    requests = make_requests(TEXTS, LAST_TOKEN) + make_requests(TEXTS, EVERY_TOKEN, first_id=50)
    results = results_of(run_requests(load(name), *requests))
    assert results == alone(name, LAST_TOKEN) + alone(name, EVERY_TOKEN)


@pytest.mark.parametrize(("pooling", "hit"), [(LAST_TOKEN, 48), (EVERY_TOKEN, 0)])
def test_only_a_pooler_of_the_last_token_reads_the_prefix_cache(load, pooling, hit):
    core = load(DECODER)
    pool(core, [LONGEST], EVERY_TOKEN)
    ((output,),) = run_requests(core, make_pooling_request(0, LONGEST, pooling))
    assert output.num_cached_tokens == hit


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_gathered_hidden_states_go_with_the_kv_cache(load, alone, async_scheduling):
    core = load(DECODER, chunk=16, seqs=1, policy="priority", async_scheduling=async_scheduling)
    gathered = core._runner.gathered
    core.add_request(make_pooling_request(50, LONGEST, EVERY_TOKEN, priority=1))
    assert step(core) == []
    assert list(gathered) == [50]

    core.add_request(make_pooling_request(51, LONGEST, EVERY_TOKEN))
    step(core)
    assert list(gathered) == [51]

    core.handle_message(AbortRequests([51]))
    outputs = []
    while core.has_requests:
        outputs += step(core)
    assert results_of([outputs]) == alone(DECODER, EVERY_TOKEN)[:1]
    assert (core.make_stats().preempted_ids, gathered) == ([50], {})


def test_a_prefix_comes_back_from_the_kv_store(model_dir, alone, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)
    for pooling, loaded in (LAST_TOKEN, 0), (LAST_TOKEN, 48), (EVERY_TOKEN, 0):
        with InProcessStore(tmp_path) as store:
            core = store.load_engine_core(model_dir(DECODER), max_len=64)
            ((output,),) = run_requests(core, make_pooling_request(0, LONGEST, pooling))
        assert output.pooling_output == alone(DECODER, pooling)[0]
        assert output.num_external_tokens == loaded


@pytest.mark.parametrize("name", [ENCODER, DECODER])
def test_a_result_that_is_not_finite_fails_alone(load, alone, name, monkeypatch):
    def spoil_single_token(hidden_states, lengths, _params):
        runs = hidden_states.split(list(lengths))
        return torch.cat([run * math.nan if len(run) == 1 else run for run in runs])

    expected = list(alone(name, EVERY_TOKEN))
    core = load(name)
    patch_pooler(monkeypatch, core, spoil_single_token)

    outputs = run_requests(core, *make_requests(TEXTS, EVERY_TOKEN))

    (failed,), _ = outputs.pop(3), expected.pop(3)
    assert (failed.finish_reason, failed.pooling_output) == ("not_finite", None)
    assert results_of(outputs) == expected


@pytest.mark.parametrize("name", [ENCODER, DECODER])
def test_a_step_that_runs_out_of_memory_is_retried_smaller(load, alone, name, monkeypatch):
    limit = 70

    def exhaust_memory(hidden_states, *_):
        if len(hidden_states) > limit:
            raise torch.OutOfMemoryError
        return hidden_states

    expected = alone(name, EVERY_TOKEN)
    core = load(name)
    patch_pooler(monkeypatch, core, exhaust_memory)

    assert pool(core, TEXTS, EVERY_TOKEN, group_id=99) == expected
    assert core.scheduler.max_num_batched_tokens < sum(map(len, TEXTS))
    limit = 10
    with pytest.raises(torch.OutOfMemoryError):
        pool(core, [LONGEST], EVERY_TOKEN)


def test_an_encoder_reports_its_texts_to_the_heartbeat_and_the_metrics(load, monkeypatch):
    core, seen = load(ENCODER, seqs=2), []
    heartbeat = core._heartbeat
    patch_pooler(monkeypatch, core, lambda x, *_: seen.append(heartbeat.in_flight) or x)
    for request in make_requests([[1] * 3, [2] * 4, [3] * 5, [4] * 6], LAST_TOKEN, group_id=99):
        core.add_request(request)
    core.handle_message(AbortRequests([1, 77]))

    assert [output.request_id for output in step(core)] == [0, 2]

    assert [(each.request_id, each.start, each.stop) for each in seen[0]] == [(0, 0, 3), (2, 0, 5)]
    assert heartbeat.in_flight == []
    stats = core.make_stats()
    assert (stats.started_ids, stats.num_iteration_tokens, stats.num_waiting_reqs) == ([0, 2], 8, 1)
    assert [chunk[:3] for chunk in stats.prefill_chunks] == [(0, 0, 3), (2, 0, 5)]
    assert core.make_stats().prefill_chunks == []

"""A request that fails, or is aborted, changes nothing for the others."""

import shutil

import pytest
import torch

from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids
from tests.support.tiny import read_weights, write_weights

NAN_TOKEN = 400


@pytest.fixture(scope="module")
def nan_model(tiny, tmp_path_factory):
    """A checkpoint in which the embedding of NAN_TOKEN is NaN."""
    directory = shutil.copytree(tiny(), tmp_path_factory.mktemp("nan"), dirs_exist_ok=True)
    weights = read_weights(directory)
    weights["model.embed_tokens.weight"][NAN_TOKEN] = torch.nan
    write_weights(directory, weights)
    return directory


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_nan_ends_one_request_and_stays_out_of_the_cache(nan_model, prompt_logprobs):
    prompt = random_ids(40, 1)
    settings = {"max_tokens": 20, "logprobs": 1, "allowed_token_ids": tuple(range(300))}
    neighbor = make_request(0, random_ids(9, 0), **settings)
    successor = make_request(2, prompt, **settings)  # It shares a prefix with the bad request.
    bad = make_request(
        1, [*prompt[:33], NAN_TOKEN, *prompt], max_tokens=5, prompt_logprobs=prompt_logprobs
    )
    expected = [
        client_view(*run_requests(load_engine_core(nan_model), each))
        for each in (neighbor, successor)
    ]
    core = load_engine_core(nan_model, blocks=8, max_len=128)

    beside, failed = run_requests(core, neighbor, bad)
    (after,) = run_requests(core, successor)

    assert failed[-1].finish_reason == "not_finite"
    assert not any(output.new_token_id is not None for output in failed)
    assert after[0].num_cached_tokens == 0
    assert [client_view(beside), client_view(after)] == expected


def test_nan_ends_a_scored_prompt_whose_next_chunk_is_already_launched(nan_model):
    prompt = random_ids(90, 1)
    bad = make_request(0, [*prompt[:50], NAN_TOKEN, *prompt], max_tokens=1, prompt_logprobs=1)
    good = make_request(1, prompt, max_tokens=1, prompt_logprobs=1)
    expected = client_view(*run_requests(load_engine_core(nan_model), good))
    core = load_engine_core(nan_model, chunk=40, async_scheduling=True)

    failed, beside = run_requests(core, bad, good)

    assert failed[-1].finish_reason == "not_finite"
    assert client_view(beside) == expected


def test_sampling_settings_that_leave_no_token_end_one_request(tiny):
    stuck = make_request(
        0, [1], max_tokens=5, allowed_token_ids=(7,), bad_words_token_ids=((7, 7),)
    )
    outputs, other = run_requests(
        load_engine_core(tiny()), stuck, make_request(1, [1], max_tokens=5)
    )
    assert [(o.new_token_id, o.finish_reason) for o in outputs] == [(7, None), (None, "all_masked")]
    assert len(other) == 5


def test_no_request_emits_the_token_forced_on_another(tiny):
    requests = [
        make_request(
            i, random_ids(1 + 7 * i % 50, i), max_tokens=1 + i % 9, logit_bias=((i, 100.0),)
        )
        for i in range(60)
    ]
    for i, outputs in enumerate(run_requests(load_engine_core(tiny(), seqs=13), *requests)):
        assert [output.new_token_id for output in outputs] == [i] * (1 + i % 9)


def test_only_equal_salts_share_a_prefix(tiny):
    core = load_engine_core(tiny())
    prompt = random_ids(70, 0)
    salts = [None, "a", "b", "unsalted", "a", None]
    hits = [
        run_requests(core, make_request(0, prompt, salt, max_tokens=1))[0][0].num_cached_tokens
        for salt in salts
    ]
    assert hits == [0, 0, 0, 0, 64, 64]


def test_eight_requests_that_each_need_the_whole_kv_cache_all_finish(tiny):
    core = load_engine_core(tiny(), blocks=8, max_len=128)
    requests = [make_request(i, random_ids(10, i), max_tokens=118) for i in range(8)]
    assert [len(outputs) for outputs in run_requests(core, *requests)] == [118] * 8


def test_late_and_repeated_aborts_are_harmless(tiny):
    core = load_engine_core(tiny(), seqs=1, chunk=16)
    for i in range(3):
        core.add_request(make_request(i, random_ids(40, i), max_tokens=5))
    assert not any(core.step())
    core.abort_requests([0, 2, 2, 9])
    assert len(run_requests(core, make_request(3, [1], max_tokens=4))[0]) == 4

"""Speculation changes speed, and never output."""

from itertools import product

import pytest

from stoker.config import DEFAULT_SPECULATION, SpeculativeConfig
from stoker.errors import CheckpointError
from stoker.worker.spec_decode import rejection_sample
from tests.support.faults import midstream, slow_steps_env, stream_all, varied_body
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids
from tests.support.server import Server
from tests.support.tiny import write_checkpoint

NGRAM = SpeculativeConfig(num_speculative_tokens=6, prompt_lookup_min=1, prompt_lookup_max=3)
FEW_TOKENS = {"allowed_token_ids": (1, 2, 3), "logprobs": 2, "max_tokens": 70}
REQUESTS = [
    make_request(0, random_ids(230, 0), temperature=0, **FEW_TOKENS),
    make_request(
        1,
        random_ids(5, 1),
        seed=1,
        frequency_penalty=0.1,
        bad_words_token_ids=((1, 2, 3),),
        **FEW_TOKENS,
    ),
    make_request(
        2, random_ids(40, 2), seed=2, min_tokens=30, stop_token_ids=frozenset({3}), **FEW_TOKENS
    ),
    make_request(3, random_ids(17, 3), seed=3, max_tokens=50, prompt_logprobs=1),
]


def steps_taken(core, request):
    core.add_request(request)
    steps = 0
    while core.has_requests:
        steps += len(list(core.step()))
    return steps


SETTINGS = {
    "default": {},
    "eager": {"eager": True},
    "small chunks": {"chunk": 5},
    "few blocks": {"blocks": 20, "max_len": 300},
    "w4a8": {"quantization": "w4a8"},
}
# Outside the full suite, each of the settings runs with one proposer. None is the n-gram proposer.
QUICK_PAIRS = {
    ("mistral", "default"),
    (None, "eager"),
    ("llama", "small chunks"),
    ("llama", "few blocks"),
    (None, "w4a8"),
}


@pytest.mark.parametrize(
    ("draft", "settings"),
    [
        pytest.param(*pair, marks=() if pair in QUICK_PAIRS else pytest.mark.full)
        for pair in product([None, "llama", "mistral"], SETTINGS)
    ],
)
def test_no_bit_changes(tiny, draft, settings):
    options = SETTINGS[settings]
    speculation = (
        SpeculativeConfig(num_speculative_tokens=4, model=str(tiny(draft))) if draft else NGRAM
    )
    expected = list(map(client_view, run_requests(load_engine_core(tiny(), **options), *REQUESTS)))
    core = load_engine_core(tiny(), speculation=speculation, draft_cost=0, **options)

    assert list(map(client_view, run_requests(core, *REQUESTS))) == expected
    assert [client_view(*run_requests(core, request)) for request in REQUESTS] == expected


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next", "glm_moe_dsa", "nemotron_h"])
def test_a_draft_model_beside_each_kind_of_cache(tiny, family):
    expected = list(map(client_view, run_requests(load_engine_core(tiny(family)), *REQUESTS)))
    speculation = SpeculativeConfig(num_speculative_tokens=4, model=str(tiny("mistral")))
    core = load_engine_core(tiny(family), speculation=speculation, draft_cost=0, chunk=40)
    assert list(map(client_view, run_requests(core, *REQUESTS))) == expected
    assert core.scheduler.make_stats().spec_decode_counts


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next", "lfm2"])
def test_accepted_draft_tokens_enter_the_prefix_cache(tiny, family):
    core = load_engine_core(tiny(family), speculation=NGRAM)
    (outputs,) = run_requests(core, REQUESTS[0])
    turn = make_request(
        0, REQUESTS[0].all_token_ids + [output.new_token_id for output in outputs], **FEW_TOKENS
    )

    (again,) = run_requests(core, turn)

    assert again[0].num_cached_tokens == 288
    assert client_view(again) == client_view(*run_requests(load_engine_core(tiny(family)), turn))


def test_accepted_draft_tokens_save_steps_even_when_sampling(tiny):
    loop = make_request(0, [7] * 9, max_tokens=70, allowed_token_ids=(7,))
    assert steps_taken(load_engine_core(tiny(), speculation=NGRAM), loop) <= 13
    same_model = SpeculativeConfig(num_speculative_tokens=4, model=str(tiny()))
    core = load_engine_core(tiny(), speculation=same_model, draft_cost=0)
    assert steps_taken(core, make_request(0, [1, 2], max_tokens=51, seed=5)) == 11


@pytest.mark.parametrize(
    ("options", "is_on"),
    [({}, True), ({"async_scheduling": True}, False), ({"kernels": "reference"}, False)],
)
def test_the_default_applies_only_where_it_is_fastest_and_changes_no_bit(tiny, options, is_on):
    core = load_engine_core(tiny(), speculation=DEFAULT_SPECULATION, **options)
    loop = make_request(0, [7] * 9, max_tokens=40, allowed_token_ids=(7,))
    assert (steps_taken(core, loop) < 10) == is_on


def test_text_that_does_not_repeat_gets_no_draft_slot(tiny):
    core = load_engine_core(tiny("qwen3_next"), speculation=DEFAULT_SPECULATION)
    core.add_request(make_request(0, random_ids(9, 0), max_tokens=5, seed=1))
    list(core.step())
    assert core.scheduler.schedule().num_draft_slots == {}


def test_the_rejection_sampler_keeps_accepted_draft_tokens_and_one_more():
    drafts = {0: [1, 2], 1: [3, 4, 5], 3: [6]}
    by_row = [[1, 2, 9], [3, 8, 5, 9], [7], [8, 9]]
    sampled = [(token_id, None) for token_ids in by_row for token_id in token_ids]
    rows, kept = rejection_sample([0, 1, 2, 3], sampled, drafts)
    assert rows == [0, 0, 0, 1, 1, 2, 3]
    assert [token_id for token_id, _ in kept] == [1, 2, 9, 3, 8, 7, 8]


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    draft = write_checkpoint(tmp_path, "llama", vocab_size=600)
    with pytest.raises(CheckpointError, match="600 tokens, and the model 576"):
        load_engine_core(
            tiny(), speculation=SpeculativeConfig(num_speculative_tokens=4, model=str(draft))
        )


@pytest.mark.full
@pytest.mark.parametrize(
    "precision",
    [
        [],
        ["-q", "w8a8"],
        ["-q", "w4a8", "--kv-cache-dtype", "fp8"],
    ],
    ids=str,
)
def test_a_killed_worker_changes_no_byte_in_any_precision(tiny, tmp_path, precision):
    draft = write_checkpoint(tmp_path, "llama", num_hidden_layers=1, hidden_size=32)
    method = (
        ["--spec-model", draft]
        if precision
        else ["-sc", '{"method": "ngram", "prompt_lookup_min": 2}']
    )
    bodies = [varied_body(i, 900) | {"allowed_token_ids": [1, 2]} for i in range(3)]
    with Server(tiny(), *precision, *method, env=slow_steps_env()) as server:
        expected = stream_all(server, bodies)
        with midstream(server, *bodies) as streams:
            server.kill_worker()
        assert [stream.result() for stream in streams] == expected
        assert "Requests: 0 resumed" not in server.log

"""A step's work for a request grows neither with its context nor with its sampling settings."""

import random
import tracemalloc
from array import array

import pytest
import torch
from transformers import generation

from stoker.config import SpeculativeConfig
from stoker.ipc.engine_messages import ResolvedSampling
from stoker.ops.reference import ReferenceOps
from stoker.scheduler.output import NewRequestData
from stoker.worker.ngram_index import NgramIndex
from stoker.worker.request_state import RequestState
from stoker.worker.spec_decode import NgramProposer
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids

VOCAB_SIZE = 70_000


def make_state(token_ids, num_prompt_tokens, vocab_size, **settings) -> RequestState:
    sampling = ResolvedSampling(max_tokens=10**6, **settings)
    return RequestState(
        NewRequestData(0, array("i", token_ids), num_prompt_tokens, sampling), vocab_size
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_scheduling": True},
        {"speculation": SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)},
    ],
    ids=["plain", "async", "speculation"],
)
def test_tables_in_place_of_lists_change_no_bit(tiny, monkeypatch, options):
    kinds = [
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 0.1, "presence_penalty": -2, "top_k": 3},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.01, "allowed_token_ids": (1, 2, 3)},
        {
            "logit_bias": tuple((i, i / 50) for i in range(99)),
            "allowed_token_ids": tuple(range(50, 300)),
        },
        {
            "stop_token_ids": frozenset(range(0, 576, 2)),
            "min_tokens": 30,
            "logit_bias": ((4, 9.0),),
        },
        {
            "allowed_token_ids": (1, 2, 3, 4),
            "bad_words_token_ids": ((4,), (1, 2), (2, 3, 3), (1, 3, 1)),
        },
    ]
    requests = [
        make_request(i, random_ids(5 + 4 * i, i), seed=i, max_tokens=60, logprobs=1, **settings)
        for i, settings in enumerate(kinds)
    ]
    monkeypatch.setattr("stoker.worker.request_state.MAX_LISTED_IDS", 10**9)
    expected = list(map(client_view, run_requests(load_engine_core(tiny()), *requests)))

    for listed in (0, 20):
        monkeypatch.setattr("stoker.worker.request_state.MAX_LISTED_IDS", listed)
        core = load_engine_core(tiny(), blocks=16, max_len=128, **options)
        assert list(map(client_view, run_requests(core, *requests))) == expected
        assert core.scheduler.num_preemptions


def test_a_long_context_is_penalized_as_transformers_does_it():
    rng = random.Random(0)
    bad_words = [[1], [2, 3], [3, 3, 4]]
    prompt = [*rng.choices(range(500), k=300), 0]
    settings = {"repetition_penalty": 1.3, "bad_words_token_ids": tuple(map(tuple, bad_words))}
    state = make_state(prompt, len(prompt), 600, temperature=0, **settings)
    processors = [
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.NoBadWordsLogitsProcessor(bad_words),
    ]
    for _ in range(60):
        logits = torch.randn(1, 600)
        ids = torch.tensor([state.token_ids.tolist()])
        expected = generation.LogitsProcessorList(processors)(ids, logits.clone())
        ReferenceOps(1).sample(logits, [state.sampling_metadata()], keep_processed=True)
        assert torch.equal(logits, expected)
        state.append_token(rng.choice([2, 3, 3, rng.randrange(600)]))


SETTINGS = {
    "repetition": lambda size: {"repetition_penalty": 1.1},
    "frequency and presence": lambda size: {"frequency_penalty": 1, "presence_penalty": 1},
    "allowed": lambda size: {"allowed_token_ids": tuple(range(size))},
    "logit_bias": lambda size: {"logit_bias": tuple((i, 1.0) for i in range(size))},
    "stop ids": lambda size: {"stop_token_ids": frozenset(range(99, size)), "min_tokens": 10**6},
    "bad words": lambda size: {"bad_words_token_ids": ((*range(99, size // 64 + 99), 1),) * 256},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_step_copies_no_more_for_a_long_context_or_long_settings(setting):
    def measure(size):
        """The most bytes that a step allocates, and how many ids it lists for the sampler."""
        state = make_state(range(size), size // 2, VOCAB_SIZE, **SETTINGS[setting](size))
        proposer = NgramProposer(SpeculativeConfig(num_speculative_tokens=3))
        num_listed = 0
        state.sampling_metadata()
        proposer.look_up(state, 3)
        tracemalloc.start()
        for token_id in range(10):
            state.append_token(token_id)
            proposer.look_up(state, 3)
            each = state.sampling_metadata()
            lists = (
                each.prompt_token_ids,
                each.output_token_ids,
                each.allowed_token_ids,
                each.logit_bias,
                each.banned_token_ids,
            )
            num_listed += sum(map(len, lists))
            if token_id == 0:  # The array of tokens has grown, as it does once in a long while.
                tracemalloc.stop()
                tracemalloc.start()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes, num_listed

    short_bytes, _ = measure(1000)
    long_bytes, num_listed = measure(60_000)
    assert long_bytes < short_bytes + 2000
    assert num_listed == 0


@pytest.mark.parametrize(
    ("token_ids", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], [3, 4, 5]),  # The longer match wins over the later one.
        ([1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_the_ngram_proposer_continues_the_longest_match(token_ids, drafts):
    proposer = NgramProposer(
        SpeculativeConfig(num_speculative_tokens=6, prompt_lookup_min=1, prompt_lookup_max=3)
    )
    assert proposer.look_up(make_state(token_ids, len(token_ids), 10), 3) == drafts


def test_the_ngram_index_finds_what_a_search_finds_as_the_context_grows():
    rng = random.Random(0)
    index = NgramIndex(2, 4)
    tokens = array("i", [0])
    agreed = []
    while len(tokens) < 1500:
        tokens.extend(rng.choices(range(12), k=rng.randint(1, 5)))
        ends = (
            end
            for length in (4, 3, 2)
            for end in range(len(tokens) - 1, length - 1, -1)
            if tokens[end - length : end] == tokens[-length:]
        )
        found = index.find(tokens)
        end, length = found or (None, 0)
        assert not found or tokens[end - length : end] == tokens[-length:]
        agreed.append(end == next(ends, None))
    assert agreed.count(True) > 0.95 * len(agreed)


@pytest.mark.parametrize(("inserted", "num_replaced"), [([90], 1), ([90, 91, 92], 0), ([90], 4)])
def test_a_copy_resumes_at_the_first_token_after_an_edit(inserted, num_replaced):
    index = NgramIndex(2, 4)
    tokens = array("i", range(30))
    for token in [*range(10), *inserted, 10 + num_replaced]:
        tokens.append(token)
        match = index.find(tokens)
    assert tokens[match.end] == 11 + num_replaced


def test_a_copy_is_followed_past_an_ngram_that_also_occurred_later():
    index = NgramIndex(2, 2)
    tokens = array("i", [1, 2, 3, 4, 5, 6, 3, 4, 9, 1, 2])
    matches = [index.find(tokens)]
    for token in (3, 4, 9):
        tokens.append(token)
        matches.append(index.find(tokens))
    assert matches == [(2, 2), (3, 3), (4, 4), (9, 3)]

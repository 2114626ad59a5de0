"""What a step does for a sequence's rules does not grow with its context, or with the rules."""

import random
import tracemalloc
from array import array

import pytest
import torch
from transformers import generation

from stoker.config import SpeculationConfig
from stoker.ops.reference import ReferenceOps
from stoker.replica import draws
from stoker.replica.drafters import NgramDrafter
from stoker.replica.ngrams import NgramIndex
from stoker.replica.request import Request
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids

VOCAB = 70_000


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"speculation": SpeculationConfig(tokens=3, lookup_min=1)}],
    ids=["plain", "overlap", "speculation"],
)
def test_tables_change_no_bit(tiny, monkeypatch, options):
    kinds = [
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 0.1, "presence_penalty": -2, "top_k": 3},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.01, "allowed_ids": (1, 2, 3)},
        {"bias": tuple((i, i / 50) for i in range(99)), "allowed_ids": tuple(range(50, 300))},
        {"stop_ids": frozenset(range(0, 576, 2)), "min_tokens": 30, "bias": ((4, 9.0),)},
        {"allowed_ids": (1, 2, 3, 4), "bad_words": ((4,), (1, 2), (2, 3, 3), (1, 3, 1))},
    ]
    requests = [
        submit(i, random_ids(5 + 4 * i, i), seed=i, max_tokens=60, logprobs=1, **rules)
        for i, rules in enumerate(kinds)
    ]
    monkeypatch.setattr(draws, "MAX_LISTED_IDS", 10**9)
    expected = list(map(answer, run(load_replica(tiny()), *requests)))

    for listed in (0, 20):
        monkeypatch.setattr(draws, "MAX_LISTED_IDS", listed)
        replica = load_replica(tiny(), blocks=16, max_len=128, **options)
        assert list(map(answer, run(replica, *requests))) == expected
        assert replica.scheduler.preemptions


def test_a_long_context_is_penalised_as_transformers_does_it():
    rng, words = random.Random(0), [[1], [2, 3], [3, 3, 4]]
    rules = {"repetition_penalty": 1.3, "bad_words": tuple(map(tuple, words)), "temperature": 0}
    request = Request(submit(0, [*rng.choices(range(500), k=300), 0], max_tokens=99, **rules))
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.NoBadWordsLogitsProcessor(words),
    ]
    for _ in range(60):
        logits = torch.randn(1, 600)
        ids = torch.tensor([request.tokens.tolist()])
        expected = generation.LogitsProcessorList(steps)(ids, logits.clone())
        ReferenceOps(1).sample(logits, [request.draw(600)], keep=True)
        assert torch.equal(logits, expected)
        request.append(rng.choice([2, 3, 3, rng.randrange(600)]), 16)


RULES = {
    "repetition": lambda size: {"repetition_penalty": 1.1},
    "frequency and presence": lambda size: {"frequency_penalty": 1, "presence_penalty": 1},
    "allowed": lambda size: {"allowed_ids": tuple(range(size))},
    "bias": lambda size: {"bias": tuple((i, 1.0) for i in range(size))},
    "stop ids": lambda size: {"stop_ids": frozenset(range(99, size)), "min_tokens": 10**6},
    "bad words": lambda size: {"bad_words": ((*range(99, size // 64 + 99), 1),) * 256},
}


@pytest.mark.parametrize("rules", RULES)
def test_a_step_copies_no_more_for_a_long_context_or_long_rules(rules):
    def copied(size):
        """The most bytes that a step allocates, and the ids that it hands to the sampler."""
        message = submit(0, list(range(size)), max_tokens=10**6, **RULES[rules](size))
        message.prompt_length = size // 2
        request, drafter, listed = Request(message), NgramDrafter(SpeculationConfig(tokens=3)), 0
        request.draw(VOCAB)
        drafter.guess({request: 3})
        tracemalloc.start()
        for token in range(10):
            request.append(token, 16)
            drafter.guess({request: 3})
            draw = request.draw(VOCAB)
            listed += sum(
                map(len, (draw.prompt, draw.output, draw.allowed, draw.bias, draw.banned))
            )
            if not token:  # The array of tokens has now grown, as it does once in a long while.
                tracemalloc.stop()
                tracemalloc.start()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, listed

    (short, _), (long, listed) = copied(1000), copied(60_000)
    assert long < short + 2000
    assert listed == 0


def test_the_index_finds_what_a_search_finds_as_the_context_grows():
    rng, index, tokens, agreed = random.Random(0), NgramIndex(2, 4), array("i", [0]), []
    while len(tokens) < 1500:
        tokens.extend(rng.choices(range(12), k=rng.randint(1, 5)))
        ends = (
            end
            for length in (4, 3, 2)
            for end in range(len(tokens) - 1, length - 1, -1)
            if tokens[end - length : end] == tokens[-length:]
        )
        found = index.find(tokens)
        assert found is None or tokens[found - 2 : found] == tokens[-2:]
        agreed.append(found == next(ends, None))
    assert sum(agreed) > 0.95 * len(agreed)

"""The CPU's sampler and logprobs, against the reference and against transformers."""

import math
import random

import pytest
import torch
from transformers import generation

from stoker.ops.interface import ALL_MASKED, NOT_FINITE, LogprobRequest, Ops, SamplingMetadata
from stoker.ops.reference import ReferenceOps
from tests.ops.cases import VOCAB, check_tables_give_the_bits_of_lists, random_metadata


@pytest.fixture(scope="module", params=["distinct", "ties"])
def reference_case(request):
    """Logits, sampling metadata and the reference's tokens, shared by the instruction sets."""
    rng = random.Random(0)
    metadata = [random_metadata(rng) for _ in range(400)]
    logits = 3 * torch.randn(400, VOCAB, generator=torch.Generator().manual_seed(0))
    if request.param == "ties":
        logits = logits.round()
        # At a tiny temperature the reference's noise is lost to rounding, and the lowest id wins.
        metadata = [SamplingMetadata(1, each.min_p, 1, each.top_k, each.seed) for each in metadata]
    before = logits.clone()
    tokens = ReferenceOps(1).sample(logits, metadata)
    assert torch.equal(logits, before)
    return logits, metadata, tokens


def test_sampling_agrees_with_the_reference(ops: Ops, reference_case):
    original, metadata, expected = reference_case
    logits = original.clone()

    assert ops.sample(logits, metadata) == expected
    assert torch.equal(logits, original)


def test_tables_give_the_bits_of_lists(ops: Ops):
    check_tables_give_the_bits_of_lists(ops, 100)


def test_the_references_tables_give_the_bits_of_lists(reference: Ops):
    torch.manual_seed(0)
    check_tables_give_the_bits_of_lists(reference, 30)


@pytest.mark.parametrize("length", [1, 60, VOCAB // 8, VOCAB // 8 + 1, VOCAB])
def test_a_grammar_bitmask_is_applied_to_the_logits_in_place(ops: Ops, reference: Ops, length):
    rng = random.Random(length)
    logits = 3 * torch.randn(40, VOCAB)
    masks = [bytes(rng.choices([0, 255, rng.randrange(256)], k=length)) for _ in logits]
    metadata = [random_metadata(rng)._replace(grammar_bitmask=mask) for mask in masks]
    numbers = [int.from_bytes(mask, "little") for mask in masks]
    banned = torch.tensor([[(n >> token) & 1 == 0 for token in range(VOCAB)] for n in numbers])
    ours, theirs = logits.clone(), logits.clone()

    assert ops.sample(ours, metadata) == reference.sample(theirs, metadata)
    assert torch.equal(ours, logits.masked_fill(banned, -math.inf))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("top_k", [0, 40])
@pytest.mark.parametrize("min_p", [0, 0.01])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.2])
def test_filters_keep_what_transformers_keeps(ops: Ops, top_k, min_p, top_p):
    logits = 2 * torch.randn(20, VOCAB)
    seen = torch.arange(0, VOCAB, 3).repeat(20, 1)
    processors = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(1.2),
            generation.TemperatureLogitsWarper(0.8),
            generation.MinPLogitsWarper(min_p),
            generation.TopKLogitsWarper(top_k or VOCAB),
            generation.TopPLogitsWarper(top_p),
        ]
    )
    expected = processors(seen, logits.double()).float()
    params = SamplingMetadata(
        0.8, min_p, top_p, top_k, repetition_penalty=1.2, prompt_token_ids=seen[0].tolist()
    )

    ops.sample(logits, [params] * 20, keep_processed=True)

    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_sampled_tokens_follow_the_distribution(ops: Ops, varied):
    count = 20000
    logits = torch.linspace(0, 4, 12)
    metadata = [SamplingMetadata(temperature=1.5, **{varied: i}) for i in range(count)]
    seen = torch.tensor(ops.sample(logits.repeat(count, 1), metadata)).bincount()
    expected = count * (logits / 1.5).softmax(0)
    assert ((seen - expected) ** 2 / expected).sum() < 37.4  # Chi-squared, 11 degrees, p = 1e-4.


def test_rows_that_cannot_be_sampled_give_a_code_and_affect_no_other(ops: Ops, reference: Ops):
    logits = torch.zeros(5, VOCAB)
    logits[0, -1] = math.nan
    logits[1, 5] = math.inf
    logits[2] = -math.inf
    logits[4, 9] = 50
    metadata = [
        SamplingMetadata(),
        SamplingMetadata(0),
        SamplingMetadata(),
        SamplingMetadata(allowed_token_ids=[1], banned_token_ids=[1]),
        SamplingMetadata(),
    ]
    for each in (ops, reference):
        assert each.sample(logits, metadata) == [NOT_FINITE] * 3 + [ALL_MASKED, 9]
        assert math.isnan(each.compute_logprobs(logits, [LogprobRequest(0, 0, 3)])[0].logprob)


@pytest.mark.parametrize("normalize", [True, False])
def test_logprobs_agree_with_the_reference(ops: Ops, reference: Ops, normalize):
    logits = (4 * torch.randn(3, VOCAB)).round(decimals=1)
    logits[2, 10:] = -math.inf
    requests = [
        LogprobRequest(0, 5, 0),
        LogprobRequest(0, VOCAB - 1, 20),
        LogprobRequest(1, 0, VOCAB),
        LogprobRequest(2, 3, 15),
        LogprobRequest(1, 3, 1, [9, 4]),
    ]
    pairs = zip(
        *(each.compute_logprobs(logits, requests, normalize) for each in (ops, reference)),
        strict=True,
    )
    for ours, theirs in pairs:
        assert (ours.rank, ours.top_token_ids) == (theirs.rank, theirs.top_token_ids)
        assert [ours.logprob, *ours.top_logprobs] == pytest.approx(
            [theirs.logprob, *theirs.top_logprobs], abs=1e-5
        )

import math
import random

import pytest
import torch
from transformers import generation

from stoker.ops.interface import ALL_MASKED, NOT_FINITE, Ask, Draw
from tests.ops.cases import VOCAB, check_tables_give_the_bits_of_lists, random_draw


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_agrees_with_the_reference(ops, reference, ties):
    rng = random.Random(0)
    draws, logits = [random_draw(rng) for _ in range(400)], 3 * torch.randn(400, VOCAB)
    if ties:  # Equal logits this cold swamp the reference's noise, and leave it the lowest id.
        logits = logits.round()
        draws = [Draw(1, d.min_p, 1, d.top_k, d.seed) for d in draws]
    before = logits.clone()

    assert ops.sample(logits, draws) == reference.sample(logits, draws)
    assert torch.equal(logits, before)


def test_tables_give_the_bits_of_lists(ops, reference):
    check_tables_give_the_bits_of_lists(ops, 100)
    check_tables_give_the_bits_of_lists(reference, 30)


@pytest.mark.parametrize("length", [1, 60, VOCAB // 8, VOCAB // 8 + 1, VOCAB])
def test_a_mask_takes_tokens_out_of_the_row_itself(ops, reference, length):
    rng, logits = random.Random(length), 3 * torch.randn(40, VOCAB)
    masks = [bytes(rng.choices([0, 255, rng.randrange(256)], k=length)) for _ in logits]
    draws = [random_draw(rng)._replace(mask=mask) for mask in masks]
    numbers = [int.from_bytes(mask, "little") for mask in masks]
    banned = torch.tensor([[not n >> token & 1 for token in range(VOCAB)] for n in numbers])
    ours, theirs = logits.clone(), logits.clone()

    assert ops.sample(ours, draws) == reference.sample(theirs, draws)
    assert torch.equal(ours, logits.masked_fill(banned, -math.inf))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("top_k", [0, 40])
@pytest.mark.parametrize("min_p", [0, 0.01])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.2])
def test_filters_keep_what_transformers_keeps(ops, top_k, min_p, top_p):
    logits, seen = 2 * torch.randn(20, VOCAB), torch.arange(0, VOCAB, 3).repeat(20, 1)
    steps = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(1.2),
            generation.TemperatureLogitsWarper(0.8),
            generation.MinPLogitsWarper(min_p),
            generation.TopKLogitsWarper(top_k or VOCAB),
            generation.TopPLogitsWarper(top_p),
        ]
    )
    expected = steps(seen, logits.double()).float()
    draw = Draw(0.8, min_p, top_p, top_k, repetition_penalty=1.2, prompt=seen[0].tolist())

    ops.sample(logits, [draw] * 20, keep=True)

    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_are_drawn_as_often_as_they_should_be(ops, varied):
    count, logits = 20000, torch.linspace(0, 4, 12)
    draws = [Draw(temperature=1.5, **{varied: i}) for i in range(count)]
    seen = torch.tensor(ops.sample(logits.repeat(count, 1), draws)).bincount()
    expected = count * (logits / 1.5).softmax(0)
    assert ((seen - expected) ** 2 / expected).sum() < 37.4  # Chi-squared, 11 degrees, p = 1e-4.


def test_rows_with_no_answer_say_why_and_harm_no_other(ops, reference):
    logits = torch.zeros(5, VOCAB)
    logits[0, -1], logits[1, 5], logits[2], logits[4, 9] = math.nan, math.inf, -math.inf, 50
    draws = [Draw(), Draw(0), Draw(), Draw(allowed=[1], banned=[1]), Draw()]
    for each in (ops, reference):
        assert each.sample(logits, draws) == [NOT_FINITE] * 3 + [ALL_MASKED, 9]
        assert math.isnan(each.score(logits, [Ask(0, 0, 3)])[0].value)


@pytest.mark.parametrize("normalise", [True, False])
def test_scores_agree_with_the_reference(ops, reference, normalise):
    logits = (4 * torch.randn(3, VOCAB)).round(decimals=1)
    logits[2, 10:] = -math.inf
    asks = [
        Ask(0, 5, 0),
        Ask(0, VOCAB - 1, 20),
        Ask(1, 0, VOCAB),
        Ask(2, 3, 15),
        Ask(1, 3, 1, [9, 4]),
    ]
    pairs = zip(*(each.score(logits, asks, normalise) for each in (ops, reference)), strict=True)
    for ours, theirs in pairs:
        assert (ours.rank, ours.ids) == (theirs.rank, theirs.ids)
        assert [ours.value, *ours.values] == pytest.approx([theirs.value, *theirs.values], abs=1e-5)

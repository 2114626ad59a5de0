"""The GPU's sampler and logprobs, against the reference."""

import math
import random

import pytest
import torch

from stoker.ops.interface import ALL_MASKED, NOT_FINITE, LogprobRequest, SamplingMetadata
from stoker.ops.interface.token_table import NO_TABLE, DeviceTokenTables
from tests.ops.cases import VOCAB, check_tables_give_the_bits_of_lists, random_metadata, with_tables
from tests.support.simulated_gpu import ON_GPU

ROWS = 400 if ON_GPU else 24


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_agrees_with_the_reference(ops, reference, ties):
    rng = random.Random(0)
    metadata, logits = [random_metadata(rng) for _ in range(ROWS)], 3 * torch.randn(ROWS, VOCAB)
    if ties:  # At a low temperature, equal logits hide the reference's noise.
        logits = logits.round()
        metadata = [
            SamplingMetadata(1, d.min_p, max(d.top_p, 0.1), d.top_k, d.seed) for d in metadata
        ]
    before = logits.clone()

    assert ops.sample(logits, metadata) == reference.sample(logits, metadata)
    assert torch.equal(logits, before)


def test_tables_give_the_bits_of_lists(ops):
    check_tables_give_the_bits_of_lists(ops, ROWS // 2)


def test_a_table_is_uploaded_once_and_its_row_is_used_again(ops, monkeypatch):
    upload, sizes = ops.ops.device.upload, []

    def counted(host, into=None):
        sizes.append(host.numel())
        return upload(host, into)

    monkeypatch.setattr(ops.ops.device, "upload", counted)
    tables = DeviceTokenTables(ops.ops.device, VOCAB)
    for _ in range(3):
        counts = with_tables(SamplingMetadata(output_token_ids=range(900))).count_table
        assert tables.sync([None, counts]) == [NO_TABLE, 0]
        counts.set(5, 2)
        tables.sync([counts])
        assert tables.values.tolist() == [counts.values.tolist()]
    assert sizes == [VOCAB, 1, 1] * 3


def test_processed_logits_agree_with_the_reference(ops, reference):
    rng, logits = random.Random(1), 3 * torch.randn(6, 5003)
    masks = [bytes(rng.choices([0, 255, 37], k=length)) for length in (0, 1, 300, 625, 626, 900)]
    metadata = [
        SamplingMetadata(
            0.8 if i > 1 else 0,
            0.001 * (i % 2),
            0.9,
            40 * (i % 3),
            i,
            grammar_bitmask=mask,
            output_token_ids=[7, 7],
            frequency_penalty=1,
        )
        for i, mask in enumerate(masks)
    ]
    for keep in (False, True):
        ours, theirs = logits.clone(), logits.clone()
        assert ops.sample(ours, metadata, keep) == reference.sample(theirs, metadata, keep)
        torch.testing.assert_close(ours, theirs)


def test_rows_with_no_answer_say_why_and_harm_no_other(ops):
    logits = torch.zeros(5, VOCAB)
    logits[0, -1], logits[1, 5], logits[2], logits[4, 9] = math.nan, math.inf, -math.inf, 50
    metadata = [
        SamplingMetadata(),
        SamplingMetadata(0),
        SamplingMetadata(),
        SamplingMetadata(allowed_token_ids=[1], banned_token_ids=[1]),
        SamplingMetadata(),
    ]
    assert ops.sample(logits, metadata) == [NOT_FINITE] * 3 + [ALL_MASKED, 9]
    assert all(
        math.isnan(s.logprob)
        for s in ops.compute_logprobs(logits, [LogprobRequest(row, 0, 3) for row in range(3)])
    )


@pytest.mark.parametrize("normalise", [True, False])
def test_logprobs_agree_with_the_reference(ops, reference, normalise):
    logits = (4 * torch.randn(3, VOCAB)).round(decimals=1)
    logits[2, 10:] = -math.inf
    some = [
        LogprobRequest(0, 5, 0),
        LogprobRequest(0, VOCAB - 1, 20),
        LogprobRequest(2, 3, 15),
        LogprobRequest(1, 3, 1, [9, 4]),
    ]
    for requests in (some, [LogprobRequest(1, 0, VOCAB)], some[:1]):
        pairs = zip(
            *(o.compute_logprobs(logits, requests, normalise) for o in (ops, reference)),
            strict=True,
        )
        for ours, theirs in pairs:
            assert (ours.rank, ours.top_token_ids) == (theirs.rank, theirs.top_token_ids)
            values = [theirs.logprob, *theirs.top_logprobs]
            assert [ours.logprob, *ours.top_logprobs] == pytest.approx(values, abs=1e-5)

"""The GPU's encoder attention and pooling, against the reference."""

from typing import get_args

import pytest
import torch

from stoker.ops.interface import EncoderAttentionSpec, Reduction
from tests.support.encoder_batch import make_encoder_batch
from tests.support.simulated_gpu import ON_GPU

LENGTHS = [1, 513, 64, 7, 1200, 65] if ON_GPU else [1, 131, 64, 7]
NUM_HEADS = 2


def make_spec(head_dim, window=0, reach=0):
    bias = torch.randn(NUM_HEADS, 2 * reach + 1) if reach else None
    return EncoderAttentionSpec(NUM_HEADS, head_dim, window, bias)


def attend(ops, qkv, spec, lengths):
    return ops.encoder_attention(*qkv.chunk(3, dim=1), spec, make_encoder_batch(lengths))


@pytest.mark.parametrize(
    ("head_dim", "window", "reach"),
    [(16, 0, 0), (26, 5, 0), (32, 0, 20), (64, 64, 128), (8, 1, 1)],
)
def test_attention(ops, reference, cast, close, head_dim, window, reach):
    spec = make_spec(head_dim, window, reach)
    qkv = cast(torch.randn(sum(LENGTHS), 3 * NUM_HEADS * head_dim))
    close(attend(ops, qkv, spec, LENGTHS), attend(reference, qkv.float(), spec, LENGTHS))


def test_attention_over_more_sequences_than_one_search_takes(ops, reference, cast, close):
    spec, lengths = EncoderAttentionSpec(1, 16), [1, 2] * 66
    qkv = cast(torch.randn(sum(lengths), 3 * 16))
    close(attend(ops, qkv, spec, lengths), attend(reference, qkv.float(), spec, lengths))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_neighbours_change_no_bit_even_if_they_are_not_numbers(ops, cast):
    spec = make_spec(26, window=40, reach=9)
    qkv = cast(torch.full((37 + 70 + 5, 3 * NUM_HEADS * 26), torch.nan))
    own = qkv[37:107].normal_()
    assert torch.equal(attend(ops, qkv, spec, [37, 70, 5])[37:107], attend(ops, own, spec, [70]))


@pytest.mark.parametrize("reduction", get_args(Reduction))
def test_reductions(ops, reference, cast, close, reduction):
    x = cast(torch.randn(120, 80) - 3)[:, 3:-4]
    x[2] = x[100, 5] = torch.nan
    starts, stops = torch.tensor([[0, 3, 5, 70, 99], [2, 4, 70, 86, 120]], dtype=torch.int32)

    ours = ops.reduce_rows(x, starts, stops, reduction)

    expected = reference.reduce_rows(x.float(), starts, stops, reduction)
    assert ours.dtype == torch.float32
    assert torch.equal(ours.isnan(), expected.isnan())
    close(ours.nan_to_num(), expected.nan_to_num())
    alone = ops.reduce_rows(x[5:70], starts[:1], stops[2:3] - 5, reduction)
    assert torch.equal(alone[0], ours[2])

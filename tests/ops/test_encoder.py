"""The CPU's encoder: attention over packed sequences, the fused layers, and pooling."""

from itertools import accumulate

import pytest
import torch
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention
from torch.testing import assert_close

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import (
    EncoderAttentionSpec,
    EncoderBatch,
    EncoderLayerWeights,
    EncoderOps,
    LinearWeights,
    NormWeights,
    Ops,
)
from tests.ops.test_matmul import large, packed

HIDDEN = 72
# An "odd" one has sizes that are not whole N blocks, which take other paths.
FAMILIES = ["bert", "odd mpnet", "modernbert", "odd modernbert"]


def batch_of(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths]).int()
    starts = torch.tensor([*accumulate(lengths, initial=0)]).int()
    return EncoderBatch(positions, positions, positions * 0, starts, lengths)


def make_encoder(ops: Ops, family, weight_format):
    """Two layers, with the same random weights for any back end."""
    generator = torch.Generator().manual_seed(0)
    is_modern = "modernbert" in family
    heads, head_dim, channels = (3, 24, 100) if "odd" in family else (4, 32, 192)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def linear(outputs, inputs):
        matrix = packed(ops, random(outputs, inputs) * inputs**-0.5, weight_format)
        return LinearWeights(matrix, None if is_modern else random(outputs) / 4)

    def norm():
        return NormWeights(1 + random(HIDDEN) / 4, random(HIDDEN) / 4, 1e-5)

    angles = torch.arange(300)[:, None] * 100 ** -(torch.arange(0, head_dim, 2) / head_dim)
    return ops.pack_encoder(
        [
            EncoderLayerWeights(
                attention=EncoderAttentionSpec(
                    heads,
                    head_dim,
                    9 * index * is_modern,
                    random(heads, 21) if "mpnet" in family else None,
                ),
                qkv=linear(3 * heads * head_dim, HIDDEN),
                output=linear(HIDDEN, heads * head_dim),
                attention_norm=None if is_modern and index == 0 else norm(),
                up=linear(channels * (1 + is_modern), HIDDEN),
                down=linear(HIDDEN, channels),
                mlp_norm=norm(),
                activation="gelu_erf",
                is_pre_norm=is_modern,
                is_gated=is_modern,
                cos_sin=torch.cat([angles.cos(), angles.sin()], 1) if is_modern else None,
            )
            for index in range(2)
        ]
    )


def test_the_reference_attention_is_torchs(reference: Ops):
    q, k, v = torch.randn(3, 40, 2, 16)
    bias = torch.randn(2, 7)
    distances = torch.arange(40) - torch.arange(40)[:, None]
    mask = bias[:, distances.clamp(-3, 3) + 3].masked_fill(distances.abs() > 5, -torch.inf)
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask)
    spec = EncoderAttentionSpec(2, 16, 5, bias)
    found = reference.encoder_attention(*(x.flatten(1) for x in (q, k, v)), spec, batch_of([40]))
    assert_close(found, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("lengths", [[1, 2, 15, 16, 17, 49], large([130, 385, 800])])
@pytest.mark.parametrize("head_dim", [2, 26, 32, large(64), large(80)])
@pytest.mark.parametrize(("window", "reach"), [(0, 0), (1, 0), (20, 7), (0, 100)])
def test_attention(ops: Ops, reference: Ops, lengths, head_dim, window, reach):
    bias = torch.randn(2, 2 * reach + 1) if reach else None
    spec = EncoderAttentionSpec(2, head_dim, window, bias)
    q, k, v = (torch.randn(sum(lengths), 6 * head_dim) * 2).chunk(3, dim=1)
    inputs = q.contiguous(), k, v, spec, batch_of(lengths)
    expected = reference.encoder_attention(*inputs)
    assert_close(ops.encoder_attention(*inputs), expected, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lengths", [[7], large([33, 1, 140, 90])])
def test_fused_layers_give_the_bits_of_their_operations(ops: Ops, reference: Ops, family, lengths):
    x, batch = torch.randn(sum(lengths), HIDDEN), batch_of(lengths)
    encoder = make_encoder(ops, family, "float32")
    fused = ops.encoder_forward(x.clone(), encoder, batch)
    assert torch.equal(fused, EncoderOps.encoder_forward(ops, x.clone(), encoder.layers, batch))
    expected = reference.encoder_forward(x, make_encoder(reference, family, "float32"), batch)
    assert_close(fused, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weight_format", ["bfloat16", "float16", "int8"])
def test_rounded_layers_stay_close(ops: Ops, reference: Ops, family, weight_format):
    x, batch = torch.randn(58, HIDDEN), batch_of([5, 53])
    found = ops.encoder_forward(x.clone(), make_encoder(ops, family, weight_format), batch)
    expected = reference.encoder_forward(x, make_encoder(reference, family, "float32"), batch)
    assert cosine_similarity(found, expected).min() > (0.998 if weight_format == "int8" else 0.9999)


@pytest.mark.large
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weight_format", ["float32", "bfloat16", "int8", "int4"])
def test_a_sequence_gives_the_same_bits_in_any_batch_on_any_threads(isa, family, weight_format):
    lengths = [1, 2, 12, 290, 47, 100]
    x = torch.randn(sum(lengths), HIDDEN)
    x[1] = torch.nan  # Which must not reach the other sequences.
    results = []
    for threads in (1, 3, 12):
        ops = CpuOps(isa, threads)
        encoder = make_encoder(ops, family, weight_format)
        results.append(ops.encoder_forward(x.clone(), encoder, batch_of(lengths)))
        alone = [
            ops.encoder_forward(rows.clone(), encoder, batch_of([len(rows)]))
            for rows in x.split(lengths)
        ]
        results.append(torch.cat(alone))
    assert results[0].isnan().any(1).nonzero().flatten().tolist() == [1, 2]
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "max", "weighted_mean"])
def test_reduce_rows(ops: Ops, reference: Ops, reduction):
    x = torch.randn(90, 45)[:, 2:-1]
    x[80, 3] = torch.nan
    inputs = x, torch.tensor([0, 1, 10, 75]).int(), torch.tensor([1, 9, 75, 90]).int(), reduction
    assert_close(ops.reduce_rows(*inputs), reference.reduce_rows(*inputs), equal_nan=True)


def test_a_batch_that_does_not_fit_is_refused(ops: Ops):
    encoder = make_encoder(ops, "modernbert", "float32")
    with pytest.raises(ValueError, match="sequences that do not fit"):
        ops.encoder_forward(torch.zeros(5, HIDDEN), encoder, batch_of([6]))
    with pytest.raises(ValueError, match="longer than the RoPE table"):
        ops.encoder_forward(torch.zeros(301, HIDDEN), encoder, batch_of([301]))

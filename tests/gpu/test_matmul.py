"""The GPU's matmuls, dense, quantized and MoE, against float32."""

import pytest
import torch

from stoker.errors import CheckpointError
from stoker.intmath import ceil_div
from stoker.ops.interface import MatrixFormat
from stoker.ops.interface.quantization import MXFP4, NVFP4, QuantizedTensor, QuantSpec
from stoker.ops.reference import storage
from stoker.ops.reference.quantization import dequantize
from tests.ops.fp4 import random_fp4
from tests.support.simulated_gpu import ON_GPU

QUANT_SPECS = [
    QuantSpec("int4", 32, "float16", has_zeros=True),
    QuantSpec("int4", 128, "bfloat16", act_order=True),
    QuantSpec("int8", 224),
    QuantSpec("int8", 96, has_zeros=True),
    NVFP4,
    MXFP4,
    QuantSpec("fp8", 128, panel_scales=True),
]
ROWS = (1, 17, 260) if ON_GPU else (1, 17)


def random_quantized(spec, outputs, inputs):
    if spec.is_fp4:
        return random_fp4(spec, outputs, inputs)[0]
    num_groups, top = ceil_div(inputs, spec.group_size), 2 ** (spec.bits - 1)
    qweight = torch.randint(-top, top, (outputs, inputs), dtype=torch.int8)
    if spec.qtype == "fp8":
        qweight = qweight.masked_fill(qweight & 127 == 127, 0).view(torch.float8_e4m3fn)
    scales = (
        ((torch.rand(outputs, num_groups) + 0.5) / top / 8)
        .to(getattr(torch, spec.scale_dtype))
        .float()
    )
    if spec.panel_scales:
        scales = scales[torch.arange(outputs) // 16 * 16]
    zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8) if spec.has_zeros else None
    order = torch.randperm(inputs).int() if spec.act_order else None
    return QuantizedTensor(spec, "bytes", inputs, qweight, scales, zeros, order)


def make(ops, dtype, count, runs, inputs):
    """Matrices whose outputs are segments of these (length, spec), and the floats of each."""
    segments = tuple((sum(n for n, _ in runs[: i + 1]), c) for i, (_, c) in enumerate(runs))
    matrices, floats = (
        ops.allocate_matrices(
            [MatrixFormat(segments[-1][0], inputs, dtype, segments, dtype)] * count
        ),
        [],
    )
    for matrix in matrices:
        rows = []
        for (length, spec), (last, _) in zip(runs, segments, strict=True):
            if spec:
                quantized = random_quantized(spec, length, inputs)
                assert ops.load_quantized(matrix, last - length, quantized)
                rows.append(dequantize(quantized))
            else:
                rows.append((torch.randn(length, inputs) / 8).to(getattr(torch, dtype)).float())
                ops.load_rows(matrix, last - length, rows[-1])
        floats.append(torch.cat(rows))
    return matrices, torch.stack(floats)


@pytest.mark.parametrize(
    ("spec", "as_bytes"),
    [*((c, False) for c in (None, *QUANT_SPECS)), (QUANT_SPECS[-1], True)],
    ids=str,
)
def test_linear(ops, cast, close, dtype, spec, as_bytes):
    ops.take_fp8_as_bytes(as_bytes)
    (matrix,), (floats,) = make(ops, dtype, 1, [(48, spec), (22, None), (19, spec)], 200)
    bias = torch.randn(89)
    for rows in ROWS:
        x = cast(torch.randn(rows, 205))[:, 3:-2]
        close(ops.linear(x, matrix, bias), x.float() @ floats.T + bias)


def test_many_rows_take_the_largest_tile(ops):
    (matrix,), (floats,) = make(ops, "float16", 1, [(130, QUANT_SPECS[0])], 72)
    x = torch.randn(260, 72).half()
    torch.testing.assert_close(
        ops.linear(x, matrix).float(), x.float() @ floats.T, atol=5e-3, rtol=2e-3
    )


@pytest.mark.parametrize("spec", QUANT_SPECS, ids=str)
def test_the_reference_keeps_the_stored_size_and_the_same_floats(reference, spec):
    (matrix,), (floats,) = make(reference, "float32", 1, [(1024, spec)], 1000)
    ids = torch.tensor([1023, 0, 17, 1024, -1]).int()
    assert torch.equal(
        reference.embed(matrix, ids), torch.cat([floats[ids[:3]], torch.zeros(2, 1000)])
    )
    assert reference.matrix_bytes(matrix.format) < floats.numel() * (spec.bits + 0.9) / 8


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.012), ("int4", 0.09)])
def test_weights_are_rounded_as_they_load(ops, kind, error):
    weight, x = torch.randn(40, 210), torch.randn(3, 210)
    weight[0], weight[1], weight[2, 5] = 0, 0.5, torch.nan
    (matrix,) = ops.allocate_matrices([MatrixFormat(*weight.shape, kind)])
    ops.load_rows(matrix, 0, weight[:7])
    ops.load_rows(matrix, 7, weight[7:])
    held = ops.embed(matrix, torch.arange(40).int())
    assert (held - weight)[3:].std() < error
    assert (held - weight)[:2].abs().max() < 0.02
    out = ops.linear(x, matrix)
    assert out[:, 2].isnan().all()
    torch.testing.assert_close(out, x @ held.T, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spec", [None, *QUANT_SPECS[:2], NVFP4, QUANT_SPECS[-1]], ids=str)
@pytest.mark.parametrize("rows", [1, 40])
def test_fused_moe(ops, reference, cast, close, dtype, spec, rows):
    """Five of seven experts are local, and no token is routed to one of the five."""
    gate_up, ups = make(ops, dtype, 5, [(16, spec), (16, spec)], 40)
    down, downs = make(ops, dtype, 5, [(40, spec)], 16)
    x, weights = cast(torch.randn(rows, 40)), torch.rand(rows, 3)
    chosen = torch.rand(rows, 7).index_fill(1, torch.tensor([3]), -1).topk(3).indices.int()
    expected = torch.zeros(rows, 40)
    for row, turn in ((chosen >= 1) & (chosen < 6)).nonzero():
        gate, up = cast(ups[chosen[row, turn] - 1] @ x[row].float()).float().chunk(2)
        part = downs[chosen[row, turn] - 1] @ (torch.nn.functional.silu(gate) * up)
        expected[row] += weights[row, turn] * part

    close(
        ops.fused_moe(x, chosen, weights, ops.stack_matrices(gate_up), ops.stack_matrices(down), 1),
        expected,
    )

    if dtype == "float32" and not ON_GPU:  # The reference reads the same tensors.
        stacks = reference.stack_matrices(gate_up), reference.stack_matrices(down)
        close(reference.fused_moe(x, chosen, weights, *stacks, 1), expected)


@pytest.mark.parametrize("spec", [None, QUANT_SPECS[0], MXFP4], ids=str)
@pytest.mark.parametrize("inputs_per_row", [1, 3])
def test_grouped_linear(ops, cast, close, dtype, spec, inputs_per_row):
    """Three of five experts are local, and a padding row has none."""
    experts, floats = make(ops, dtype, 3, [(16, spec)], 40)
    x = cast(torch.randn(9, inputs_per_row * 40 + 8))[:, :-8]
    chosen = torch.rand(9, 5).topk(3).indices.int()
    chosen[-1] = -1
    matrices = torch.nn.functional.pad(floats, (0, 0, 0, 0, 1, 1))[chosen]
    expected = matrices @ x.float().unflatten(1, (inputs_per_row, 40, 1))
    close(ops.grouped_linear(x, chosen, ops.stack_matrices(experts), 1), expected.flatten(1))


def test_bmm(ops, cast, close, dtype):
    (heads, floats), x = make(ops, dtype, 3, [(20, None)], 14), cast(torch.randn(19, 3 * 18))
    expected = torch.einsum("rhk,hnk->rhn", x.float().view(19, 3, 18)[..., :14], floats)
    close(ops.bmm(x, ops.stack_matrices(heads)), expected.flatten(1))


def test_experts_in_different_formats_are_refused(reference):
    mixed = reference.allocate_matrices([MatrixFormat(8, 32, "int8"), MatrixFormat(8, 32, "int4")])
    with pytest.raises(CheckpointError, match="different formats"):
        reference.stack_matrices(mixed)


@pytest.mark.parametrize("spec", [None, QUANT_SPECS[0]], ids=str)
def test_an_invariant_row_has_the_same_bits_in_any_batch(invariant, cast, dtype, spec):
    (matrix,), _ = make(invariant, dtype, 1, [(70, spec)], 200)
    x = cast(torch.randn(ROWS[-1] + 60, 200))
    whole = invariant.linear(x, matrix)
    for rows in ROWS:
        assert torch.equal(invariant.linear(x[3 : 3 + rows], matrix), whole[3 : 3 + rows])


@pytest.mark.parametrize("shift", [1, 3, 17])
def test_rolling_the_rows_of_an_invariant_matmul_changes_no_bit(invariant, cast, dtype, shift):
    (matrix,), _ = make(invariant, dtype, 1, [(64, None)], 64)
    x = cast(torch.randn(64, 64))
    rolled = invariant.linear(x.roll(shift, 0), matrix)
    assert torch.equal(rolled, invariant.linear(x, matrix).roll(shift, 0))


@pytest.mark.skipif(ON_GPU, reason="the order is the interpreter's")
def test_the_interpreter_adds_the_terms_of_a_matmul_in_order(invariant):
    """Unlike rolled rows, this also tells it from a BLAS that treats all rows alike."""
    (matrix,), (floats,) = make(invariant, "float32", 1, [(64, None)], 64)
    x, expected = torch.randn(64, 64), torch.zeros(64, 64)
    for k in range(64):
        expected += torch.outer(x[:, k], floats[:, k])
    assert torch.equal(invariant.linear(x, matrix), expected)


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_matrix_may_lie_beyond_32_bits_of_its_stack(ops, kind):
    layout, step = MatrixFormat(16, 32, kind, dtype="float16"), 3 << 30
    memory = ops.ops.device.allocate(2 * step + 4096)
    heads, weights = (
        [storage.view_matrix(layout, memory, i * step) for i in range(3)],
        torch.randn(3, 16, 32),
    )
    for head, weight in zip(heads, weights, strict=True):
        ops.load_rows(head, 0, weight)
    x = torch.randn(2, 3, 32).half()
    expected = torch.einsum("rhk,hnk->rhn", x.float(), weights).flatten(1)
    assert (ops.bmm(x.flatten(1), ops.stack_matrices(heads)) - expected).abs().max() < 0.2


@pytest.mark.parametrize("capability", [86, 120])
@pytest.mark.parametrize("rows", [1, 64, 4096])
@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
def test_tiles_fit_a_gpu_with_99_kib_of_shared_memory(ops, capability, rows, weights):
    """The bound counts a 16-bit tile of each operand for each pipeline stage."""
    (matrix,) = ops.allocate_matrices([MatrixFormat(64, 64, weights, dtype="float16")])
    ops.ops.device.compute_capability = capability
    for is_moe in (False, True):
        tile = ops.ops._matmul_config(matrix, rows, is_moe=is_moe)
        assert 2 * (tile.BLOCK_M + tile.BLOCK_N) * tile.BLOCK_K * tile.num_stages <= 99 << 10

"""The CPU's LoRA kernels and the reference operations, against float64."""

import pytest
import torch
from torch.testing import assert_close

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import LoraRows
from tests.ops.lora import RandomLora, add_lora, add_lora_embeddings, one_hot, random_slots

SHAPES = [(96, (128, 32, 32)), (50, (1, 70, 1100)), (2, (5,))]


@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
def test_each_row_gets_its_own_slots_update(ops, reference, dtype, rounding, inputs, outputs):
    lora = RandomLora(inputs, outputs, dtype)
    base, slots = torch.randn(61, sum(outputs)), random_slots(61)
    x = torch.randn(61, inputs + 3)[:, :inputs]
    expected = lora.expected(base, x, slots)
    for each in (ops, reference):
        out = add_lora(each, lora.load(each), base, x, slots)
        assert_close(out.double(), expected, rtol=0, atol=100 * rounding)
        assert torch.equal(out[slots < 0], base[slots < 0])


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(ops, isa, dtype):
    lora = RandomLora(*SHAPES[1], dtype)
    base, x, slots = torch.randn(40, 1171), torch.randn(40, 50), random_slots(40)
    together = add_lora(ops, lora.load(ops), base, x, slots)
    single = CpuOps(isa, 1)
    handle = lora.load(single)
    for size in (1, 5, 13):
        for first in range(0, 40, size):
            rows = slice(first, first + size)
            out = add_lora(single, handle, base[rows], x[rows], slots[rows])
            assert torch.equal(out, together[rows])


def test_a_row_that_is_not_finite_spoils_no_other(ops):
    lora = RandomLora(*SHAPES[1], "bfloat16")
    base, x, slots = torch.randn(6, 1171), torch.randn(6, 50), torch.zeros(6, dtype=torch.int32)
    handle = lora.load(ops)
    clean = add_lora(ops, handle, base, x, slots)
    x[2] = torch.nan
    out = add_lora(ops, handle, base, x, slots)
    assert out[2].isnan().all()
    assert torch.equal(out[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


def test_embeddings_get_the_update_of_their_own_shard(ops, reference, dtype, rounding):
    lora = RandomLora(77, (48,), dtype)
    input_ids = torch.randint(-1, 200, (90,), dtype=torch.int32)
    base, slots = torch.randn(90, 48), random_slots(90)
    expected = lora.expected(base, one_hot(input_ids, 60, 77), slots)
    for each in (ops, reference):
        out = add_lora_embeddings(each, lora.load(each), base, input_ids, 60, slots)
        assert_close(out.double(), expected, rtol=0, atol=10 * rounding)


def test_one_slots_rows_are_copied(ops, reference):
    base, source, slots = torch.randn(30, 21), torch.randn(30, 21), random_slots(30)
    for each in (ops, reference):
        out = base.clone()
        each.copy_slot_rows(out, source, LoraRows(slots), 1)
        assert torch.equal(out, torch.where(slots[:, None] == 1, source, base))


def test_a_replayed_step_uses_the_slots_and_adapters_of_its_own_time(ops):
    first, second = RandomLora(96, (64, 32), "float32"), RandomLora(96, (64, 32), "float32")
    base, x, slots = torch.randn(9, 96), torch.randn(9, 96), random_slots(9)
    handle = first.load(ops)

    def step():
        out = ops.scale(base, 1.0)
        ops.add_lora(out, x, handle, LoraRows(slots))
        return out

    _, replay = ops.capture(step)
    slots.copy_(random_slots(9))
    for (slot, part), update in second.updates.items():
        ops.load_lora(handle, slot, part, *update)
    assert_close(replay().double(), second.expected(base, x, slots), rtol=0, atol=1e-4)

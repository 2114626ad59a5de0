"""The Transformers backend's operations on the NPU back end, on a device that holds no values.

Fake tensors catch mixed devices, and plain meta ones catch a copy to the host.
"""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from stoker.ops.ascend import AscendOps
from stoker.ops.interface import ConvSpec, KVSpec, MatrixFormat
from stoker.ops.interface.quantization import MXFP4, NVFP4
from stoker.ops.reference import ReferenceOps
from tests.ops.programs import random_inputs, random_program
from tests.ops.recurrences import LINEAR_ATTENTIONS, Convolution, LinearAttention
from tests.support.meta_device import MetaDevice


def to_meta(value):
    return tree_map_only(torch.Tensor, lambda x: x.to("meta"), value)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("fake", [False, True])
def test_operations_read_no_value_and_mix_no_devices(fake):
    ops = AscendOps(MetaDevice(0), ReferenceOps(1))
    source = random_program(0)
    program, program_inputs = ops.compile_program(source), to_meta(random_inputs(3))
    expert_format = MatrixFormat(8, 32, "bfloat16", ((4, None), (6, NVFP4), (8, MXFP4)))
    experts = ops.stack_matrices(ops.allocate_matrices(4 * [expert_format]))
    conv = Convolution([1, 2], ConvSpec(5, 2))
    conv.weight = to_meta(conv.weight)
    kimi = LinearAttention([1, 2], *LINEAR_ATTENTIONS["odd kimi"])
    calls = [(rig, to_meta(rig.inputs(rig.full_chunks)), rig.slots(ops)) for rig in (conv, kimi)]
    kv_cache = ops.allocate_cache(KVSpec(1, 8), 0, 2, 16, "bfloat16")
    batch = conv.step_batch(conv.full_chunks, [-1, 0], {2: 1})
    fields = (
        "input_ids",
        "positions",
        "last_visible",
        "query_start_loc",
        "block_tables",
        "state_slots",
    )
    batch = replace(batch, **{name: to_meta(getattr(batch, name)) for name in fields})

    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        outputs = [
            ops.grouped_linear(empty(3, 32), empty(3, 2, dtype=torch.int32), experts),
            ops.attention(empty(3, 24), empty(3, 8), empty(3, 8), kv_cache, batch, 1, 30, empty(3)),
            *(rig.call(ops, inputs, slots, batch) for rig, inputs, slots in calls),
            *ops.run_program(program, program_inputs, 3),
        ]

    widths = [16, 24, 5, 7 * 19, *(width for width, _ in source.outputs)]
    assert [(x.device.type, *x.shape) for x in outputs] == [("meta", 3, width) for width in widths]

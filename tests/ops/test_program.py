"""Row programs on the CPU, against float64, the reference and themselves."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Ops
from stoker.ops.interface.program import Instruction, Opcode, RowProgram, Strided
from stoker.ops.interface.program_validation import validate_program
from tests.ops import programs
from tests.ops.programs import SPECIAL_VALUES, apply, random_inputs, random_program, run

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_agrees_with_the_reference(ops: Ops, reference: Ops, seed):
    program, inputs = random_program(seed), random_inputs(9)
    ours, theirs = run(ops, program, inputs), run(reference, program, inputs)
    for instruction, a, b in zip(program.instructions, ours, theirs, strict=False):
        tolerance = {
            "rtol": 1e-6,
            "atol": 1e-4 if instruction.opcode is Opcode.REDUCE_SUM else 1e-30,
        }
        assert_close(a, b, **EXACT | (tolerance if instruction.opcode in programs.INEXACT else {}))


@pytest.mark.parametrize("seed", range(2))
def test_a_row_has_the_same_bits_alone_as_in_a_batch(isa, seed):
    program, inputs = random_program(seed), random_inputs(50)
    batched = run(CpuOps(isa, 3), program, inputs)
    for row in (0, 23, 49):
        alone = run(CpuOps(isa, 1), program, [x[row : row + 1] for x in inputs[:2]] + inputs[2:])
        assert_close(alone, [out[row : row + 1] for out in batched], **EXACT)


def test_a_captured_program_replays_on_new_inputs_and_ticks_the_heartbeat(ops: Ops):
    heartbeat = Heartbeat()
    ops.start(heartbeat)
    program, inputs = ops.compile_program(random_program(0)), random_inputs(1)

    def step():
        return ops.run_program(program, inputs, 1)[0]

    _, replay = ops.capture(step)
    inputs[0].normal_()
    progress = heartbeat.progress_ticks

    assert torch.equal(replay(), inputs[0])
    assert heartbeat.progress_ticks > progress


@pytest.mark.parametrize("opcode", programs.FUNCTIONS, ids=lambda opcode: opcode.name)
def test_a_function_is_within_three_ulps_for_floats_of_every_size(ops: Ops, opcode):
    x = programs.floats_of_every_size()
    truth = programs.FUNCTIONS[opcode](x.double())
    ours = apply(ops, opcode, x)
    is_finite = truth.float().isfinite()
    assert_close(ours[~is_finite], truth[~is_finite].float(), **EXACT)
    ulp = (truth.abs().log2().floor().clamp(min=-126) - 23).exp2()
    error = ((ours - truth).abs() / ulp)[is_finite].max()
    assert error <= (0.5 if opcode in (Opcode.ABS, Opcode.FLOOR, Opcode.SQRT) else 3)


def test_functions_reach_their_limits_exactly(ops: Ops):
    x = torch.tensor([[-torch.inf, 0, torch.inf]])
    for opcode in (Opcode.EXP, Opcode.TANH, Opcode.SIGMOID, Opcode.ERF):
        assert torch.equal(apply(ops, opcode, x), programs.FUNCTIONS[opcode](x))


@pytest.mark.parametrize("opcode", [*programs.BINARY, Opcode.WHERE], ids=lambda opcode: opcode.name)
def test_infinities_and_nan_combine_as_in_torch(ops: Ops, reference: Ops, opcode):
    a, b = torch.tensor(list(itertools.product(SPECIAL_VALUES, repeat=2))).T.contiguous()[:, None]
    operands = (a, b, -b) if opcode is Opcode.WHERE else (a, b)
    assert_close(apply(ops, opcode, *operands), apply(reference, opcode, *operands), **EXACT)


def test_groups_and_indices_with_ties_and_nan_agree_with_the_reference(ops: Ops, reference: Ops):
    x = torch.tensor(SPECIAL_VALUES)[torch.randint(len(SPECIAL_VALUES), (40, 38))]
    for opcode, sizes in [
        (Opcode.REDUCE_MAX, {"size": 2, "argument": 19}),
        (Opcode.TOPK, {"size": 24, "argument": 19, "count": 12}),
        (Opcode.TAKE, {"argument": 5, "count": 7}),
    ]:
        assert_close(apply(ops, opcode, x, **sizes), apply(reference, opcode, x, **sizes), **EXACT)


@pytest.mark.parametrize("first", [-3, 0, 0.5, 9, 30, torch.nan])
def test_consecutive_indices_are_clamped_like_any_others(ops: Ops, reference: Ops, first):
    x = first + torch.arange(70.0).repeat(2, 1)
    x[1, 21] = 2
    sizes = {"argument": 5, "count": 60}
    expected = apply(reference, Opcode.TAKE, x, **sizes)
    assert_close(apply(ops, Opcode.TAKE, x, **sizes), expected, **EXACT)


def test_equal_index_arrays_are_stored_once(ops: Ops, reference: Ops):
    for each in (ops, reference):
        each.compile_program(random_program(0))
        stored = list(map(id, each._index_arrays.values()))
        each.compile_program(random_program(0))
        assert stored
        assert list(map(id, each._index_arrays.values())) == stored


def program_around(instruction):
    """A program that fills registers 0 to 3, of 12, before this instruction."""
    load = Instruction(Opcode.LOAD, 0, 4, (Strided(2),))
    store = Instruction(Opcode.STORE, 0, 4, (Strided(0),))
    return RowProgram([load, instruction, store], 12, [(4, torch.float32)])


@pytest.mark.parametrize(
    ("instruction", "problem"),
    [
        (Instruction(Opcode.COPY, 9, 4, (0.0,)), "writes outside"),
        (Instruction(Opcode.COPY, -1, 1, (0.0,)), "writes outside"),
        (Instruction(Opcode.COPY, 4, 0, (0.0,)), "is empty"),
        (Instruction(Opcode.ADD, 4, 4, (0.0,)), "number of operands"),
        (Instruction(Opcode.COPY, 4, 4, (Strided(0, 4),)), "reads outside"),
        (Instruction(Opcode.COPY, 4, 2, (np.array([0, -1], np.int32),)), "reads outside"),
        (Instruction(Opcode.COPY, 4, 4, (np.array([0, 1], np.int32),)), "wrong size"),
        (Instruction(Opcode.COPY, 8, 4, (Strided(1),)), "no value yet"),
        (Instruction(Opcode.COPY, 3, 4, (Strided(0),)), "that it writes"),
        (Instruction(Opcode.REDUCE_SUM, 8, 2, (Strided(0),), 3), "no value yet"),
        (Instruction(Opcode.TOPK, 4, 3, (Strided(0),), 2, 3), "count that does not fit"),
        (Instruction(Opcode.TAKE, 4, 1, (0.0,), 0, 13), "reads outside"),
        (Instruction(Opcode.LOOKUP, 4, 1, (0.0,), 0, 0), "empty table"),
        (Instruction(Opcode.LOAD, 4, 2, (Strided(0, 2),)), "consecutive columns"),
        (Instruction(Opcode.STORE, 0, 5, (0.0,)), "does not fill an output"),
        (Instruction(Opcode.STORE, 0, 4, (0.0,), 1), "does not fill an output"),
    ],
)
def test_an_invalid_instruction_is_refused_by_its_number(instruction, problem):
    with pytest.raises(ValueError, match=f"Instruction 1 .*{problem}"):
        CpuOps("portable", 1).compile_program(program_around(instruction))


def test_an_output_that_is_never_stored_is_refused():
    with pytest.raises(ValueError, match="never stores output 0"):
        validate_program(RowProgram([], 0, [(4, torch.float32)]))


@pytest.mark.parametrize(
    "inputs",
    [
        [torch.ones(3, 6)],
        [torch.ones(3, 5), torch.ones(1, 9)],
        [torch.ones(2, 6), torch.ones(1, 9)],
        [torch.ones(3, 6), torch.ones(1, 8)],
        [torch.ones(3, 6).half(), torch.ones(1, 9)],
        [torch.ones(6, 3).T, torch.ones(1, 9)],
    ],
    ids=["missing", "narrow", "too few rows", "a short table", "float16", "transposed"],
)
def test_a_mistaken_input_is_an_exception_and_not_a_crash(inputs):
    ops = CpuOps("portable", 1)
    program = ops.compile_program(program_around(Instruction(Opcode.LOOKUP, 4, 1, (8.0,), 1, 9)))
    ops.run_program(program, [torch.ones(3, 6), torch.ones(1, 9)], 3)
    with pytest.raises(ValueError, match="The CPU kernels were given"):
        ops.run_program(program, inputs, 3)

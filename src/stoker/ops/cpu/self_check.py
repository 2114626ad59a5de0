"""Chooses an instruction set, after comparing its kernels with the portable ones.

Some have only ever run under emulation. A wrong one would not crash: it would serve nonsense.
"""

import logging
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stoker.config import WeightFormat
from stoker.errors import StokerError, UsageError
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import BlockTable, ForwardBatch, KVSpec, MatrixFormat

log = logging.getLogger(__name__)

PORTABLE = "portable"
# Of the largest result. Instruction sets round differently, but a wrong one is wrong by far more.
TOLERANCE = 0.03
WEIGHT_FORMATS: tuple[WeightFormat, ...] = ("bfloat16", "float32", "int8", "int4")
ROW_COUNTS = (1, 3, 21)  # Each takes another kernel.
WIDTH = 96


def choose_isa(requested: str | None) -> str:
    """The instruction set that was asked for, or else the fastest that passes its check."""
    supported = _kernels.supported_isas()
    if requested is None:
        while operation := find_difference(supported[0]):
            log.warning(
                "The %s kernels differ from the portable ones in %s, so the %s kernels are used. "
                "Please report this, with the output of `stoker collect-env`.",
                supported.pop(0),
                operation,
                supported[0],
            )
        return supported[0]
    if requested not in supported:
        raise UsageError(
            f"STOKER_CPU_KERNELS is {requested}, which this processor cannot run.",
            f"Unset it, or choose from {', '.join(supported)} and reference.",
        )
    if operation := find_difference(requested):
        raise StokerError(
            f"The {requested} kernels differ from the portable ones in {operation}.",
            "Unset STOKER_CPU_KERNELS, and please report this.",
        )
    return requested


@cache
def find_difference(isa: str) -> str | None:
    """Name the first operation in which an instruction set is wrong, if there is one."""
    if isa == PORTABLE:
        return None
    for (name, found), (_, expected) in zip(_results(isa), _results(PORTABLE), strict=True):
        error = np.abs(found.numpy() - expected.numpy()).max()
        if not error <= TOLERANCE * np.abs(expected.numpy()).max():
            return name
    return None


def _results(isa: str) -> Iterator[tuple[str, Tensor]]:
    """Run each kind of instruction on fixed inputs."""
    ops = CpuOps(isa, 1)
    angles = np.arange(WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)
    weight, x = torch.from_numpy(np.sin(angles**1.5)), torch.from_numpy(np.cos(angles**1.25))
    matrices = ops.allocate_matrices([MatrixFormat(WIDTH, WIDTH, each) for each in WEIGHT_FORMATS])
    for matrix in matrices:
        ops.load_rows(matrix, 0, weight)
    ops.compress_matrices(tick=lambda: None)
    for weight_format, matrix in zip(WEIGHT_FORMATS, matrices, strict=True):
        for rows in ROW_COUNTS:
            yield f"a matmul with {weight_format} weights", ops.linear(x[:rows], matrix)

    rows = ROW_COUNTS[-1]
    positions = torch.arange(rows, dtype=torch.int32)
    table = BlockTable(positions, positions)
    batch = ForwardBatch(
        positions, positions, positions, positions.new_tensor([0, rows]), {0: table}
    )
    kv_cache = ops.allocate_cache(KVSpec(1, WIDTH), 0, 2, _kernels.PANEL, "bfloat16")
    yield "attention", ops.attention(x[:rows], weight[:rows], x[-rows:], kv_cache, batch, 0.2)

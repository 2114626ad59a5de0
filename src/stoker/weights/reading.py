"""Reads and does not map: a mapped file on a failing disk is a SIGBUS, not an error."""

import math
import os
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from stoker.checkpoint.files import cannot_read
from stoker.checkpoint.tensors import Stored
from stoker.errors import CheckpointError
from stoker.weights.share import Cut

CHUNK_BYTES = 2 << 20

TORCH = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TORCH |= {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


def size_of(stored: Stored) -> int:
    return math.prod(stored.shape) * TORCH[stored.dtype].itemsize


def runs(rows: int, row_bytes: int) -> list[int]:
    step = max(1, CHUNK_BYTES // row_bytes)
    return [min(step, rows - first) for first in range(0, rows, step)]


def read_rows(stored: Stored, cut: Cut | None = None) -> Iterator[Tensor]:
    """Runs of whole rows. Each is valid until the next is asked for."""
    shape = cut.shape(stored.shape) if cut else stored.shape
    dtype, rows = TORCH[stored.dtype], math.prod(shape[:1])
    counts = runs(rows, math.prod(shape[1:]) * dtype.itemsize)
    staging = torch.empty(counts[0], *shape[1:], dtype=dtype)
    return _read_into(stored, cut, [staging[:count] for count in counts])


def read_whole(stored: Stored, cut: Cut | None = None) -> Tensor:
    shape = cut.shape(stored.shape) if cut else stored.shape
    (whole,) = _read_into(stored, cut, [torch.empty(shape, dtype=TORCH[stored.dtype])])
    return whole


def _stretches(stored: Stored, cut: Cut | None) -> Iterator[tuple[int, int]]:
    """Where each stretch of wanted bytes starts in the tensor, and its length."""
    if cut is None:
        yield 0, size_of(stored)
        return
    step = math.prod(stored.shape[cut.axis + 1 :]) * TORCH[stored.dtype].itemsize
    for outer, run in product(range(math.prod(stored.shape[: cut.axis])), cut.runs):
        yield (outer * stored.shape[cut.axis] + run.start) * step, len(run) * step


def _read_into(stored: Stored, cut: Cut | None, tensors: list[Tensor]) -> Iterator[Tensor]:
    stretches, at, left = _stretches(stored, cut), 0, 0
    try:
        with stored.path.open("rb", buffering=0) as file:
            for tensor in tensors:
                room = tensor.view(-1).view(torch.uint8).numpy().data
                while room:
                    at, left = (at, left) if left else next(stretches)
                    count = os.preadv(file.fileno(), [room[:left]], stored.offset + at)
                    if not count:
                        raise CheckpointError(f"{stored.path} was cut short while it was read.")
                    room, at, left = room[count:], at + count, left - count
                yield tensor
    except OSError as error:
        raise cannot_read(stored.path, error) from None

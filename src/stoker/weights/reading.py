"""Reads and does not map: a mapped file on a failing disk is a SIGBUS, not an error."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.checkpoint.tensors import Stored
from stoker.errors import CheckpointError

CHUNK_BYTES = 2 << 20

TORCH = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TORCH |= {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


def size_of(stored: Stored) -> int:
    return math.prod(stored.shape) * TORCH[stored.dtype].itemsize


def runs(rows: int, row_bytes: int) -> list[int]:
    step = max(1, CHUNK_BYTES // row_bytes)
    return [min(step, rows - first) for first in range(0, rows, step)]


def read_rows(stored: Stored) -> Iterator[Tensor]:
    """Runs of whole rows. Each is valid until the next is asked for."""
    rows = math.prod(stored.shape[:1])
    counts = runs(rows, size_of(stored) // rows)
    staging = torch.empty(counts[0], *stored.shape[1:], dtype=TORCH[stored.dtype])
    return _read_into(stored, [staging[:count] for count in counts])


def read_whole(stored: Stored) -> Tensor:
    (whole,) = _read_into(stored, [torch.empty(stored.shape, dtype=TORCH[stored.dtype])])
    return whole


def _read_into(stored: Stored, tensors: list[Tensor]) -> Iterator[Tensor]:
    try:
        with stored.path.open("rb") as file:
            file.seek(stored.offset)
            for tensor in tensors:
                if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) < tensor.nbytes:
                    raise CheckpointError(f"{stored.path} was cut short while it was read.")
                yield tensor
    except OSError as error:
        raise CheckpointError(f"Cannot read {stored.path}: {error.strerror}.") from None

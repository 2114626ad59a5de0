"""Reads a tensor, or one rank's shard of it, from a checkpoint's file.

Files are read and not memory-mapped: on a failing disk a mapping gives a SIGBUS, not an error.
"""

import math
import os
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from stoker.checkpoint.files import read_error
from stoker.checkpoint.tensors import StoredTensor
from stoker.errors import CheckpointError
from stoker.weights.sharding import ShardSpec

CHUNK_BYTES = 2 << 20

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def tensor_bytes(stored: StoredTensor) -> int:
    return math.prod(stored.shape) * TORCH_DTYPES[stored.dtype].itemsize


def chunk_row_counts(num_rows: int, row_bytes: int) -> list[int]:
    """Split rows into chunks of about `CHUNK_BYTES`, and return the rows in each."""
    step = max(1, CHUNK_BYTES // row_bytes)
    return [min(step, num_rows - first) for first in range(0, num_rows, step)]


def read_row_chunks(stored: StoredTensor, shard: ShardSpec | None = None) -> Iterator[Tensor]:
    """Read chunks of whole rows into one buffer. Each chunk is valid until the next is read."""
    shape = shard.shape(stored.shape) if shard else stored.shape
    dtype = TORCH_DTYPES[stored.dtype]
    row_counts = chunk_row_counts(math.prod(shape[:1]), math.prod(shape[1:]) * dtype.itemsize)
    if stored.strides:
        return iter(torch.split(_read_strided(stored, shard), row_counts))
    buffer = torch.empty(row_counts[0], *shape[1:], dtype=dtype)
    return _read_into(stored, shard, [buffer[:count] for count in row_counts])


def read_tensor(stored: StoredTensor, shard: ShardSpec | None = None) -> Tensor:
    """Read a tensor or its shard in one piece, in its stored dtype."""
    if stored.strides:
        return _read_strided(stored, shard)
    shape = shard.shape(stored.shape) if shard else stored.shape
    (tensor,) = _read_into(stored, shard, [torch.empty(shape, dtype=TORCH_DTYPES[stored.dtype])])
    return tensor


def select_shard(tensor: Tensor, shard: ShardSpec) -> Tensor:
    """A contiguous copy of a tensor's shard."""
    pieces = [tensor.narrow(shard.axis, each.start, len(each)) for each in shard.ranges]
    return torch.cat(pieces, shard.axis).contiguous()


def _read_strided(stored: StoredTensor, shard: ShardSpec | None) -> Tensor:
    axes = zip(stored.shape, stored.strides, strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    elements = read_tensor(stored._replace(shape=(span,), strides=()))
    tensor = elements.as_strided(stored.shape, stored.strides)
    return select_shard(tensor, shard) if shard else tensor.contiguous()


def _byte_ranges(stored: StoredTensor, shard: ShardSpec | None) -> Iterator[tuple[int, int]]:
    """Yield the offset within the tensor and the length of each contiguous piece of a shard."""
    if shard is None:
        yield 0, tensor_bytes(stored)
        return
    stride = math.prod(stored.shape[shard.axis + 1 :]) * TORCH_DTYPES[stored.dtype].itemsize
    for outer, indices in product(range(math.prod(stored.shape[: shard.axis])), shard.ranges):
        yield (outer * stored.shape[shard.axis] + indices.start) * stride, len(indices) * stride


def _read_into(
    stored: StoredTensor, shard: ShardSpec | None, tensors: list[Tensor]
) -> Iterator[Tensor]:
    """Fill `tensors` with consecutive bytes of the shard, and yield each when it is full."""
    byte_ranges = _byte_ranges(stored, shard)
    offset = remaining = 0  # In the current byte range.
    try:
        with stored.path.open("rb", buffering=0) as file:
            for tensor in tensors:
                unfilled = tensor.view(-1).view(torch.uint8).numpy().data
                while unfilled:
                    if not remaining:
                        offset, remaining = next(byte_ranges)
                    count = os.preadv(file.fileno(), [unfilled[:remaining]], stored.offset + offset)
                    if not count:
                        raise CheckpointError(f"{stored.path} was cut short while it was read.")
                    unfilled = unfilled[count:]
                    offset += count
                    remaining -= count
                yield tensor
    except OSError as error:
        raise read_error(stored.path, error) from None

"""Copies an adapter's tensors into an anonymous file, as the parts that a worker fetches."""

import math
import os
from collections.abc import Callable, Iterator
from typing import IO

import msgspec
import numpy as np
from blake3 import blake3

from stoker.adapters.peft_tensors import Changes, NamedTensor
from stoker.checkpoint.tensors import FLOAT_BYTES, FLOAT_DTYPES
from stoker.config import Dtype
from stoker.errors import CheckpointError
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.lora_messages import AdapterTensor, LoraSupport, LowRankUpdate, ReplacedRows

PART_BYTES = 4 << 20  # A part ends with the change that takes it to this size.

# The least magnitude that is rounded to infinity.
_OVERFLOW: dict[Dtype, float] = {
    "bfloat16": (2 - 2**-8) * 2.0**127,
    "float16": (2 - 2**-11) * 2.0**15,
    "float32": math.inf,
}


def count_bytes(changes: Changes) -> int:
    """The size of the tensors, which is nearly that of the packed adapter."""
    tensors = [each for factors in changes.updates.values() for each in (factors.a, factors.b)]
    return sum(map(_num_bytes, [*tensors, *changes.replacements.values()]))


def pack(
    changes: Changes,
    support: LoraSupport,
    source: IO[bytes],
    target: IO[bytes],
    on_progress: Callable[[], None],
) -> PackedAdapter:
    """Write each part as its list of changes in MessagePack. The digest is of those bytes."""
    digest = blake3(msgspec.msgpack.encode([support.dtype, support.numerics_version]))
    part_ends = []
    for part in _split_into_parts(_read_changes(changes, source, support.dtype)):
        data = msgspec.msgpack.encode(part)
        digest.update(data)
        target.write(data)
        part_ends.append(target.tell())
        on_progress()
    replaces_matrices = any(support.targets[each].kind != "norm" for each in changes.replacements)
    return PackedAdapter(digest.digest(), tuple(part_ends), replaces_matrices)


def _split_into_parts(
    changes: Iterator[LowRankUpdate | ReplacedRows],
) -> Iterator[list[LowRankUpdate | ReplacedRows]]:
    part = []
    num_bytes = 0
    for change in changes:
        part.append(change)
        tensors = [change.rows] if isinstance(change, ReplacedRows) else [change.a, change.b]
        num_bytes += sum(len(tensor.data) for tensor in tensors)
        if num_bytes >= PART_BYTES:
            yield part
            part, num_bytes = [], 0
    if part:
        yield part


def _read_changes(
    changes: Changes, source: IO[bytes], slot_dtype: Dtype
) -> Iterator[LowRankUpdate | ReplacedRows]:
    for module, (a, b, scaling) in sorted(changes.updates.items()):
        matrices = [_read_rows(source, m, range(m.stored.shape[0]), slot_dtype) for m in (a, b)]
        yield LowRankUpdate(module, matrices[0], matrices[1], scaling)
    for module, tensor in sorted(changes.replacements.items()):
        rows = range(tensor.stored.shape[0])
        step = max(1, PART_BYTES * len(rows) // _num_bytes(tensor))
        for first in rows[::step]:
            values = _read_rows(source, tensor, rows[first : first + step], slot_dtype)
            yield ReplacedRows(module, first, values)


def _read_rows(
    source: IO[bytes], tensor: NamedTensor, rows: range, slot_dtype: Dtype
) -> AdapterTensor:
    """Read some rows of a tensor, which in a pickle may have any strides."""
    stored = tensor.stored
    item_bytes = FLOAT_BYTES[stored.dtype]
    shape = (len(rows), *stored.shape[1:])
    strides = [stride * item_bytes for stride in stored.element_strides]
    span = item_bytes + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    data = os.pread(source.fileno(), span, stored.offset + rows.start * strides[0])
    if len(data) < span:
        raise CheckpointError(f"{stored.path} is cut short in {tensor.name}.")
    bits = np.ndarray(shape, f"<u{item_bytes}", data, strides=strides)
    dtype = FLOAT_DTYPES[stored.dtype]
    largest = _largest_magnitude(bits, dtype)
    if not math.isfinite(largest):
        raise CheckpointError(f"{tensor.name} holds {largest}.", "Did its training diverge?")
    if largest >= _OVERFLOW[slot_dtype]:
        raise CheckpointError(
            f"{tensor.name} holds a value of magnitude {largest:g}, which overflows {slot_dtype}.",
            "Choose a wider --lora-dtype.",
        )
    return AdapterTensor(dtype, shape, bits.tobytes() if stored.strides else data)


def _largest_magnitude(bits: np.ndarray, dtype: Dtype) -> float:
    """Without their signs, floats are ordered as their bits are, with NaN above infinity."""
    largest = (bits & (np.iinfo(bits.dtype).max >> 1)).max()
    if dtype == "bfloat16":  # numpy lacks it. It is the upper half of a float32.
        return float(np.uint32(int(largest) << 16).view(np.float32))
    return float(largest.view(dtype))


def _num_bytes(tensor: NamedTensor) -> int:
    return math.prod(tensor.stored.shape) * FLOAT_BYTES[tensor.stored.dtype]

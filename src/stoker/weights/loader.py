"""Filling a blueprint's weights a few megabytes at a time, so that there is no second copy."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Protocol

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, Stored
from stoker.errors import CheckpointError
from stoker.progress import byte_progress
from stoker.weights.blueprint import Blueprint, Shape

CHUNK_BYTES = 2 << 20

_TORCH = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_EXAMPLES = 4


class Source(Protocol):
    def size(self, name: str, shape: Shape) -> int: ...

    def chunks(self, name: str, shape: Shape) -> Iterator[Tensor]:
        """Runs of whole rows. Each is valid until the next is asked for."""


class Checkpoint:
    """Reads and does not map: a mapped file on a failing disk is a SIGBUS, not an error."""

    def __init__(self, stored: dict[str, Stored], blueprint: Blueprint) -> None:
        wanted = blueprint.shapes
        self._stored = _renamed(_unfused(stored), wanted, blueprint.aliases)
        _check(self._stored, wanted, blueprint.spare)
        widest = max(math.prod(shape[1:]) for shape in wanted.values())
        self._staging = bytearray(max(CHUNK_BYTES, 4 * widest))

    def size(self, name: str, shape: Shape) -> int:
        return math.prod(shape) * FLOAT_BYTES[self._stored[name].dtype]

    def chunks(self, name: str, shape: Shape) -> Iterator[Tensor]:
        stored = self._stored[name]
        row_bytes = self.size(name, shape[1:])
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset)
                for rows in _runs(math.prod(shape[:1]), row_bytes):
                    view = memoryview(self._staging)[: rows * row_bytes]
                    if file.readinto(view) < len(view):
                        raise CheckpointError(f"{stored.path} was cut short while it was read.")
                    yield torch.frombuffer(view, dtype=_TORCH[stored.dtype]).view(rows, *shape[1:])
        except OSError as error:
            raise CheckpointError(f"Cannot read {stored.path}: {error.strerror}.") from None


class Dummy:
    """Random weights, the same at every start, that keep activations near unit size."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.randn(CHUNK_BYTES, generator=self._generator)

    def size(self, name: str, shape: Shape) -> int:
        return 4 * math.prod(shape)

    def chunks(self, name: str, shape: Shape) -> Iterator[Tensor]:
        if len(shape) <= 1:
            yield torch.full(shape or (1,), 0.0 if name.endswith("bias") else 1.0)
            return
        for rows in _runs(math.prod(shape[:-1]), 4 * shape[-1]):
            # Windows on one stretch of noise: drawing billions of numbers would take minutes.
            count = rows * shape[-1]
            start = int(torch.randint(len(self._noise) - count, (), generator=self._generator))
            yield self._noise[start : start + count].view(rows, -1) * shape[-1] ** -0.5


def load(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    ops = blueprint.ops
    matrices = ops.matrices(list(map(blueprint.layout, blueprint.matrices)))
    total = sum(
        source.size(*part) for weight in blueprint.matrices for part in weight.parts.items()
    )
    with byte_progress("Loading weights", total) as advance:
        for weight, matrix in zip(blueprint.matrices, matrices, strict=True):
            weight.value, first = matrix, 0
            for part in weight.parts.items():
                for rows in source.chunks(*part):
                    ops.fill(matrix, first, rows)
                    first += len(rows)
                    advance(rows.nbytes)
                    tick()
    for name, shape, weights, make in blueprint.derived:
        for weight, rows in zip(weights, make(_whole(source, name, shape)), strict=True):
            ops.fill(weight.value, 0, rows.reshape(weight.shape).contiguous())
        tick()
    for weight in blueprint.tensors:
        parts = [_whole(source, *part) for part in weight.parts.items()]
        value = torch.cat(parts) if parts[1:] else parts[0]
        weight.value = weight.make(value).float().contiguous() if weight.make else value
        tick()


def _whole(source: Source, name: str, shape: Shape) -> Tensor:
    chunks = [chunk.to(torch.float32, copy=True) for chunk in source.chunks(name, shape)]
    return torch.cat(chunks).view(shape)


def _unfused(stored: dict[str, Stored]) -> dict[str, Stored]:
    """Some checkpoints hold all of a layer's experts in one tensor."""
    apart = {}
    for name, tensor in stored.items():
        found = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if not (found and len(tensor.shape) == 3 and tensor.dtype in FLOAT_BYTES):
            apart[name] = tensor
            continue
        parts = found[2].split("_")
        shape = tensor.shape[1] // len(parts), tensor.shape[2]
        step = math.prod(shape) * FLOAT_BYTES[tensor.dtype]
        for i, (expert, part) in enumerate(product(range(tensor.shape[0]), parts)):
            piece = tensor._replace(shape=shape, offset=tensor.offset + i * step)
            apart[f"{found[1]}.{expert}.{part}_proj.weight"] = piece
    return apart


def _renamed(
    stored: dict[str, Stored], wanted: dict[str, Shape], aliases: list[tuple[str, str]]
) -> dict[str, Stored]:
    stored = dict(stored)
    for name in [name for name in wanted if name not in stored]:
        others = (other + name[len(own) :] for own, other in aliases if name.startswith(own))
        if found := next((other for other in others if other in stored), None):
            stored[name] = stored.pop(found)
    return stored


def _runs(rows: int, row_bytes: int) -> Iterator[int]:
    step = max(1, CHUNK_BYTES // row_bytes)
    return (min(step, rows - first) for first in range(0, rows, step))


def _check(stored: dict[str, Stored], wanted: dict[str, Shape], spare: list[str]) -> None:
    present = {name: stored[name] for name in wanted if name in stored}
    problems = {
        "missing": [name for name in wanted if name not in stored],
        "of the wrong shape": [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name])}"
            for name, tensor in present.items()
            if tensor.shape != wanted[name]
        ],
        "of a type that Stoker cannot read": [
            f"{name} is {tensor.dtype}"
            for name, tensor in present.items()
            if tensor.dtype not in _TORCH
        ],
        "unexpected": [
            name
            for name in stored
            if name not in wanted and not any(re.fullmatch(p, name) for p in spare)
        ],
    }
    lines = []
    for problem, names in problems.items():
        if names:
            lines.append(f"{len(names)} {'tensors are' if names[1:] else 'tensor is'} {problem}:")
            lines += [f"  {name}" for name in names[:_EXAMPLES]] + ["  ..."] * bool(
                names[_EXAMPLES:]
            )
    if lines:
        heading = "The checkpoint's tensors do not match its config.json."
        remedy = "Check that every file comes from the same model, and any --hf-overrides."
        raise CheckpointError("\n".join([heading, *lines, remedy]))

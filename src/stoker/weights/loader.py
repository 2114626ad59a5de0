"""Filling a blueprint's weights, several at once and a little at a time, with no second copy."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from stoker import system
from stoker.errors import CheckpointError
from stoker.ops.reference.quantized import dequantize
from stoker.progress import byte_progress
from stoker.weights.blueprint import Blueprint, Shape, Weight
from stoker.weights.sources import Source

# A network disk needs several reads in flight, however few the cores.
MIN_THREADS, MAX_THREADS = 4, 16


def load(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    ops = blueprint.ops
    matrices = ops.matrices(list(map(blueprint.layout, blueprint.matrices)))
    for weight, matrix in zip(blueprint.matrices, matrices, strict=True):
        weight.value = matrix
    _fill_matrices(blueprint, source, tick)

    def whole(name: str, shape: Shape) -> Tensor:
        tick()
        if name in blueprint.codings:
            return dequantize(source.coded(name, shape))
        chunks = [chunk.to(torch.float32, copy=True) for chunk in source.chunks(name, shape)]
        return torch.cat(chunks).view(shape)

    for name, shape, weights, make in blueprint.derived:
        for weight, rows in zip(weights, make(whole(name, shape)), strict=True):
            ops.fill(weight.value, 0, rows.reshape(weight.shape).contiguous())
    for weight in blueprint.tensors:
        parts = [whole(*part) for part in weight.parts.items()]
        value = torch.cat(parts) if parts[1:] else parts[0]
        weight.value = weight.make(value).float().contiguous() if weight.make else value


def _fill_matrices(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    ops, lock = blueprint.ops, threading.Lock()

    def size(weight: Weight) -> int:
        return sum(source.size(*part) for part in weight.parts.items())

    def report(count: int) -> None:
        with lock:
            advance(count)
            tick()

    def fill(weight: Weight) -> None:
        first = 0
        for name, shape in weight.parts.items():
            if name not in blueprint.codings:
                for rows in source.chunks(name, shape):
                    ops.fill(weight.value, first, rows)
                    first += len(rows)
                    report(rows.nbytes)
            elif ops.fill_coded(weight.value, first, source.coded(name, shape)):
                first += shape[0]
                report(source.size(name, shape))
            else:
                kind = blueprint.codings[name].levels
                raise CheckpointError(f"{name} holds a value that is no {kind} number.")

    threads = min(max(system.usable_cores(), MIN_THREADS), MAX_THREADS)
    with (
        byte_progress("Loading weights", sum(map(size, blueprint.matrices))) as advance,
        ThreadPoolExecutor(threads, "loader") as pool,
    ):
        # The largest first, so that no thread is left alone with it at the end.
        list(pool.map(fill, sorted(blueprint.matrices, key=size, reverse=True)))

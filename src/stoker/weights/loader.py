"""Filling a blueprint's weights, several at once and a little at a time, with no second copy."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from stoker import system
from stoker.errors import CheckpointError
from stoker.ops.reference.quantized import dequantize
from stoker.progress import byte_progress
from stoker.weights.blueprint import Blueprint, Weight
from stoker.weights.digest import Digesting, tensor_digest
from stoker.weights.share import Cut, Shape
from stoker.weights.sources import Source

# A network disk needs several reads in flight, however few the cores.
MIN_THREADS, MAX_THREADS = 4, 16


def load(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    read_tensors(blueprint, source, tick)
    load_matrices(blueprint, source, tick)


def load_matrices(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    source = Digesting(source, blueprint)
    _fill_matrices(blueprint, place_matrices(blueprint), source, tick)
    for weight, rows in _derive(blueprint, source, tick):
        blueprint.ops.fill(weight.value, 0, rows)


def digest_matrices(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    """Read them as `load_matrices` does, and keep only their digests."""
    source = Digesting(source, blueprint)

    def read(weight: Weight) -> None:
        for name, shape in weight.parts.items():
            if name in blueprint.codings:
                source.coded(name, shape, weight.cuts.get(name))
                tick()
            else:
                for _ in source.chunks(name, shape, weight.cuts.get(name)):
                    tick()

    with _thread_pool() as pool:
        list(pool.map(read, filter(blueprint.holds, blueprint.matrices)))
    for _ in _derive(blueprint, source, tick):
        tick()


def place_matrices(blueprint: Blueprint) -> list[Weight]:
    held = list(filter(blueprint.holds, blueprint.matrices))
    matrices = blueprint.ops.matrices(list(map(blueprint.layout, held)))
    for weight, matrix in zip(held, matrices, strict=True):
        weight.value = matrix
    return held


def read_tensors(blueprint: Blueprint, source: Source, tick: Callable[[], None]) -> None:
    """The small weights. They stay on the host until a worker wants them."""
    source = Digesting(source, blueprint)
    for weight in filter(blueprint.holds, blueprint.tensors):
        tick()
        parts = [
            _floats(blueprint, source, name, shape, weight.cuts.get(name))
            for name, shape in weight.parts.items()
        ]
        value = torch.cat(parts) if parts[1:] else parts[0]
        weight.value = weight.make(value).float().contiguous() if weight.make else value
        if weight.make:
            blueprint.computed_digests[" ".join(weight.parts)] = tensor_digest(weight.value)


def upload_tensors(blueprint: Blueprint) -> None:
    for weight in filter(blueprint.holds, blueprint.tensors):
        weight.value = blueprint.ops.card.upload(weight.value)


def _derive(
    blueprint: Blueprint, source: Source, tick: Callable[[], None]
) -> Iterator[tuple[Weight, Tensor]]:
    for name, shape, cut, weights, make in blueprint.derived:
        if blueprint.holds(weights[0]):
            tick()
            made = make(_floats(blueprint, source, name, shape, cut))
            for index, (weight, tensor) in enumerate(zip(weights, made, strict=True)):
                rows = tensor.reshape(weight.shape).contiguous()
                blueprint.computed_digests[f"{name} {index}"] = tensor_digest(rows)
                yield weight, rows


def _floats(
    blueprint: Blueprint, source: Source, name: str, shape: Shape, cut: Cut | None
) -> Tensor:
    if name in blueprint.codings:
        return dequantize(source.coded(name, shape, cut))
    chunks = [chunk.to(torch.float32, copy=True) for chunk in source.chunks(name, shape, cut)]
    return torch.cat(chunks).view(cut.shape(shape) if cut else shape)


def _fill_matrices(
    blueprint: Blueprint, weights: list[Weight], source: Source, tick: Callable[[], None]
) -> None:
    ops, lock = blueprint.ops, threading.Lock()

    def part_size(weight: Weight, name: str) -> int:
        shape, held = weight.parts[name], math.prod(weight.held_shape(name))
        return source.size(name, shape) * held // math.prod(shape)

    def size(weight: Weight) -> int:
        return sum(part_size(weight, name) for name in weight.parts)

    def report(count: int) -> None:
        with lock:
            advance(count)
            tick()

    def fill(weight: Weight) -> None:
        first = 0
        for name, shape in weight.parts.items():
            cut = weight.cuts.get(name)
            if name not in blueprint.codings:
                for rows in source.chunks(name, shape, cut):
                    ops.fill(weight.value, first, rows)
                    first += len(rows)
                    report(rows.nbytes)
                continue
            coded = source.coded(name, shape, cut)
            if blueprint.coding(weight, name) is None:
                ops.fill(weight.value, first, dequantize(coded))
            elif not ops.fill_coded(weight.value, first, coded):
                kind = coded.coding.levels
                raise CheckpointError(f"{name} holds a value that is no {kind} number.")
            first += len(coded.scales)
            report(part_size(weight, name))

    with (
        byte_progress("Loading weights", sum(map(size, weights))) as advance,
        _thread_pool() as pool,
    ):
        # The largest first, so that no thread is left alone with it at the end.
        list(pool.map(fill, sorted(weights, key=size, reverse=True)))


def _thread_pool() -> ThreadPoolExecutor:
    # After a fork torch makes its pool anew at the first use, which two threads must not share.
    torch.set_num_threads(torch.get_num_threads())
    return ThreadPoolExecutor(min(max(system.usable_cores(), MIN_THREADS), MAX_THREADS), "loader")

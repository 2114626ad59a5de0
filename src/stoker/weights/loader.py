"""The weight loader: fills in the weights that a model spec declares.

Matrices load on several threads, a chunk at a time, so the model is never in memory twice. Each
function calls `tick` as it makes progress, which keeps the process's heartbeat going.
"""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from stoker import system
from stoker.errors import CheckpointError
from stoker.ops.interface.quantization import QuantizedTensor
from stoker.ops.reference.quantization import dequantize
from stoker.progress import byte_progress
from stoker.weights.balanced_rounding import round_balanced
from stoker.weights.digest import DigestingSource, tensor_digest
from stoker.weights.quantization.fp8 import quantize_to_fp8
from stoker.weights.sharding import Shape, ShardSpec
from stoker.weights.sources import WeightSource
from stoker.weights.spec import ModelSpec, Weight

MIN_THREADS = 4  # A network disk needs several reads in flight, however few the cores.
MAX_THREADS = 16


def load_matrices(spec: ModelSpec, source: WeightSource, tick: Callable[[], None]) -> None:
    """Allocate this rank's matrices on the device, and load them."""
    source = DigestingSource(source, spec)
    _fill_matrices(spec, allocate_matrices(spec), source, tick)
    for weight, rows in _compute_derived(spec, source, tick):
        spec.ops.load_rows(weight.value, 0, rows)
    source.release()
    spec.ops.compress_matrices(tick)


def digest_matrices(spec: ModelSpec, source: WeightSource, tick: Callable[[], None]) -> None:
    """Read the matrices as `load_matrices` does, but keep only their digests."""
    source = DigestingSource(source, spec)

    def read(weight: Weight) -> None:
        for name, shape in weight.parts.items():
            if name in spec.quant_specs:
                source.read_quantized(name, shape, weight.shards.get(name))
                tick()
            else:
                for _ in source.read_chunks(name, shape, _shard_to_read(spec, weight, name)):
                    tick()

    with _thread_pool() as pool:
        list(pool.map(read, filter(spec.holds, spec.matrices)))
    for _ in _compute_derived(spec, source, tick):
        tick()
    source.release()


def allocate_matrices(spec: ModelSpec) -> list[Weight]:
    """Allocate this rank's matrices without filling them, and return their weights."""
    weights = list(filter(spec.holds, spec.matrices))
    matrices = spec.ops.allocate_matrices([spec.matrix_format(weight) for weight in weights])
    for weight, matrix in zip(weights, matrices, strict=True):
        weight.value = matrix
    return weights


def read_tensors(spec: ModelSpec, source: WeightSource, tick: Callable[[], None]) -> None:
    """Load the small float32 weights. They stay on the host until `upload_tensors`."""
    source = DigestingSource(source, spec)
    for weight in filter(spec.holds, spec.tensors):
        tick()
        parts = [
            _read_float32(spec, source, name, shape, weight.shards.get(name))
            for name, shape in weight.parts.items()
        ]
        weight.value = torch.cat(parts) if len(parts) > 1 else parts[0]
        if weight.transform:
            weight.value = weight.transform(weight.value).float().contiguous()
            spec.computed_digests[" ".join(weight.parts)] = tensor_digest(weight.value)
    source.release()


def unload(spec: ModelSpec) -> None:
    """Forget the values and the digests of all weights."""
    for weight in spec.matrices + spec.tensors:
        weight.value = None
    spec.stored_digests.clear()
    spec.computed_digests.clear()


def upload_tensors(spec: ModelSpec) -> None:
    """Copy the small weights from the host to the worker's device."""
    for weight in filter(spec.holds, spec.tensors):
        weight.value = spec.ops.device.upload(weight.value)


def _compute_derived(
    spec: ModelSpec, source: WeightSource, tick: Callable[[], None]
) -> Iterator[tuple[Weight, Tensor]]:
    """Yield each of this rank's derived matrices with its values, and record its digest."""
    for name, shape, shard, weights, transform in spec.derived:
        if spec.holds(weights[0]):
            tick()
            tensors = transform(_read_float32(spec, source, name, shape, shard))
            for index, (weight, tensor) in enumerate(zip(weights, tensors, strict=True)):
                rows = tensor.reshape(weight.shape).contiguous()
                spec.computed_digests[f"{name} {index}"] = tensor_digest(rows)
                yield weight, rows


def _read_float32(
    spec: ModelSpec, source: WeightSource, name: str, shape: Shape, shard: ShardSpec | None
) -> Tensor:
    if name in spec.quant_specs:
        return dequantize(source.read_quantized(name, shape, shard))
    tensor = torch.empty(shard.shape(shape) if shard else shape, dtype=torch.float32)
    start = 0
    for chunk in source.read_chunks(name, shape, shard):
        values = tensor.view(-1)[start : start + chunk.numel()].view(chunk.shape).copy_(chunk)
        if not (chunk.is_floating_point() or torch.equal(values.to(chunk.dtype), chunk)):
            raise CheckpointError(f"{name} holds integers that are too large for float32.")
        start += chunk.numel()
    assert start == tensor.numel()
    return tensor


def _shard_to_read(spec: ModelSpec, weight: Weight, name: str) -> ShardSpec | None:
    """What to read of a float part. FP8 needs whole rows, to round alike on any number of ranks."""
    shard = weight.shards.get(name)
    return None if shard and shard.axis == 1 and spec.online_fp8_spec(weight) else shard


def _fill_matrices(
    spec: ModelSpec, weights: list[Weight], source: WeightSource, tick: Callable[[], None]
) -> None:
    ops = spec.ops
    progress_lock = threading.Lock()

    def part_bytes(weight: Weight, name: str) -> int:
        shape = weight.parts[name]
        return (
            source.stored_bytes(name, shape)
            * math.prod(weight.local_shape(name))
            // math.prod(shape)
        )

    def weight_bytes(weight: Weight) -> int:
        return sum(part_bytes(weight, name) for name in weight.parts)

    def report_progress(num_bytes: int) -> None:
        with progress_lock:
            advance(num_bytes)
            tick()

    def load_quantized(name: str, weight: Weight, first_row: int, rows: QuantizedTensor) -> None:
        if not ops.load_quantized(weight.value, first_row, rows):
            qtype = rows.spec.qtype
            raise CheckpointError(f"{name} holds a value that is not a valid {qtype} number.")

    def fill(weight: Weight) -> None:
        first_row = 0
        fp8_spec = spec.online_fp8_spec(weight)
        is_balanced = weight.balances_rounding and spec.online_quantization == "w8a8"
        for name, shape in weight.parts.items():
            shard = weight.shards.get(name)
            if name not in spec.quant_specs:
                read_shard = _shard_to_read(spec, weight, name)
                for rows in source.read_chunks(name, shape, read_shard):
                    if fp8_spec:
                        rounded = quantize_to_fp8(rows, fp8_spec, None if read_shard else shard)
                        load_quantized(name, weight, first_row, rounded)
                    elif is_balanced:
                        ops.load_rows(weight.value, first_row, round_balanced(rows))
                    else:
                        ops.load_rows(weight.value, first_row, rows)
                    first_row += len(rows)
                    report_progress(len(rows) * weight.shape[1] * rows.itemsize)
                continue
            quantized = source.read_quantized(name, shape, shard)
            if spec.local_quant_spec(weight, name) is None:
                ops.load_rows(weight.value, first_row, dequantize(quantized))
            else:
                load_quantized(name, weight, first_row, quantized)
            first_row += len(quantized.scales)
            report_progress(part_bytes(weight, name))

    with (
        byte_progress("Loading weights", sum(map(weight_bytes, weights))) as advance,
        _thread_pool() as pool,
    ):
        # Start with the largest, so that one thread is not left loading it alone at the end.
        list(pool.map(fill, sorted(weights, key=weight_bytes, reverse=True)))


def _thread_pool() -> ThreadPoolExecutor:
    # After a fork, torch recreates its own thread pool at first use. Do that here, so that two
    # loader threads do not race to do it.
    torch.set_num_threads(torch.get_num_threads())
    return ThreadPoolExecutor(min(max(system.usable_cores(), MIN_THREADS), MAX_THREADS), "loader")

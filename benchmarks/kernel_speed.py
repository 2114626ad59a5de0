"""Time the matmul and attention kernels at the shapes of small and large models."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch

from stoker import system
from stoker.config import DTYPE_BYTES, CacheDtype, WeightFormat
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import BlockTable, ForwardBatch, KVSpec, MatrixFormat
from stoker.ops.interface.quantization import MXFP4, NVFP4, QuantizedTensor, QuantSpec

Weights = WeightFormat | Literal["int5", "nvfp4", "mxfp4"]
WORKING_SET_BYTES = 512 << 20  # Well past any cache, as a whole model is.
BLOCK_SIZE = 16
FP4_SPECS = {spec.qtype: spec._replace(weight_only=False) for spec in (NVFP4, MXFP4)}


class Shape(NamedTuple):
    """The sizes of one dense decoder layer."""

    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The (outputs, inputs) of qkv_proj, o_proj, gate_up_proj and down_proj."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = [(q + 2 * kv, self.hidden), (self.hidden, q)]
        return [*attention, (2 * self.mlp, self.hidden), (self.hidden, self.mlp)]


SHAPES = {
    "360M": Shape(960, 2560, 15, 5, 64),
    "1.7B": Shape(2048, 8192, 32, 32, 64),
    "8B": Shape(4096, 14336, 32, 8, 128),
    "32B": Shape(6144, 23040, 48, 2, 128),
}


def best_seconds(work: Callable[[], object], budget_seconds: float) -> float:
    """The shortest of the runs of `work` that fit in `budget_seconds`, of at least two."""
    times: list[float] = []
    while sum(times) < budget_seconds or len(times) < 2:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def print_row(name: str, seconds: float, bytes_read: float, multiply_adds: float) -> None:
    gigabytes = bytes_read / seconds / 1e9
    gigaops = 2 * multiply_adds / seconds / 1e9
    print(f"| {name} | {gigabytes:.1f} | {gigaops:.0f} |", flush=True)


def multiply_all(
    ops: CpuOps, inputs: dict[int, torch.Tensor], matrices: list[_kernels.PackedMatrix]
) -> torch.Tensor:
    for matrix in matrices:
        out = ops.linear(inputs[matrix.inputs], matrix)
    return out


def matrix_format(outputs: int, inputs: int, weight_format: Weights) -> MatrixFormat:
    if weight_format in ("nvfp4", "mxfp4"):
        return MatrixFormat(outputs, inputs, "bfloat16", ((outputs, FP4_SPECS[weight_format]),))
    if weight_format == "int5":
        return MatrixFormat(outputs, inputs, "int4", sensitive_outputs=(range(outputs),))
    return MatrixFormat(outputs, inputs, weight_format)


def fill_with_noise(ops: CpuOps, matrix: _kernels.PackedMatrix, spec: QuantSpec | None) -> None:
    """Load the same 64 random rows into the whole matrix."""
    inputs = matrix.inputs
    if spec:
        codes = torch.randint(256, (64, inputs // 2), dtype=torch.uint8)
        scales = torch.ones(64, inputs // spec.group_size)
        global_scales = torch.ones(64) if spec.qtype == "nvfp4" else None
        quantized = QuantizedTensor(
            spec, "column_pairs", inputs, codes, scales, global_scales=global_scales
        )
        for first in range(0, matrix.outputs, 64):
            ops.load_quantized(matrix, first, quantized)
    else:
        noise = torch.randn(64, inputs)
        for first in range(0, matrix.outputs, 64):
            ops.load_rows(matrix, first, noise)


def time_matmul(
    ops: CpuOps,
    name: str,
    weight_format: Weights,
    row_counts: list[int],
    budget_seconds: float,
) -> None:
    layer = [matrix_format(*shape, weight_format) for shape in SHAPES[name].matrices]
    matrices = ops.allocate_matrices(
        layer * max(1, WORKING_SET_BYTES // sum(map(ops.matrix_bytes, layer)))
    )
    for matrix in matrices:
        fill_with_noise(ops, matrix, FP4_SPECS.get(weight_format))
    ops.compress_matrices(tick=lambda: None)
    for rows in row_counts:
        used = matrices
        if rows >= 64:  # Bound by arithmetic, so a quarter of the layers is enough.
            used = matrices[: 4 * max(1, len(matrices) // 16)]
        inputs = {each.in_features: torch.randn(rows, each.in_features) for each in layer}
        _, run = ops.capture(partial(multiply_all, ops, inputs, used))
        values = sum(m.outputs * m.inputs for m in used)
        label = f"{name} matmul, {rows} rows"
        print_row(
            label, best_seconds(run, budget_seconds), sum(m.bytes for m in used), values * rows
        )


def time_attention(
    ops: CpuOps,
    name: str,
    dtype: CacheDtype,
    sequences: int,
    queries: int,
    context: int,
    budget_seconds: float,
) -> None:
    shape = SHAPES[name]
    spec = KVSpec(shape.kv_heads, shape.head_dim)
    blocks = context // BLOCK_SIZE
    layer_bytes = sequences * context * ops.cache_bytes(spec, dtype)
    layers = max(1, WORKING_SET_BYTES // 2 // layer_bytes // queries)
    caches = [
        ops.allocate_cache(spec, 0, sequences * blocks, BLOCK_SIZE, dtype) for _ in range(layers)
    ]

    def make_step(count: int, heads: int, window: int | None) -> Callable[[], torch.Tensor]:
        """Attention in every layer, for the last `count` tokens of each sequence."""
        windowed = KVSpec(shape.kv_heads, shape.head_dim, window)
        layer_caches = [cache._replace(spec=windowed) for cache in caches]
        positions = torch.arange(context - count, context).repeat(sequences).int()
        query_start_loc = torch.arange(sequences + 1).int() * count
        block_ids = torch.arange(sequences * blocks).int()
        table = BlockTable(block_ids, block_ids[::blocks].contiguous())
        batch = ForwardBatch(positions, positions, positions, query_start_loc, {0: table})
        q, k, v = (
            torch.randn(len(positions), n * spec.head_dim)
            for n in (heads, spec.num_kv_heads, spec.num_kv_heads)
        )

        def run() -> torch.Tensor:
            for cache in layer_caches:
                out = ops.attention(q, k, v, cache, batch, 0.1)
            return out

        return run

    fill_caches = make_step(context, spec.num_kv_heads, window=1)  # The window only makes it quick.
    fill_caches()
    work = make_step(queries, shape.heads, window=None)
    seconds = best_seconds(ops.capture(work)[1], budget_seconds)
    multiply_adds = 2 * sequences * queries * (context - queries / 2) * shape.heads * shape.head_dim
    label = f"{name} attention, {sequences} x {queries} queries at {context:,}"
    print_row(label, seconds, layers * layer_bytes, layers * multiply_adds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    isas = _kernels.supported_isas()
    parser.add_argument("--kernels", choices=isas, default=isas[0])
    parser.add_argument(
        "--weights", choices=[*DTYPE_BYTES, "int8", "int5", "int4", *FP4_SPECS], default="bfloat16"
    )
    parser.add_argument("--cache", choices=[*DTYPE_BYTES, "fp8"], default="bfloat16")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 16, 256])
    parser.add_argument("--no-attention", action="store_true")
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parser.add_argument(
        "--seconds", type=float, default=1, help="for each line; the best run counts"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Kernel | GB/s | Gop/s |\n|---|---|---|")
    steps = [] if options.no_attention else [(1, 1, 4096), (16, 1, 256), (1, 128, 4096)]
    for name in options.shapes:
        ops = CpuOps(options.kernels, options.threads)
        time_matmul(ops, name, options.weights, options.rows, options.seconds)
        for step in steps:
            time_attention(ops, name, options.cache, *step, options.seconds)


if __name__ == "__main__":
    main()

"""Time the matmul and attention kernels at the shapes of small and large models."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from stoker import system
from stoker.config import DTYPE_BYTES, CacheDtype, WeightFormat
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Batch, BlockTable, Layout, PagedKV

WORKING_SET = 512 << 20  # Well past any cache, as a whole model is.
BLOCK = 16


class Shape(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def matrices(self) -> list[tuple[int, int]]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = [(q + 2 * kv, self.hidden), (self.hidden, q)]
        return [*attention, (2 * self.mlp, self.hidden), (self.hidden, self.mlp)]


SHAPES = {
    "360M": Shape(960, 2560, 15, 5, 64),
    "8B": Shape(4096, 14336, 32, 8, 128),
    "32B": Shape(6144, 23040, 48, 2, 128),
}


def best_seconds(work: Callable[[], object], budget: float) -> float:
    times: list[float] = []
    while sum(times) < budget or len(times) < 2:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def show(name: str, seconds: float, read: float, products: float) -> None:
    print(
        f"| {name} | {read / seconds / 1e9:.1f} | {2 * products / seconds / 1e9:.0f} |", flush=True
    )


def multiply_all(
    ops: CpuOps, inputs: dict[int, torch.Tensor], matrices: list[_kernels.Matrix]
) -> torch.Tensor:
    for matrix in matrices:
        out = ops.linear(inputs[matrix.inputs], matrix)
    return out


def time_matmul(
    ops: CpuOps, name: str, kind: WeightFormat, row_counts: list[int], budget: float
) -> None:
    layer = [Layout(*shape, kind) for shape in SHAPES[name].matrices]
    matrices = ops.matrices(layer * max(1, WORKING_SET // sum(map(ops.matrix_bytes, layer))))
    for matrix in matrices:
        noise = torch.randn(64, matrix.inputs)
        for first in range(0, matrix.outputs, 64):
            ops.fill(matrix, first, noise)
    for rows in row_counts:
        used = matrices if rows < 64 else matrices[: len(matrices) // 16 * 4 or 4]
        inputs = {each.inputs: torch.randn(rows, each.inputs) for each in layer}
        _, run = ops.record(partial(multiply_all, ops, inputs, used))
        values = sum(m.outputs * m.inputs for m in used)
        label = f"{name} matmul, {rows} rows"
        show(label, best_seconds(run, budget), sum(m.bytes for m in used), values * rows)


def time_attention(
    ops: CpuOps,
    name: str,
    dtype: CacheDtype,
    sequences: int,
    queries: int,
    context: int,
    budget: float,
) -> None:
    shape = SHAPES[name]
    kind, blocks = PagedKV(shape.kv_heads, shape.head_dim), context // BLOCK
    layer_bytes = sequences * context * ops.cache_bytes(kind, dtype)
    layers = max(1, WORKING_SET // 2 // layer_bytes // queries)
    caches = [ops.cache(kind, 0, sequences * blocks, BLOCK, dtype) for _ in range(layers)]

    def step(count: int, heads: int) -> Callable[[], torch.Tensor]:
        positions = torch.arange(context - count, context).repeat(sequences).int()
        starts, numbers = (
            torch.arange(sequences + 1).int() * count,
            torch.arange(sequences * blocks).int(),
        )
        table = BlockTable(numbers, numbers[::blocks].contiguous())
        batch = Batch(positions, positions, positions, starts, {0: table})
        q, k, v = (
            torch.randn(len(positions), n * kind.head_dim) for n in (heads, kind.heads, kind.heads)
        )

        def run() -> torch.Tensor:
            for cache in caches:
                out = ops.attention(
                    q,
                    k,
                    v,
                    cache if count == queries else cache._replace(kind=kind._replace(window=1)),
                    batch,
                    0.1,
                )
            return out

        return run

    step(context, kind.heads)()  # Fills the cache, with a window of one key so that it is quick.
    work = step(queries, shape.heads)
    seconds = best_seconds(ops.record(work)[1], budget)
    products = 2 * sequences * queries * (context - queries / 2) * shape.heads * shape.head_dim
    label = f"{name} attention, {sequences} x {queries} queries at {context:,}"
    show(label, seconds, layers * layer_bytes, layers * products)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", choices=_kernels.supported(), default=_kernels.supported()[0])
    parser.add_argument("--weights", choices=[*DTYPE_BYTES, "int8", "int4"], default="bfloat16")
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

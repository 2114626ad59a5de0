"""The GPU's bandwidth and peak FLOP/s, and each kernel's time against them and against torch's."""

import fcntl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

from gpu_check import Figures, problems
from gpu_check.bench import Bench
from gpu_check.kernels import verify
from gpu_check.problems import Problem
from gpu_check.sizes import Sizes


class Limits(NamedTuple):
    """What a large copy and a large matmul achieve on this GPU."""

    bandwidth: float  # Bytes a second, read and written.
    peak: float  # Operations a second.


class Baseline(NamedTuple):
    """Torch's time for a problem, if it has a kernel for it, and the work that the problem is."""

    seconds: float | None
    bytes: int
    operations: int


def limits(sizes: Sizes) -> Figures:
    bandwidth, peak = measure_limits(Bench(sizes))
    return {"copy_gb_per_s": round(bandwidth / 1e9), "matmul_tflops": round(peak / 1e12)}


def kernel(sizes: Sizes, problem: str, invariant: bool = False, **shape: Any) -> Figures:
    """The case that times one problem. A kernel that differs from the reference is not timed."""
    bench = Bench(sizes, invariant=invariant)
    copies = [getattr(problems, problem)(bench, **shape) for _ in range(sizes.repeats)]
    verified = verify(bench, copies[0])
    calls = [partial(each.run, bench.ops, *each.arguments) for each in copies]
    ours = seconds(bench, calls, graph=copies[0].capturable)
    figures = {"microseconds": round(ours * 1e6, 1)}
    if problem in BASELINES:
        baseline = BASELINES[problem](bench, copies[0])
        gpu = measure_limits(bench)
        figures |= {
            "of_torch_speed": baseline.seconds and round(baseline.seconds / ours, 2),
            "of_bandwidth": round(baseline.bytes / ours / gpu.bandwidth, 2),
            "of_peak": round(baseline.operations / ours / gpu.peak, 2),
        }
    return figures | verified


def seconds(bench: Bench, calls: Sequence[Callable[[], Tensor]], *, graph: bool = True) -> float:
    """The mean time of the calls, in the best of a few runs."""

    def step() -> Tensor:
        for call in calls[:-1]:
            call()
        return calls[-1]()

    step()
    run, times = bench.device.capture_graph(step) if graph else step, []
    repeats = bench.sizes.repeats
    with _timing_lock():
        for _ in range(repeats):
            bench.device.download(bench.randn(1)).wait()
            began = time.perf_counter()
            for _ in range(repeats):
                result = run()
            first = tree_leaves(result)[0]
            bench.device.download(first[(0,) * first.dim()]).wait()
            times.append(time.perf_counter() - began)
    return min(times) / (repeats * len(calls))


@contextmanager
def _timing_lock() -> Iterator[None]:
    """Lets one case at a time measure. The others meanwhile compile, or compute a reference."""
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def measure_limits(bench: Bench) -> Limits:
    side = 2 * bench.sizes.hidden
    square, source = bench.randn(side, side), bench.randn(8, side, side)
    target = torch.empty_like(source)
    copying = seconds(bench, [lambda: target.copy_(source)], graph=False)
    multiplying = seconds(bench, [lambda: square @ square], graph=False)
    return Limits(2 * source.nbytes / copying, 2 * side**3 / multiplying)


def _matmul(bench: Bench, problem: Problem) -> Baseline:
    """cuBLAS on a 16-bit matrix of the same shape."""
    x, matrix = problem.arguments
    weights = bench.randn(
        bench.sizes.repeats, matrix.format.out_features, matrix.format.in_features
    )
    theirs = seconds(bench, [partial(linear, x, weight) for weight in weights])
    return Baseline(theirs, bench.ops.matrix_bytes(matrix.format), 2 * len(x) * weights[0].numel())


def _attention(bench: Bench, problem: Problem) -> Baseline:
    """The faster of torch's cuDNN and flash attention, on contiguous keys, with no cache write."""
    q, _, _, cache, batch, _ = problem.arguments
    (kv_heads, head_dim, _), keys = cache.spec, batch.max_seq_len
    sequences, rows = len(batch.position_ranges), len(batch.position_ranges[0])
    queries = bench.randn(sequences, q.shape[1] // head_dim, rows, head_dim)
    copies = bench.randn(bench.sizes.repeats, 2, sequences, kv_heads, keys, head_dim)
    attend = partial(scaled_dot_product_attention, queries, is_causal=rows > 1, enable_gqa=True)
    times = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        try:
            with sdpa_kernel(backend):
                times.append(seconds(bench, [partial(attend, *kv) for kv in copies]))
        except RuntimeError as error:
            print(f"Torch has no {backend.name} here: {error}")
    return Baseline(min(times, default=None), copies[0].nbytes, 4 * q.numel() * (keys - rows // 2))


def _sampling(bench: Bench, problem: Problem) -> Baseline:
    """Only the sort that top-p needs in plain torch."""
    (logits,) = problem.arguments
    sorts = [lambda: logits.float().sort().values] * bench.sizes.repeats
    return Baseline(seconds(bench, sorts, graph=False), logits.nbytes, 0)


BASELINES = {"matmul": _matmul, "attention": _attention, "sampling": _sampling}

"""What everything else depends on: the packages, the driver, a launch, graphs and IPC."""

import gc
import multiprocessing
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch

from gpu_check import CaseFailed, Figures, problems
from gpu_check.bench import Bench, find_ops
from gpu_check.kernels import compare, to_host, verify
from gpu_check.sizes import Sizes
from stoker.ops.reference import ReferenceOps

SHARED_BYTES = (5 << 20) + 1  # Not a whole number of pages.


def versions(sizes: Sizes, gpus: str) -> Figures:
    """Fails if a server's imports do, or if the GPU cannot be used by several processes."""
    for name in ("stoker.api.server", "stoker.worker.weight_holder"):
        import_module(name)
    device = find_ops(sizes).device
    if "Exclusive" in gpus:
        raise CaseFailed(f"A server opens its GPU twice, which the compute mode forbids: {gpus}")
    return {
        "gpu": device.name,
        "capability": device.compute_capability,
        "free_gib": round(device.info.free_bytes / 2**30, 1),
        "cuda": torch.version.cuda,
    }


def one_launch(sizes: Sizes) -> Figures:
    """Triton can compile and launch a kernel."""
    bench = Bench(sizes)
    return verify(bench, problems.activation(bench, 3, 100, "silu")._replace(capturable=False))


def two_captures(sizes: Sizes) -> Figures:
    """Two CUDA graphs replay on new inputs, though the first is dropped before the second."""
    bench, worst = Bench(sizes), 0.0
    x, weight = problems.matmul(bench, 4, sizes.hidden, sizes.hidden).arguments

    def step(ops: Any, x: Any, weight: Any) -> Any:
        return ops.activate(ops.linear(x, weight), "silu")  # cuBLAS, and a kernel of ours.

    for which in ("first", "second"):
        step(bench.ops, x, weight)
        replay = bench.device.capture_graph(lambda: step(bench.ops, x, weight))
        x.normal_()
        expected = step(ReferenceOps(1), *to_host((x, weight)))
        how = f"In the {which} graph"
        worst = max(worst, compare(to_host(replay()), expected, bench.tolerance, how))
        del replay
        gc.collect()
    return {"error_of_tolerance": round(worst, 2)}


def shared_memory(sizes: Sizes) -> Figures:
    """CUDA IPC, as the device weight holder shares the weights with a worker."""
    context, device = multiprocessing.get_context("fork"), find_ops(sizes).device
    ours, theirs = context.Pipe()
    context.Process(target=_read_over_ipc, args=(device, theirs)).start()  # Before CUDA starts.
    theirs.close()
    sent = torch.randint(256, (SHARED_BYTES,), dtype=torch.uint8)
    with device.export_ipc() as handles:
        memory = device.allocate_shared(SHARED_BYTES)
    device.upload(sent, memory)
    device.synchronize()
    ours.send(handles)
    if isinstance(received := ours.recv(), str):
        raise CaseFailed(f"The second process could not map the memory: {received}")
    if received != sent.numpy().tobytes():
        raise CaseFailed("The second process read other bytes than the first had written.")
    return {"bytes": len(received)}


def _read_over_ipc(device: Any, exporter: Connection) -> None:
    try:
        with device.import_ipc(exporter.recv()):
            memory = device.allocate_shared(SHARED_BYTES)
        exporter.send(device.download(memory).wait().numpy().tobytes())
    except Exception as error:
        exporter.send(repr(error))


def broken_kernel(sizes: Sizes) -> Figures:
    """A check of the comparison: a launch that lacks its last programs must leave NaN, and fail."""
    bench = Bench(sizes)
    problem, launch = problems.activation(bench, 4, 2048, "silu"), bench.ops.launch
    problem.run(bench.ops, *problem.arguments)  # The allocator will reuse these right values.

    def short_launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **fixed: Any) -> None:
        launch(kernel, (grid[0] - 1, *grid[1:]), *arguments, **fixed)

    bench.ops.launch = short_launch
    try:
        verify(bench, problem)
    except CaseFailed as error:
        if "2,048 of them NaN" not in str(error):
            raise
        return {}
    raise CaseFailed("A kernel that left a row unwritten passed the comparison.")

"""Comparing an operation on the GPU with the float32 reference on the host."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from gpu_check import CaseFailed, Figures, problems
from gpu_check.bench import Bench
from gpu_check.problems import Problem
from gpu_check.sizes import Sizes
from stoker.ops.interface import ForwardBatch
from stoker.ops.reference import ReferenceOps

REFERENCE_THREADS = 2  # Concurrent cases have two cores each.
ALLOCATIONS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class FilledWithNan(TorchFunctionMode):
    """Fills new tensors with NaN, or -1, so that a value which no kernel wrote is noticed."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in ALLOCATIONS:
            if result.is_floating_point():
                result.fill_(math.nan)
            elif result.is_signed():
                result.fill_(-1)
        return result


def check(sizes: Sizes, problem: str, invariant: bool = False, **shape: Any) -> Figures:
    """The case that verifies the named function of `problems` at one shape."""
    bench = Bench(sizes, invariant=invariant)
    return verify(bench, getattr(problems, problem)(bench, **shape))


def verify(bench: Bench, problem: Problem) -> Figures:
    """Compares an eager run, and then the replay of a graph if the operation can be in one."""
    ops, launched = bench.ops, set()
    inputs, tolerance = to_host(problem.arguments), problem.tolerance or bench.tolerance
    launch = ops.launch

    def recording_launch(kernel: Any, *arguments: Any, **fixed: Any) -> None:
        launched.add(kernel.fn.__name__)
        launch(kernel, *arguments, **fixed)

    def step() -> Any:
        with FilledWithNan():
            return problem.run(ops, *problem.arguments)

    ops.launch = recording_launch
    eager = to_host(step())
    ops.launch = launch
    torch.set_num_threads(min(REFERENCE_THREADS, len(os.sched_getaffinity(0))))
    expected = problem.run(ReferenceOps(REFERENCE_THREADS), *inputs)
    worst = compare(eager, expected, tolerance, "Run eagerly")
    if problem.capturable:
        replayed = to_host(bench.device.capture_graph(step)())
        worst = max(worst, compare(replayed, expected, tolerance, "Replayed in a graph"))
    return {"error_of_tolerance": round(worst, 2), "kernels": sorted(launched)}


def to_host(values: Any) -> Any:
    """A copy of all the tensors in `values`, with 16-bit floats as float32."""

    def copy(value: Any) -> Any:
        if isinstance(value, ForwardBatch):
            names = [field.name for field in dataclasses.fields(value)]
            return ForwardBatch(**{name: to_host(getattr(value, name)) for name in names})
        if not isinstance(value, Tensor):
            return value
        host = value.to("cpu", copy=True)
        return host.float() if host.dtype in (torch.float16, torch.bfloat16) else host

    return tree_map(copy, values)


def compare(found: Any, expected: Any, tolerance: float, how: str) -> float:
    """Returns the largest error as a share of what is allowed, or raises CaseFailed.

    A float may be off by `tolerance` of the largest in its row. Integers must be equal.
    """
    worst = 0.0
    pairs = zip(tree_leaves(found), tree_leaves(expected), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        subject = f"{how}, output {number}"
        if ours.shape != theirs.shape:
            raise CaseFailed(f"{subject} is {list(ours.shape)}, and not {list(theirs.shape)}.")
        if theirs.is_floating_point():
            allowed = tolerance * theirs.abs().amax(-1, keepdim=True)
            errors = (ours - theirs).abs_().div_(allowed.clamp(min=1e-30))
            wrong = ~(errors <= 1)  # A NaN on either side is wrong.
            worst = max(worst, float(errors.max()))
        else:
            wrong = ours != theirs
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise CaseFailed(
                f"{subject} is wrong in {int(wrong.sum()):,} of {wrong.numel():,} values, "
                f"{int(ours.isnan().sum()):,} of them NaN. At {list(first)} it has "
                f"{ours[first].item()}, and the reference has {theirs[first].item()}."
            )
    return worst

"""Replaying a captured CPU step repeats only the native calls, so it must not compute in torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.cpu.base import CpuBase
from tests.support import golden, in_process


class OnlyViews(TorchDispatchMode):
    """Fails on any torch operation that is not a view."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view, f"{function} would be skipped when the step is replayed"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def captured(monkeypatch):
    """The steps that were captured, each under `OnlyViews`."""
    steps = []
    capture = CpuBase.capture

    def capture_only_views(self, step):
        steps.append(step)
        with OnlyViews():
            return capture(self, step)

    monkeypatch.setattr(CpuBase, capture.__name__, capture_only_views)
    return steps


@pytest.mark.parametrize("case", golden.CASES)
def test_no_family_computes_with_torch_in_a_captured_step(captured, case):
    family, options = golden.CASES[case]
    setup, heartbeat, _ = golden.load(_kernels.supported_isas()[0], family, **options)
    requests = [
        in_process.make_request(n, [5, 6, 7], max_tokens=2 + n, temperature=0) for n in range(2)
    ]
    in_process.run_requests(setup.make_engine_core(heartbeat), *requests)
    assert len(captured) == 2  # For two sequences, and then for one.


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x * 2,
        lambda x: x.mul_(2),
        lambda x: x[:, ::2].contiguous(),
        lambda x: x[: int(x[0, 0])],
    ],
    ids=["a multiplication", "in place", "a copy", "a value read by Python"],
)
def test_a_torch_operation_in_a_captured_step_is_caught(captured, mistake):
    ops = CpuOps("portable", 1)
    x = torch.ones(2, 8)
    with pytest.raises(AssertionError, match="would be skipped"):
        ops.capture(lambda: mistake(ops.add(x, x)))

"""A recorded CPU step repeats only the native calls, and would skip a torch operation."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.cpu.base import CpuBase
from tests.support import golden, inline


class OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view, f"{function} would be skipped when the step is replayed"
        return function(*args, **kwargs or {})


@pytest.fixture
def recorded(monkeypatch):
    """The steps that were recorded, each under `OnlyViews`."""
    steps, record = [], CpuBase.record

    def record_only_views(self, step):
        steps.append(step)
        with OnlyViews():
            return record(self, step)

    monkeypatch.setattr(CpuBase, "record", record_only_views)
    return steps


@pytest.mark.parametrize("case", golden.CASES)
def test_no_family_computes_with_torch_in_a_recorded_step(recorded, case):
    family, options = golden.CASES[case]
    prepared, pulse, _ = golden.load(_kernels.supported_isas()[0], family, **options)
    submits = [inline.submit(n, [5, 6, 7], max_tokens=2 + n, temperature=0) for n in range(2)]
    inline.run(prepared.lead(pulse), *submits)
    assert len(recorded) == 2  # For two sequences, and then for one.


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x * 2,
        lambda x: x.mul_(2),
        lambda x: x[:, ::2].contiguous(),
        lambda x: x[: int(x[0, 0])],
    ],
    ids=["a product", "in place", "a copy", "a value read by Python"],
)
def test_a_torch_operation_in_a_recorded_step_is_caught(recorded, mistake):
    ops, x = CpuOps("portable", 1), torch.ones(2, 8)
    with pytest.raises(AssertionError, match="would be skipped"):
        ops.record(lambda: mistake(ops.add(x, x)))

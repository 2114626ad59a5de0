"""An instruction set whose results are wrong is found at start-up, and the next one is used."""

import pytest

from stoker.errors import StokerError
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps, self_check

BEST, *OTHERS = _kernels.supported_isas()


@pytest.fixture(autouse=True)
def no_cached_results():
    self_check.find_difference.cache_clear()
    yield
    self_check.find_difference.cache_clear()


def test_every_instruction_set_passes(isa):
    assert self_check.choose_isa(isa) == isa


@pytest.mark.skipif(not OTHERS, reason="this machine has only the portable kernels")
@pytest.mark.parametrize("mistake", [lambda x: x.flip(1), lambda x: x * float("nan")])
@pytest.mark.parametrize(
    ("method", "name"), [("linear", "a matmul with bfloat16 weights"), ("attention", "attention")]
)
def test_a_wrong_one_is_named_and_passed_over(monkeypatch, caplog, method, name, mistake):
    correct = getattr(CpuOps, method)

    def wrong_in_the_best(ops, *arguments):
        result = correct(ops, *arguments)
        return mistake(result) if ops.description.startswith(f"{BEST} ") else result

    monkeypatch.setattr(CpuOps, method, wrong_in_the_best)

    assert self_check.choose_isa(None) == OTHERS[0]
    problem = f"The {BEST} kernels differ from the portable ones in {name}"
    assert f"{problem}, so the {OTHERS[0]} kernels are used." in caplog.text
    with pytest.raises(StokerError, match=problem):
        self_check.choose_isa(BEST)

"""benchmarks/gpu.py: its runner, its comparison, and a tiny rehearsal of its stages."""

import ast
import json
import os
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch

from stoker.ops.gpu import kernels, program_codegen
from tests.support.server import clean_environment

ROOT = Path(__file__).parents[2]
BENCHMARKS, KERNELS = ROOT / "benchmarks", Path(kernels.__file__).parent

# Runs the command line with kernels that have one line of their source changed.
BREAKING = """
import importlib, json, pathlib, runpy, sys
directory = pathlib.Path(sys.argv.pop(1))
sys.path[:0] = ["benchmarks", str(directory)]
for module, kernel, right, wrong in json.loads(sys.argv.pop(1)):
    original = importlib.import_module(f"stoker.ops.gpu.kernels.{module}")
    source = pathlib.Path(original.__file__).read_text()
    assert right in source, right
    (directory / f"broken_{kernel}.py").write_text(source.replace(right, wrong))
    importlib.invalidate_caches()
    broken = getattr(importlib.import_module(f"broken_{kernel}"), kernel)
    vars(getattr(original, kernel)).update(vars(broken))
runpy.run_path("benchmarks/gpu.py", run_name="__main__")
"""

# Cases for the runner alone. Each gets its directory in place of the sizes.
CASES = """
import ctypes, os, pathlib, signal, subprocess, sys, time
sys.path.insert(0, "benchmarks")
from gpu_check.runner import Case, Runner

def passes(directory, **shape):
    return {"lines_before": len((directory / "stage.jsonl").read_text().splitlines())}

def raises(directory):
    raise ValueError("wrong | in\\ntwo lines")

def crashes(directory):
    ctypes.string_at(0)

def exits(directory):
    os._exit(0)

def hangs(directory):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(1000)

def sleeps(directory):
    time.sleep(1000)

def leaves_a_server(directory):
    return {"pid": subprocess.Popen(["sleep", "1000"], start_new_session=True).pid}

def meets(directory, own, other):
    (directory / own).touch()
    while not (directory / other).exists():
        time.sleep(0.01)

directory, seconds = pathlib.Path(sys.argv[1]), float(sys.argv[2])
sys.modules[Runner.__module__].GRACE_SECONDS = 1
deadline = time.monotonic() + seconds
options = {"versions": {"gpu": "c"}, "deadline": deadline, "jobs": 2}
with Runner(directory / "stage", directory, **options) as runner:
    runner.run(Case(name, f"__main__:{name}", *rest) for name, *rest in eval(sys.argv[3]))
"""


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=clean_environment() | environment,
        capture_output=True,
        text=True,
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcomes(path):
    return {line["name"]: line["outcome"] for line in lines(path)}


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_no_failure_stops_the_next_case_and_each_leaves_a_line_at_once(tmp_path):
    cases = [
        ("raises", {}, 100),
        ("crashes", {}, 100),
        ("exits", {}, 100),
        ("hangs", {}, 0.5),
        ("leaves_a_server", {}, 100),
        ("meets", {"own": "a", "other": "b"}, 100, True),
        ("meets", {"own": "b", "other": "a"}, 100, True),
        ("passes", {"rows": 3}, 100),
    ]
    run = python("-S", "-c", CASES, tmp_path, 1000, cases)  # With no installed package.

    found = lines(tmp_path / "stage.jsonl")
    expected = ["failed", "crashed", "crashed", "timed out", *["passed"] * 4]
    assert [line["outcome"] for line in found] == expected, run.stderr
    assert [line["error"] for line in found[:2]] == [
        "ValueError: wrong | in\ntwo lines",
        "Its process died of signal 11.",
    ]
    assert not psutil.pid_exists(found[4]["figures"]["pid"])
    assert found[-1]["figures"] == {"lines_before": 7}
    assert (found[-1]["shape"], found[-1]["versions"]) == ({"rows": 3}, {"gpu": "c"})
    assert "in crashes" in (tmp_path / "stage.log").read_text()
    assert "| ValueError: wrong / in two lines |" in run.stdout
    assert "1 failed, 2 crashed, 1 timed out, 4 passed" in run.stdout


def test_the_deadline_cuts_a_case_short_and_the_rest_are_listed(tmp_path):
    run = python("-S", "-c", CASES, tmp_path, 4, [("sleeps", {}, 1000), ("passes", {}, 1000)])
    assert outcomes(tmp_path / "stage.jsonl") == {"sleeps": "timed out", "passes": "not run"}
    assert "| passes | not run |" in run.stdout


def test_a_machine_without_torch_gets_a_report_and_not_a_traceback(tmp_path):
    run = python("-S", "benchmarks/gpu.py", "works", tmp_path, "--rehearse", "--only", "launch")
    assert (run.returncode, run.stderr) == (1, "")
    errors = [line["error"] for line in lines(tmp_path / "works.jsonl")]
    assert errors == ["ModuleNotFoundError: No module named 'torch'"] * 2


@pytest.mark.parametrize(("abi", "used"), [(f"cp3{sys.version_info.minor}", True), ("cp39", False)])
def test_wheels_are_unpacked_unless_they_are_for_another_python(benchmarks, tmp_path, abi, used):
    for name, tag in (("pure", "py3-none-any"), ("native", f"{abi}-{abi}-linux_x86_64")):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    import_module("gpu").unpack_wheels(tmp_path, tmp_path / "site")
    assert {path.stem for path in tmp_path.glob("site/*")} == (
        {"pure", "native"} if used else set()
    )


def test_a_small_row_is_held_to_its_own_scale(benchmarks):
    module, expected = import_module("gpu_check.kernels"), torch.tensor([[100, 1], [0.01, 0.02]])
    assert module.compare(expected * 1.005, expected, 0.01, "") == pytest.approx(0.5, abs=0.01)
    with pytest.raises(module.CaseFailed, match=r"wrong in 2 of 4 values.*At \[1, 0\]"):
        module.compare(expected + 0.001, expected, 0.01, "")


def kernel_names():
    """The kernels that the host launches: the public functions that return nothing."""
    return {
        node.name
        for path in KERNELS.glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and ast.unparse(node.returns) == "None"
        and not node.name.startswith("_")
    }


@pytest.mark.full
def test_the_rehearsal_passes_and_compares_every_kernel(tmp_path):
    some = ["launch", "captures", "IPC", "broken", "attention, one stream", "RoPE", "layer norm"]
    some += [
        "penalties",
        "logprobs",
        "gptq matmul, decode",
        "fp8 MoE, one stream",
        "grouped routing",
    ]
    some += ["delta rule, decode", "indexer", "killed worker", "fp8 KV cache, decode"]
    some += ["MLA, one stream", "norm_and_rope", "convolution", "Mamba-2"]
    some += ["encoder attention of MPNet", "max pooling", "LoRA, decode"]
    run = python("benchmarks/gpu.py", "works", tmp_path, "--rehearse", "--only", *some)

    assert run.returncode == 0, run.stdout + run.stderr
    found = lines(tmp_path / "works.jsonl")
    launched = {name for line in found for name in line["figures"].get("kernels", ())}
    assert launched == kernel_names() | {program_codegen.KERNEL_NAME}
    assert found[-1]["figures"]["pause_seconds"] > 0


@pytest.mark.full
def test_broken_kernels_are_reported_and_not_timed(tmp_path):
    breaks = [
        ("matmul", "matmul", "row_mask[:, None] & (n < N))", "row_mask[:, None] & (n < 127))"),
        ("attention", "paged_attention", "n[None, :] <= last_key", "n[None, :] < last_key"),
    ]
    some = ["int8 matmul, decode", "attention, prefill", "top-p, decode"]
    command = ["timings", tmp_path, "--rehearse", "--only", *some]
    run = python("-c", BREAKING, tmp_path, json.dumps(breaks), *command)

    assert run.returncode == 1, run.stdout + run.stderr
    _, matmul, attention, sampling = lines(tmp_path / "timings.jsonl")
    assert "wrong in 258 of 512 values, 258 of them NaN. At [0, 127]" in matmul["error"]
    assert "CaseFailed: Run eagerly, output 0 is wrong" in attention["error"]
    assert matmul["figures"] is attention["figures"] is None
    assert sampling["figures"]["microseconds"] > 0


@pytest.mark.full
def test_the_tests_for_a_gpu_are_collected_without_starting_its_driver():
    """`torch.cuda.is_available` raises here, as it does while they run on the simulated GPU."""
    script = """
import os, sys, pytest, torch
from tests.support.simulated_gpu import start_the_driver
torch.cuda.is_available = start_the_driver
status = pytest.main(["tests/gpu", "--collect-only", "-qq"])
sys.exit(status or os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] != "1")
"""
    run = python("-c", script, ON_GPU="1", PYTORCH_NVML_BASED_CUDA_CHECK="")
    assert run.returncode == 0, run.stdout + run.stderr
    left_out = {name for name in os.listdir(ROOT / "tests/gpu") if name not in run.stdout}
    assert {name for name in left_out if name.startswith("test_")} == {
        "test_check.py",
        "test_meta_device.py",
    }

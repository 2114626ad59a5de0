"""TRL's GRPO, unmodified, with Stoker generating: the programs of benchmarks/, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import STOKER, Server, clean_environment

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.full


def run(*command):
    environment = clean_environment() | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-6000:]
    return result


def test_colocated_runs_repeat_through_sleep_and_a_killed_worker(tiny):
    run(sys.executable, BENCHMARKS / "grpo.py", tiny(), "--steps=3")


def test_server_mode_trains_an_adapter(tiny, tmp_path):
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    flags = ("--enable-lora", "--logprobs-mode", "processed_logprobs")
    with Server(tiny(), *flags, env=switches) as server:
        program = (sys.executable, BENCHMARKS / "grpo_run.py", tiny(), tmp_path)
        run(*STOKER, "as-vllm", *program, "--steps=2", f"--server={server.url}")
        names = [model["id"] for model in server.get("/v1/models").json["data"]]
        assert names == ["m", "trl-policy-v3"]
        base, tuned = (
            server.complete("the fire", model=name, seed=1, logprobs=1) for name in names
        )
    assert base["logprobs"] != tuned["logprobs"]
    assert len(json.loads((tmp_path / "run.json").read_text())["rollouts"]) == 2

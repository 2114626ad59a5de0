"""The flags that trainers pass."""

import pytest

from stoker.args.keywords import resolve_keywords
from stoker.errors import UsageError
from tests.args.command_lines import config_of, error_of

LAUNCHED = {"model": "m", "distributed_executor_backend": "external_launcher"}


def test_the_command_line_of_trl_vllm_serve():
    assert config_of(
        "m --tensor-parallel-size 1 --data-parallel-size 1 --gpu-memory-utilization 0.9"
        " --dtype auto --kv-cache-dtype auto --model-impl vllm --uvicorn-log-level info"
        """ --enable-scale-out --weight-transfer-config '{"backend": "nccl"}'"""
        " --logprobs-mode processed_logprobs --max-logprobs 100"
    )


def test_another_transfer_back_end_is_refused():
    assert "backend is not supported" in error_of("m --weight-transfer-config.backend ipc")


def test_each_process_of_a_launcher_gets_its_own_accelerator():
    environ = {"LOCAL_RANK": "3"}
    assert resolve_keywords(LAUNCHED, environ)[0].device.first_index == 3
    assert resolve_keywords({"model": "m"}, environ)[0].device.first_index == 0


def test_a_launchers_processes_cannot_be_ranks():
    with pytest.raises(UsageError, match="cannot run 2 ranks"):
        resolve_keywords(LAUNCHED | {"tensor_parallel_size": 2}, {})

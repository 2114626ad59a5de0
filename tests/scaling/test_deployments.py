"""Command lines and memory plans of real vLLM deployments."""

import json
import shlex
import sys

import pytest

from stoker.cli.main import main
from tests.support.deployments import COMMAND_LINES, prepare
from tests.support.server import CHAT, JSON, STOKER, Server
from tests.support.tiny import write_json
from tests.worker.test_memory_plan import EIGHT_B

SERVE = (*STOKER, "serve")
MODULE = (sys.executable, "-m", "stoker.entrypoints.openai.api_server", "--model")


@pytest.mark.full
@pytest.mark.parametrize("family", COMMAND_LINES)
def test_a_command_line_runs_as_written(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    model_dir = prepare(tmp_path, family)
    env = {"VLLM_ATTENTION_BACKEND": "FLASH_ATTN"} if family == "gemma3" else {}
    command = MODULE if family == "glm4" else SERVE
    body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 9, "ignore_eos": True}
    with Server(model_dir, *shlex.split(COMMAND_LINES[family]), env=env, command=command) as server:
        response = server.post(CHAT, body, headers=JSON | {"Authorization": "Bearer KEY"})
        assert response.json["usage"]["completion_tokens"] == 9


@pytest.mark.full
def test_the_plan_is_for_each_rank(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stoker.logs.configure", lambda _: None)
    write_json(tmp_path / "config.json", EIGHT_B | {"dtype": "bfloat16"})
    check = ["check", str(tmp_path), "--device-memory", "8G", "--max-model-len", "2K", "--json"]

    assert main([*check, "-tp", "3"]) == 2
    assert "It can be 1, 2, 4, 8, 16 or 32." in capsys.readouterr().err

    assert main([*check, "-tp", "4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["cache_bytes_per_token"] == 131072 // 4
    quarter = pytest.approx(2 * report["parameters"] / 4, rel=0.01)
    assert [rank["weights_bytes"] for rank in report["ranks"]] == [quarter] * 4

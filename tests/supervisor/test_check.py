"""`stoker check`, `stoker collect-env`, and the classification of exit statuses."""

import json
import os
import shutil
import socket

import pytest

from stoker.cli.collect_env import describe
from stoker.cli.main import main
from stoker.supervisor.failure import _classify_exit
from tests.support.tiny import write_json
from tests.worker.test_memory_plan import EIGHT_B


@pytest.fixture(autouse=True)
def keep_logging_config(monkeypatch):
    monkeypatch.setattr("stoker.logs.configure", lambda _: None)


def test_a_config_alone_is_planned_for_a_device_that_is_not_here(tmp_path, capsys):
    write_json(tmp_path / "config.json", EIGHT_B | {"dtype": "bfloat16"})
    flags = ["--device-memory", "80G", "--json", "--max-model-len", "8K"]
    assert main(["check", str(tmp_path), *flags]) == 0

    report = json.loads(capsys.readouterr().out)
    (rank,) = report["ranks"]
    assert (report["parameters"], report["cache_bytes_per_token"]) == (8_030_261_248, 131072)
    assert rank["headroom_bytes"] == pytest.approx(0.08 * (80 << 30), rel=0.01)
    assert report["full_length_requests"] == rank["cache_bytes"] >> 30 == 57
    assert report["checks"]["tensors"].startswith("not checked")


def test_the_config_of_bge_m3_is_planned_with_no_kv_cache(tmp_path, capsys):
    config = {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"], "pad_token_id": 1}
    config |= {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config |= {"num_hidden_layers": 24, "max_position_embeddings": 8194, "vocab_size": 250002}
    write_json(tmp_path / "config.json", config | {"type_vocab_size": 1, "torch_dtype": "float32"})
    assert main(["check", str(tmp_path), "--device-memory", "24G", "--json"]) == 0

    report = json.loads(capsys.readouterr().out)
    assert (report["tasks"], report["output_size"]) == (["embed", "token_embed"], 1024)
    assert (report["max_model_len"], report["max_num_batched_tokens"]) == (8192, 8192)
    assert (report["parameters"], report["dtype"]) == (566_705_152, "float16")
    assert report["cache_tokens"] == report["ranks"][0]["cache_bytes"] == 0


def test_check_finds_a_truncated_shard_a_taken_port_and_a_bad_flag(tiny, tmp_path, capsys):
    model_dir = shutil.copytree(tiny(), tmp_path / "model")
    assert main(["check", str(model_dir), "--port", "0"]) == 0
    assert "not checked" not in capsys.readouterr().out

    os.truncate(next(model_dir.glob("*.safetensors")), 9000)
    assert main(["check", str(model_dir), "--port", "0"]) == 1
    assert "cut short" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["check", str(model_dir), "--port", str(taken.getsockname()[1])]) == 1
    assert main(["check", str(model_dir), "--device-memory", "much"]) == 2


def test_collect_env_shows_no_value_that_could_be_a_secret():
    secrets = {"VLLM_API_KEY": "1234", "HF_ENDPOINT": "https://me:pw@hub", "VLLM_ODD": "hunter2"}
    text = describe(secrets | {"OMP_NUM_THREADS": "17"})
    values = dict(line.split(maxsplit=1) for line in text.splitlines())
    assert [values[name] for name in secrets] == ["(set)"] * 3
    assert (values["OMP_NUM_THREADS"], "portable" in values["Kernels"]) == ("17", True)


def test_an_oom_kill_is_told_apart_from_any_other_sigkill(monkeypatch):
    monkeypatch.setattr("stoker.system.oom_kills", lambda: 4)
    assert [_classify_exit(-9, before)[0] for before in (3, 4)] == ["out of memory", "killed"]

"""The command itself, with the real engine: its output and its exit status."""

import json
import subprocess

import pytest

from stoker.cli.main import main
from tests.support.server import STOKER, clean_environment
from tests.support.tiny import TEMPLATE
from tests.support.tiny_pooling import tiny_pooling_model

TOOLS_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ tools | tojson if tools and loop.first }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}",
)


def run_command(*words):
    command = [*STOKER, "verify", *map(str, words), "--dtype=float32"]
    return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)


def test_a_right_model_passes_and_is_reported_in_json(copy):
    model = copy()
    (model / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    result = run_command(model, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["format_version"], report["verdict"]) == (1, "pass")
    templates = {prompt["name"]: prompt["template"] for prompt in report["prompts"]}
    assert [templates[name] for name in ("chat", "system", "tools")] == ["same"] * 3
    (run,) = report["runs"]
    positions = {prompt["name"]: prompt["num_positions"] for prompt in run["prompts"]}
    assert (positions["long"], positions["cached"]) == (615, 16)
    assert all(each["error"] < each["tolerance"] < 1e-3 for each in run["prompts"])


@pytest.mark.full
def test_a_difference_gives_status_1(tiny):
    result = run_command(tiny(), "--hf-overrides", '{"rope_theta": 10000}')
    assert result.returncode == 1
    assert "layer 0 (model.layers.0.self_attn), in RoPE" in result.stdout
    assert result.stdout.endswith("FAIL: Stoker differs from transformers: logprobs.\n")


@pytest.mark.full
def test_a_pooling_model_is_refused(tmp_path):
    result = run_command(tiny_pooling_model(tmp_path, "bert_embed"))
    assert result.returncode == 2
    assert "is a pooling model, and stoker verify compares only" in result.stderr


@pytest.mark.parametrize("flag", ["--load-format=dummy", "--skip-tokenizer-init", "--num-layers=0"])
def test_flags_that_leave_nothing_to_compare(flag, capsys, monkeypatch):
    monkeypatch.setattr("stoker.logs.configure", lambda config: None)
    assert main(["verify", "./absent", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err

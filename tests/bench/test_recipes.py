"""benchmarks/recipes.py, which counts the command lines that get past the flag checks."""

import json
from pathlib import Path

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import recipes


def recipe(name, line, kind="default", **more):
    return {"name": name, "kind": kind, "model": "maker/model", "args": line.split(), **more}


def test_a_line_that_needs_a_stand_in_is_counted_apart(tmp_path, capsys):
    lines = [
        recipe("passes", "-tp 8 --tool-call-parser new --tokenizer-mode deepseek_v4"),
        recipe("template", "--chat-template absent.jinja"),
        recipe("both", "--chat-template absent.jinja --omni"),
        recipe("unknown", "--no-such-flag"),
        recipe("variable", "", kind="feature", env={"VLLM_USE_MODELSCOPE": "1"}),
    ]
    file = tmp_path / "lines.json"
    file.write_text(json.dumps(lines), encoding="utf-8-sig")

    assert recipes.main([str(file)]) == 0

    output = capsys.readouterr().out
    assert "| default | 4 | 1 (25.0%) | 1 (25.0%) | 2 (50.0%) |" in output
    assert "| feature | 1 | 0 (0.0%) | 0 (0.0%) | 1 (100.0%) |" in output
    assert "passes (default)" not in output
    for reason in ("no such file", "--omni is not", "Unknown flag", "VLLM_USE_MODELSCOPE"):
        assert reason in output


def test_a_file_of_another_shape_is_an_error(tmp_path, capsys):
    file = tmp_path / "lines.json"
    file.write_text('[{"name": "a"}]')
    assert recipes.main([str(file)]) == 1
    assert "Cannot read command lines" in capsys.readouterr().err


def test_a_line_is_checked_on_a_config_of_its_model_type(tiny, tmp_path, capsys):
    (tmp_path / "model").symlink_to(tiny("llama"))
    lines = [
        recipe("passes", "--chat-template absent.jinja", model_type="llama"),
        recipe("heads", "-tp 3", model_type="llama"),
        recipe("no config", "", model_type="qwen3"),
    ]
    file = tmp_path / "lines.json"
    file.write_text(json.dumps(lines))

    assert recipes.main([str(file), "--configs", str(tmp_path)]) == 0

    output = capsys.readouterr().out
    assert "| default | 2 | 0 (0.0%) | 1 (50.0%) | 1 (50.0%) |" in output
    assert "does not divide the model's" in output

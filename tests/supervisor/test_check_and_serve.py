"""`stoker check` fails where `stoker serve` does, with the same message and status."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing

import pytest
import torch

from tests.support.hub import NAME, Hub
from tests.support.server import STOKER, clean_environment, in_parallel
from tests.support.tiny import read_weights, write_json, write_weights

DRAFT = ["--speculative-config", '{"model": "draft", "num_speculative_tokens": 2}']
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
WEIGHTS = ["*.safetensors*"]
# One mistake that an API server finds, and one that a weight holder finds.
QUICK_CASES = ("generation config", "the draft's tensors")


def remove(directory, patterns):
    for path in [path for pattern in patterns for path in directory.glob(pattern)]:
        path.unlink()


def without(*patterns):
    return lambda directory: remove(directory, patterns)


def with_text(name, text):
    return lambda directory: (directory / name).write_text(text)


def with_config(**changes):
    def change(directory):
        path = directory / "config.json"
        write_json(path, json.loads(path.read_text()) | changes)

    return change


def with_extra_tensor(directory):
    write_weights(directory, read_weights(directory) | {"model.extra.weight": torch.ones(4)})


def with_pickled_weights(directory):
    remove(directory, WEIGHTS)
    (directory / "pytorch_model.bin").write_bytes(b"PK")


def case(name, expected, *flags, model=None, draft=None, family="llama", env=None):
    """One mistake. `model` and `draft` are functions that change a copy of the tiny checkpoint."""
    changes = {"model": model, "draft": draft}
    marks = [] if name in QUICK_CASES else [pytest.mark.full]
    return pytest.param(expected, flags, changes, family, env, id=name, marks=marks)


CASES = [
    case("no tokenizer", "has no tokenizer", model=without(*TOKENIZER)),
    case("an empty --tokenizer", "has no tokenizer", "--tokenizer", ".", model=without(*WEIGHTS)),
    case("template", "not valid Jinja", model=with_text("chat_template.jinja", "{% if")),
    case("generation config", "top_p", model=with_text("generation_config.json", '{"top_p": 7}')),
    case("TLS", "TLS files", "--ssl-certfile", "model/config.json"),
    case("image processor", "images need it", model=without("prepro*"), family="gemma3"),
    case("media path", "nowhere", "--allowed-local-media-path", "nowhere", family="gemma3"),
    case("override", "no_such_key", "--hf-overrides", '{"no_such_key": 1}'),
    case("pickled weights", "pytorch_model.bin is cut short", model=with_pickled_weights),
    case("a missing shard", "00002-of-00003", model=without("*-00002-of-*")),
    case("quantization", "hqq", model=with_config(quantization_config={"quant_method": "hqq"})),
    case("the draft's tensors", "model.extra.weight", *DRAFT, draft=with_extra_tensor),
    case("the draft's vocabulary", "same vocabulary", *DRAFT, draft=with_config(vocab_size=640)),
    case(
        "another rank's cores",
        "names cores [1000]",
        "-tp=2",
        env={"VLLM_CPU_OMP_THREADS_BIND": f"{min(os.sched_getaffinity(0))}|1000"},
    ),
]


def run(command, directory, *flags, model="model", env=None):
    environment = clean_environment() | {"XDG_STATE_HOME": str(directory)} | (env or {})
    command_line = [*STOKER, command, model, "--port", "0", "--max-model-len", "256", *flags]
    return subprocess.run(
        command_line, cwd=directory, env=environment, capture_output=True, text=True, timeout=200
    )


def assert_both_fail(expected, directory, *flags, **options):
    check, serve = in_parallel(
        lambda each: run(each, directory, *flags, **options), ["check", "serve"]
    )
    message = serve.stderr.partition("stoker: ")[2]
    assert expected in message
    assert (check.stderr.partition("stoker: ")[2], check.returncode) == (message, serve.returncode)
    assert check.returncode in (1, 2)


def skipped_checks(result):
    assert result.returncode == 0, result.stderr
    checks = json.loads(result.stdout)["checks"]
    return {name: reason for name, reason in checks.items() if reason != "ok"}


def copy(source, directory, changes):
    for name, change in changes.items():
        shutil.copytree(source, directory / name)
        if change:
            change(directory / name)


@pytest.mark.parametrize(("expected", "flags", "changes", "family", "env"), CASES)
def test_both_fail_alike(tiny, tmp_path, expected, flags, changes, family, env):
    copy(tiny(family), tmp_path, changes)
    assert_both_fail(expected, tmp_path, *flags, env=env)


@pytest.mark.full
def test_both_fail_when_no_ray_cluster_answers(tiny, tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = {"RAY_ADDRESS": f"127.0.0.1:{unused.getsockname()[1]}"}
        flags = ["--distributed-executor-backend", "ray"]
        assert_both_fail("No Ray cluster answers", tmp_path, *flags, model=tiny(), env=env)


@pytest.mark.full
def test_the_models_tensors_are_checked_though_its_draft_has_no_weights(tiny, tmp_path):
    copy(tiny(), tmp_path, {"model": with_extra_tensor, "draft": without(*WEIGHTS)})
    assert "model.extra.weight" in run("check", tmp_path, *DRAFT).stderr


def test_a_template_is_checked_though_there_is_no_tokenizer(tiny, tmp_path):
    copy(tiny(), tmp_path, {"model": without(*WEIGHTS, *TOKENIZER)})
    (tmp_path / "template.jinja").write_text("404: Not Found")
    result = run("check", tmp_path, "--chat-template", "template.jinja")
    assert result.returncode == 2
    assert "template" in result.stderr.partition("stoker: ")[2]


@pytest.fixture
def hub(tmp_path):
    with closing(Hub()) as running:
        running.env = {"HF_ENDPOINT": running.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        yield running


def test_a_hub_models_weights_are_not_downloaded(tiny, tmp_path, hub):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    hub.push(files)
    result = run("check", tmp_path, "--json", model=NAME, env=hub.env)
    assert skipped_checks(result) == {"tensors": "not checked: the weights are not here"}
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]

    hub.push({name: data for name, data in files.items() if name not in TOKENIZER})
    assert "has no tokenizer" in run("check", tmp_path, model=NAME, env=hub.env).stderr


@pytest.mark.full
def test_a_hub_model_with_only_a_config_is_planned_online_and_offline(tiny, tmp_path, hub):
    config = json.loads((tiny() / "config.json").read_text()) | {"torch_dtype": None}
    hub.push({"config.json": json.dumps(config).encode()})
    for offline in "01":
        env = hub.env | {"HF_HUB_OFFLINE": offline}
        result = run("check", tmp_path, "--json", model=NAME, env=env)
        assert set(skipped_checks(result)) == {"tokenizer and template", "tensors", "dtype"}

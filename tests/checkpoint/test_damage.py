"""A damaged checkpoint is named before any weight is read."""

import json
import shutil

import pytest
import torch

from stoker.checkpoint.source import find_model
from stoker.config import Config, HubConfig, ModelConfig
from stoker.errors import CheckpointError
from stoker.replica.startup import prepare
from tests.support.tiny import read_weights, write_json, write_weights

SHARD = "model-00002-of-00003.safetensors"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def check(folder, **model):
    prepared = prepare(Config(model=ModelConfig(name=str(folder), **model)), [folder])
    prepared.open_weights([folder])
    return prepared


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (SHARD, lambda data: data[:-1], "00002.*cut short: it has"),
        (SHARD, lambda data: data[:100], "00002.*cut short"),
        (SHARD, lambda data: b"", "00002.*cut short"),
        (SHARD, lambda data: data[:9] + b"!" + data[10:], "header of .*00002.*damaged"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SHARD, None, "Cannot read .*00002"),
        ("config.json", lambda data: data[:-5], r"config\.json is not valid JSON.*line"),
        ("model.safetensors.index.json", lambda data: b"{}", "weight_map"),
    ],
)
def test_damaged_files(folder, file, change, words):
    path = folder / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(CheckpointError, match=words):
        check(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({NORM: None}, f"missing:\n  {NORM}"),
        ({NORM: torch.ones(3)}, r"is \[3\], not \[128\]"),
        ({NORM: torch.ones(128, dtype=torch.int8)}, "is I8"),
        ({"model.extra": torch.ones(1)}, "unexpected:\n  model.extra"),
    ],
)
def test_wrong_tensors(folder, changes, words):
    weights = read_weights(folder) | changes
    write_weights(folder, {name: t for name, t in weights.items() if t is not None})
    with pytest.raises(CheckpointError, match=words):
        check(folder)


def test_known_spare_tensors_are_no_error(folder):
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    write_weights(folder, read_weights(folder) | spare)
    model = check(folder, hf_overrides={"tie_word_embeddings": True}).model
    assert model.head is model.table


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"model_type": "mamba"}, "'mamba'.*It runs .*llama, mistral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide"),
    ],
)
def test_configs_that_cannot_be_run(folder, overrides, words):
    with pytest.raises(CheckpointError, match=words):
        check(folder, hf_overrides=overrides)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    text = (folder / "config.json").read_text().replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert check(folder).facts.max_len == 2048


def test_an_override_of_the_old_rope_key_applies_to_a_new_config(folder):
    config = json.loads((folder / "config.json").read_text())
    new = {"rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 9}}
    write_json(folder / "config.json", config | new)
    stretched = {"rope_scaling": {"type": "linear", "factor": 2}}
    assert check(folder, hf_overrides=stretched).facts.max_len == 4096


def test_a_whole_cached_snapshot_is_used_without_the_hub(folder, tmp_path):
    repository = tmp_path / "models--nobody--model"
    snapshot = shutil.copytree(folder, repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert (
        find_model(ModelConfig(name="nobody/model", hub=HubConfig(download_dir=str(tmp_path))))
        == snapshot
    )


def test_names_that_are_no_model(folder, tmp_path):
    for name, words in [
        ("./absent", "no folder"),
        (folder / SHARD, "is a file"),
        (tmp_path, "no config"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            find_model(ModelConfig(name=str(name)))

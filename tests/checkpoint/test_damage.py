"""A damaged checkpoint is refused, with the cause, before any weight is read."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from stoker.checkpoint.source import find_model
from stoker.checkpoint.tensors import INDEX_FILE
from stoker.config import Config, ModelConfig
from stoker.errors import CheckpointError
from stoker.weights.headers import read_headers
from stoker.weights.reading import read_tensor
from stoker.worker.setup import set_up_worker
from tests.support.tiny import read_weights, write_json, write_weights

SHARD = "model-00002-of-00003.safetensors"
NORM = "model.norm.weight"


@pytest.fixture
def directory(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def open_checkpoint(directory, **model):
    setup = set_up_worker(Config(model=ModelConfig(name=str(directory), **model)), [directory])
    setup.open_weights([directory])
    return setup


@pytest.mark.parametrize(
    ("file", "change", "message"),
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
def test_a_damaged_file_is_named(directory, file, change, message):
    path = directory / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"missing:\n  {NORM}"),
        ({NORM: torch.ones(3)}, r"is \[3\], not \[128\]"),
        ({NORM: torch.ones(128, dtype=torch.int8)}, "is I8"),
        ({"model.extra": torch.ones(1)}, "unexpected:\n  model.extra"),
    ],
)
def test_a_tensor_that_does_not_match_the_config_is_named(directory, changes, message):
    weights = read_weights(directory) | changes
    write_weights(directory, {name: t for name, t in weights.items() if t is not None})
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(directory)


def test_known_unused_tensors_are_ignored(directory):
    unused = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    write_weights(directory, read_weights(directory) | unused)
    assert open_checkpoint(directory).model_info.max_model_len == 2048


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "unknown"}, "'unknown'.*pip install --upgrade transformers"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide"),
    ],
)
def test_an_unsupported_config_is_refused(directory, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(directory, hf_overrides=overrides)


def test_a_config_saved_on_windows_is_read(directory):
    text = (directory / "config.json").read_text().replace("\n", "\r\n")
    (directory / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert open_checkpoint(directory).model_info.max_model_len == 2048

    (directory / "config.json").write_bytes(text.encode("utf-16"))
    with pytest.raises(CheckpointError, match=r"config\.json is not UTF-8 text\. Save it as UTF-8"):
        open_checkpoint(directory)


def test_an_override_of_the_old_rope_key_applies_to_a_new_config(directory):
    config = json.loads((directory / "config.json").read_text())
    new = {"rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 9}}
    write_json(directory / "config.json", config | new)
    scaled = {"rope_scaling": {"type": "linear", "factor": 2}}
    assert open_checkpoint(directory, hf_overrides=scaled).model_info.max_model_len == 4096


def test_names_that_are_not_a_model_are_refused(directory, tmp_path):
    for name, message in [
        ("./absent", "no directory"),
        (directory / SHARD, "is a file"),
        (tmp_path, "no config"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            find_model(ModelConfig(name=str(name)))


def test_gguf_is_recognized_however_it_is_named(directory, tmp_path):
    (tmp_path / "split/Q4_K_M").mkdir(parents=True)
    for path in directory.glob("*.safetensors*"):
        path.unlink()
    for path in ("model/m.gguf", "split/Q4_K_M/m-00001-of-00002.gguf", "sha256-0f"):
        (tmp_path / path).write_bytes(b"GGUF\3\0\0\0")
    paths = [directory, directory / "m.gguf", tmp_path / "split", tmp_path / "sha256-0f"]
    ids = ["a/b-GGUF", "a/b:Q4_K_M", "a/b-GGUF:latest", "a/b:UD-IQ2_XXS", "a/b/c.gguf", "c.gguf"]
    for name in (*paths, *ids):
        with pytest.raises(CheckpointError, match=r"GGUF is not supported.*safetensors"):
            find_model(ModelConfig(name=str(name)))
    assert find_model(ModelConfig(name=str(directory), dummy_weights=True)) == directory


@pytest.mark.parametrize("old_shards", ["gone", "left", "named in the config"])
def test_the_weights_are_those_that_transformers_loads(directory, old_shards):
    weights = read_weights(directory)
    save_file(
        weights | {NORM: weights[NORM] + 1}, directory / "model.safetensors", {"format": "pt"}
    )
    if old_shards == "gone":
        for path in directory.glob("model-*.safetensors"):
            path.unlink()
    if old_shards == "named in the config":
        config = json.loads((directory / "config.json").read_text())
        write_json(directory / "config.json", config | {"transformers_weights": INDEX_FILE})
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory).state_dict()[NORM]
    assert torch.equal(read_tensor(read_headers(directory)[NORM]).float(), reference.float())
    open_checkpoint(directory)


def test_without_an_index_the_names_say_which_shard_is_missing(directory):
    (directory / INDEX_FILE).unlink()
    open_checkpoint(directory)
    (directory / SHARD).unlink()
    with pytest.raises(CheckpointError, match=f"Cannot read .*{SHARD}"):
        open_checkpoint(directory)


def header_entry(dtype, shape, first, last):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.mark.parametrize(
    ("second", "size", "is_valid"),
    [
        (header_entry("I32", [2], 8, 16), 16, True),
        (header_entry("F8_E4M3", [0], 8, 8), 8, True),
        (header_entry("F4", [4], 8, 10), 10, True),
        (header_entry("I64", [], 8, 16), 16, True),
        (header_entry("I32", [2], 0, 8), 8, False),
        (header_entry("I32", [2], 4, 12), 12, False),
        (header_entry("I32", [2], 12, 20), 20, False),
        (header_entry("I32", [4], 8, 16), 16, False),
        (header_entry("F8_E4M3", [4], 8, 16), 16, False),
        (header_entry("I32", [-1, -2], 8, 16), 16, False),
        (header_entry("I32", [0], 8, 4), 8, False),
        (header_entry("I33", [2], 8, 16), 16, False),
        (header_entry("I32", [2], 8, 16), 17, False),
    ],
)
def test_a_header_is_refused_where_safetensors_refuses_it(tmp_path, second, size, is_valid):
    header = json.dumps({"b": second, "a": header_entry("F32", [2], 0, 8)}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    if is_valid:
        assert sorted(read_headers(tmp_path)) == safe_open(path, "pt").keys()
        return
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    with pytest.raises(CheckpointError, match="damaged"):
        read_headers(tmp_path)

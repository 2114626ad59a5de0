"""Checkpoints that torch.save wrote: pytorch_model.bin and its shards."""

import shutil
from pathlib import Path

import pytest
import torch

from stoker.checkpoint.tensors import shard_names
from stoker.config import Config, ModelConfig
from stoker.errors import CheckpointError
from stoker.weights.headers import read_headers
from stoker.weights.reading import read_tensor
from stoker.weights.sharding import ShardSpec
from stoker.worker.setup import set_up_worker
from tests.models.test_families import prompt_logprobs
from tests.support import oracle
from tests.support.tiny import read_weights, write_json

FILE = "pytorch_model.bin"
BOTH_FORMATS = pytest.mark.parametrize("is_zip", [True, False])


def save(value, path, is_zip=True):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip)


def write_pickled(source, directory, is_zip=True):
    """A copy in two shards, where one matrix is the transposed view that a trainer may leave."""
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = read_weights(source)
    name = "model.layers.0.mlp.down_proj.weight"
    tensors[name] = tensors[name].T.contiguous().T
    files = {}
    for shard in range(2):
        file = f"pytorch_model-0000{shard + 1}-of-00002.bin"
        names = list(tensors)[shard::2]
        save({name: tensors[name] for name in names}, directory / file, is_zip)
        files |= dict.fromkeys(names, file)
    write_json(directory / f"{FILE}.index.json", {"weight_map": files})
    return directory


def load_identity(directory):
    setup = set_up_worker(Config(model=ModelConfig(name="")), [directory])
    return setup.load_weights(setup.open_weights([directory]), lambda: None)


@BOTH_FORMATS
def test_views_and_shared_storages_are_read_as_torch_reads_them(tmp_path, is_zip):
    base = torch.arange(60.0).view(6, 10)
    tensors = {"whole": base, "tied": base, "rows": base[2:4], "columns": base[:, 3:7]}
    tensors |= {"transposed": base.T, "scalar": torch.tensor(3), "mask": base > 7}
    tensors |= {"parameter": torch.nn.Parameter(base.bfloat16()), "expanded": base[1].expand(3, 10)}
    if is_zip:
        tensors["fp8"] = base.to(torch.float8_e4m3fn)
    save(tensors | {"step": 7}, tmp_path / FILE, is_zip)
    headers = read_headers(tmp_path)
    assert headers.keys() == tensors.keys()
    for name, tensor in tensors.items():
        found = read_tensor(headers[name])
        assert found.dtype == tensor.dtype
        assert torch.equal(found.float(), tensor.float())
    shard = ShardSpec(1, (range(1, 4),))
    assert torch.equal(read_tensor(headers["transposed"], shard), base.T[:, 1:4])


@pytest.mark.parametrize(("is_zip", "model_impl"), [(True, "auto"), (False, "transformers")])
def test_a_pickled_model_has_the_bits_of_its_safetensors(tiny, tmp_path, is_zip, model_impl):
    pickled = write_pickled(tiny(), tmp_path / "model", is_zip)
    ids = oracle.random_ids(20, 1)
    found, expected = (
        prompt_logprobs(each, ids, model_impl=model_impl, threads=1) for each in (pickled, tiny())
    )
    assert torch.equal(found, expected)


def test_the_checksums_cover_the_values_and_not_the_format(tiny, tmp_path):
    pickled = write_pickled(tiny(), tmp_path / "model")
    assert load_identity(pickled) == load_identity(tiny())
    stored = read_headers(pickled)["model.layers.0.mlp.down_proj.weight"]
    data = bytearray(stored.path.read_bytes())
    data[stored.offset] ^= 1
    stored.path.write_bytes(data)
    assert load_identity(pickled) != load_identity(tiny())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([FILE, "model.safetensors"], ["model.safetensors"]),
        ([FILE, f"{FILE}.index.json", "training_args.bin", "optimizer.pt"], [FILE]),
        ([FILE, "onnx/model.safetensors"], [FILE]),
        (["gptq_model-4bit.bin", "adapter_model.bin"], ["gptq_model-4bit.bin"]),
        (["weights.pt", "optimizer.pt", "scheduler.pt"], ["weights.pt"]),
        (["model-2-of-2.bin"], ["model-1-of-2.bin", "model-2-of-2.bin"]),
    ],
)
def test_which_files_hold_the_weights(tmp_path, files, expected):
    assert shard_names(tmp_path, files) == expected


class CreatesFile:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@BOTH_FORMATS
def test_a_pickle_that_needs_code_is_refused_and_not_run(tmp_path, is_zip):
    save({"a": torch.ones(2), "b": CreatesFile(tmp_path / "ran")}, tmp_path / FILE, is_zip)
    with pytest.raises(CheckpointError, match=r"needs the Python code .*as safetensors"):
        read_headers(tmp_path)
    assert not (tmp_path / "ran").exists()


@BOTH_FORMATS
def test_a_damaged_file_is_refused_by_name(tmp_path, is_zip):
    path = tmp_path / FILE
    save({"a": torch.ones(100)}, path, is_zip)
    data = path.read_bytes()
    for length in range(0, len(data), 23):
        path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=f"{FILE} is cut short"):
            read_headers(tmp_path)
    save({"model": {"a": torch.ones(2)}}, path, is_zip)
    with pytest.raises(CheckpointError, match="no tensors at its top level"):
        read_headers(tmp_path)

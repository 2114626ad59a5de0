"""Loading an update in place of a rank's weights, for each kind of model, in this process."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stoker.config import Config, DeviceConfig, ModelConfig
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import StagedFile, UpdatedWeights
from stoker.worker.config_changes import require_same_model
from stoker.worker.setup import set_up_worker
from stoker.worker.updated_weights import WeightUpdate
from tests.support import oracle
from tests.support.quantizers import write_twins
from tests.support.tiny import describe, read_weights, write_checkpoint, write_weights
from tests.support.training import retrain

EMBEDDINGS, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
FAMILIES = ["qwen3_moe"]
FAMILIES += [
    pytest.param(each, marks=pytest.mark.full)
    for each in ("deepseek_v3", "gemma3", "gpt2", "mixtral")
]


class Rank:
    """A rank that has loaded a checkpoint. Its `identity` is a digest of every value read."""

    def __init__(self, directory, staging, **options):
        model = ModelConfig(name=str(directory), max_model_len=64, **options)
        config = Config(model=model, device=DeviceConfig(device_type="cpu", num_threads=1))
        self._directory, self._staging = directory, staging
        self._setup = set_up_worker(config, [directory])
        sources = self._setup.open_weights([directory])
        self._load(sources)
        self._checksums = self._setup.tensor_checksums(sources)

    def update(self, *updates, uses_checkpoint=False):
        """Load these updates, oldest first, and return the indexes of those that are used."""
        paths = [str(self._staging / f"{index}.safetensors") for index in range(len(updates))]
        for path, tensors in zip(paths, updates, strict=True):
            save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path)
        weights = UpdatedWeights(uses_checkpoint, [[StagedFile(path)] for path in paths])
        self._setup.unload_weights()
        update = WeightUpdate(self._setup, weights, [str(self._directory)])
        self._load(update.sources)
        update.verify_checkpoint(self._checksums, lambda: None)
        return [paths.index(path) for path in update.used_paths]

    def _load(self, sources):
        self._setup.read_tensors(sources, lambda: None)
        self.identity = self._setup.load_matrices(sources, lambda: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trainers_names_layouts_and_saved_config_are_taken(tiny, tmp_path, family):
    tuned = retrain(shutil.copytree(tiny(family), tmp_path / "tuned"))
    stored = read_weights(tuned)
    write_weights(tuned, {name: each.float() for name, each in stored.items()})
    model = oracle.load_model(tuned)
    rank = Rank(tiny(family), tmp_path)
    rank.update(model.state_dict(), uses_checkpoint=True)
    assert rank.identity == Rank(tuned, tmp_path).identity

    model.config.save_pretrained(tmp_path)
    configs = [json.loads((each / "config.json").read_text()) for each in (tuned, tmp_path)]
    require_same_model(*configs)


def test_a_quantized_checkpoint_is_updated_in_its_own_format(tiny, tmp_path):
    other = write_checkpoint(tmp_path / "other", "llama", seed=1)
    first, _ = write_twins(tiny(), tmp_path / "first", "awq")
    second, _ = write_twins(other, tmp_path / "second", "awq")
    rank = Rank(first, tmp_path)
    rank.update(read_weights(second))
    assert rank.identity == Rank(second, tmp_path).identity


def test_an_update_that_later_ones_have_replaced_is_not_kept(tiny, tmp_path):
    tensors, rank = read_weights(tiny()), Rank(tiny(), tmp_path)
    before, norm = rank.identity, {NORM: tensors[NORM]}
    assert rank.update(tensors, {NORM: 2 * tensors[NORM]}, norm, uses_checkpoint=True) == [0, 2]
    assert rank.identity == before


def test_a_tied_head_follows_the_embeddings_and_may_not_differ(tmp_path):
    model = write_checkpoint(tmp_path / "model", "llama", tie_word_embeddings=True)
    tensors = read_weights(model)
    write_weights(model, tensors | {HEAD: tensors[EMBEDDINGS].clone()})
    rank, changed = Rank(model, tmp_path), {EMBEDDINGS: 2 * tensors[EMBEDDINGS]}
    rank.update(tensors | changed)
    expected = rank.identity
    rank.update(changed, uses_checkpoint=True)
    assert rank.identity == expected
    with pytest.raises(CheckpointError, match="the model ties the two"):
        rank.update(tensors | {HEAD: 2 * tensors[EMBEDDINGS]})


def test_a_value_that_overflows_the_servers_dtype_is_refused(tiny, tmp_path):
    tensors = read_weights(tiny())
    tensors[EMBEDDINGS] = torch.full(tensors[EMBEDDINGS].shape, 1e6)
    with pytest.raises(CheckpointError, match=f"{EMBEDDINGS} .* not finite in float16"):
        Rank(tiny(), tmp_path, dtype="float16").update(tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mistral"}, "model_type is 'mistral' and not 'llama'"),
        ({"rope_scaling": None}, "rope_parameters"),
        ({"attention_bias": True}, "attention_bias is True and not False"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config is"),
    ],
)
def test_another_config_is_refused_by_its_key(change, message):
    served = describe("llama")
    require_same_model(served, served | {"use_cache": False, "dtype": "float16", "note": "mine"})
    with pytest.raises(CheckpointError, match=message):
        require_same_model(served, served | change)

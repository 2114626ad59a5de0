"""A trainer's parameters, laid over a checkpoint whose layout may be another."""

import pytest
from safetensors.torch import save_file

from stoker.config import Config, ModelConfig
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import StagedFile, UpdatedWeights
from stoker.models import FAMILIES
from stoker.weights.staged import open_updated_weights
from stoker.worker.setup import set_up_worker
from tests.support import oracle, quantizers, traced

CASES = [(family, "auto") for family in FAMILIES] + [("qwen3_moe", "transformers")]
CASES += [(family, "transformers") for family in traced.FAMILIES]


def open_update(directory, tensors, path, model_impl="auto"):
    save_file({name: each.detach().contiguous().clone() for name, each in tensors.items()}, path)
    model = ModelConfig(name=str(directory), model_impl=model_impl, max_model_len=128)
    (served,) = set_up_worker(Config(model=model), [directory]).declared_models
    weights = UpdatedWeights(True, [[StagedFile(str(path), "")]])
    return served.spec, open_updated_weights(weights, directory, served.spec, served.quant_config)


@pytest.mark.parametrize(
    ("family", "model_impl"),
    [
        pytest.param(*case, marks=() if case[0] == "qwen3_moe" else pytest.mark.full)
        for case in CASES
    ],
)
def test_only_what_an_update_leaves_out_comes_from_the_checkpoint(
    tiny, tmp_path, family, model_impl
):
    is_traced = family in traced.FAMILIES
    directory = traced.write_checkpoint(tmp_path, family) if is_traced else tiny(family)
    tensors = dict(oracle.load_model(directory).state_dict())
    first_layer = [name for name in tensors if ".0." in name and "vis" not in name]
    left_out = next(name for name in first_layer if tensors[name].ndim == 1)
    del tensors[left_out]
    staged = tmp_path / "update.part"
    spec, source = open_update(directory, tensors, staged, model_impl)
    (kept,) = [name for name in spec.stored_shapes if source.files_of(name) != {staged}]
    assert kept.split(".0.")[-1] == left_out.split(".0.")[-1]


@pytest.mark.parametrize("name", quantizers.FORMATS)
def test_floats_are_never_read_with_the_scales_of_the_weight_before(tiny, tmp_path, name):
    quantized, floats = quantizers.write_twins(tiny(), tmp_path, name)
    query = "model.layers.0.self_attn.q_proj.weight"
    tensors = {query: oracle.load_model(floats).state_dict()[query]}
    with pytest.raises(CheckpointError, match="q_proj"):
        open_update(quantized, tensors, tmp_path / "update.part")

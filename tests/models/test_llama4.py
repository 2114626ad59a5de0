"""Llama 4's experts on the Transformers backend. test_long_sequences.py has its attention."""

import json
import shutil

import pytest
import torch

from stoker.config import Config, ModelConfig
from stoker.worker.setup import set_up_worker
from tests.support import in_process, oracle, published, quantizers
from tests.support.tiny import read_weights, write_weights

IDS = oracle.random_ids(60, seed=2)


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    return published.write_checkpoint(tmp_path_factory.mktemp("llama4"), "llama4")


def prompt_logprobs(directory):
    core = in_process.load_engine_core(directory, dtype="float32")
    request = in_process.make_request(0, IDS, max_tokens=0, prompt_logprobs=0)
    (outputs,) = in_process.run_requests(core, request)
    return torch.tensor([each.logprob for output in outputs for each in output.prompt_logprobs])


def test_experts_may_be_stored_one_by_one_and_quantized(stacked, tmp_path):
    tensors = {}
    for name, tensor in read_weights(stacked).items():
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = leaf.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{expert}.{part}_proj.weight"] = rows.contiguous()
    apart = shutil.copytree(stacked, tmp_path / "apart")
    write_weights(apart, tensors)
    assert torch.equal(prompt_logprobs(apart), prompt_logprobs(stacked))

    only = r".*\.experts\..*"
    quantized, floats = quantizers.write_twins(apart, tmp_path, "float-channel", only=only)
    assert (prompt_logprobs(quantized) - prompt_logprobs(floats)).abs().max() < 1e-3


@pytest.mark.parametrize(
    "name", ["stacked-modelopt", pytest.param("stacked-fp8", marks=pytest.mark.full)]
)
def test_experts_may_be_quantized_as_a_stack(stacked, tmp_path, name):
    quantized, floats = quantizers.write_twins(stacked, tmp_path, name, only=quantizers.STACKS)
    assert (prompt_logprobs(quantized) - prompt_logprobs(floats)).abs().max() < 1e-3


def test_a_token_passes_through_its_own_expert_alone(stacked):
    text_config = json.loads((stacked / "config.json").read_text())["text_config"]
    setup = set_up_worker(Config(model=ModelConfig(name=str(stacked))), [stacked])
    shares = {
        share
        for weight, share in setup.model.weight_usage.items()
        if ".experts." in next(iter(weight.parts))
    }
    assert shares == {1 / text_config["num_local_experts"]}

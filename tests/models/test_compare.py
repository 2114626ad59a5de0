"""Running a model in process, and finding where it first differs from transformers."""

import json

import pytest
import torch

from stoker import models
from stoker.config import DeviceConfig
from stoker.models import standalone
from stoker.models.compare import find_first_difference, relative_errors
from stoker.models.recording import transformers_logits
from stoker.ops import open_device
from stoker.weights.headers import read_headers
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec
from tests.support import oracle, tiny

TOKENS = oracle.random_ids(45, seed=0)
TOLERANCE = 1e-3


def load_both(directory, family, **changes):
    """Stoker's model, with `changes` to its config, and transformers' without them."""
    tiny.write_checkpoint(directory, family)
    config = json.loads((directory / "config.json").read_text()) | changes
    spec = ModelSpec(open_device(DeviceConfig(device_type="cpu", num_threads=1)), "float32")
    model = models.build(config, spec)
    standalone.load_weights(spec, CheckpointSource(read_headers(directory), spec))
    return model, spec, oracle.load_model(directory)


@pytest.mark.parametrize(
    "family",
    ["qwen3_next", *(pytest.param(f, marks=pytest.mark.full) for f in ("gemma3", "deepseek_v3"))],
)
def test_a_right_model_has_no_difference(family, tmp_path):
    model, spec, hf_model = load_both(tmp_path, family)

    (alone,) = standalone.compute_logits(model, spec, [TOKENS], [33, 5])
    _, together = standalone.compute_logits(model, spec, [TOKENS[:3:-1], TOKENS], [7, 1, 20])

    assert relative_errors(alone, transformers_logits(hf_model, TOKENS)).max() < TOLERANCE
    assert torch.equal(together, alone)
    assert find_first_difference(model, spec, hf_model, TOKENS, TOLERANCE, [33, 5]) is None


@pytest.mark.parametrize(
    ("family", "parameter", "module", "operation"),
    [
        ("llama", "embed_tokens.weight", "embed_tokens", "embedding"),
        ("llama", "layers.1.self_attn.k_proj.weight", "layers.1.self_attn.k_proj", "linear"),
        ("llama", "layers.1.input_layernorm.weight", "layers.1.input_layernorm", "norm"),
        ("qwen3", "layers.1.self_attn.k_norm.weight", "layers.1.self_attn", "qk_norm"),
        ("qwen3_moe", "layers.0.mlp.experts.down_proj", "layers.0.mlp.experts", "experts"),
        ("qwen3_moe", "layers.0.mlp.gate.weight", "layers.0.mlp.gate", "linear"),
        ("qwen3_moe", "norm.weight", "norm", "norm"),
        ("qwen3_next", "layers.0.mlp.experts.down_proj", "layers.0.mlp.experts", "experts"),
        ("qwen3_next", "layers.1.linear_attn.A_log", "layers.1.linear_attn", "recurrence"),
        (
            "gemma3",
            "language_model.layers.1.mlp.up_proj.weight",
            "language_model.layers.1.mlp.up_proj",
            "linear",
        ),
    ],
)
def test_a_changed_weight_is_named(family, parameter, module, operation, tmp_path):
    model, spec, hf_model = load_both(tmp_path, family)
    weight = hf_model.model.get_parameter(parameter)
    weight.data = weight.data.roll(1, -1)

    found = find_first_difference(model, spec, hf_model, TOKENS, TOLERANCE)

    assert (found.module, found.operation) == (f"model.{module}", operation)


def test_a_wrong_rope_base_is_named(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 77.0}
    changes = {"rope_parameters": rope, "rope_theta": 77.0, "rope_scaling": None}
    model, spec, hf_model = load_both(tmp_path, "qwen3", **changes)

    found = find_first_difference(model, spec, hf_model, TOKENS, TOLERANCE)

    assert str(found).startswith("layer 0 (model.layers.0.self_attn), in RoPE")


def test_a_wrong_window_is_named_with_its_position(tmp_path):
    model, spec, hf_model = load_both(tmp_path, "gemma3_text", sliding_window=20)

    found = find_first_difference(model, spec, hf_model, TOKENS, TOLERANCE)

    assert (found.layer, found.operation, found.position) == (0, "attention", 20)


def test_a_nan_never_agrees_and_a_masked_logit_does():
    expected = torch.tensor([[1.0, -torch.inf], [1.0, 2.0], [1.0, torch.nan], [1.0, -torch.inf]])
    actual = torch.tensor([[1.0, -torch.inf], [1.0, torch.nan], [1.0, torch.nan], [1.0, 2.0]])

    assert relative_errors(actual, expected).tolist() == [0, torch.inf, torch.inf, torch.inf]

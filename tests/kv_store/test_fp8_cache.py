"""An FP8 cache under models whose keys and values lie far outside the range of e4m3."""

import json
import shutil

import pytest
import torch

from tests.kv_store.test_hits import IDS, generate, generate_with_store
from tests.models.test_families import prompt_logprobs
from tests.support.in_process import load_engine_core
from tests.support.tiny import read_weights, write_json, write_weights

KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
QUANTIZATION_CONFIGS = [
    {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"},
    {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": KV_SCHEME},
]


@pytest.fixture(autouse=True)
def wait_for_loads(monkeypatch):
    """Let a request wait for its load, however slow the machine is."""
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)


def rescaled(model_dir, destination, factor):
    """Copy a model, scaling its keys up and its values or latents down, with the same output."""
    shutil.copytree(model_dir, destination)
    config = json.loads((model_dir / "config.json").read_text())
    weights = read_weights(model_dir)
    rope = config.get("qk_rope_head_dim")
    for name, weight in weights.items():
        match name.split(".")[-2]:
            case "k_proj" | "o_proj" if not rope:
                weight *= factor
            case "q_proj" | "v_proj" | "kv_a_layernorm":
                weight /= factor
            case "kv_b_proj":
                weight *= factor
            case "kv_a_proj_with_mqa":
                weight[-rope:] *= factor
            case "q_b_proj":
                weight.unflatten(0, (config["num_attention_heads"], -1))[:, -rope:] /= factor
    write_weights(destination, weights)
    return destination


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_magnitude_of_keys_and_values_changes_no_bit(tiny, tmp_path, family):
    def logprobs(model_dir, cache_dtype="fp8"):
        return prompt_logprobs(model_dir, IDS, cache_dtype=cache_dtype)

    usual = logprobs(tiny(family))
    for factor in (2**14, 2**-14):
        model_dir = rescaled(tiny(family), tmp_path / str(factor), factor)
        assert torch.equal(logprobs(model_dir), usual)
        assert (
            usual - logprobs(model_dir, "bfloat16")
        ).abs().median() < 0.25  # Unscaled, 1.6 to 2.


@pytest.mark.parametrize("settings", QUANTIZATION_CONFIGS, ids=lambda each: each["quant_method"])
def test_a_checkpoints_own_scales_are_not_needed(tiny, tmp_path, settings):
    model_dir = rescaled(tiny(), tmp_path / "model", 2**14)
    config = json.loads((model_dir / "config.json").read_text())
    weights = read_weights(model_dir)
    for layer in range(config["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(150.0)
        weights[f"model.layers.{layer}.self_attn.v_scale"] = torch.tensor(1e-6)
    write_weights(model_dir, weights)
    write_json(model_dir / "config.json", config | {"quantization_config": settings})
    found, usual = (prompt_logprobs(each, IDS, cache_dtype="fp8") for each in (model_dir, tiny()))
    assert torch.equal(found, usual)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_stored_block_keeps_its_scales(tiny, tmp_path, family):
    model_dir = rescaled(tiny(family), tmp_path / "model", 2**14)
    computed, _ = generate(load_engine_core(model_dir, cache_dtype="fp8", chunk=7))

    assert generate_with_store(tmp_path / "store", model_dir, cache_dtype="fp8") == (computed, 0)
    assert generate_with_store(tmp_path / "store", model_dir, cache_dtype="fp8") == (computed, 144)


def test_the_formats_version_makes_only_fp8_blocks_miss(tiny, tmp_path, monkeypatch):
    def loaded():
        return [
            generate_with_store(tmp_path, tiny(), cache_dtype=each)[1] for each in ("fp8", None)
        ]

    loaded()
    monkeypatch.setattr("stoker.worker.identity.FP8_CACHE_VERSION", 0)
    assert loaded() == [0, 144]

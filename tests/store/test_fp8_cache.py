"""An FP8 cache under models whose keys and values lie far outside the range of e4m3."""

import json
import shutil

import pytest
import torch

from tests.models.test_families import prompt_logprobs
from tests.store.test_hits import IDS, ask, ask_anew
from tests.support.inline import load_replica
from tests.support.tiny import read_weights, write_json, write_weights

KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
QUANTIZATION_CONFIGS = [
    {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"},
    {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": KV_SCHEME},
]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr("stoker.scheduler.loads.MOMENT_SECONDS", 30)


def rescaled(folder, destination, factor):
    """The same function, with keys `factor` times as large, and values or latents as small."""
    shutil.copytree(folder, destination)
    config, weights = json.loads((folder / "config.json").read_text()), read_weights(folder)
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
    def logprobs(folder, cache_dtype="fp8"):
        return prompt_logprobs(folder, IDS, cache_dtype=cache_dtype)

    usual = logprobs(tiny(family))
    for factor in (2**14, 2**-14):
        folder = rescaled(tiny(family), tmp_path / str(factor), factor)
        assert torch.equal(logprobs(folder), usual)
        assert (usual - logprobs(folder, "bfloat16")).abs().median() < 0.25  # Unscaled, 1.6 to 2.


@pytest.mark.parametrize("settings", QUANTIZATION_CONFIGS, ids=lambda each: each["quant_method"])
def test_a_checkpoints_own_scales_are_not_needed(tiny, tmp_path, settings):
    folder = rescaled(tiny(), tmp_path / "model", 2**14)
    config, weights = json.loads((folder / "config.json").read_text()), read_weights(folder)
    for layer in range(config["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(150.0)
        weights[f"model.layers.{layer}.self_attn.v_scale"] = torch.tensor(1e-6)
    write_weights(folder, weights)
    write_json(folder / "config.json", config | {"quantization_config": settings})
    found, usual = (prompt_logprobs(each, IDS, cache_dtype="fp8") for each in (folder, tiny()))
    assert torch.equal(found, usual)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_stored_block_keeps_its_scales(tiny, tmp_path, family):
    folder = rescaled(tiny(family), tmp_path / "model", 2**14)
    computed, _ = ask(load_replica(folder, cache_dtype="fp8", chunk=7))

    assert ask_anew(tmp_path / "store", folder, cache_dtype="fp8") == (computed, 0)
    assert ask_anew(tmp_path / "store", folder, cache_dtype="fp8") == (computed, 144)


def test_the_formats_version_makes_only_fp8_blocks_miss(tiny, tmp_path, monkeypatch):
    def loaded():
        return [ask_anew(tmp_path, tiny(), cache_dtype=each)[1] for each in ("fp8", None)]

    loaded()
    monkeypatch.setattr("stoker.replica.identity.FP8_CACHE_VERSION", 0)
    assert loaded() == [0, 144]

"""The Transformers backend in process: agreement with transformers, limits and refusals.

test_served.py and scaling/test_layouts.py have it behind real servers.
"""

import socket

import pytest
import torch
from transformers import AutoConfig

from stoker import models
from stoker.config import DeviceConfig
from stoker.errors import CheckpointError, UsageError
from stoker.models.transformers.hf_model import load_config
from stoker.models.transformers.small_config import shrink_config
from stoker.ops import open_device
from stoker.ops.interface import KVSpec, MLASpec
from stoker.weights.spec import ModelSpec
from tests.support import in_process, oracle, traced
from tests.support import tiny as native

IDS = oracle.random_ids(90, seed=1)
QUICK_FAMILIES = ("gpt2", "gpt_oss", "deepseek_v2", "nemotron_h", "mamba")


def build(hf_config, overrides=None, model_impl="transformers"):
    spec = ModelSpec(open_device(DeviceConfig(device_type="cpu")), "float32")
    return models.build(hf_config | (overrides or {}), spec, overrides, model_impl), spec


def prompt_logprobs(directory, **options):
    core = in_process.load_engine_core(directory, max_len=256, **options)
    request = in_process.make_request(0, IDS, max_tokens=0, prompt_logprobs=0)
    (outputs,) = in_process.run_requests(core, request)
    return torch.tensor([each.logprob for output in outputs for each in output.prompt_logprobs])


def transformers_logprobs(directory):
    return oracle.logprobs(oracle.load_model(directory), IDS)[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.full)
        for name in traced.FAMILIES
    ],
)
def test_a_family_matches_transformers_and_chunks_change_no_bit(tiny, family):
    whole = prompt_logprobs(tiny(family), dtype="float32")
    assert (whole - transformers_logprobs(tiny(family))).abs().max() < 1e-3
    assert torch.equal(prompt_logprobs(tiny(family), dtype="float32", chunk=13, threads=1), whole)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16", "cache_dtype": "fp8"}, {"quantization": "w4a8"}]
)
def test_lower_precisions_lose_no_more_than_on_the_native_path(tiny, options):
    directory = tiny("qwen3_moe")
    exact = transformers_logprobs(directory)
    native_error, traced_error = (
        (prompt_logprobs(directory, model_impl=impl, **options) - exact).abs().median()
        for impl in ("vllm", "transformers")
    )
    assert native_error / 1.5 < traced_error < native_error * 1.5


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_traced_model_declares_the_matrices_and_caches_of_the_native_one(family):
    def declared(model_impl):
        _, spec = build(native.describe(family), model_impl=model_impl)
        return sorted(map(spec.matrix_format, spec.matrices)), [each.spec for each in spec.caches]

    assert declared("transformers") == declared("vllm")


def test_layers_that_share_keys_share_a_cache():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=12, num_kv_shared_layers=6)
    _, spec = build(shrink_config(config.to_dict(), keep_layers=True))
    assert len(spec.caches) == 6
    assert all(isinstance(cache.spec, KVSpec) for cache in spec.caches)


def test_mla_caches_only_its_latent():
    _, spec = build(traced.describe("deepseek_v2"))
    assert {type(cache.spec) for cache in spec.caches} == {MLASpec}


def test_the_two_paths_have_different_versions_for_the_fingerprint():
    config = native.describe("llama")
    versions = [build(config, None, impl)[0].implementation for impl in ("auto", "transformers")]
    assert versions[0].description == "native llama"
    assert versions[1].description.startswith("Transformers backend (LlamaForCausalLM")
    assert versions[0].versions != versions[1].versions


@pytest.mark.parametrize(
    ("family", "changes", "length", "reason"),
    [
        ("gpt2", {}, 1024, "no position embeddings"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 1024, "dynamic"),
    ],
)
def test_the_context_ends_where_the_trace_stops_being_the_model(family, changes, length, reason):
    model, _ = build(traced.describe(family, **changes))
    assert model.max_model_len == model.context_limit.num_tokens == length
    assert reason in model.context_limit.reason


@pytest.mark.parametrize(
    ("hf_config", "message"),
    [
        ({"model_type": "next_week"}, "(?s)'next_week'.*pip install --upgrade transformers"),
        (
            {"model_type": "own", "auto_map": {"AutoConfig": "a.B"}},
            "runs no code from a checkpoint",
        ),
        (
            {"model_type": "bart", "architectures": ["BartForConditionalGeneration"]},
            "is an encoder-decoder",
        ),
        ({"model_type": "t5"}, "generates no text"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "does not generate text"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "attends under a mask that is neither"),
        (
            {"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "a.OwnForCausalLM"}},
            "OwnForCausalLM, whose code its auto_map names",
        ),
        ({"model_type": "phi3", "num_hidden_layers": 10**9}, "num_hidden_layers is above"),
        ({"model_type": "phi3", "num_labels": 10**6}, "num_labels is above"),
        ({"model_type": "jamba", "num_experts": 10**6}, "num_experts is above"),
        ({"model_type": "gpt2", "n_layer": 1, "n_inner": 2**24 + 2}, "a result of more than"),
        ({"model_type": "gptj", "n_layer": 1, "n_positions": 10**11}, "embed_positions, exceed"),
        ({"model_type": "phi3", "hidden_size": "wide"}, "config.json is not usable.*hidden_size"),
        (
            {"model_type": "bloom"},
            r"transformer.h.0.self_attention \(BloomAttention\) mixes tokens",
        ),
    ],
)
def test_a_refusal_names_its_cause(hf_config, message):
    with pytest.raises(CheckpointError, match=message):
        build(hf_config, model_impl="auto")


def test_a_nested_config_cannot_name_code_or_kernels():
    code = {"auto_map": {"AutoModel": "a.B"}, "experts_implementation": "sonicmoe"}
    text_config = {"model_type": "mixtral", **code}
    loaded = load_config({"model_type": "llava", "text_config": text_config, **code})
    for config in (loaded, loaded.text_config):
        assert not hasattr(config, "auto_map")
        assert config._experts_implementation is None


def test_a_nested_config_cannot_reach_the_hub(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("A request"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    tower = {"model_type": "rf_detr", "backbone": "some/repository"}
    with pytest.raises(CheckpointError, match=r"(?i)offline"):
        load_config({"model_type": "llava", "vision_config": tower})


def test_model_impl_vllm_refuses_a_family_with_no_file():
    with pytest.raises(CheckpointError, match="no family of its own for the model type 'gpt2'"):
        build({"model_type": "gpt2"}, model_impl="vllm")


def test_an_override_takes_effect_or_is_refused():
    config = traced.describe("gemma2")
    _, spec = build(config, {"sliding_window": 9})
    assert {cache.spec.sliding_window for cache in spec.caches} == {9, None}
    with pytest.raises(UsageError, match=r"(?s)nothing reads slidng_window.*sliding_window"):
        build(config, {"slidng_window": 9})

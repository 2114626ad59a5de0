"""Properties of a checkpoint beyond its sizes: tied heads, dtypes, aliases and extra tensors."""

import json
import logging
import shutil
from contextlib import closing

import pytest
import torch
import transformers

from stoker.checkpoint.dtype import dtype_needs_weights
from stoker.config import Config, DeviceConfig, ModelConfig
from stoker.errors import CheckpointError, UsageError
from stoker.models import FAMILIES
from stoker.worker.setup import set_up_worker
from tests.models.test_families import hf_prompt_logprobs, prompt_logprobs
from tests.support import oracle
from tests.support.hub import NAME, Hub
from tests.support.quantizers import write_twins
from tests.support.server import Server, wait_until
from tests.support.tiny import describe, read_weights, write_checkpoint, write_json, write_weights

IDS = oracle.random_ids(40, 1)
EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def set_up(directory, device_memory=None, **model):
    device = DeviceConfig(memory_bytes=device_memory)
    return set_up_worker(
        Config(model=ModelConfig(name=str(directory), **model), device=device), [directory]
    )


def edit_config(directory, **changes):
    write_json(
        directory / "config.json", json.loads((directory / "config.json").read_text()) | changes
    )


def assert_matches_transformers(directory):
    error = prompt_logprobs(directory, IDS, dtype="float32") - hf_prompt_logprobs(directory, IDS)
    assert error.abs().max() < 1e-4


@pytest.fixture
def llama(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "gemma3", "idefics3", "qwen3_5"])
def test_a_trained_head_is_used_though_the_config_says_tied(tmp_path, family):
    directory = write_checkpoint(tmp_path, family, tie_word_embeddings=False)
    untied = set_up(directory).plan
    write_json(directory / "config.json", describe(family, tie_word_embeddings=True))
    assert_matches_transformers(directory)
    assert set_up(directory).plan.weight_bytes == untied.weight_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_head_that_equals_the_embeddings_is_held_once(llama, monkeypatch, dtype):
    monkeypatch.setattr("stoker.weights.sources.CHUNK_BYTES", 50_000)
    edit_config(llama, tie_word_embeddings=True)
    weights = read_weights(llama)
    weights[HEAD] = weights[EMBEDDINGS].to(dtype, copy=True)
    write_weights(llama, weights)
    model = set_up(llama).model
    assert model.lm_head is model.embed_tokens

    weights[HEAD][-1, -1] += 1
    write_weights(llama, weights)
    model = set_up(llama).model
    assert model.lm_head is not model.embed_tokens


def test_a_tied_matrix_may_be_saved_as_the_head(llama):
    edit_config(llama, tie_word_embeddings=True)
    write_weights(llama, {name: t for name, t in read_weights(llama).items() if name != EMBEDDINGS})
    assert_matches_transformers(llama)


def test_a_trained_head_that_is_downloaded_after_the_plan_is_used(llama, tmp_path):
    edit_config(llama, tie_word_embeddings=True)
    (tmp_path / "small").mkdir()
    shutil.copy(llama / "config.json", tmp_path / "small")
    setup = set_up(tmp_path / "small")
    setup.load_weights(setup.open_weights([llama]), lambda: None)
    assert list(setup.model.lm_head.weight.parts) == [HEAD]
    assert setup.model.lm_head.weight.value is not None


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("source", ["", "_text"])
def test_qwen3_5_saved_as_a_text_model(tiny, tmp_path, family, source):
    transformers.AutoModelForCausalLM.from_pretrained(tiny(family + source)).save_pretrained(
        tmp_path
    )
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == f"{family}_text"
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "auto_map"),
    [
        ("LoopedLlamaForCausalLM", {"AutoModelForCausalLM": "modeling.LoopedLlamaForCausalLM"}),
        ("LoopedLlamaForCausalLM", {"AutoConfig": "configuration.LoopedConfig"}),
        ("LlamaForCausalLM", {"AutoModelForCausalLM": "a/b--modeling.LoopedLlamaForCausalLM"}),
    ],
)
def test_a_custom_architecture_is_refused(llama, architecture, auto_map):
    edit_config(llama, architectures=[architecture], auto_map=auto_map)
    with pytest.raises(CheckpointError, match=r"LoopedLlamaForCausalLM.*auto_map"):
        set_up(llama)
    assert set_up(llama, hf_overrides={"auto_map": None}).plan.num_parameters


@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_of_the_standard_code_is_not_custom(tmp_path, family):
    config = describe(family)
    auto_map = {"AutoModelForCausalLM": f"modeling.{config['architectures'][0]}"}
    write_json(tmp_path / "config.json", config | {"auto_map": auto_map})
    assert set_up(tmp_path, max_model_len=64).plan.num_parameters


ACCELERATOR = 80 << 30


@pytest.mark.parametrize(
    ("family", "named", "asked", "device_memory", "dtype", "notice"),
    [
        ("llama", "float32", None, None, "float32", None),
        ("llama", "float32", None, ACCELERATOR, "bfloat16", "--dtype float32"),
        ("llama", "float32", "float32", ACCELERATOR, "float32", None),
        ("llama", "float16", None, ACCELERATOR, "float16", None),
        ("llama", "bfloat16", "float16", None, "float16", None),
        ("glm4", "bfloat16", "float16", None, "bfloat16", "not float16"),
        ("gemma3", "float16", None, None, "bfloat16", "not float16"),
        ("gemma3_text", "float32", "float16", ACCELERATOR, "bfloat16", "not float16"),
        ("gemma3_text", "float16", "float32", None, "float32", None),
    ],
)
def test_the_dtype_follows_the_flag_the_config_and_the_device(
    tmp_path, caplog, family, named, asked, device_memory, dtype, notice
):
    write_json(tmp_path / "config.json", describe(family, torch_dtype=named))
    with caplog.at_level(logging.INFO, "stoker"):
        plan = set_up(tmp_path, device_memory, dtype=asked).plan
    assert (plan.dtype, plan.cache_dtype) == (dtype, dtype)
    if notice:
        assert notice in caplog.text
    else:
        assert "runs in" not in caplog.text
    assert not dtype_needs_weights(ModelConfig(name="m", dtype=asked), tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_missing_dtype_is_the_most_common_one_in_the_tensors(llama, dtype):
    edit_config(llama, torch_dtype=None)
    weights = {
        name: tensor.to(getattr(torch, dtype)) if tensor.dim() > 1 else tensor.float()
        for name, tensor in read_weights(llama).items()
    }
    write_weights(llama, weights)
    assert set_up(llama).plan.dtype == dtype
    assert dtype_needs_weights(ModelConfig(name="m"), llama)


def test_scales_and_rotations_for_quantized_attention(tiny, tmp_path):
    attention = "model.layers.1.self_attn."
    rotation = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q

    def written(name, key_rotation):
        def add(tensors):
            for part in ("fa_q", "fa_k", "fa_v"):
                tensors[f"{attention}{part}.scale"] = torch.full((8, 1), 0.1)
                tensors[f"{attention}{part}.offset"] = torch.zeros(8, 1, dtype=torch.int8)
            tensors[f"{attention}indexer.q_rot"] = rotation.bfloat16().contiguous()
            tensors[f"{attention}indexer.k_rot"] = key_rotation.bfloat16().contiguous()

        return write_twins(tiny("glm_moe_dsa"), tmp_path / name, "ascend-W8A8", add)[0]

    plain, _ = write_twins(tiny("glm_moe_dsa"), tmp_path / "plain", "ascend-W8A8")
    found = prompt_logprobs(written("cancelling", rotation), IDS)
    assert torch.equal(found, prompt_logprobs(plain, IDS))
    with pytest.raises(CheckpointError, match=r"q_rot and .*k_rot do not cancel"):
        set_up(written("other", rotation.T))


def test_scales_for_the_kv_cache_beside_float_weights(tiny, llama):
    scales = {f"model.layers.0.self_attn.{part}_scale": torch.tensor(0.1) for part in "kv"}
    write_weights(llama, read_weights(llama) | scales)
    assert torch.equal(prompt_logprobs(llama, IDS), prompt_logprobs(tiny(), IDS))


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{"torch_dtype": None}, {"tie_word_embeddings": True}],
)
def test_a_first_download_serves_what_the_directory_does(llama, tmp_path, changes):
    """The dtype and the tie depend on the tensors here, which a first start does not have yet."""
    expected = prompt_logprobs(llama, IDS).tolist()
    edit_config(llama, **changes)
    with closing(Hub()) as hub:
        hub.push({path.name: path.read_bytes() for path in llama.iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_test"}
        flags = ("--download-dir", tmp_path / "cache", "--max-model-len", 256)
        with Server(NAME, *flags, env=env) as server:
            for restart in (True, False):
                choice = server.complete(IDS, max_tokens=0, echo=True, logprobs=0)
                assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-6)
                if restart:
                    server.worker.parent().kill()
                    wait_until(lambda: "Serving again" in server.log)


def test_modelopt_may_calibrate_only_the_kv_cache(llama):
    before = set_up(llama).plan
    quantization = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    write_json(llama / "hf_quant_config.json", {"quantization": quantization})
    after = set_up(llama).plan
    assert (after.quantization, after.weight_bytes) == (None, before.weight_bytes)


def test_an_override_shares_the_indexers_that_a_checkpoint_has_in_every_layer(tiny, tmp_path):
    original = tiny("glm_moe_dsa")
    overrides = {"use_index_cache": True, "index_topk_freq": 4}
    shared = set_up(original, hf_overrides=overrides)
    shared.open_weights([original])
    assert shared.plan.weight_bytes < set_up(original).plan.weight_bytes
    edited = shutil.copytree(original, tmp_path / "edited")
    edit_config(edited, **overrides)
    error = prompt_logprobs(edited, IDS, dtype="float32") - hf_prompt_logprobs(edited, IDS)
    assert error.abs().max() < 1e-3


def test_gemma3_with_stray_keys_beside_its_two_ropes(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    }
    directory = write_checkpoint(tmp_path, "gemma3_text", rope_scaling=None, rope_parameters=ropes)
    edit_config(directory, rope_parameters=ropes | {"rope_type": "default", "rope_theta": None})
    assert_matches_transformers(directory)
    edit_config(directory, rope_parameters=ropes["full_attention"])
    with pytest.raises(CheckpointError, match="rope_parameters has rope_type"):
        set_up(directory)


def test_a_dynamic_rope_is_not_served_where_it_would_scale(llama):
    edit_config(llama, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    length = set_up(llama).plan.max_model_len
    with pytest.raises(UsageError, match="lacks the dynamic rope"):
        set_up(llama, max_model_len=length + 1, allow_long_max_model_len=True)

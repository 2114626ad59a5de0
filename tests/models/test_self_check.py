"""The Transformers backend's check of a small copy, and the small configs that it uses."""

import json
import subprocess

import pytest
import torch
from transformers import AutoConfig
from transformers.models.clip import modeling_clip
from transformers.models.llama import modeling_llama
from transformers.models.mamba2 import modeling_mamba2

from stoker.errors import CheckpointError
from stoker.models.transformers import self_check
from stoker.models.transformers.random_model import build_small_model
from stoker.models.transformers.self_check import check_small_copy
from stoker.models.transformers.small_config import NUM_TEXT_TOKENS, shrink_config
from tests.support.server import STOKER, Server, clean_environment, fail_to_start, wait_until
from tests.support.tiny import VOCAB, write_json

# 8 heads of 16 values: cheaper than the default config, and it still has to shrink.
LLAMA = {"model_type": "llama", "hidden_size": 128, "num_attention_heads": 8}


def with_own_mask(attend, module, q, k, v, mask, **kwargs):
    """A window of 70 tokens, which the config does not mention."""
    hidden = torch.ones_like(mask, dtype=torch.bool).tril(-70)
    return attend(module, q, k, v, mask.masked_fill(hidden, -torch.inf), **kwargs)


def with_capped_scores(attend, module, q, k, v, mask, scaling, **kwargs):
    """Gemma 2's cap of 50, which changes small scores very little."""
    scores = q @ k.mT * scaling
    return attend(module, q, k, v, mask + 50 * (scores / 50).tanh() - scores, scaling=scaling)


def with_shifted_values(attend, module, q, k, v, mask, **kwargs):
    """Each value has a little of the previous token's."""
    previous = torch.nn.functional.pad(v, (0, 0, 1, -1))
    return attend(module, q, k, v + 0.01 * previous, mask, **kwargs)


def without_mask(attend, module, q, k, v, mask, **kwargs):
    return attend(module, q, k, v, None, **kwargs)


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        (with_own_mask, "from position 70"),
        (with_capped_scores, ""),
        (with_shifted_values, "from position 1"),
        (without_mask, "from position 0"),
    ],
)
def test_what_the_trace_cannot_see_is_refused_by_layer(fault, ending, monkeypatch):
    attend = modeling_llama.eager_attention_forward

    def faulty(module, *args, **kwargs):
        if module.layer_idx == 1:
            return fault(attend, module, *args, **kwargs)
        return attend(module, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", faulty)

    where = r"first in layer 1 \(model.layers.1.self_attn\), in the attention"
    with pytest.raises(CheckpointError, match=rf"{where}.*{ending}\.$"):
        check_small_copy(LLAMA)


def test_a_known_recurrence_that_does_something_else_is_refused(monkeypatch):
    scan = modeling_mamba2.mamba2_chunk_scan

    def faster_decay(x, dt, a, *args, **kwargs):
        return scan(x, dt, 1.05 * a, *args, **kwargs)

    config = {"model_type": "mamba2"}
    check_small_copy(config)
    monkeypatch.setattr(modeling_mamba2, "mamba2_chunk_scan", faster_decay)

    with pytest.raises(CheckpointError, match=r"layer 0 \(.*mixer\), in the recurrence"):
        check_small_copy(config)


def test_one_token_that_differs_by_chance_refuses_nothing(monkeypatch):
    """As when rounding decides a near tie between two experts the other way."""
    right_logits = self_check.transformers_logits
    errors = iter([0.5])

    def logits(hf_model, token_ids):
        result = right_logits(hf_model, token_ids)
        result[-1] += next(errors, 0)
        return result

    monkeypatch.setattr(self_check, "transformers_logits", logits)

    check_small_copy(LLAMA)

    assert next(errors, None) is None


def test_a_copy_that_transformers_cannot_run_refuses_the_model(monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", None)

    with pytest.raises(CheckpointError, match=r"could not be compared.*does not run"):
        check_small_copy(LLAMA)


def test_the_check_runs_without_the_cpu_kernels(monkeypatch):
    monkeypatch.setattr(self_check, "find_spec", lambda _: None)

    assert self_check.make_small_copy(LLAMA).model.ops.description.startswith("reference")
    check_small_copy(LLAMA)


def test_a_small_config_keeps_each_kind_of_layer_beside_its_neighbours():
    small = shrink_config({"model_type": "gemma3n_text"})

    num_own = small["num_hidden_layers"] - small["num_kv_shared_layers"]
    kinds = {"sliding_attention", "full_attention"}
    assert small["num_hidden_layers"] < 20
    assert set(small["layer_types"][:num_own]) == set(small["layer_types"][num_own:]) == kinds
    assert set(small["activation_sparsity_pattern"]) == {0.95, 0.0}
    assert small["sliding_window"] < self_check.NUM_TOKENS
    assert small["num_attention_heads"] > small["num_key_value_heads"] > 1


def test_a_small_config_keeps_expert_groups_and_scaled_rope():
    rope = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    full = {"model_type": "deepseek_v3", "rope_scaling": rope, "max_position_embeddings": 163840}

    small = shrink_config(full | {"quantization_config": {"quant_method": "fp8"}})

    assert 0 < small["first_k_dense_replace"] < small["num_hidden_layers"] < 8
    assert 1 < small["topk_group"] < small["n_group"] < small["n_routed_experts"] <= 16
    original_length = small["rope_parameters"]["original_max_position_embeddings"]
    assert small["max_position_embeddings"] == 40 * original_length < 40 * self_check.NUM_TOKENS
    assert "quantization_config" not in small


def test_a_placeholder_is_never_among_the_text_tokens():
    small = shrink_config(AutoConfig.for_model("mistral3").to_dict())

    assert NUM_TEXT_TOKENS <= small["image_token_index"] < small["text_config"]["vocab_size"]


def test_sizes_that_depend_on_each_other_in_an_unknown_way_are_kept():
    """Reformer's axial position embeddings have to add up to its hidden size."""
    config = {"model_type": "reformer", "is_decoder": True, "attn_layers": ["local"] * 2}

    small, _ = build_small_model(config, seed=0)

    assert small["hidden_size"] == sum(small["axial_pos_embds_dim"])


def test_a_tower_that_cannot_shrink_is_left_out(monkeypatch):
    """Here the tower insists on its size. The text is checked all the same."""
    initialize = modeling_clip.CLIPVisionEmbeddings.__init__

    def insist(self, config):
        assert config.hidden_size == 1024
        initialize(self, config)

    monkeypatch.setattr(modeling_clip.CLIPVisionEmbeddings, "__init__", insist)
    config = {"model_type": "llava", "text_config": LLAMA}

    tower = self_check.make_small_copy(config).hf_model.model.vision_tower
    assert all(parameter.is_meta for parameter in tower.parameters())
    check_small_copy(config)


def plant_in_weight_holder(directory, code, family="llama"):
    """The environment of a server whose weight holder runs `code` in a family's eager attention."""
    (directory / "sitecustomize.py").write_text(f"""
import os, signal, sys
if "stoker.worker.weight_holder" in sys.orig_argv:
    from transformers.models.{family} import modeling_{family} as modeling
    attend = modeling.eager_attention_forward
    def planted(module, q, *args, **kwargs):
        {code}
        return attend(module, q, *args, **kwargs)
    modeling.eager_attention_forward = planted
""")
    return {"PYTHONPATH": str(directory)}


@pytest.mark.full
def test_a_server_checks_once_and_its_weight_holder_has_no_threads(tiny, tmp_path):
    pids = tmp_path / "pids"
    env = plant_in_weight_holder(tmp_path, f"print(os.getpid(), file=open({str(pids)!r}, 'a'))")
    flags = "--model-impl", "transformers", "--tensor-parallel-size", "2"
    with Server(tiny(), *flags, env=env) as server:
        holders = server.children("weight holder")
        assert [holder.num_threads() for holder in holders] == [1, 1]
        for holder in holders:
            holder.kill()
        wait_until(lambda: not any(holder.is_running() for holder in holders))
        server.complete("hello", max_tokens=2)

    assert len(set(pids.read_text().split())) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("q = 1.1 * q", "first in layer 0 (model.layers.0.self_attn)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "died of signal 9"),
    ],
)
def test_a_server_does_not_start_unless_the_check_passes(code, message, tiny, tmp_path):
    env = plant_in_weight_holder(tmp_path, code)

    status, log = fail_to_start(tiny(), "--model-impl", "transformers", env=env)

    assert status == 1
    assert message in log


@pytest.mark.full
def test_stoker_check_covers_a_draft_model_that_has_no_weights_yet(tiny, tmp_path):
    """The model itself is native, and the draft model's family has no file."""
    env = plant_in_weight_holder(tmp_path, "q = 1.1 * q", family="arcee")
    draft = tmp_path / "draft"
    draft.mkdir()
    config = LLAMA | {"model_type": "arcee", "vocab_size": VOCAB, "num_hidden_layers": 2}
    write_json(draft / "config.json", config | {"dtype": "float32"})
    speculation = json.dumps({"model": str(draft), "num_speculative_tokens": 2})

    result = subprocess.run(
        [*STOKER, "check", tiny(), "--port", "0", "--speculative-config", speculation],
        env=clean_environment() | env,
        capture_output=True,
        text=True,
        check=False,
    )

    assert result.returncode == 1
    assert "'arcee': a small random copy of it differs" in result.stderr

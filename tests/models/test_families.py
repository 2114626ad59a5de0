"""Every family is held to transformers."""

import pytest
import torch

from stoker.models import FAMILIES
from tests.support import inline, oracle
from tests.support import tiny as checkpoints


def test_every_family_has_a_tiny_checkpoint():
    assert sorted(checkpoints.FAMILIES) == FAMILIES


def prompt_logprobs(folder, ids, **options):
    request = inline.submit(0, ids, max_tokens=0, prompt_logprobs=0)
    (outputs,) = inline.run(inline.load_replica(folder, **options), request)
    return torch.tensor([score.value for o in outputs for score in o.prompt_logprobs])


def their_prompt_logprobs(folder, ids, dtype=torch.float32):
    return oracle.logprobs(oracle.load_model(folder, dtype), ids)[range(len(ids) - 1), ids[1:]]


YARN = {"rope_type": "yarn"} | checkpoints.STRETCH
WINDOW = {"use_sliding_window": True, "sliding_window": 24}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": None, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 20}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "num_key_value_heads": 8}),
        ("llama", {"rope_scaling": None, "rope_parameters": YARN | {"rope_theta": 900}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] + ["full_attention"] * 2}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8, "truncate": False}}),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 8}}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
        ("glm4", {"attention_bias": True, "rope_scaling": YARN}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3} | WINDOW),
        ("qwen3_next", {"layer_types": ["full_attention"] + ["linear_attention"] * 3}),
        ("qwen3_next", {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}),
        ("qwen3_5", {"tie_word_embeddings": True}),
        ("glm4_moe", {"use_qk_norm": False, "n_shared_experts": 2, "norm_topk_prob": False}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None}),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "full"], "index_topk": 70}),
        ("glm_moe_dsa", {"rms_norm_eps": 0.1}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 4, "attention_bias": True}),
    ],
)
def test_variants_of_a_config(tmp_path, family, changes):
    folder, ids = (
        checkpoints.write_checkpoint(tmp_path, family, **changes),
        oracle.random_ids(150, 1),
    )
    error = prompt_logprobs(folder, ids, dtype="float32") - their_prompt_logprobs(folder, ids)
    assert error.abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kernels", "seed"), [("reference", 1), ("portable", 2), (None, 3)])
def test_other_weights_on_other_kernels(tmp_path, family, kernels, seed):
    folder, ids = checkpoints.write_checkpoint(tmp_path, family, seed), oracle.random_ids(67, seed)
    ours = prompt_logprobs(folder, ids, dtype="float32", kernels=kernels, chunk=30)
    assert (ours - their_prompt_logprobs(folder, ids)).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_is_as_accurate_as_in_transformers(tiny, family, dtype):
    if dtype == "float16" and family in ("gemma3", "gemma3_text", "glm4"):
        pytest.skip("It runs in bfloat16.")
    ids = oracle.random_ids(150, 1)
    truth = their_prompt_logprobs(tiny(family), ids)
    theirs = their_prompt_logprobs(tiny(family), ids, getattr(torch, dtype))
    ours = prompt_logprobs(tiny(family), ids, dtype=dtype)
    # The median, since either may flip a choice of experts or keys somewhere.
    measure = torch.median if "moe_intermediate_size" in checkpoints.FAMILIES[family] else torch.max
    assert measure((ours - truth).abs()) <= 2 * measure((theirs - truth).abs())

"""Every family is compared with transformers, in process."""

import shutil
from functools import cache

import pytest
import torch

from stoker.models import FAMILIES
from tests.support import in_process, oracle
from tests.support import tiny as checkpoints

IDS = oracle.random_ids(150, 1)


def prompt_logprobs(directory, ids, **options):
    """The logprob of each prompt token after the first, from Stoker."""
    request = in_process.make_request(0, ids, max_tokens=0, prompt_logprobs=0)
    (outputs,) = in_process.run_requests(in_process.load_engine_core(directory, **options), request)
    return torch.tensor(
        [logprob.logprob for output in outputs for logprob in output.prompt_logprobs]
    )


def hf_prompt_logprobs(directory, ids, dtype=torch.float32):
    """The logprob of each prompt token after the first, from transformers."""
    return oracle.logprobs(oracle.load_model(directory, dtype), ids)[range(len(ids) - 1), ids[1:]]


def family_grid(options):
    """Every family with every option. `make test` runs each family with one of them, in turn."""
    return [
        pytest.param(family, option, marks=() if column == row % len(options) else pytest.mark.full)
        for row, family in enumerate(FAMILIES)
        for column, option in enumerate(options)
    ]


@pytest.fixture(scope="module")
def hf_model(tiny):
    """Loads a family's tiny checkpoint in transformers, once, in float32."""
    return cache(lambda family: oracle.load_model(tiny(family)))


def test_every_family_has_a_tiny_checkpoint():
    assert sorted(checkpoints.FAMILIES) == FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_greedy_decoding_matches_transformers(tiny, hf_model, family):
    prompts = [oracle.random_ids(length, seed=length + 3) for length in (5, 150)]
    requests = [
        in_process.make_request(index, prompt, temperature=0, max_tokens=12, logprobs=0)
        for index, prompt in enumerate(prompts)
    ]
    results = in_process.run_requests(
        in_process.load_engine_core(tiny(family), dtype="float32", chunk=50), *requests
    )
    for prompt, outputs in zip(prompts, results, strict=True):
        token_ids = [output.new_token_id for output in outputs]
        best = oracle.logprobs(hf_model(family), prompt + token_ids[:-1])[-12:].max(-1)
        assert token_ids == best.indices.tolist()
        logprobs = [output.logprobs.logprob for output in outputs]
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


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
def test_config_variants_match_transformers(tmp_path, family, changes):
    directory = checkpoints.write_checkpoint(tmp_path, family, **changes)
    error = prompt_logprobs(directory, IDS, dtype="float32") - hf_prompt_logprobs(directory, IDS)
    assert error.abs().max() < 1e-4


SEED_BY_KERNELS = {"reference": 1, "portable": 2, None: 3}


@pytest.mark.parametrize(("family", "kernels"), family_grid(SEED_BY_KERNELS))
def test_other_weights_on_other_kernels(tmp_path, family, kernels):
    seed = SEED_BY_KERNELS[kernels]
    directory = checkpoints.write_checkpoint(tmp_path, family, seed)
    ids = oracle.random_ids(67, seed)
    ours = prompt_logprobs(directory, ids, dtype="float32", kernels=kernels, chunk=30)
    assert (ours - hf_prompt_logprobs(directory, ids)).abs().max() < 1e-4


OVERFLOW_FLOAT16 = ("gemma3", "gemma3_text", "glm4")  # These run in bfloat16 instead.
QUICK_FLOAT16 = ("llama", "qwen3_next", "glm_moe_dsa")  # One for each kind of attention layer.
HALF_PRECISION_CASES = [
    *((family, "bfloat16") for family in FAMILIES),
    *(
        pytest.param(family, "float16", marks=() if family in QUICK_FLOAT16 else pytest.mark.full)
        for family in FAMILIES
        if family not in OVERFLOW_FLOAT16
    ),
]


@pytest.mark.parametrize(("family", "dtype"), HALF_PRECISION_CASES)
def test_half_precision_is_as_accurate_as_in_transformers(tiny, hf_model, family, dtype):
    truth = oracle.logprobs(hf_model(family), IDS)[range(len(IDS) - 1), IDS[1:]]
    reference = hf_prompt_logprobs(tiny(family), IDS, getattr(torch, dtype))
    ours = prompt_logprobs(tiny(family), IDS, dtype=dtype)
    # With MoE, use the median: either side may choose other experts or keys somewhere.
    measure = torch.median if "moe_intermediate_size" in checkpoints.FAMILIES[family] else torch.max
    assert measure((ours - truth).abs()) <= 2 * measure((reference - truth).abs())


def test_kimi_k2_is_deepseek_v3_under_another_name(tiny, tmp_path):
    renamed = shutil.copytree(tiny("deepseek_v3"), tmp_path / "kimi")
    config = checkpoints.describe("deepseek_v3") | {"model_type": "kimi_k2"}
    checkpoints.write_json(renamed / "config.json", config)
    assert torch.equal(prompt_logprobs(renamed, IDS), prompt_logprobs(tiny("deepseek_v3"), IDS))

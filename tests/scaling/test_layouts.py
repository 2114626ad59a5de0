"""Every parallel layout matches transformers, and gives the same bits alone, cached or batched.

`make test` covers each kind of parallelism once, and `make test-full` runs the whole grid.
"""

import pytest
import torch

from tests.support import in_process, oracle, quantizers
from tests.support.server import Server, in_parallel
from tests.support.tiny import FAMILIES, write_checkpoint

LAYOUTS = {
    "tp2": "-tp 2",
    "tp4": "-tp 4",
    "tp8": "-tp 8",
    "pp2": "-pp 2",
    "tp2-pp2": "-tp 2 -pp 2",
    "tp2-ep": "-tp 2 -ep",
    "dp2-ep": "-dp 2 -ep",
    "tp2-dp2-ep": "-tp 2 -dp 2 -ep",
    "tp4-dp2-ep": "-tp 4 -dp 2 -ep",
}
MOE_FAMILIES = [family for family, config in FAMILIES.items() if "num_experts_per_tok" in config]
# Tensor parallelism has its quick case among the quantized ones.
QUICK_CASES = [("gemma3", "pp2"), ("qwen3_moe", "dp2-ep")]
ALL_CASES = [
    *QUICK_CASES,
    *[(family, layout) for family in FAMILIES for layout in ("tp2", "tp4", "pp2")],
    *[(family, layout) for family in MOE_FAMILIES for layout in ("tp2-ep", "tp4-dp2-ep")],
    ("gemma3", "tp2-pp2"),
    ("glm_moe_dsa", "tp2-dp2-ep"),
    ("qwen3_next", "tp8"),
    # On the Transformers backend.
    *[(family, "tp2") for family in ("gpt2", "olmo2", "axk2", "nemotron_h", "mamba")],
    ("gpt_oss", "tp2-pp2"),
    ("mixtral", "tp2-ep"),
    ("mixtral", "dp2-ep"),
    ("gpt_oss", "tp2-dp2-ep"),
    *[("llama4_text", layout) for layout in ("tp2", "tp2-ep")],
    ("phi3", "tp2-pp2"),
    ("granitemoehybrid", "pp2"),
]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK_CASES else [pytest.mark.full])
    for case in sorted(set(ALL_CASES))
]
QUANTIZED_CASES = [
    ("qwen3_moe", "gptq-reordered", "tp2"),
    *[pytest.param("llama", name, "tp2", marks=pytest.mark.full) for name in quantizers.FORMATS],
    pytest.param("glm_moe_dsa", "ascend-W4A8_DYNAMIC", "tp4-dp2-ep", marks=pytest.mark.full),
]

SMALL = ("--max-model-len", 512, "--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 256)


def serve(model_dir, layout):
    return Server(model_dir, "--dtype", "float32", *SMALL, *LAYOUTS[layout].split())


def ask(server, ids, **more):
    return server.complete(ids, max_tokens=12, temperature=0, logprobs=1, ignore_eos=True, **more)


def assert_equal_bits(server):
    prompts = [oracle.random_ids(length, length) for length in (1, 20, 70, 131, 150)]
    alone = [ask(server, ids) for ids in prompts]
    assert in_parallel(lambda ids: ask(server, ids), prompts) == alone
    assert in_parallel(lambda ids: ask(server, ids, cache_salt="cold"), prompts) == alone


def generate_with_logprobs(server, ids):
    """Generate from `ids`, and return all token ids and the logprob of each after the first."""
    choice = ask(server, ids, echo=True)
    return ids + choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"][1:])


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_layout_matches_transformers_and_itself(tiny, tmp_path, family, layout):
    model_dir = tiny(family)
    if layout == "tp8":
        model_dir = write_checkpoint(tmp_path, family, linear_num_value_heads=8)
    with serve(model_dir, layout) as server:
        ids, ours = generate_with_logprobs(server, oracle.random_ids(150, 1))
        assert_equal_bits(server)
    theirs = oracle.logprobs(oracle.load_model(model_dir), ids)[range(len(ids) - 1), ids[1:]]
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(("family", "name", "layout"), QUANTIZED_CASES)
def test_a_quantized_checkpoint_is_sharded_without_loss(tiny, tmp_path, family, name, layout):
    model_dir, twin = quantizers.write_twins(tiny(family), tmp_path, name)
    with serve(model_dir, layout) as server:
        ids, sharded = generate_with_logprobs(server, oracle.random_ids(100, 1))
        assert_equal_bits(server)
    unsharded = logprobs_on_one_rank(model_dir, ids)
    if "a8" not in name.lower():
        assert (sharded - unsharded).abs().max() < 1e-3
        return
    # Activations in 8 bits are scaled by what a rank holds of them, and so round differently.
    exact = logprobs_on_one_rank(twin, ids)
    assert (sharded - exact).abs().median() < 1.5 * (unsharded - exact).abs().median() + 1e-3


def logprobs_on_one_rank(model_dir, ids):
    request = in_process.make_request(0, ids, max_tokens=0, prompt_logprobs=0)
    (outputs,) = in_process.run_requests(
        in_process.load_engine_core(model_dir, dtype="float32"), request
    )
    return torch.tensor([each.logprob for output in outputs for each in output.prompt_logprobs])

"""Every layout gives the answer of transformers, and the same bits alone, cached or in a crowd.

By default this covers each way of splitting once. `make test-layouts` runs the whole grid.
"""

import os

import pytest
import torch

from tests.support import inline, oracle, quantizers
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
WITH_EXPERTS = [family for family, config in FAMILIES.items() if "num_experts_per_tok" in config]
CASES = [("qwen3_next", "tp4"), ("gemma3", "tp2-pp2"), ("glm_moe_dsa", "tp2-dp2-ep")]
QUANTIZED = [("qwen3_moe", "gptq-reordered", "tp2")]
if os.environ.get("WHOLE_GRID"):
    CASES += [(family, layout) for family in FAMILIES for layout in ("tp2", "tp4", "pp2")]
    CASES += [(family, layout) for family in WITH_EXPERTS for layout in ("tp2-ep", "tp4-dp2-ep")]
    CASES += [("qwen3_moe", "dp2-ep"), ("qwen3_next", "tp8")]
    QUANTIZED += [("llama", name, "tp2") for name in quantizers.FORMATS]
    QUANTIZED += [("glm_moe_dsa", "ascend-W4A8_DYNAMIC", "tp4-dp2-ep")]

SMALL = ("--max-model-len", 512, "--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 256)


def serve(folder, layout):
    return Server(folder, "--dtype", "float32", *SMALL, *LAYOUTS[layout].split())


def ask(server, ids, **more):
    return server.complete(ids, max_tokens=12, temperature=0, logprobs=1, ignore_eos=True, **more)


def assert_equal_bits(server):
    prompts = [oracle.random_ids(length, length) for length in (1, 20, 70, 131, 150)]
    alone = [ask(server, ids) for ids in prompts]
    assert in_parallel(lambda ids: ask(server, ids), prompts) == alone
    assert in_parallel(lambda ids: ask(server, ids, cache_salt="cold"), prompts) == alone


def scores(server, ids):
    """The whole sequence, and the logprob of each token after its first."""
    choice = ask(server, ids, echo=True)
    return ids + choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"][1:])


@pytest.mark.parametrize(("family", "layout"), sorted(set(CASES)))
def test_a_layout_matches_transformers_and_itself(tiny, tmp_path, family, layout):
    folder = tiny(family)
    if layout == "tp8":
        folder = write_checkpoint(tmp_path, family, linear_num_value_heads=8)
    with serve(folder, layout) as server:
        ids, ours = scores(server, oracle.random_ids(150, 1))
        assert_equal_bits(server)
    theirs = oracle.logprobs(oracle.load_model(folder), ids)[range(len(ids) - 1), ids[1:]]
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(("family", "name", "layout"), QUANTIZED)
def test_a_quantized_checkpoint_is_cut_without_loss(tiny, tmp_path, family, name, layout):
    folder, twin = quantizers.write_twins(tiny(family), tmp_path, name)
    with serve(folder, layout) as server:
        ids, cut = scores(server, oracle.random_ids(100, 1))
        assert_equal_bits(server)
    whole = one_rank(folder, ids)
    if "a8" not in name.lower():
        assert (cut - whole).abs().max() < 1e-3
        return
    # Activations in 8 bits are scaled by what a rank holds of them, and so round differently.
    exact = one_rank(twin, ids)
    assert (cut - exact).abs().median() < 1.5 * (whole - exact).abs().median() + 1e-3


def one_rank(folder, ids):
    request = inline.submit(0, ids, max_tokens=0, prompt_logprobs=0)
    (outputs,) = inline.run(inline.load_replica(folder, dtype="float32"), request)
    return torch.tensor([score.value for output in outputs for score in output.prompt_logprobs])

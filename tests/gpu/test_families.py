"""Whole models against transformers, with CUDA graphs, async scheduling and batching."""

import pytest
import torch

from stoker.config import SpeculativeConfig
from stoker.models import FAMILIES
from tests.support import in_process, oracle, qwen_images
from tests.support.images import tile_item
from tests.support.simulated_gpu import ON_GPU
from tests.support.tiny import write_checkpoint

# The interpreter is slow, so it takes one family for each kind of cache, in few layers.
KINDS = {
    "gemma3_text": {"num_hidden_layers": 2, "sliding_window_pattern": 2, "sliding_window": 8},
    "qwen3_next": {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "linear_value_head_dim": 16,
    },
    "glm_moe_dsa": {
        "num_hidden_layers": 2,
        "index_topk": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
}
LENGTHS, OUTPUT = ((150, 40, 5), 12) if ON_GPU else ((11, 2, 1), 3)
PROMPTS = [oracle.random_ids(length, length) for length in LENGTHS]
RULES = {"max_tokens": OUTPUT, "temperature": 0, "logprobs": 0}


@pytest.fixture(
    params=[
        pytest.param(family, marks=() if family == "gemma3_text" else pytest.mark.full)
        for family in (FAMILIES if ON_GPU else KINDS)
    ]
)
def model_dir(request, tmp_path):
    return write_checkpoint(tmp_path, request.param, **{} if ON_GPU else KINDS[request.param])


def load(model_dir, **options):
    return in_process.load_engine_core(
        model_dir, device="cuda", **{"seqs": 4, "blocks": 512} | options
    )


def ask(replica, prompts=PROMPTS, **more):
    return in_process.run_requests(
        replica, *(in_process.make_request(i, p, **RULES | more) for i, p in enumerate(prompts))
    )


def test_answers_are_those_of_transformers(model_dir):
    """Three streams run as a graph of four rows, each step launched before the last is read."""
    replica, model = load(model_dir, dtype="float32"), oracle.load_model(model_dir)
    for prompt, outputs in zip(PROMPTS, ask(replica, prompt_logprobs=0), strict=True):
        ids = prompt + [
            output.new_token_id for output in outputs if output.new_token_id is not None
        ]
        truth = oracle.logprobs(model, ids[:-1])
        assert ids[-OUTPUT:] == truth[-OUTPUT:].argmax(-1).tolist()
        scores = [s for o in outputs for s in (*(o.prompt_logprobs or ()), o.logprobs) if s]
        expected = truth[range(len(truth)), ids[1:]].tolist()
        assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)
    assert 4 not in replica._runner.forward.uncaptured_sizes


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["qwen3_next"])
def test_invariant_bits_are_equal_alone_and_eager_or_batched_in_graphs(tmp_path, family):
    narrow = KINDS["qwen3_next"] | {"mlp_only_layers": [0], "hidden_size": 64, "num_experts": 4}
    model_dir = write_checkpoint(tmp_path, family, **{} if ON_GPU else narrow | {"head_dim": 16})
    options = {"invariant": True, "dtype": "bfloat16" if ON_GPU else "float16"}
    rules, prompts = {"temperature": 0.9, "seed": 3, "allowed_token_ids": (1, 2)}, PROMPTS[:2]
    prompts.append([1, 2, 2, 1, 1])  # Whatever comes next has an n-gram draft to follow it.
    plain = load(model_dir, eager=True, async_scheduling=False, prefix_caching=False, **options)
    alone = [in_process.client_view(*ask(plain, [prompt], **rules)) for prompt in prompts]
    ngram = SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)
    for more in ({"chunk": 7}, {"speculation": ngram}):
        replica = load(model_dir, **options | more)
        assert list(map(in_process.client_view, ask(replica, prompts, **rules))) == alone
    assert replica.make_stats().spec_decode_counts


def test_a_warm_up_capture_leaves_the_kv_cache_unchanged(model_dir):
    replica = load(model_dir, seqs=2, dtype="float32")
    caches = [block.attention.cache.value.data for block in replica._runner.model.layers]
    before = [cache.view(torch.uint8).clone() for cache in caches]
    replica.idle()
    assert replica._runner.forward.uncaptured_sizes == [1]
    assert all(map(torch.equal, (cache.view(torch.uint8) for cache in caches), before))


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["qwen3"])
@pytest.mark.parametrize("options", [{}, {"quantization": "w8a8", "cache_dtype": "fp8"}], ids=str)
def test_half_precision_is_about_as_accurate_as_in_transformers(tiny, family, options):
    ids, options = PROMPTS[0], options | {"dtype": "bfloat16" if ON_GPU else "float16"}
    truth, theirs = (
        oracle.logprobs(oracle.load_model(tiny(family), dtype), ids)[range(len(ids) - 1), ids[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    (outputs,) = ask(load(tiny(family), **options), [ids], prompt_logprobs=0, max_tokens=0)
    ours = torch.tensor([score.logprob for o in outputs for score in o.prompt_logprobs])
    assert (ours - truth).abs().median() <= (12 if "cache_dtype" in options else 2) * (
        theirs - truth
    ).abs().median()


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_m_rope_and_qwens_towers_give_the_logprobs_of_transformers(tmp_path, family):
    """The image takes two chunks of the tower, and the decode steps are replayed graphs."""
    model_dir = write_checkpoint(tmp_path, family, num_hidden_layers=2)
    replica = load(model_dir, dtype="float32")
    replica._runner.model.mm_encoder.chunk_patches = 64
    items, prompt = [qwen_images.grid_item(1, 4, 5)], oracle.random_ids(23, 0)
    (outputs,) = ask(replica, [prompt], mm_items=items)
    ids = prompt + [output.new_token_id for output in outputs]
    truth = qwen_images.logprobs(oracle.load_model(model_dir), ids[:-1], items)[-OUTPUT:].max(-1)
    assert ids[-OUTPUT:] == truth.indices.tolist()
    assert [o.logprobs.logprob for o in outputs] == pytest.approx(truth.values.tolist(), abs=1e-3)


def test_an_image_gives_the_logprobs_of_the_reference(tmp_path):
    model_dir = write_checkpoint(tmp_path, "gemma3", **KINDS["gemma3_text"])
    pixels, found = bytes(oracle.random_ids(3 * 56 * 56, 0, below=256)), []
    image = tile_item(1, 16, pixels)
    request = in_process.make_request(0, [1] * 19, mm_items=[image], **RULES | {"max_tokens": 1})
    for options in ({"device": "cuda"}, {"kernels": "reference"}):
        ((output,),) = in_process.run_requests(
            in_process.load_engine_core(model_dir, dtype="float32", **options), request
        )
        found.append((output.new_token_id, output.logprobs.logprob))
    assert found[0] == pytest.approx(found[1], abs=1e-4)

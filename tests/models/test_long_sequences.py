"""What models do past a length: longrope's factors, chunked attention and scales by position."""

import json
import logging

import pytest
import torch

from stoker.config import PAGE_TOKENS, CacheConfig, Config, ModelConfig, SpeculativeConfig
from stoker.errors import WillNotFit
from stoker.worker.setup import set_up_worker
from tests.support import oracle, published
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.kv_store import InProcessStore
from tests.support.tiny import write_json

THRESHOLD = 64  # Of the tiny phi3.
IDS = oracle.random_ids(150, seed=3)
# Prompts that stay short, grow past the threshold, end at it, and start past it.
PROMPTS = [IDS[:length] for length in (36, 57, THRESHOLD, THRESHOLD + 1, 100)]
GREEDY = {"temperature": 0, "max_tokens": 14, "logprobs": 0, "allowed_token_ids": (1, 2)}
NGRAM = SpeculativeConfig(num_speculative_tokens=4, prompt_lookup_min=1)


def generate(core, prompts):
    requests = [make_request(i, prompt, **GREEDY) for i, prompt in enumerate(prompts)]
    return list(map(client_view, run_requests(core, *requests)))


@pytest.fixture(scope="module")
def alone(tiny):
    core = load_engine_core(tiny("phi3"), prefix_caching=False)
    return [generate(core, [prompt])[0] for prompt in PROMPTS]


def test_each_token_has_the_longrope_factors_that_transformers_gives_it(tiny, alone):
    model = oracle.load_model(tiny("phi3"))
    short, long = (oracle.logprobs(model, IDS[:n])[50] for n in (THRESHOLD, THRESHOLD + 1))
    assert (short - long).abs().max() > 0.1
    for prompt, view in zip(PROMPTS, alone, strict=True):
        ids = list(prompt)
        for token, logprobs, _ in view["tokens"]:
            assert abs(logprobs[0] - oracle.logprobs(model, ids)[-1, token]) < 1e-3
            ids.append(token)


@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 24, "async_scheduling": True},
        {"speculation": NGRAM},
        {"blocks": 16, "max_len": 128},
    ],
)
def test_short_and_long_sequences_share_a_batch_and_no_block(tiny, alone, options):
    core = load_engine_core(tiny("phi3"), **options)
    assert generate(core, PROMPTS) == alone
    assert generate(core, PROMPTS[::-1]) == alone[::-1]


@pytest.mark.parametrize(("target", "draft"), [("phi3", "llama"), ("llama", "phi3")])
def test_only_one_of_a_model_and_its_draft_model_need_have_longrope(tiny, target, draft):
    speculation = SpeculativeConfig(num_speculative_tokens=3, model=str(tiny(draft)))
    core = load_engine_core(tiny(target), speculation=speculation, draft_cost=0)
    assert generate(core, PROMPTS) == generate(load_engine_core(tiny(target)), PROMPTS)
    assert core.scheduler.make_stats().spec_decode_counts


def test_the_kv_store_keeps_the_blocks_of_short_and_long_sequences_apart(tiny, tmp_path, alone):
    for prompts, expected in ((PROMPTS[:1], alone[:1]), (PROMPTS[::-1], alone[::-1])):
        with InProcessStore(tmp_path) as store:
            assert generate(store.load_engine_core(tiny("phi3")), prompts) == expected


def test_by_default_a_longrope_context_is_whole_if_that_fits_and_else_short(tiny, caplog):
    def context(blocks, length=None):
        model = ModelConfig(name=str(tiny("phi3")), max_model_len=length)
        config = Config(model=model, cache=CacheConfig(num_gpu_blocks_override=blocks))
        return set_up_worker(config, [model.name]).plan.max_model_len

    caplog.set_level(logging.INFO, "stoker")
    assert context(64) == 1024
    assert "grows past 64 tokens" in caplog.text
    assert context(20) == THRESHOLD
    assert "it can be up to 1,024" in caplog.text
    with pytest.raises(WillNotFit, match="--max-model-len 320"):
        context(20, 1024)


@pytest.mark.parametrize(
    ("name", "without_scale"),
    [
        ("llama4", lambda config: {"text_config": config["text_config"] | {"attn_scale": 0.0}}),
        (
            "ministral3",
            lambda config: {
                "rope_parameters": config["rope_parameters"] | {"llama_4_scaling_beta": 0.0}
            },
        ),
    ],
    ids=["llama4", "ministral3"],
)
def test_queries_are_scaled_by_their_position(tmp_path, name, without_scale):
    directory = published.write_checkpoint(tmp_path, name)
    ids = oracle.random_ids(400, seed=4)  # Past several steps of the scale.

    def expected():
        return oracle.logprobs(oracle.load_model(directory), ids)[range(len(ids) - 1), ids[1:]]

    core = load_engine_core(directory, dtype="float32", chunk=70)
    (outputs,) = run_requests(core, make_request(0, ids, max_tokens=0, prompt_logprobs=0))
    ours = torch.tensor([each.logprob for output in outputs for each in output.prompt_logprobs])
    assert (ours - expected()).abs().max() < 1e-3

    config = json.loads((directory / "config.json").read_text())
    write_json(directory / "config.json", config | without_scale(config))
    assert (ours - expected()).abs().max() > 0.05


def test_chunked_attention_holds_only_the_blocks_of_the_current_chunk(tiny):
    core = load_engine_core(tiny("llama4_text"), chunk=64)
    full, chunked = core.scheduler.managers
    assert chunked.plan.is_chunked
    core.add_request(make_request(0, IDS * 3, max_tokens=60))
    (sequence,) = core.scheduler.sequences.values()
    while not sequence.is_finished:
        if length := sequence.num_computed_tokens:
            assert sequence.block_tables[0].first_held == 0
            first_visible = length - length % chunked.plan.sliding_window
            assert sequence.block_tables[1].first_held == first_visible // PAGE_TOKENS
        list(core.step())
    assert chunked.plan.blocks_per_request < full.plan.blocks_per_request

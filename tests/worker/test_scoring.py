"""Prompt logprobs from the prefix cache have the bits of an uncached run."""

from functools import cache

import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.config import SpeculativeConfig
from stoker.lora.request import LoRARequest
from tests.support.adapters import write_adapter
from tests.support.faults import slow_steps, slow_steps_env
from tests.support.images import tile_item
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.kv_store import InProcessStore
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.qwen_images import grid_item
from tests.support.server import COMPLETIONS, Server, in_parallel, wait_until

PREFIX = random_ids(128, 0)
# They leave the prefix inside a block, at a block's end, and not at all.
PROMPTS = [
    *([*PREFIX[:length], *random_ids(12, length)] for length in (128, 120, 121, 112, 50)),
    *(PREFIX[:length] for length in (1, 16, 17, 113)),
]
NGRAM = SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)
full = pytest.mark.full


def make_requests(mm_items=()):
    """A request for each prompt, with varied numbers of top logprobs and of output tokens."""
    return [
        make_request(
            index,
            prompt,
            None,
            [item for item in mm_items if item.stop <= len(prompt)],
            prompt_logprobs=[3, 0, 3, 5][index % 4],
            max_tokens=[1, 0, 20][index % 3],
            logprobs=1,
            allowed_token_ids=(1, 2),
        )
        for index, prompt in enumerate(PROMPTS)
    ]


def run_uncached(directory, requests):
    core = load_engine_core(directory, prefix_caching=False, threads=1)
    return [client_view(*run_requests(core, request)) for request in requests]


@pytest.fixture(scope="module")
def uncached(tiny):
    return cache(lambda family: run_uncached(tiny(family), make_requests()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"chunk": 23, "async_scheduling": True}),
        ("llama", {"chunk": 23, "blocks": 14, "max_len": 160, "speculation": NGRAM}),
        ("mistral", {"chunk": 50}),  # Every layer has a sliding window.
        ("qwen3_next", {"async_scheduling": True}),
        ("phi3", {}),  # Some of the prompts are long sequences.
        pytest.param("gemma3_text", {"chunk": 50, "async_scheduling": True}, marks=full),
        pytest.param("qwen3_next", {"chunk": 23, "speculation": NGRAM}, marks=full),
        pytest.param("llama", {"block_size": 32}, marks=full),
    ],
)
def test_the_same_bits_together_and_again(tiny, uncached, family, options):
    core = load_engine_core(tiny(family), threads=1, **options)
    for _ in range(2):
        outputs = run_requests(core, *make_requests())
        assert list(map(client_view, outputs)) == uncached(family)
    assert any(each[0].num_cached_tokens >= 96 for each in outputs)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_same_bits_when_preempted_in_the_prompt(tiny, uncached, async_scheduling):
    options = {"chunk": 40, "seqs": 1, "policy": "priority", "async_scheduling": async_scheduling}
    core = load_engine_core(tiny(), threads=1, **options)
    first, _, urgent = make_requests()[:3]
    first.priority = 1
    core.add_request(first)
    outputs = [output for _ in range(2) for step in core.step() for output in step]
    core.add_request(urgent)  # It computes more of the prefix, which the first then takes.
    while core.has_requests:
        outputs += [output for step in core.step() for output in step]
    assert core.scheduler.num_preemptions
    for index in (0, 2):
        own = [output for output in outputs if output.request_id == index]
        assert client_view(own) == uncached("llama")[index]


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=full)])
def test_the_same_bits_with_images(tiny, family):
    core = load_engine_core(tiny(family), threads=1)

    def make_item(seed):
        if family == "qwen3_vl":
            return grid_item(30, 3, 4, seed=seed)
        pixels = torch.full((56, 56, 3), 200 * seed, dtype=torch.uint8).numpy().tobytes()
        return tile_item(30, core._runner.model.mm_encoder.max_item_tokens, pixels)

    views = []
    for seed in range(2):
        requests = make_requests([make_item(seed)])
        outputs = run_requests(core, *requests)
        views.append(list(map(client_view, outputs)))
        assert views[-1] == run_uncached(tiny(family), requests)
        assert outputs[1][0].num_cached_tokens == 112
    assert views[0] != views[1]


def test_blocks_from_the_kv_store_have_no_logprobs_until_they_are_scored(
    tiny, tmp_path, monkeypatch, uncached
):
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)
    plain = make_request(0, PROMPTS[0], max_tokens=1)
    for num_loaded in (0, 128):
        with InProcessStore(tmp_path) as store:
            core = store.load_engine_core(tiny())
            assert run_requests(core, plain)[0][0].num_external_tokens == num_loaded
            outputs = run_requests(core, *make_requests())
        assert list(map(client_view, outputs)) == uncached("llama")
        assert [each[0].num_cached_tokens for each in outputs[:2]] == [0, 112]
        assert not any(each[0].num_external_tokens for each in outputs)


@full
def test_each_adapter_has_its_own_logprobs_in_a_shared_pass_through_the_head(tiny, tmp_path):
    adapters = [None]
    for seed in (1, 2):
        path = write_adapter(tmp_path / str(seed), tiny(), seed, target_modules=["lm_head"])
        adapters.append(LoRARequest(str(seed), seed, str(path)))
    params = SamplingParams(prompt_logprobs=2, max_tokens=1)
    with LLM(tiny(), enable_lora=True, max_loras=2) as llm:
        uncached = {"prompt_token_ids": PROMPTS[1], "cache_salt": "apart"}
        expected = [llm.generate(uncached, params, lora_request=each)[0] for each in adapters]
        llm.generate([PROMPTS[0]] * 3, params, lora_request=adapters)
        outputs = llm.generate([PROMPTS[1]] * 3, params, lora_request=adapters)
    assert [each.num_cached_tokens for each in expected + outputs] == [0] * 3 + [112] * 3
    base, first, second = (each.prompt_logprobs for each in outputs)
    assert [base, first, second] == [each.prompt_logprobs for each in expected]
    assert base != first != second


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ""),
        pytest.param("llama", "-tp 2 --logprobs-mode raw_logits", marks=full),
        pytest.param("gemma3_text", "-pp 2 --logprobs-mode processed_logprobs", marks=full),
        pytest.param(
            "qwen3_next", "--async-scheduling --logprobs-mode processed_logits", marks=full
        ),
    ],
)
def test_a_server_gives_the_same_replies_cached_and_across_a_killed_worker(tiny, family, flags):
    flags = [*flags.split(), "--max-num-batched-tokens", 64, "--enable-prompt-tokens-details"]
    prompt = random_ids(700, 1)
    bodies = [
        {"prompt": [*prompt, 1], "prompt_logprobs": 3, "max_tokens": 1},
        {"prompt": [*prompt, 2], "echo": True, "logprobs": 2, "max_tokens": 0},
        {"prompt": [*prompt, 3], "echo": True, "logprobs": 0, "max_tokens": 5, "n": 3},
        {"prompt": [[*prompt, 4], [*prompt[:688], 5]], "prompt_logprobs": 1, "max_tokens": 1},
    ]
    with Server(tiny(family), *flags, env=slow_steps_env()) as server:

        def ask(body, salt):
            return server.ask(COMPLETIONS, body | {"seed": 1, "cache_salt": salt})

        def ask_all(salt):
            return [reply["choices"] for reply in in_parallel(lambda b: ask(b, salt), bodies)]

        expected = [ask(body, str(index))["choices"] for index, body in enumerate(bodies)]
        before = Scrape(server)
        replies = [ask(body, "in turn") for body in bodies[:2]]
        assert [reply["choices"] for reply in replies] == expected[:2]
        hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert hits == [0, 688]
        assert Scrape(server).since(before)("vllm:prefix_cache_hits_total") == 688
        assert ask_all("in turn") == ask_all("together") == expected

        def kill_in_prefill():
            with slow_steps():
                wait_until(lambda: Scrape(server).since(before)("vllm:prompt_tokens_total") > 100)
                with server.recovering():
                    (server.rank(0) if "2" in flags else server.worker).kill()

        before = Scrape(server)
        replies, _ = in_parallel(lambda work: work(), [lambda: ask_all("killed"), kill_in_prefill])
        assert replies == expected
        # The new worker has adopted the blocks of these, but not their logprobs.
        assert ask_all("in turn") == expected

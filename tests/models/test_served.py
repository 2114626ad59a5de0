"""Families behind a real server: they match transformers, and no disturbance changes a bit."""

import pytest

from stoker.models import FAMILIES
from tests.support import in_process, oracle
from tests.support.faults import midstream, slow_steps_env, stream_all
from tests.support.metrics import Scrape
from tests.support.server import Server, in_parallel

FLAGS = [
    *("--dtype", "float32", "--max-model-len", 1024, "--num-gpu-blocks-override", 512),
    *("--max-num-batched-tokens", 50, "--max-num-seqs", 3, "--scheduling-policy", "priority"),
    *("--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}'),
]
PROMPTS = [oracle.random_ids(length, seed=length) for length in (40, 150, 251)]
ALLOWED_IDS = (1, 2, 3)  # So few that some draft tokens are accepted.
MAX_TOKENS = 200

# One family for each kind of cache: paged and sliding-window KV, recurrent state, and MLA with an
# indexer. `make test` checks the other families in process, in test_families.py.
QUICK_FAMILIES = ("gemma3_text", "qwen3_next", "glm_moe_dsa", "granitemoehybrid")
# On the Transformers backend: Mamba-2, a short convolution, sinks in a sliding window, chunked
# attention, and longrope.
TRACED_FAMILIES = ("granitemoehybrid", "lfm2", "gpt_oss", "llama4_text", "phi3")
# These differ from another family only in names.
ALIAS_FAMILIES = ("ministral", "qwen3_5_text", "qwen3_5_moe_text")
SERVED_FAMILIES = [
    pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.full)
    for family in (*FAMILIES, *TRACED_FAMILIES)
    if family not in ALIAS_FAMILIES
]


@pytest.fixture(scope="module", params=SERVED_FAMILIES)
def directory(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def served(directory):
    with Server(directory, *FLAGS, env=slow_steps_env()) as server:
        yield server


def test_ids_and_logprobs_are_those_of_transformers(directory, served):
    # With other seeds, two of GLM-5's index scores differ by 1e-6, and rounding picks the key.
    shift = 3 if directory.name.startswith("glm_moe_dsa") else 0
    prompts = [oracle.random_ids(length, seed=length + shift) for length in (5, 40, 150, 530)]
    fields = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "echo": True, "ignore_eos": True}
    choices = in_parallel(lambda prompt: served.complete(prompt, **fields), prompts)

    model = oracle.load_model(directory)
    for prompt, choice in zip(prompts, choices, strict=True):
        ids = prompt + choice["token_ids"]
        truth = oracle.logprobs(model, ids[:-1])
        assert choice["token_ids"] == truth[-12:].argmax(-1).tolist()
        expected = truth[range(len(truth)), ids[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


def test_batching_chunking_caching_preemption_drafts_and_a_kill_change_no_bit(directory, served):
    core = in_process.load_engine_core(directory, dtype="float32", prefix_caching=False)
    alone = []
    for prompt in PROMPTS:
        sampling = {
            "temperature": 0,
            "allowed_token_ids": ALLOWED_IDS,
            "logprobs": 0,
            "max_tokens": MAX_TOKENS,
        }
        (outputs,) = in_process.run_requests(core, in_process.make_request(0, prompt, **sampling))
        alone.append([(output.new_token_id, output.logprobs.logprob) for output in outputs])

    before = Scrape(served)
    disturbances = [
        "vllm:prefix_cache_hits_total",
        "vllm:num_preemptions_total",
        "vllm:spec_decode_num_accepted_tokens_total",
        "stoker_requests_resumed_total",
    ]
    assert stream_with_disturbances(served) == alone
    counts = Scrape(served).since(before)
    assert [name for name in disturbances if not counts(name)] == []


def stream_with_disturbances(server):
    """Stream the prompts through cache hits, preemption and a killed worker."""
    fields = {
        "temperature": 0,
        "allowed_token_ids": ALLOWED_IDS,
        "logprobs": 0,
        "max_tokens": MAX_TOKENS,
    }
    fields |= {"return_token_ids": True}
    for prompt in PROMPTS:
        server.complete(prompt, max_tokens=1)
    bodies = [fields | {"prompt": prompt, "priority": 1} for prompt in PROMPTS]
    with midstream(server, *bodies) as streams:
        stream_all(server, [{"prompt": [i] * 70, "max_tokens": 3} for i in range(3)])
        server.kill_worker()
    return [
        [
            pair
            for part in stream.result()[0][0]
            for pair in zip(part["token_ids"], part["logprobs"]["token_logprobs"], strict=True)
        ]
        for stream in streams
    ]

"""What a request produces depends only on the request: not on batching, chunking or caching."""

from functools import partial
from itertools import chain, product

import msgspec
import pytest

from stoker.ipc.engine_messages import EngineCoreRequest
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids

PROMPT = random_ids(251, seed=1)  # Its output crosses the end of a block and of a segment.
COMMON = {"max_tokens": 24, "logprobs": 3}
SAMPLED = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1}
PROBES = [
    make_request(100, PROMPT, temperature=0, **COMMON),
    make_request(101, PROMPT, **SAMPLED, **COMMON),
    make_request(102, PROMPT, **SAMPLED, **COMMON, frequency_penalty=0.5, prompt_logprobs=2),
]
OTHERS = [make_request(i, random_ids(3 + 19 * i, i), max_tokens=60 + i, seed=i) for i in range(15)]

W4A8 = {"quantization": "w4a8", "cache_dtype": "fp8"}
# One family for each kind of layer. The tests in tests/models cover every family.
MODELS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "gemma3_text": ("gemma3_text", {}),
    "qwen3_next": ("qwen3_next", {}),
    "deepseek_v3": ("deepseek_v3", {}),
    "glm_moe_dsa": ("glm_moe_dsa", {}),
    "nemotron_h": ("nemotron_h", {}),  # Mamba-2.
    "lfm2": ("lfm2", {}),  # A short convolution.
    "qwen3 w8a8": ("qwen3", {"quantization": "w8a8"}),
    "gemma3_text w4a8": ("gemma3_text", W4A8),
    "qwen3_next w4a8": ("qwen3_next", W4A8),
    "glm_moe_dsa w4a8": ("glm_moe_dsa", W4A8),
}
SETTINGS = {
    "chunks of 1": {"chunk": 1},
    "chunks of 7": {"chunk": 7, "threads": 1},
    "chunks of 64": {"chunk": 64, "threads": 5},
    "eager": {"eager": True, "block_size": 48},
    "two slots": {"seqs": 2},
}
# Outside the full suite, each model runs under one of the settings.
QUICK_PAIRS = {
    ("llama", "chunks of 1"),
    ("mistral", "chunks of 64"),
    ("gemma3_text", "two slots"),
    ("qwen3_next", "eager"),
    ("deepseek_v3", "chunks of 7"),
    ("glm_moe_dsa", "chunks of 64"),
    ("nemotron_h", "chunks of 64"),
    ("lfm2", "chunks of 1"),
    ("qwen3 w8a8", "chunks of 7"),
    ("gemma3_text w4a8", "eager"),
    ("qwen3_next w4a8", "chunks of 64"),
    ("glm_moe_dsa w4a8", "two slots"),
}


def every_model(*, quick):
    """Parametrize a test by all models. Those not named as `quick` run only in the full suite."""
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in MODELS]
    return pytest.mark.parametrize("model", cases)


@pytest.fixture
def load(tiny, model):
    """A function that loads the model, with more options."""
    family, precision = MODELS[model]
    return partial(load_engine_core, tiny(family), **precision)


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def alone(references, model, load):
    """The answer to each probe when it runs by itself, without prefix caching."""
    if model not in references:
        core = load(prefix_caching=False)
        references[model] = [client_view(*run_requests(core, probe)) for probe in PROBES]
    return references[model]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        pytest.param(*pair, marks=() if pair in QUICK_PAIRS else pytest.mark.full)
        for pair in product(MODELS, SETTINGS)
    ],
)
def test_among_other_requests_under_any_settings(load, alone, settings):
    options = SETTINGS[settings]
    others = OTHERS[:2] if options.get("chunk") == 1 else OTHERS
    outputs = run_requests(load(**options), *others[::2], *PROBES, *others[1::2])
    assert [client_view(o) for o in outputs if o[0].request_id >= 100] == alone


@every_model(quick=["llama", "gemma3_text", "qwen3_next", "deepseek_v3", "glm_moe_dsa w4a8"])
def test_on_a_cache_hit(load, alone):
    core = load()
    run_requests(core, make_request(0, PROMPT, max_tokens=1))
    outputs = run_requests(core, *PROBES)
    assert [o[0].num_cached_tokens for o in outputs] == [
        240,
        240,
        0,
    ]  # The last wants prompt logprobs, which the first request did not leave.
    assert list(map(client_view, outputs)) == alone


@every_model(quick=["gemma3_text w4a8", "qwen3_next", "deepseek_v3", "lfm2"])
def test_after_preemption(load, alone):
    for probe, expected in zip(PROBES, alone, strict=True):
        core = load(seqs=1, policy="priority")
        core.add_request(msgspec.structs.replace(probe, priority=1))
        outputs = []
        while sum(output.new_token_id is not None for output in outputs) < 9:
            outputs += chain.from_iterable(core.step())
        core.add_request(make_request(0, random_ids(15, 0), max_tokens=20))
        while core.has_requests:
            outputs += chain.from_iterable(core.step())
        assert core.scheduler.num_preemptions
        assert client_view([output for output in outputs if output.request_id]) == expected


@every_model(quick=["mistral", "qwen3_next w4a8"])
def test_in_the_smallest_cache(load, alone):
    core = load(blocks=19, max_len=300)
    outputs = run_requests(core, make_request(0, random_ids(15, 0), max_tokens=200), *PROBES)
    assert list(map(client_view, outputs[1:])) == alone


@every_model(quick=["llama", "gemma3_text", "qwen3_next", "nemotron_h", "lfm2"])
def test_the_next_turn_of_a_conversation_is_cached(load):
    core = load()
    (reply,) = run_requests(core, make_request(0, PROMPT, max_tokens=60))
    turn = make_request(0, PROMPT + [output.new_token_id for output in reply] + [5] * 30, **COMMON)
    # As when a template drops the reasoning from an earlier reply.
    rewritten = make_request(1, PROMPT[:-3] + [5] * 30, **COMMON)

    outputs = [*run_requests(core, turn), *run_requests(core, rewritten)]

    assert [o[0].num_cached_tokens for o in outputs] == [304, 240]
    uncached = run_requests(load(prefix_caching=False), turn, rewritten)
    assert list(map(client_view, outputs)) == list(map(client_view, uncached))


@every_model(quick=["qwen3 w8a8", "qwen3_next", "glm_moe_dsa"])
def test_with_its_first_tokens_sent_back_as_prompt(load, alone):
    core = load(prefix_caching=False)
    for probe, expected in zip(PROBES[:2], alone, strict=False):
        prompt = PROMPT + [token for token, _, _ in expected["tokens"][:9]]
        sampling = msgspec.structs.replace(probe.sampling, max_tokens=15)
        (outputs,) = run_requests(core, EngineCoreRequest(0, prompt, len(prompt), sampling))
        assert client_view(outputs)["tokens"] == expected["tokens"][9:]

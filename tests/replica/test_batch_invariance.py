"""What a request produces depends only on the request: not on batching, chunking or caching."""

from functools import partial
from itertools import chain

import msgspec
import pytest

from stoker.messages import Submit
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids

PROMPT = random_ids(251, seed=1)  # Its output crosses the end of a block and of a segment.
COMMON = {"max_tokens": 24, "logprobs": 3}
SAMPLED = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1}
PROBES = [
    submit(100, PROMPT, temperature=0, **COMMON),
    submit(101, PROMPT, **SAMPLED, **COMMON),
    submit(102, PROMPT, **SAMPLED, **COMMON, frequency_penalty=0.5, prompt_logprobs=2),
]
OTHERS = [submit(i, random_ids(3 + 19 * i, i), max_tokens=60 + i, seed=i) for i in range(15)]

W4A8 = {"quantization": "w4a8", "cache_dtype": "fp8"}
QUANTIZED = [("qwen3", {"quantization": "w8a8"})]
QUANTIZED += [(family, W4A8) for family in ("gemma3_text", "qwen3_next", "glm_moe_dsa")]
# One family for each kind of layer. The tests in tests/models cover every family.
FAMILIES = ["llama", "mistral", "gemma3_text", "qwen3_next", "deepseek_v3", "glm_moe_dsa"]


@pytest.fixture(scope="module", params=[(family, {}) for family in FAMILIES] + QUANTIZED, ids=str)
def load(request, tiny):
    family, precision = request.param
    return partial(load_replica, tiny(family), **precision)


@pytest.fixture(scope="module")
def alone(load):
    """The answer to each probe when it runs by itself, without prefix caching."""
    core = load(prefix_caching=False)
    return [answer(*run(core, probe)) for probe in PROBES]


@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 1},
        {"chunk": 7, "threads": 1},
        {"chunk": 64, "threads": 5},
        {"eager": True, "block_size": 48},
        {"seqs": 2},
    ],
    ids=str,
)
def test_among_other_requests_under_any_settings(load, alone, options):
    others = OTHERS[:2] if options.get("chunk") == 1 else OTHERS
    outputs = run(load(**options), *others[::2], *PROBES, *others[1::2])
    assert [answer(o) for o in outputs if o[0].id >= 100] == alone


def test_on_a_cache_hit(load, alone):
    core = load()
    run(core, submit(0, PROMPT, max_tokens=1))
    outputs = run(core, *PROBES)
    assert [o[0].cached for o in outputs] == [240, 240, 0]  # The last needs the prompt's logits.
    assert list(map(answer, outputs)) == alone


def test_after_preemption(load, alone):
    for probe, expected in zip(PROBES, alone, strict=True):
        core = load(seqs=1, policy="priority")
        core.add_request(msgspec.structs.replace(probe, priority=1))
        outputs = []
        while sum(output.token is not None for output in outputs) < 9:
            outputs += chain.from_iterable(core.step())
        core.add_request(submit(0, random_ids(15, 0), max_tokens=20))
        while core.busy:
            outputs += chain.from_iterable(core.step())
        assert core.scheduler.num_preemptions
        assert answer([output for output in outputs if output.id]) == expected


def test_in_the_smallest_cache(load, alone):
    core = load(blocks=19, max_len=300)
    outputs = run(core, submit(0, random_ids(15, 0), max_tokens=200), *PROBES)
    assert list(map(answer, outputs[1:])) == alone


def test_the_next_turn_of_a_conversation_is_cached(load):
    core = load()
    (reply,) = run(core, submit(0, PROMPT, max_tokens=60))
    turn = submit(0, PROMPT + [output.token for output in reply] + [5] * 30, **COMMON)
    # As when a template drops the reasoning from an earlier reply.
    rewritten = submit(1, PROMPT[:-3] + [5] * 30, **COMMON)

    outputs = [*run(core, turn), *run(core, rewritten)]

    assert [o[0].cached for o in outputs] == [304, 240]
    uncached = run(load(prefix_caching=False), turn, rewritten)
    assert list(map(answer, outputs)) == list(map(answer, uncached))


def test_with_its_first_tokens_sent_back_as_prompt(load, alone):
    core = load(prefix_caching=False)
    for probe, expected in zip(PROBES[:2], alone, strict=False):
        prompt = PROMPT + [token for token, _, _ in expected["tokens"][:9]]
        sampling = msgspec.structs.replace(probe.sampling, max_tokens=15)
        (outputs,) = run(core, Submit(0, prompt, len(prompt), sampling))
        assert answer(outputs)["tokens"] == expected["tokens"][9:]

"""What a request produces depends only on the request."""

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
WITNESSES = [
    submit(100, PROMPT, temperature=0, **COMMON),
    submit(101, PROMPT, **SAMPLED, **COMMON),
    submit(102, PROMPT, **SAMPLED, **COMMON, frequency_penalty=0.5, prompt_logprobs=2),
]
CROWD = [submit(i, random_ids(3 + 19 * i, i), max_tokens=60 + i, seed=i) for i in range(15)]

W4A8 = {"quantization": "w4a8", "cache_dtype": "fp8"}
QUANTIZED = [("qwen3", {"quantization": "w8a8"})]
QUANTIZED += [(family, W4A8) for family in ("gemma3_text", "qwen3_next", "glm_moe_dsa")]
# One of each kind of layer. tests/models/test_served.py takes every family.
KINDS = ["llama", "mistral", "gemma3_text", "qwen3_next", "deepseek_v3", "glm_moe_dsa"]


@pytest.fixture(scope="module", params=[(family, {}) for family in KINDS] + QUANTIZED, ids=str)
def load(request, tiny):
    family, precision = request.param
    return partial(load_replica, tiny(family), **precision)


@pytest.fixture(scope="module")
def alone(load):
    replica = load(prefix_caching=False)
    return [answer(*run(replica, witness)) for witness in WITNESSES]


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
def test_in_a_crowd_under_any_settings(load, alone, options):
    crowd = CROWD[:2] if options.get("chunk") == 1 else CROWD
    outputs = run(load(**options), *crowd[::2], *WITNESSES, *crowd[1::2])
    assert [answer(o) for o in outputs if o[0].id >= 100] == alone


def test_on_a_cache_hit(load, alone):
    replica = load()
    run(replica, submit(0, PROMPT, max_tokens=1))
    outputs = run(replica, *WITNESSES)
    assert [o[0].cached for o in outputs] == [240, 240, 0]  # The last needs the prompt's logits.
    assert list(map(answer, outputs)) == alone


def test_after_preemption(load, alone):
    for witness, expected in zip(WITNESSES, alone, strict=True):
        replica = load(seqs=1, policy="priority")
        replica.take(msgspec.structs.replace(witness, priority=1))
        outputs = []
        while sum(output.token is not None for output in outputs) < 9:
            outputs += chain.from_iterable(replica.step())
        replica.take(submit(0, random_ids(15, 0), max_tokens=20))
        while replica.busy:
            outputs += chain.from_iterable(replica.step())
        assert replica.scheduler.preemptions
        assert answer([output for output in outputs if output.id]) == expected


def test_in_the_smallest_cache(load, alone):
    replica = load(blocks=19, max_len=300)
    outputs = run(replica, submit(0, random_ids(15, 0), max_tokens=200), *WITNESSES)
    assert list(map(answer, outputs[1:])) == alone


def test_the_next_turn_of_a_conversation_is_cached(load):
    replica = load()
    (reply,) = run(replica, submit(0, PROMPT, max_tokens=60))
    turn = submit(0, PROMPT + [output.token for output in reply] + [5] * 30, **COMMON)
    # As when a template drops the reasoning from an earlier reply.
    rewritten = submit(1, PROMPT[:-3] + [5] * 30, **COMMON)

    outputs = [*run(replica, turn), *run(replica, rewritten)]

    assert [o[0].cached for o in outputs] == [304, 240]
    uncached = run(load(prefix_caching=False), turn, rewritten)
    assert list(map(answer, outputs)) == list(map(answer, uncached))


def test_with_its_first_tokens_sent_back_as_prompt(load, alone):
    replica = load(prefix_caching=False)
    for witness, expected in zip(WITNESSES[:2], alone, strict=False):
        prompt = PROMPT + [token for token, _, _ in expected["tokens"][:9]]
        sampling = msgspec.structs.replace(witness.sampling, max_tokens=15)
        (outputs,) = run(replica, Submit(0, prompt, len(prompt), sampling))
        assert answer(outputs)["tokens"] == expected["tokens"][9:]

"""Launching a step before the last one's tokens are known changes no bit. Nor does a retreat."""

import random
from itertools import chain

import msgspec
import pytest
import torch

from stoker.config import SpeculationConfig
from stoker.messages import Abort, Grammar, Guidance, Vocabulary
from stoker.replica import guides
from stoker.replica.runner import Runner
from stoker.text.tokenizer import Tokenizer
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids

KINDS = ["llama", "gemma3_text", "qwen3_next", "glm_moe_dsa"]


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def requests(folder):
    ends = tuple(Tokenizer(folder).encode("</s><|end|>", special=False))
    grammar = Grammar("regex", r"(\[( fire| coal|[ab]){2,4}\]){4}", "")
    kinds = [
        {"max_tokens": 1},
        {"max_tokens": 0, "prompt_logprobs": 1},
        {"stop_ids": frozenset(range(0, 576, 11))},
        {"frequency_penalty": 1, "repetition_penalty": 1.3, "prompt_logprobs": 0},
        {
            "allowed_ids": (1, 2, 3),
            "bad_words": ((1, 2),),
            "stop_ids": frozenset([3]),
            "min_tokens": 20,
        },
        {"allowed_ids": (7,), "bad_words": ((7, 7),)},
        {
            "guidance": Guidance(Vocabulary(str(folder), ends), grammar, None, None),
            "stop_ids": frozenset(ends),
        },
    ]
    common = {"max_tokens": 50, "logprobs": 1}
    # They share prefixes, and their outputs end blocks at different steps.
    return [submit(i, random_ids(1 + 9 * i, 0), seed=i, **common | kinds[i % 7]) for i in range(14)]


@pytest.fixture(scope="module")
def expected(folder, requests):
    return list(map(answer, run(load_replica(folder, prefix_caching=False), *requests)))


@pytest.mark.parametrize("options", [{}, {"chunk": 13, "blocks": 14, "max_len": 170}], ids=str)
def test_with_stops_penalties_grammars_and_preemption(
    folder, requests, expected, options, monkeypatch
):
    fed, launch = [], Runner.launch
    monkeypatch.setattr(
        Runner, "launch", lambda *a, **k: fed.append(k["fed"] is not None) or launch(*a, **k)
    )
    replica = load_replica(folder, overlap=True, **options)
    assert list(map(answer, run(replica, *requests))) == expected

    # Without grammars, since a mask's timing decides how often a step waits for it.
    fed.clear()
    run(load_replica(folder, overlap=True, **options), *requests[:6])
    assert sum(fed) > len(fed) / 2

    # What was published is under the keys of real tokens.
    turns = [
        submit(0, r.tokens + [t for t, *_ in e["tokens"]], max_tokens=3, logprobs=0)
        for r, e in zip(requests, expected, strict=True)
    ]
    (outputs,) = run(replica, turns[10])
    assert options or outputs[0].cached == 128
    assert answer(outputs) == answer(*run(load_replica(folder), turns[10]))


def test_with_aborts_resumptions_suspects_and_late_masks(folder, requests, expected, monkeypatch):
    monkeypatch.setattr(guides, "PATIENCE_MS", 0)
    rng, replica = random.Random(0), load_replica(folder, overlap=True, seqs=6)
    streams = {r.id: r for r in requests if r.sampling.prompt_logprobs is None}
    found = {number: [] for number in streams}
    for request in streams.values():
        replica.take(request)
    while replica.busy:
        for output in chain.from_iterable(replica.step()):
            found[output.id].append(output)
        if replica.busy and rng.random() < 0.2:
            replica.take(Abort([number := rng.choice(replica.numbers)]))
            known = streams[number].tokens + [output.token for output in found[number]]
            replica.take(
                msgspec.structs.replace(streams[number], tokens=known, alone=rng.random() < 0.3)
            )
    replica.scheduler.audit()
    assert [answer(outputs) for outputs in found.values()] == [expected[n] for n in found]


@pytest.mark.parametrize("mode", ["plain", "overlap", "guesses"])
def test_a_step_that_runs_out_of_memory_is_done_again_smaller(
    folder, requests, expected, mode, caplog
):
    ngram = SpeculationConfig(tokens=3, lookup_min=1, lookup_max=2) if mode == "guesses" else None
    replica = load_replica(
        folder, overlap=mode == "overlap", speculation=ngram, prefix_caching=False
    )
    replica.scheduler._pace, model = None, replica._runner.model
    norm, head = model.layers[-1].before_mlp, model.head.logits
    heads = iter([True])

    def late_in_the_step(x):  # When every cache has been written.
        if len(x) > 200:
            raise torch.OutOfMemoryError
        return norm(x)

    def in_the_draw(x):
        if next(heads, False):
            raise torch.OutOfMemoryError
        return head(x)

    model.layers[-1].before_mlp, model.head.logits = late_in_the_step, in_the_draw
    assert list(map(answer, run(replica, *requests))) == expected
    assert caplog.text.count("ran out of device memory") >= 2
    assert 64 <= replica.scheduler.step_tokens <= 200


def test_memory_that_no_smaller_step_would_find_ends_the_worker(tiny):
    def never(x):
        raise torch.OutOfMemoryError

    replica = load_replica(tiny())
    replica._runner.model.norm = never
    with pytest.raises(torch.OutOfMemoryError):
        run(replica, submit(0, random_ids(300, 0), max_tokens=1))

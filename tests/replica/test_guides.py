"""A grammar changes which tokens are chosen, and nothing else does."""

import os
import re
import signal
from itertools import chain

import msgspec
import psutil
import pytest

from stoker.config import SpeculationConfig
from stoker.messages import Abort, Grammar, Guidance, Thinking, Vocabulary
from stoker.text.tokenizer import Tokenizer
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids
from tests.support.server import wait_until

PATTERN = r"(\[( fire| coal|[ab]){2,4}\]){6}"


@pytest.fixture(scope="module")
def guided(tiny):
    ends = tuple(Tokenizer(tiny()).encode("</s><|end|>", special=False))

    def guided(number, pattern=PATTERN, kind="regex", thinking=None, **more):
        grammar = Grammar(kind, pattern, "")
        guidance = Guidance(Vocabulary(str(tiny()), ends), grammar, thinking, thinking and 9)
        rules = {"max_tokens": 150, "seed": number, "logprobs": 2, "stop_ids": frozenset(ends)}
        return submit(number, random_ids(30 + number, number), guidance=guidance, **rules | more)

    return guided


@pytest.fixture(scope="module")
def replica(tiny):
    return load_replica(tiny())


@pytest.fixture(scope="module")
def requests(guided):
    thinking = Thinking("<think>", "</think>", True)
    return [
        guided(0, temperature=0, prompt_logprobs=1),
        guided(1, frequency_penalty=0.5),
        guided(2, thinking=thinking),
        submit(3, random_ids(20, 3), max_tokens=60),
    ]


@pytest.fixture(scope="module")
def expected(replica, requests):
    return [answer(*run(replica, request)) for request in requests]


def text_of(tiny, answered):
    return Tokenizer(tiny()).decode([t for t, _, _ in answered["tokens"]], skip_special=True)


def matchers(replica):
    return psutil.Process(replica._guides._pool._parent.process.pid).children()


def step_until(replica, outputs, done):
    def step():
        outputs.extend(chain.from_iterable(replica.step()))
        return done()

    wait_until(lambda: any(step() for _ in range(20)))


def test_answers_match_and_end(tiny, expected):
    assert [each["tokens"][-1][2] for each in expected] == ["stop"] * 3 + ["length"]
    assert re.fullmatch(PATTERN, text_of(tiny, expected[0]))
    assert re.fullmatch(PATTERN, text_of(tiny, expected[1]))
    assert re.fullmatch(f"(?s).+</think>{PATTERN}", text_of(tiny, expected[2]))


@pytest.mark.parametrize("draft", [None, "llama"])
def test_guesses_chunks_and_preemption_change_no_bit(tiny, requests, expected, draft):
    ngram = SpeculationConfig(tokens=6, lookup_min=1, lookup_max=3)
    speculation = SpeculationConfig(tokens=4, model=str(tiny(draft))) if draft else ngram
    replica = load_replica(tiny(), speculation=speculation, chunk=24, blocks=10, max_len=150)
    replica._drafter.cost = 0

    assert [answer(*run(replica, request)) for request in requests[:3]] == expected[:3]
    assert any(kept for _, kept in replica.report().guesses)
    assert list(map(answer, run(replica, *requests))) == expected
    assert replica.report().preemptions


@pytest.mark.parametrize("cut", [1, 9, 12, 25, -1])
def test_a_replay_from_any_token_changes_no_bit(replica, requests, expected, cut):
    request, tokens = requests[2], expected[2]["tokens"]
    known = request.tokens + [token for token, _, _ in tokens[:cut]]
    resumed = run(replica, msgspec.structs.replace(request, tokens=known))
    assert answer(*resumed)["tokens"] == tokens[cut:]


def test_a_stuck_matcher_holds_up_nobody_and_a_dead_one_is_replaced(replica, requests, expected):
    outputs = []
    replica.take(requests[1])
    step_until(replica, outputs, lambda: len(outputs) > 5)
    stuck = matchers(replica)
    for each in stuck:
        os.kill(each.pid, signal.SIGSTOP)
    replica.take(requests[3])
    step_until(replica, outputs, lambda: any(o.ending for o in outputs))
    assert outputs[-1].id == 3
    for each in stuck:
        each.kill()
    step_until(replica, outputs, lambda: not replica.busy)

    assert [answer([o for o in outputs if o.id == i]) for i in (1, 3)] == expected[1::2]


def test_a_grammar_that_fails_half_way_ends_alone(replica, guided, requests, expected):
    doomed = guided(9, 'start: /[ab]{20}/ endless\nendless: "c" endless', "grammar")
    failed, *others = run(replica, doomed, *requests)
    assert len(failed) > 20
    assert failed[-1].ending == "grammar_failed"
    assert list(map(answer, others)) == expected


def test_a_grammar_that_kills_its_matchers_ends_alone(replica, guided):
    rules = "".join(f'A{i}: "a" A{i + 1}\n' for i in range(30000))
    (failed,) = run(replica, guided(9, f'start: A0\n{rules}A30000: "b"', "grammar"))
    assert [output.ending for output in failed] == ["grammar_failed"]


def test_a_matcher_is_given_back_however_its_sequence_ends(replica, requests):
    run(replica, requests[0])
    before = {each.pid for each in matchers(replica)}
    for _ in range(3):
        replica.take(requests[0])
        step_until(replica, outputs := [], lambda: outputs)
        replica.take(Abort([0]))
    assert not replica._guides._guides
    assert {each.pid for each in matchers(replica)} <= before

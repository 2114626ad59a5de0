"""A grammar changes which tokens are chosen, and nothing else does."""

import re
import signal
from itertools import chain

import msgspec
import psutil
import pytest

from stoker.config import SpeculationConfig
from stoker.grammar import matchers, pool
from stoker.messages import Abort, Grammar, Guidance, Thinking, Vocabulary
from stoker.text.tokenizer import Tokenizer
from tests.support.grammars import EXPLODING, SLOW_TO_COMPILE, is_alive, no_free_descriptors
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


def fork_server(replica):
    return psutil.Process(replica._guides._matchers._pool._server.process.pid)


def helpers(replica):
    return fork_server(replica).children()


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


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"speculation": SpeculationConfig(tokens=6, lookup_min=1)}],
    ids=["plain", "overlap", "speculation"],
)
def test_stop_ids_inside_a_grammar_change_no_bit(tiny, requests, expected, options):
    replica, stopping = load_replica(tiny(), **options), []
    for request, answered in zip(requests[:3], expected, strict=False):
        used = frozenset(token for token, _, _ in answered["tokens"])
        sampling = msgspec.structs.replace(request.sampling, stop_ids=used, min_tokens=150)
        stopping.append(msgspec.structs.replace(request, sampling=sampling))
    assert list(map(answer, run(replica, *stopping))) == expected[:3]


@pytest.mark.parametrize("cut", [1, 9, 12, 25, -1])
def test_a_replay_from_any_token_changes_no_bit(replica, requests, expected, cut):
    request, tokens = requests[2], expected[2]["tokens"]
    known = request.tokens + [token for token, _, _ in tokens[:cut]]
    resumed = run(replica, msgspec.structs.replace(request, tokens=known))
    assert answer(*resumed)["tokens"] == tokens[cut:]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("whom", ["helpers", "fork server", "both"])
def test_frozen_and_dead_processes_are_replaced_and_change_no_bit(
    replica, requests, expected, monkeypatch, whom, number
):
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 0.3)
    outputs = []
    replica.take(requests[1])
    step_until(replica, outputs, lambda: len(outputs) > 5)
    victims = [] if whom == "fork server" else helpers(replica)
    victims += [] if whom == "helpers" else [fork_server(replica)]
    for each in victims:
        each.send_signal(number)
    step_until(replica, outputs, lambda: not replica.busy)
    assert answer(outputs) == expected[1]

    def replaced():
        assert list(map(answer, run(replica, *requests))) == expected
        return not any(map(is_alive, victims))

    wait_until(replaced)


def test_a_frozen_helper_holds_up_no_free_stream_however_much_it_is_sent(
    replica, guided, requests, expected, monkeypatch
):
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 1e6)
    run(replica, *(guided(i, max_tokens=2) for i in range(8)))
    frozen = helpers(replica)
    for each in frozen:
        each.suspend()
    outputs = []
    for number in range(4, 8):  # Far more than a socket holds.
        replica.take(guided(number, f'start: "a" // {"x" * 900_000}', "grammar"))
    replica.take(requests[3])
    step_until(replica, outputs, lambda: any(o.ending for o in outputs))
    assert answer(outputs) == expected[3]
    for each in frozen:
        each.resume()
    step_until(replica, outputs, lambda: not replica.busy)
    assert [o.ending for o in outputs if o.ending] == ["length"] + ["stop"] * 4


def test_many_sequences_share_a_few_processes(replica, guided):
    crowd = [guided(i, f"[ab]{{3}}{i}", max_tokens=9) for i in range(100)]
    assert {outputs[-1].ending for outputs in run(replica, *crowd)} == {"stop"}
    assert 2 <= len(helpers(replica)) <= 5
    assert not any(helper.sequences for helper in replica._guides._matchers._shared)


def test_without_descriptors_a_sequence_waits(tiny, requests, expected, caplog):
    replica, outputs = load_replica(tiny()), []
    run(replica, requests[3])
    replica.take(requests[1])
    replica.take(requests[3])
    with no_free_descriptors():
        step_until(replica, outputs, lambda: any(o.ending for o in outputs))
    assert {output.id for output in outputs} == {3}
    assert caplog.text.count("run out of file descriptors") == 1
    step_until(replica, outputs := [], lambda: not replica.busy)
    assert answer(outputs) == expected[1]


def test_a_grammar_that_fails_half_way_ends_alone(replica, guided, requests, expected):
    doomed = guided(9, 'start: /[ab]{20}/ endless\nendless: "c" endless', "grammar")
    failed, *others = run(replica, doomed, *requests)
    assert len(failed) > 20
    assert failed[-1].ending == "grammar_failed"
    assert list(map(answer, others)) == expected


def test_a_grammar_that_crashes_its_helpers_ends_alone(replica, guided, requests, expected):
    rules = "".join(f'A{i}: "a" A{i + 1}\n' for i in range(30000))
    crashing = guided(9, f'start: A0\n{rules}A30000: "b"', "grammar")
    failed, *others = run(replica, crashing, *requests)
    assert [output.ending for output in failed] == ["grammar_failed"]
    assert list(map(answer, others)) == expected


def test_a_slow_grammar_holds_up_no_neighbour(replica, guided, requests, expected, monkeypatch):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 1e6)
    outputs, slow = [], range(10, 14)
    for number in slow:  # In every helper.
        replica.take(guided(number, SLOW_TO_COMPILE + f"// {number}", "grammar"))
    step_until(replica, outputs, lambda: len(replica._guides._guides) == len(slow))
    replica.take(requests[1])
    step_until(replica, outputs, lambda: any(o.ending for o in outputs))
    assert answer(outputs) == expected[1]
    replica.take(Abort(list(slow)))
    for each in helpers(replica):
        each.kill()


def test_choices_that_explode_half_way_end_alone(replica, guided, requests, expected, monkeypatch):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 0.1)
    monkeypatch.setattr(matchers, "ISOLATED_SECONDS", 0.1)
    exploding = [guided(i, EXPLODING, "grammar", min_tokens=150) for i in (10, 11)]
    outputs = run(replica, *requests, *exploding)
    assert list(map(answer, outputs[:4])) == expected
    assert all(len(each) > 5 and each[-1].ending == "grammar_failed" for each in outputs[4:])


def test_a_grammar_that_keeps_the_gil_leaves_the_shared_helpers(replica, guided, monkeypatch):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 1e6)
    known, outputs = replica._guides._matchers, []
    replica.take(guided(9, EXPLODING, "grammar", min_tokens=150))
    step_until(replica, outputs, lambda: known._isolated and known._isolated.sequences)
    (matcher,) = known._known
    assert not matcher.failed
    assert not any(helper.sequences for helper in known._shared)
    replica.take(Abort([9]))


def test_suspects_that_are_innocent_change_no_bit(replica, requests, expected, monkeypatch):
    monkeypatch.setattr(matchers, "TURN_SECONDS", 0)
    outputs, known = [], replica._guides._matchers
    for request in requests:
        replica.take(request)
    for _ in range(3):
        wanted = len(outputs) + 12
        wait_until(lambda n=wanted: outputs.extend(chain(*replica.step())) or len(outputs) > n)
        for matcher in known._known:
            known._isolate(matcher, 0)
    step_until(replica, outputs, lambda: not replica.busy)
    assert [answer([o for o in outputs if o.id == i]) for i in range(4)] == expected


def test_a_matcher_is_given_back_however_its_sequence_ends(replica, requests):
    for _ in range(3):
        replica.take(requests[0])
        step_until(replica, outputs := [], lambda: outputs)
        replica.take(Abort([0]))
    assert not replica._guides._guides
    assert not replica._guides._matchers._placed

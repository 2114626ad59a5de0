"""Structured output follows its grammar, and gives the same bits whatever befalls its helpers."""

import re
import signal
from itertools import chain

import msgspec
import psutil
import pytest

from stoker.config import SpeculativeConfig
from stoker.ipc.engine_messages import Grammar, ReasoningConfig, StructuredOutputSpec, Vocabulary
from stoker.structured_output import matchers, pool
from stoker.text.tokenizer import Tokenizer
from tests.support.grammars import EXPLODING, SLOW_TO_COMPILE, is_alive, no_free_descriptors
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids
from tests.support.server import wait_until

PATTERN = r"(\[( fire| coal|[ab]){2,4}\]){6}"


@pytest.fixture(scope="module")
def structured(tiny):
    """A function that makes a request with structured output."""
    ends = tuple(Tokenizer(tiny()).encode("</s><|end|>", special=False))

    def structured(request_id, pattern=PATTERN, kind="regex", thinking=None, **more):
        grammar = Grammar(kind, pattern, "")
        structured_output = StructuredOutputSpec(
            Vocabulary(str(tiny()), ends), grammar, thinking, thinking and 9
        )
        settings = {
            "max_tokens": 150,
            "seed": request_id,
            "logprobs": 2,
            "stop_token_ids": frozenset(ends),
        }
        return make_request(
            request_id,
            random_ids(30 + request_id, request_id),
            structured_output=structured_output,
            **settings | more,
        )

    return structured


@pytest.fixture(scope="module")
def core(tiny):
    return load_engine_core(tiny())


@pytest.fixture(scope="module")
def requests(structured):
    thinking = ReasoningConfig("<think>", "</think>", True)
    return [
        structured(0, temperature=0, prompt_logprobs=1),
        structured(1, frequency_penalty=0.5),
        structured(2, thinking=thinking),
        make_request(3, random_ids(20, 3), max_tokens=60),
    ]


@pytest.fixture(scope="module")
def expected(core, requests):
    """The answer to each request when it runs alone."""
    return [client_view(*run_requests(core, request)) for request in requests]


def text_of(tiny, answered):
    return Tokenizer(tiny()).decode([t for t, _, _ in answered["tokens"]], skip_special=True)


def fork_server(core):
    return psutil.Process(core._structured_output._matchers._pool._server.process.pid)


def helpers(core):
    return fork_server(core).children()


def step_until(core, outputs, done):
    """Step, adding to `outputs`, until `done()` is true."""

    def step():
        outputs.extend(chain.from_iterable(core.step()))
        return done()

    wait_until(lambda: any(step() for _ in range(20)))


def test_answers_match_and_end(tiny, expected):
    assert [each["tokens"][-1][2] for each in expected] == ["stop"] * 3 + ["length"]
    assert re.fullmatch(PATTERN, text_of(tiny, expected[0]))
    assert re.fullmatch(PATTERN, text_of(tiny, expected[1]))
    assert re.fullmatch(f"(?s).+</think>{PATTERN}", text_of(tiny, expected[2]))


@pytest.mark.parametrize("draft", [None, "llama"])
def test_draft_tokens_chunks_and_preemption_change_no_bit(tiny, requests, expected, draft):
    ngram = SpeculativeConfig(num_speculative_tokens=6, prompt_lookup_min=1, prompt_lookup_max=3)
    speculation = (
        SpeculativeConfig(num_speculative_tokens=4, model=str(tiny(draft))) if draft else ngram
    )
    core = load_engine_core(
        tiny(), speculation=speculation, draft_cost=0, chunk=24, blocks=10, max_len=150
    )

    assert [client_view(*run_requests(core, request)) for request in requests[:3]] == expected[:3]
    assert any(num_accepted for _, num_accepted in core.scheduler.make_stats().spec_decode_counts)
    assert list(map(client_view, run_requests(core, *requests))) == expected
    assert core.scheduler.make_stats().num_preemptions


@pytest.mark.parametrize("draft", [None, "llama"])
def test_tokens_that_the_grammar_dictates_take_no_step_of_their_own(tiny, core, structured, draft):
    request = structured(0, "[ab]Jumpy wizards vex 0123456789[ab]QUICK BROWN FOX[ab]")
    speculation = SpeculativeConfig(num_speculative_tokens=11, model=draft and str(tiny(draft)))
    drafting = load_engine_core(tiny(), speculation=speculation)

    (outputs,) = run_requests(drafting, request)

    assert client_view(outputs) == client_view(*run_requests(core, request))
    counts = drafting.scheduler.make_stats().spec_decode_counts
    assert all(num_accepted == num_drafts for num_drafts, num_accepted in counts)
    assert sum(num_accepted for _, num_accepted in counts) > len(outputs) / 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_scheduling": True},
        {"speculation": SpeculativeConfig(num_speculative_tokens=6, prompt_lookup_min=1)},
    ],
    ids=["plain", "async", "speculation"],
)
def test_stop_ids_inside_a_grammar_change_no_bit(tiny, requests, expected, options):
    core = load_engine_core(tiny(), **options)
    stopping = []
    for request, answered in zip(requests[:3], expected, strict=False):
        used = frozenset(token for token, _, _ in answered["tokens"])
        sampling = msgspec.structs.replace(request.sampling, stop_token_ids=used, min_tokens=150)
        stopping.append(msgspec.structs.replace(request, sampling=sampling))
    assert list(map(client_view, run_requests(core, *stopping))) == expected[:3]


@pytest.mark.parametrize("cut", [1, 9, 12, 25, -1])
def test_resubmitting_from_any_token_changes_no_bit(core, requests, expected, cut):
    request = requests[2]
    tokens = expected[2]["tokens"]
    so_far = request.all_token_ids + [token for token, _, _ in tokens[:cut]]
    resumed = run_requests(core, msgspec.structs.replace(request, all_token_ids=so_far))
    assert client_view(*resumed)["tokens"] == tokens[cut:]


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("whom", ["helpers", "fork server", "both"])
def test_frozen_and_dead_processes_are_replaced_and_change_no_bit(
    core, requests, expected, monkeypatch, whom, signal_number
):
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 0.3)
    outputs = []
    core.add_request(requests[1])
    step_until(core, outputs, lambda: len(outputs) > 5)
    victims = [] if whom == "fork server" else helpers(core)
    victims += [] if whom == "helpers" else [fork_server(core)]
    for each in victims:
        each.send_signal(signal_number)
    step_until(core, outputs, lambda: not core.has_requests)
    assert client_view(outputs) == expected[1]

    def replaced():
        assert list(map(client_view, run_requests(core, *requests))) == expected
        return not any(map(is_alive, victims))

    wait_until(replaced)


def test_a_frozen_helper_holds_up_no_unconstrained_request_however_much_it_is_sent(
    core, structured, requests, expected, monkeypatch
):
    monkeypatch.setattr(pool, "FROZEN_SECONDS", 1e6)
    run_requests(core, *(structured(i, max_tokens=2) for i in range(8)))
    frozen = helpers(core)
    for each in frozen:
        each.suspend()
    outputs = []
    for request_id in range(4, 8):  # Far more than a socket holds.
        core.add_request(structured(request_id, f'start: "a" // {"x" * 900_000}', "grammar"))
    core.add_request(requests[3])
    step_until(core, outputs, lambda: any(o.finish_reason for o in outputs))
    assert client_view(outputs) == expected[3]
    for each in frozen:
        each.resume()
    step_until(core, outputs, lambda: not core.has_requests)
    assert [o.finish_reason for o in outputs if o.finish_reason] == ["length"] + ["stop"] * 4


def test_many_sequences_share_a_few_processes(core, structured):
    requests = [structured(i, f"[ab]{{3}}{i}", max_tokens=9) for i in range(100)]
    assert {outputs[-1].finish_reason for outputs in run_requests(core, *requests)} == {"stop"}
    assert 2 <= len(helpers(core)) <= 5
    assert not any(helper.matcher_ids for helper in core._structured_output._matchers._shared)


def test_without_file_descriptors_a_sequence_waits(tiny, requests, expected, caplog):
    core = load_engine_core(tiny())
    outputs = []
    run_requests(core, requests[3])
    core.add_request(requests[1])
    core.add_request(requests[3])
    with no_free_descriptors():
        step_until(core, outputs, lambda: any(o.finish_reason for o in outputs))
    assert {output.request_id for output in outputs} == {3}
    assert caplog.text.count("run out of file descriptors") == 1
    step_until(core, outputs := [], lambda: not core.has_requests)
    assert client_view(outputs) == expected[1]


def test_a_grammar_that_fails_half_way_ends_alone(core, structured, requests, expected):
    dead_end = structured(9, 'start: /[ab]{20}/ endless\nendless: "c" endless', "grammar")
    failed, *others = run_requests(core, dead_end, *requests)
    assert len(failed) > 20
    assert failed[-1].finish_reason == "grammar_failed"
    assert list(map(client_view, others)) == expected


def test_a_grammar_that_crashes_its_helpers_ends_alone(core, structured, requests, expected):
    rules = "".join(f'A{i}: "a" A{i + 1}\n' for i in range(30000))
    crashing = structured(9, f'start: A0\n{rules}A30000: "b"', "grammar")
    failed, *others = run_requests(core, crashing, *requests)
    assert [output.finish_reason for output in failed] == ["grammar_failed"]
    assert list(map(client_view, others)) == expected


def test_a_slow_grammar_holds_up_no_other_request(
    core, structured, requests, expected, monkeypatch
):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 1e6)
    outputs = []
    slow = range(10, 14)
    for request_id in slow:  # In every helper.
        core.add_request(structured(request_id, SLOW_TO_COMPILE + f"// {request_id}", "grammar"))
    step_until(core, outputs, lambda: len(core._structured_output._matcher_by_request) == len(slow))
    core.add_request(requests[1])
    step_until(core, outputs, lambda: any(o.finish_reason for o in outputs))
    assert client_view(outputs) == expected[1]
    core.abort_requests(list(slow))
    for each in helpers(core):
        each.kill()


def test_choices_that_explode_half_way_end_alone(core, structured, requests, expected, monkeypatch):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 0.1)
    monkeypatch.setattr(matchers, "ISOLATED_SECONDS", 0.1)
    exploding = [structured(i, EXPLODING, "grammar", min_tokens=150) for i in (10, 11)]
    outputs = run_requests(core, *requests, *exploding)
    assert list(map(client_view, outputs[:4])) == expected
    assert all(len(each) > 5 and each[-1].finish_reason == "grammar_failed" for each in outputs[4:])


def test_a_grammar_that_keeps_the_gil_leaves_the_shared_helpers(core, structured, monkeypatch):
    monkeypatch.setattr(matchers, "SHARED_SECONDS", 1e6)
    all_matchers = core._structured_output._matchers
    outputs = []
    core.add_request(structured(9, EXPLODING, "grammar", min_tokens=150))
    step_until(core, outputs, lambda: all_matchers._isolated and all_matchers._isolated.matcher_ids)
    (matcher,) = all_matchers._known
    assert not matcher.has_failed
    assert not any(helper.matcher_ids for helper in all_matchers._shared)
    core.abort_requests([9])


def test_isolating_harmless_grammars_changes_no_bit(core, requests, expected, monkeypatch):
    monkeypatch.setattr(matchers, "TURN_SECONDS", 0)
    outputs = []
    all_matchers = core._structured_output._matchers
    for request in requests:
        core.add_request(request)
    for _ in range(3):
        wanted = len(outputs) + 12
        step_until(core, outputs, lambda wanted=wanted: len(outputs) > wanted)
        for matcher in all_matchers._known:
            all_matchers._isolate(matcher, 0)
    step_until(core, outputs, lambda: not core.has_requests)
    assert [client_view([o for o in outputs if o.request_id == i]) for i in range(4)] == expected


def test_a_matcher_is_released_however_its_sequence_ends(core, requests):
    for _ in range(3):
        core.add_request(requests[0])
        step_until(core, outputs := [], lambda: outputs)
        core.abort_requests([0])
    assert not core._structured_output._matcher_by_request
    assert not core._structured_output._matchers._placed

"""Async scheduling changes no bit, and nor does rolling back a step that runs out of memory."""

import random
from itertools import chain

import msgspec
import pytest
import torch

from stoker.config import SpeculativeConfig
from stoker.ipc.engine_messages import Grammar, StructuredOutputSpec, Vocabulary
from stoker.text.tokenizer import Tokenizer
from stoker.worker import structured_output
from stoker.worker.forward_runner import ForwardRunner
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids

# Between them, the first two have every kind of KV cache group.
FAMILIES = [
    "gemma3_text",
    "qwen3_next",
    pytest.param("llama", marks=pytest.mark.full),
    pytest.param("glm_moe_dsa", marks=pytest.mark.full),
]


@pytest.fixture(scope="module", params=FAMILIES)
def directory(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def requests(directory):
    ends = tuple(Tokenizer(directory).encode("</s><|end|>", special=False))
    grammar = Grammar("regex", r"(\[( fire| coal|[ab]){2,4}\]){4}", "")
    kinds = [
        {"max_tokens": 1},
        {"max_tokens": 0, "prompt_logprobs": 1},
        {"stop_token_ids": frozenset(range(0, 576, 11))},
        {"frequency_penalty": 1, "repetition_penalty": 1.3, "prompt_logprobs": 0},
        {
            "allowed_token_ids": (1, 2, 3),
            "bad_words_token_ids": ((1, 2),),
            "stop_token_ids": frozenset([3]),
            "min_tokens": 20,
        },
        {"allowed_token_ids": (7,), "bad_words_token_ids": ((7, 7),)},
        {
            "structured_output": StructuredOutputSpec(
                Vocabulary(str(directory), ends), grammar, None, None
            ),
            "stop_token_ids": frozenset(ends),
        },
    ]
    common = {"max_tokens": 50, "logprobs": 1}
    # They share prefixes, and their outputs end blocks at different steps.
    return [
        make_request(i, random_ids(1 + 9 * i, 0), seed=i, **common | kinds[i % 7])
        for i in range(14)
    ]


@pytest.fixture(scope="module")
def expected(directory, requests):
    return list(
        map(client_view, run_requests(load_engine_core(directory, prefix_caching=False), *requests))
    )


@pytest.mark.parametrize("options", [{}, {"chunk": 13, "blocks": 14, "max_len": 170}], ids=str)
def test_with_stops_penalties_grammars_and_preemption(
    directory, requests, expected, options, monkeypatch
):
    ran_ahead = []  # For each forward pass, whether it began before the last tokens were known.
    launch = ForwardRunner.launch

    def recording_launch(*args, **kwargs):
        ran_ahead.append(kwargs["prev_sampled_ids"] is not None)
        return launch(*args, **kwargs)

    monkeypatch.setattr(ForwardRunner, "launch", recording_launch)
    core = load_engine_core(directory, async_scheduling=True, **options)
    assert list(map(client_view, run_requests(core, *requests))) == expected

    # Without grammars, since a mask's timing decides how often a step waits for it.
    ran_ahead.clear()
    run_requests(load_engine_core(directory, async_scheduling=True, **options), *requests[:6])
    assert ran_ahead.count(True) > len(ran_ahead) / 2

    # Blocks were cached under the hashes of real tokens, not of placeholders.
    turns = [
        make_request(0, r.all_token_ids + [t for t, *_ in e["tokens"]], max_tokens=3, logprobs=0)
        for r, e in zip(requests, expected, strict=True)
    ]
    (outputs,) = run_requests(core, turns[10])
    assert options or outputs[0].num_cached_tokens == 128
    assert client_view(outputs) == client_view(
        *run_requests(load_engine_core(directory), turns[10])
    )


def test_with_aborts_resubmissions_isolation_and_late_masks(
    directory, requests, expected, monkeypatch
):
    monkeypatch.setattr(structured_output, "NEXT_MASK_WAIT_SECONDS", 0)
    rng = random.Random(0)
    core = load_engine_core(directory, async_scheduling=True, seqs=6)
    resumable = {r.request_id: r for r in requests if r.sampling.prompt_logprobs is None}
    found = {request_id: [] for request_id in resumable}
    for request in resumable.values():
        core.add_request(request)
    while core.has_requests:
        for output in chain.from_iterable(core.step()):
            found[output.request_id].append(output)
        if core.has_requests and rng.random() < 0.2:
            request = resumable[rng.choice(core.request_ids)]
            core.abort_requests([request.request_id])
            so_far = request.all_token_ids + [
                output.new_token_id for output in found[request.request_id]
            ]
            core.add_request(
                msgspec.structs.replace(request, all_token_ids=so_far, isolated=rng.random() < 0.3)
            )
    core.scheduler.check_invariants()
    assert [client_view(outputs) for outputs in found.values()] == [expected[n] for n in found]


@pytest.mark.parametrize("mode", ["plain", "async", "speculation"])
def test_a_step_that_runs_out_of_memory_is_rolled_back_and_retried_smaller(
    directory, requests, expected, mode, caplog
):
    ngram = (
        SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)
        if mode == "speculation"
        else None
    )
    core = load_engine_core(
        directory, async_scheduling=mode == "async", speculation=ngram, prefix_caching=False
    )
    core.scheduler.time_model = None
    model = core._runner.model
    norm = model.layers[-1].mlp_norm
    head = model.lm_head.logits
    head_failures = iter([True])

    def late_in_the_step(x):  # When every cache has been written.
        if len(x) > 200:
            raise torch.OutOfMemoryError
        return norm(x)

    def while_sampling(x, *rest):
        if next(head_failures, False):
            raise torch.OutOfMemoryError
        return head(x, *rest)

    model.layers[-1].mlp_norm, model.lm_head.logits = late_in_the_step, while_sampling
    assert list(map(client_view, run_requests(core, *requests))) == expected
    assert caplog.text.count("ran out of device memory") >= 2
    assert 64 <= core.scheduler.max_num_batched_tokens <= 200


def test_running_out_of_memory_in_the_smallest_step_ends_the_worker(tiny):
    def out_of_memory(x):
        raise torch.OutOfMemoryError

    core = load_engine_core(tiny())
    core._runner.model.norm = out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        run_requests(core, make_request(0, random_ids(300, 0), max_tokens=1))

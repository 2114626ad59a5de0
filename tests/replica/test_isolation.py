"""One request's trouble is its own."""

import shutil

import pytest
import torch

from stoker.messages import Abort
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids
from tests.support.tiny import read_weights, write_weights

POISON = 400


@pytest.fixture(scope="module")
def poisoned(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("poisoned"), dirs_exist_ok=True)
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    write_weights(folder, weights)
    return folder


@pytest.mark.parametrize("scores", [None, 1])
def test_nan_ends_one_request_and_stays_out_of_the_cache(poisoned, scores):
    prompt = random_ids(40, 1)
    rules = {"max_tokens": 20, "logprobs": 1, "allowed_ids": tuple(range(300))}
    witness, heir = submit(0, random_ids(9, 0), **rules), submit(2, prompt, **rules)
    bad = submit(1, [*prompt[:33], POISON, *prompt], max_tokens=5, prompt_logprobs=scores)
    expected = [answer(*run(load_replica(poisoned), each)) for each in (witness, heir)]
    replica = load_replica(poisoned, blocks=8, max_len=128)

    beside, failed = run(replica, witness, bad)
    (after,) = run(replica, heir)

    assert failed[-1].ending == "not_finite"
    assert not any(output.token is not None for output in failed)
    assert after[0].cached == 0
    assert [answer(beside), answer(after)] == expected


def test_rules_that_leave_no_token_end_one_request(tiny):
    stuck = submit(0, [1], max_tokens=5, allowed_ids=(7,), bad_words=((7, 7),))
    outputs, other = run(load_replica(tiny()), stuck, submit(1, [1], max_tokens=5))
    assert [(o.token, o.ending) for o in outputs] == [(7, None), (None, "all_masked")]
    assert len(other) == 5


def test_no_request_emits_the_token_forced_on_another(tiny):
    requests = [
        submit(i, random_ids(1 + 7 * i % 50, i), max_tokens=1 + i % 9, bias=((i, 100.0),))
        for i in range(60)
    ]
    for i, outputs in enumerate(run(load_replica(tiny(), seqs=13), *requests)):
        assert [output.token for output in outputs] == [i] * (1 + i % 9)


def test_only_equal_salts_share_a_prefix(tiny):
    replica, prompt = load_replica(tiny()), random_ids(70, 0)
    salts = [None, "a", "b", "unsalted", "a", None]
    hits = [run(replica, submit(0, prompt, salt, max_tokens=1))[0][0].cached for salt in salts]
    assert hits == [0, 0, 0, 0, 64, 64]


def test_eight_that_each_need_the_whole_pool_all_finish(tiny):
    replica = load_replica(tiny(), blocks=8, max_len=128)
    requests = [submit(i, random_ids(10, i), max_tokens=118) for i in range(8)]
    assert [len(outputs) for outputs in run(replica, *requests)] == [118] * 8


def test_late_and_repeated_aborts_are_harmless(tiny):
    replica = load_replica(tiny(), seqs=1, chunk=16)
    for i in range(3):
        replica.take(submit(i, random_ids(40, i), max_tokens=5))
    assert not any(replica.step())
    replica.take(Abort([0, 2, 2, 9]))
    assert len(run(replica, submit(3, [1], max_tokens=4))[0]) == 4

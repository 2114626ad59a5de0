"""What is loaded gives the bits of what is computed, and only the same model may load it."""

import json
import os
import shutil
import time

import pytest

from stoker.config import SpeculationConfig
from stoker.messages import Abort
from stoker.store.directory import Directory
from tests.support.inline import answer, load_replica, run, submit
from tests.support.oracle import random_ids
from tests.support.server import wait_until
from tests.support.store import Store, entries
from tests.support.tiny import read_weights, write_json, write_weights

IDS = random_ids(150, 1)
HIT = 128  # Of a recurrent model, whose snapshot lies a little before the prompt's end.


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr("stoker.scheduler.loads.MOMENT_SECONDS", 30)


def ask(replica, ids=IDS, **more):
    (outputs,) = run(replica, submit(0, ids, max_tokens=20, logprobs=3, seed=1, **more))
    return answer(outputs), outputs[0].loaded


def ask_anew(path, folder, ids=IDS, **options):
    with Store(path) as store:
        return ask(store.replica(folder, **options), ids)


@pytest.fixture(scope="module")
def cold(tiny):
    return ask(load_replica(tiny()))[0]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    ("family", "hit"),
    [*((f, 144) for f in ("llama", "mistral", "gemma3_text", "glm_moe_dsa")), ("qwen3_next", HIT)],
)
def test_every_kind_of_cache_comes_back_with_the_same_bits(tiny, tmp_path, family, hit, caching):
    folder, longer = tiny(family), IDS + random_ids(40, 2)
    plain = load_replica(folder, prefix_caching=False)
    expected = ask(plain)[0]
    assert ask_anew(tmp_path, folder, prefix_caching=caching, chunk=48) == (expected, 0)
    with Store(tmp_path) as store:
        replica = store.replica(folder, prefix_caching=caching)
        assert ask(replica) == (expected, hit)
        assert ask(replica, longer) == (ask(plain, longer)[0], 0 if caching else 144)


def test_a_state_is_stored_where_prompts_are_seen_to_part(tiny, tmp_path):
    folder, prompts = tiny("qwen3_next"), [IDS[:70] + random_ids(50, seed) for seed in (2, 3, 4)]
    results = [ask_anew(tmp_path, folder, ids, prefix_caching=False) for ids in prompts]
    assert [loaded for _, loaded in results] == [0, 0, 64]
    assert results[2][0] == ask(load_replica(folder), prompts[2])[0]


@pytest.mark.parametrize(
    "options",
    [
        {"cache_dtype": "fp8"},
        {"kernels": "portable"},
        {"block_size": 32, "blocks": 512},
        {"quantization": "w8a8"},
        {"dtype": "float16"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_settings_share_nothing(tiny, tmp_path, options):
    ask_anew(tmp_path, tiny())
    expected, loaded = ask_anew(tmp_path, tiny(), **options)
    assert loaded == 0
    again, loaded = ask_anew(tmp_path, tiny(), **options)
    assert (again, loaded > 0) == (expected, True)


@pytest.mark.parametrize("change", ["nothing", "config", "model.norm.weight", "lm_head.weight"])
def test_models_that_differ_in_one_number_share_nothing(tiny, tmp_path, change):
    ask_anew(tmp_path, tiny())
    other = shutil.copytree(tiny(), tmp_path / "other")
    if change == "config":
        config = json.loads((other / "config.json").read_text())
        write_json(other / "config.json", config | {"rms_norm_eps": 0.01})
    elif change != "nothing":
        weights = read_weights(other)
        weights[change].view(-1)[-1] += 1
        write_weights(other, weights)
    assert ask_anew(tmp_path, other)[1] == (144 if change == "nothing" else 0)


def test_salts_and_prompt_logprobs_are_honoured(tiny, tmp_path):
    scored = ask(load_replica(tiny()), prompt_logprobs=1)
    with Store(tmp_path) as store:
        ask(store.replica(tiny()), salt="a")
        store.flush()
        replica = store.replica(tiny())
        assert ask(replica, salt="a", prompt_logprobs=1) == scored
        replica = store.replica(tiny())
        assert [ask(replica, salt=salt)[1] for salt in (None, "b", "a")] == [0, 0, 144]


def test_a_draft_guesses_as_well_after_a_load(tiny, tmp_path, cold):
    guesses = []
    for loaded in (0, 144):
        with Store(tmp_path) as store:
            draft = SpeculationConfig(tokens=3, model=str(tiny()))
            replica = store.replica(tiny(), speculation=draft)
            replica._drafter.cost = 0
            assert ask(replica) == (cold, loaded)
            guesses.append(replica.report().guesses)
    assert guesses[0] == guesses[1] != []


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "magic": lambda path, _: flip(path, 0),
    "length": lambda path, _: flip(path, 85),
    "payload": lambda path, _: flip(path, 500),
    "padding": lambda path, _: flip(path, -1),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 4096),
    "empty": lambda path, _: os.truncate(path, 0),
    "grown": lambda path, _: os.truncate(path, path.stat().st_size + 1),
    "another's": lambda path, other: shutil.copy(other, path),
}


def test_a_slow_removal_of_a_corrupt_entry_spares_its_replacement(
    tiny, tmp_path, cold, monkeypatch
):
    ask_anew(tmp_path, tiny())
    flip(entries(tmp_path)[0], 500)
    remove = Directory.remove

    def slowly(self, path):
        time.sleep(1)
        return remove(self, path)

    monkeypatch.setattr(Directory, "remove", slowly)
    assert ask_anew(tmp_path, tiny())[1] < 144
    assert ask_anew(tmp_path, tiny()) == (cold, 144)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_no_answer_and_is_mended(tiny, tmp_path, cold, damage):
    ask_anew(tmp_path, tiny())
    files = entries(tmp_path)
    spare = shutil.copy(files[0], tmp_path / "spare")
    for path in files[1:]:
        DAMAGE[damage](path, spare)
    with Store(tmp_path) as store:
        result, loaded = ask(store.replica(tiny()))
    assert (result, loaded <= 16, store.report.corrupt > 0) == (cold, True, True)
    assert ask_anew(tmp_path, tiny()) == (cold, 144)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_files_that_go_between_look_up_and_read_are_misses(tiny, tmp_path, monkeypatch, family):
    from stoker.store import session

    expected, look_up = ask_anew(tmp_path, tiny(family))[0], session.longest_hit

    def look_up_and_delete(*arguments):
        found = look_up(*arguments)
        assert found[0]
        for path in entries(tmp_path)[::2]:
            path.unlink()
        return found

    monkeypatch.setattr(session, "longest_hit", look_up_and_delete)
    assert ask_anew(tmp_path, tiny(family))[0] == expected


def test_a_prefix_that_is_hit_in_the_pool_returns_to_the_store(tiny, tmp_path):
    with Store(tmp_path) as store:
        replica = store.replica(tiny())
        ask(replica)
        wait_until(lambda: len(entries(tmp_path)) == 10 and not store.tiers.disks[0].writing)
        shutil.rmtree(tmp_path / "stoker-kv-v1")
        ask(replica)
        wait_until(lambda: replica.offload.exchange() or len(entries(tmp_path)) == 10)


def test_what_gave_no_finite_answer_is_not_kept(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][301] = float("nan")
    write_weights(folder, weights)
    with Store(memory=1 << 24) as store:
        (outputs,) = run(store.replica(folder, chunk=64), submit(0, [301, *IDS], max_tokens=1))
    assert outputs[-1].ending == "not_finite"
    assert (store.report.used, store.report.written_bytes > 0) == (0, True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("caching", [True, False])
def test_a_crowd_in_a_small_pool_gets_the_same_answers(tiny, family, caching):
    prompts = [IDS[: 40 + 16 * (i % 4)] + random_ids(9 * (i % 3), i) for i in range(10)]
    crowd = [submit(i, ids, max_tokens=40, seed=i, logprobs=1) for i, ids in enumerate(prompts)]
    expected = list(map(answer, run(load_replica(tiny(family)), *crowd)))
    with Store(memory=1 << 26) as store:
        for _ in range(2):
            replica = store.replica(tiny(family), blocks=24, max_len=192, prefix_caching=caching)
            replica.take(submit(99, IDS, max_tokens=1))
            replica.offload.exchange()
            replica.take(Abort([99]))
            outputs = run(replica, *crowd)
            assert list(map(answer, outputs)) == expected
            store.flush()
    assert any(each[0].loaded for each in outputs)


def test_a_load_is_kept_for_all_that_wait_for_it_without_prefix_caching(tiny):
    crowd = [submit(i, IDS + random_ids(40, 10 + i), max_tokens=1) for i in range(6)]
    with Store(memory=1 << 24) as store:
        ask(store.replica(tiny()))
        store.flush()
        outputs = run(store.replica(tiny(), prefix_caching=False, chunk=32), *crowd)
    assert [each[0].loaded for each in outputs] == [144] * 6

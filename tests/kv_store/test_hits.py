"""Loaded blocks give the same bits as computed ones, and only the same model can load them."""

import json
import os
import shutil
import time

import pytest

from stoker.config import SpeculativeConfig
from stoker.ipc.engine_messages import AbortRequests
from stoker.kv_store import session
from stoker.kv_store.directory import StoreDirectory
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.kv_store import InProcessStore, entry_files
from tests.support.oracle import random_ids
from tests.support.quantizers import write_twins
from tests.support.server import wait_until
from tests.support.tiny import read_weights, write_json, write_weights

IDS = random_ids(150, 1)
RECURRENT_HIT = 128  # Tokens. A recurrent model's snapshot lies a little before the prompt's end.


@pytest.fixture(autouse=True)
def wait_for_loads(monkeypatch):
    """Let a request wait for its load, however slow the machine is."""
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)


def generate(core, ids=IDS, **more):
    """Return the answer, and the number of tokens that were loaded from the store."""
    (outputs,) = run_requests(core, make_request(0, ids, max_tokens=20, logprobs=3, seed=1, **more))
    return client_view(outputs), outputs[0].num_external_tokens


def generate_with_store(path, model_dir, ids=IDS, **options):
    """Generate on a new engine core, with a new store over the directory `path`."""
    with InProcessStore(path) as store:
        return generate(store.load_engine_core(model_dir, **options), ids)


@pytest.fixture(scope="module")
def cold(tiny):
    """The tiny llama's answer without a store."""
    return generate(load_engine_core(tiny()))[0]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    ("family", "hit"),
    [
        *((f, 144) for f in ("llama", "mistral", "gemma3_text", "glm_moe_dsa")),
        ("qwen3_next", RECURRENT_HIT),
        ("granitemoehybrid", RECURRENT_HIT),  # On the Transformers backend.
        ("lfm2", RECURRENT_HIT),
        ("llama4_text", 144),
    ],
)
def test_every_kind_of_cache_comes_back_with_the_same_bits(tiny, tmp_path, family, hit, caching):
    model_dir = tiny(family)
    longer = IDS + random_ids(40, 2)
    plain = load_engine_core(model_dir, prefix_caching=False)
    expected = generate(plain)[0]
    assert generate_with_store(tmp_path, model_dir, prefix_caching=caching, chunk=48) == (
        expected,
        0,
    )
    with InProcessStore(tmp_path) as store:
        core = store.load_engine_core(model_dir, prefix_caching=caching)
        assert generate(core) == (expected, hit)
        assert generate(core, longer) == (generate(plain, longer)[0], 0 if caching else 144)


def test_a_recurrent_state_is_stored_where_prompts_diverge(tiny, tmp_path):
    model_dir = tiny("qwen3_next")
    prompts = [IDS[:70] + random_ids(50, seed) for seed in (2, 3, 4)]
    results = [
        generate_with_store(tmp_path, model_dir, ids, prefix_caching=False) for ids in prompts
    ]
    assert [loaded for _, loaded in results] == [0, 0, 64]
    assert results[2][0] == generate(load_engine_core(model_dir), prompts[2])[0]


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
    generate_with_store(tmp_path, tiny())
    expected, loaded = generate_with_store(tmp_path, tiny(), **options)
    assert loaded == 0
    again, loaded = generate_with_store(tmp_path, tiny(), **options)
    assert (again, loaded > 0) == (expected, True)


def test_quantizing_the_rest_of_a_quantized_checkpoint_shares_nothing(tiny, tmp_path):
    quantized, _ = write_twins(tiny(), tmp_path, "gptq")
    generate_with_store(tmp_path / "store", quantized)
    assert generate_with_store(tmp_path / "store", quantized, quantization="w8a8")[1] == 0


@pytest.mark.parametrize("change", ["nothing", "config", "model.norm.weight", "lm_head.weight"])
def test_models_that_differ_in_one_number_share_nothing(tiny, tmp_path, change):
    generate_with_store(tmp_path, tiny())
    other = shutil.copytree(tiny(), tmp_path / "other")
    if change == "config":
        config = json.loads((other / "config.json").read_text())
        write_json(other / "config.json", config | {"rms_norm_eps": 0.01})
    elif change != "nothing":
        weights = read_weights(other)
        weights[change].view(-1)[-1] += 1
        write_weights(other, weights)
    assert generate_with_store(tmp_path, other)[1] == (144 if change == "nothing" else 0)


def test_salts_and_prompt_logprobs_are_honoured(tiny, tmp_path):
    with_logprobs = generate(load_engine_core(tiny()), prompt_logprobs=1)
    with InProcessStore(tmp_path) as store:
        generate(store.load_engine_core(tiny()), salt="a")
        store.flush()
        core = store.load_engine_core(tiny())
        assert generate(core, salt="a", prompt_logprobs=1) == with_logprobs
        core = store.load_engine_core(tiny())
        assert [generate(core, salt=salt)[1] for salt in (None, "b", "a")] == [0, 0, 144]


def test_a_draft_model_is_accepted_as_often_after_a_load(tiny, tmp_path, cold):
    counts = []
    for loaded in (0, 144):
        with InProcessStore(tmp_path) as store:
            draft = SpeculativeConfig(num_speculative_tokens=3, model=str(tiny()))
            core = store.load_engine_core(tiny(), speculation=draft, draft_cost=0)
            assert generate(core) == (cold, loaded)
            counts.append(core.make_stats().spec_decode_counts)
    assert counts[0] == counts[1] != []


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
    generate_with_store(tmp_path, tiny())
    flip(entry_files(tmp_path)[0], 500)
    remove = StoreDirectory.remove

    def slowly(self, path):
        time.sleep(1)
        return remove(self, path)

    monkeypatch.setattr(StoreDirectory, "remove", slowly)
    assert generate_with_store(tmp_path, tiny())[1] < 144
    assert generate_with_store(tmp_path, tiny()) == (cold, 144)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_no_answer_and_is_repaired(tiny, tmp_path, cold, damage):
    generate_with_store(tmp_path, tiny())
    files = entry_files(tmp_path)
    other_entry = shutil.copy(files[0], tmp_path / "other_entry")
    for path in files[1:]:
        DAMAGE[damage](path, other_entry)
    with InProcessStore(tmp_path) as store:
        result, loaded = generate(store.load_engine_core(tiny()))
    assert (result, loaded <= 16, store.report.corrupt_entries > 0) == (cold, True, True)
    assert generate_with_store(tmp_path, tiny()) == (cold, 144)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_files_that_go_between_look_up_and_read_are_misses(tiny, tmp_path, monkeypatch, family):
    expected, _ = generate_with_store(tmp_path, tiny(family))
    look_up = session.find_longest_hit

    def look_up_and_delete(*arguments):
        found = look_up(*arguments)
        assert found[0]
        for path in entry_files(tmp_path)[::2]:
            path.unlink()
        return found

    monkeypatch.setattr(session, "find_longest_hit", look_up_and_delete)
    assert generate_with_store(tmp_path, tiny(family))[0] == expected


def test_a_prefix_that_hits_in_the_prefix_cache_returns_to_the_store(tiny, tmp_path, cold):
    with InProcessStore(tmp_path) as store:
        core = store.load_engine_core(tiny())
        generate(core)
        wait_until(lambda: len(entry_files(tmp_path)) == 10 and not store.tiers.disks[0].is_writing)
        shutil.rmtree(tmp_path / "stoker-kv-v1")
        generate(core)
        wait_until(lambda: core.kv_connector.poll_store() or len(entry_files(tmp_path)) == 10)
    assert generate_with_store(tmp_path, tiny()) == (cold, 144)


def test_the_blocks_of_a_request_that_gave_nan_are_removed(tiny, tmp_path):
    model_dir = shutil.copytree(tiny(), tmp_path / "model")
    weights = read_weights(model_dir)
    weights["model.embed_tokens.weight"][301] = float("nan")
    write_weights(model_dir, weights)
    with InProcessStore(memory_bytes=1 << 24) as store:
        (outputs,) = run_requests(
            store.load_engine_core(model_dir, chunk=64), make_request(0, [301, *IDS], max_tokens=1)
        )
    assert outputs[-1].finish_reason == "not_finite"
    assert (store.report.used_bytes, store.report.written_bytes > 0) == (0, True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("caching", [True, False])
def test_a_batch_in_a_small_kv_cache_gets_the_same_answers(tiny, family, caching):
    prompts = [IDS[: 40 + 16 * (i % 4)] + random_ids(9 * (i % 3), i) for i in range(10)]
    requests = [
        make_request(i, ids, max_tokens=40, seed=i, logprobs=1) for i, ids in enumerate(prompts)
    ]
    expected = list(map(client_view, run_requests(load_engine_core(tiny(family)), *requests)))
    with InProcessStore(memory_bytes=1 << 26) as store:
        for _ in range(2):
            core = store.load_engine_core(
                tiny(family), blocks=24, max_len=192, prefix_caching=caching
            )
            core.handle_message(make_request(99, IDS, max_tokens=1))
            core.kv_connector.poll_store()
            core.handle_message(AbortRequests([99]))
            outputs = run_requests(core, *requests)
            assert list(map(client_view, outputs)) == expected
            store.flush()
    assert any(each[0].num_external_tokens for each in outputs)


def test_a_load_is_kept_for_all_that_wait_for_it_without_prefix_caching(tiny):
    requests = [make_request(i, IDS + random_ids(40, 10 + i), max_tokens=1) for i in range(6)]
    with InProcessStore(memory_bytes=1 << 24) as store:
        generate(store.load_engine_core(tiny()))
        store.flush()
        outputs = run_requests(
            store.load_engine_core(tiny(), prefix_caching=False, chunk=32), *requests
        )
    assert [each[0].num_external_tokens for each in outputs] == [144] * 6

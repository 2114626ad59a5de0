"""Downloads and the model cache, tested against a mock hub."""

import json
import logging
import shutil
import signal
import threading
import time
from contextlib import closing, nullcontext

import huggingface_hub
import psutil
import pytest
from huggingface_hub import constants

from stoker.checkpoint import hub as hub_module
from stoker.checkpoint.source import find_model, find_tokenizer, needs_download
from stoker.checkpoint.tensors import INDEX_FILE, SINGLE_FILE
from stoker.config import HubConfig, ModelConfig, Secret
from stoker.errors import CheckpointError
from tests.support.hub import HANG, NAME, Hub
from tests.support.server import Server, wait_until

SHARD = "model-00002-of-00003.safetensors"
OPTIONAL_FILES = {
    "generation_config.json": b"{}",
    "additional_chat_templates/tool_use.jinja": b"{{ messages[0].content }}",
}
UNNEEDED_FILES = ("README.md", "trainer_state.json", "tokenizer.model", "consolidated.safetensors")
UNNEEDED_FILES += ("original/config.json", "onnx/model.safetensors", "pytorch_model.bin", "m.gguf")


@pytest.fixture(scope="module")
def files(tiny):
    return {path.name: path.read_bytes() for path in tiny().iterdir()} | OPTIONAL_FILES


@pytest.fixture
def hub(files, monkeypatch):
    with closing(Hub()) as running:
        running.first = running.push(files | dict.fromkeys(UNNEEDED_FILES, b"no"))
        running.env = {"HF_ENDPOINT": running.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_test"}
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_module, "CACHED_TIMEOUT_SECONDS", 60)
        monkeypatch.setattr(hub_module, "RETRY_DELAYS_SECONDS", (0, 0, 0))
        yield running
        running.released.set()
        for thread in threading.enumerate():  # An abandoned query must not reach the next hub.
            if thread.name == "hub":
                thread.join()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def model(cache):
    return ModelConfig(name=NAME, hub=HubConfig(download_dir=str(cache)))


@pytest.fixture
def cached(hub, cache, files):
    """The snapshot directory, as `hf download` leaves it."""
    directory = huggingface_hub.snapshot_download(NAME, cache_dir=cache, allow_patterns=list(files))
    hub.requests.clear()
    hub.downloads.clear()
    return cache / directory


def find_in_new_process(model, **options):
    """Call find_model without the commits that this process has already resolved."""
    hub_module._snapshots.clear()
    return find_model(model, **options)


def delete_cached_file_list(snapshot):
    """Make the cache look as transformers and older huggingface_hub versions leave it."""
    shutil.rmtree(snapshot.parents[1] / "trees")
    huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()


def test_the_files_of_sentence_transformers_modules_are_downloaded(hub, model):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Norm": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.{kinds[path]}"} for path in kinds]
    small = ["config.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    small += ["1_Pooling/config.json", "2_Dense/config.json"]
    weights = [SINGLE_FILE, f"2_Dense/{SINGLE_FILE}"]
    files = dict.fromkeys([*small, *weights, "2_Dense/pytorch_model.bin", "onnx/m.onnx"], b"{}")
    hub.push(files | {"modules.json": json.dumps(modules).encode()})

    directory = find_in_new_process(model, weights=False)
    assert list_files(directory) == {*small, "modules.json"}
    assert needs_download(model)
    assert list_files(find_model(model)) == {*small, "modules.json", *weights}
    assert not needs_download(model)


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_small_files_come_first_and_then_the_weights_of_the_same_commit(
    hub, model, files, monkeypatch
):
    counts = []
    monkeypatch.setattr(hub_module, "byte_progress", lambda *_: nullcontext(counts.append))
    directory = find_in_new_process(model, weights=False)
    assert set(hub.downloads) == {name for name in files if "safetensors" not in name}
    assert needs_download(model)
    hub.push(files | {SHARD: b"other"})
    assert find_model(model) == find_tokenizer(NAME, None, model.hub) == directory
    assert directory.name == hub.first
    assert not needs_download(model)
    assert sorted(hub.downloads) == sorted(files)
    assert all((directory / name).read_bytes() == data for name, data in files.items())
    assert sum(counts) == sum(len(data) for name, data in files.items() if name != "config.json")
    # Other programs can find it offline.
    found = huggingface_hub.try_to_load_from_cache(NAME, SHARD, model.hub.download_dir)
    assert found == str(directory / SHARD)


def test_other_repository_layouts_download_only_the_needed_files(hub, model):
    needed = ("config.json", "tekken.json", "hf_quant_config.json", SINGLE_FILE)
    hub.push({name: b'{"name": "%b"}' % name.encode() for name in (*needed, INDEX_FILE, SHARD)})
    find_in_new_process(model)
    assert sorted(hub.downloads) == sorted(needed)


def test_a_warm_start_makes_one_request_and_a_pinned_one_none(hub, model, cached, caplog):
    caplog.set_level(logging.INFO, "stoker")
    assert find_in_new_process(model) == cached
    assert hub.requests == [("info", None)]
    assert f"Using commit {hub.first} of {NAME}" in caplog.text
    assert find_in_new_process(ModelConfig(name=NAME, revision=hub.first, hub=model.hub)) == cached
    assert len(hub.requests) == 1


def test_a_new_commit_replaces_the_cached_one_only_once_it_is_complete(hub, model, cached, files):
    second = hub.push(files | {SHARD: b"other"})
    assert find_in_new_process(model, weights=False).name == second
    hub.fault = lambda *_: 503
    assert find_in_new_process(model) == cached
    hub.fault = lambda *_: None
    assert find_in_new_process(model).name == second
    assert hub.downloads == [SHARD]
    hub.fault = lambda *_: 503
    assert find_in_new_process(model).name == second


HUB_FAULTS = [
    *(("info", fault) for fault in (HANG, 401, 429, 500, "refuses", "offline")),
    ("tree", HANG),
    ("file", HANG),
    ("file", 403),
]


@pytest.mark.parametrize("has_file_list", [True, False])
@pytest.mark.parametrize(("route", "fault"), HUB_FAULTS)
def test_a_complete_cache_is_used_when_the_hub_fails(
    hub, model, cached, files, monkeypatch, caplog, route, fault, has_file_list
):
    caplog.set_level(logging.INFO, "stoker")
    hub.push(files)
    if not has_file_list:
        delete_cached_file_list(cached)
    if fault == HANG:
        monkeypatch.setattr(hub_module, "CACHED_TIMEOUT_SECONDS", 0.2)
    if fault == "refuses":
        hub.close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    hub.fault = lambda asked, _: asked == route and fault
    assert find_in_new_process(model) == cached
    assert f"Using commit {hub.first} of {NAME} from the cache" in caplog.text
    assert hub.requests.count(("info", None)) <= 1


@pytest.mark.parametrize("has_file_list", [True, False])
@pytest.mark.parametrize("gone", ["tokenizer_config.json", "generation_config.json", SHARD])
def test_a_partial_cache_is_not_served(hub, model, cached, gone, has_file_list):
    (cached / gone).unlink()
    if not has_file_list:
        delete_cached_file_list(cached)
        (cached / INDEX_FILE).unlink()
    hub.fault = lambda *_: 503
    with pytest.raises(CheckpointError, match=rf"(?s)lacks {gone}.*503"):
        find_in_new_process(model)


def test_a_partial_cache_is_completed(hub, model, cached, files):
    delete_cached_file_list(cached)
    for name in ("tokenizer_config.json", *OPTIONAL_FILES, INDEX_FILE, SHARD):
        (cached / name).unlink()
    assert find_in_new_process(model) == cached
    assert all((cached / name).exists() for name in files)


def test_a_damaged_cached_commit_does_not_block_a_newer_one(hub, model, cached, files):
    (cached / "config.json").write_text("{")
    second = hub.push(files | {"config.json": files["config.json"] + b" "})
    assert find_in_new_process(model, weights=False).name == second


def test_a_file_cached_as_nonexistent_does_not_count_as_missing(hub, model, cache, files):
    hub.push({name: data for name, data in files.items() if name not in OPTIONAL_FILES})
    for name in files:
        with pytest.raises(OSError, match="404") if name in OPTIONAL_FILES else nullcontext():
            huggingface_hub.hf_hub_download(NAME, name, cache_dir=cache)
    hub.fault = lambda *_: 503
    assert find_in_new_process(model).name == hub.branches["main"]


def test_transient_hub_errors_are_retried(hub, model):
    faults = [429, 502, 503]
    hub.fault = lambda *_: faults and faults.pop()
    assert find_in_new_process(model, weights=False).name == hub.first


def test_bin_files_are_fetched_only_if_there_are_no_safetensors(hub, model):
    shards = {f"pytorch_model-0000{number}-of-00002.bin": bytes(number) for number in (1, 2)}
    index = json.dumps({"weight_map": {name: name for name in shards}}).encode()
    needed = {"config.json": b"{}", "pytorch_model.bin.index.json": index} | shards
    hub.push(needed | {"training_args.bin": b"no", "optimizer.pt": b"no"})
    find_in_new_process(model)
    assert sorted(hub.downloads) == sorted(needed)
    assert not needs_download(model)


def test_each_failure_without_a_cache_is_explained(hub, model, monkeypatch):
    def assert_refused(message, **changes):
        with pytest.raises(CheckpointError, match=message) as caught:
            find_in_new_process(
                ModelConfig(**{"name": NAME, "hub": model.hub} | changes), weights=False
            )
        return str(caught.value)

    assert_refused("neither a directory nor a model on the hub", name="some/other")
    assert_refused("has no revision v2", revision="v2")
    hub.push({"config.json": b"{}", "Q4/m.gguf": b"GGUF"}, "gguf")
    assert_refused("GGUF is not supported", revision="gguf")
    hub.push({"config.json": b"{}", "tf_model.h5": b"", "training_args.bin": b""}, "h5")
    assert_refused(r"no \*\.safetensors", revision="h5")
    hub.fault = lambda route, _: route == "file" and 403
    assert_refused("is gated")
    hub.fault = lambda _, file: file == "tokenizer.json" and 403
    assert_refused("is gated")

    token = HubConfig(download_dir=model.hub.download_dir, token=Secret("hf_secret\n"))
    assert "secret" not in assert_refused("Bearer", hub=token)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("//", "//me:secret@"))
    hub.fault = lambda *_: 500
    assert "secret" not in assert_refused("downloading it failed.*500", revision="bin-2")
    monkeypatch.setattr(hub_module, "UNCACHED_TIMEOUT_SECONDS", 0.2)
    hub.fault = lambda *_: HANG
    assert_refused("no answer in 0.2 s", revision="bin-2")


@pytest.mark.full
def test_a_slow_download_is_no_stall_and_a_restart_does_not_query_the_hub(hub, cache, files):
    hub.fault = lambda _, file: time.sleep(1) if file == SHARD else None
    flags = ("--download-dir", cache, "--max-model-len", 256, "--stall-timeout", 1)
    with Server(NAME, *flags, env=hub.env) as server:
        before = server.complete([5, 6, 7], seed=1, logprobs=1)
        assert f"Using commit {hub.first}" in server.log
        assert "ERROR" not in server.log
        hub.push(files | {SHARD: b"other"})
        hub.requests.clear()
        server.worker.parent().kill()
        wait_until(lambda: "Serving again" in server.log)
        assert server.complete([5, 6, 7], seed=1, logprobs=1) == before
        assert hub.requests == []


def test_a_signal_ends_a_download_that_hangs(hub, cache):
    hub.fault = lambda _, file: file == "tokenizer.json" and HANG
    with Server(NAME, "--download-dir", cache, env=hub.env, wait=False) as server:
        wait_until(lambda: ("file", "tokenizer.json") in hub.requests)
        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert not any(child.is_running() for child in children)

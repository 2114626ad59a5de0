"""Adapters as model names, and loading and unloading them while a server runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from tests.support.adapters import SLOW_PATTERN, change_config, changing_tensors
from tests.support.faults import frozen, midstream, slow_steps_env, stream_all
from tests.support.hub import NAME, Hub
from tests.support.kv_events import Subscriber, events_flags, find_endpoints
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import CHAT, COMPLETIONS, STOKER, Server, fail_to_start, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
RUNTIME_UPDATES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
BODY = GREEDY | {"prompt": random_ids(50, seed=0), "logprobs": 2}
LONG_BODY = BODY | {"max_tokens": 900}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def hub():
    with closing(Hub()) as running:
        yield running


@pytest.fixture(scope="module")
def lora_server(tiny, adapters, hub, tmp_path_factory):
    """Two API servers and one slot, with the adapters "a" and "b"."""
    second = json.dumps({"name": "b", "path": str(adapters[1]), "base_model_name": "m2"})
    flags = ["--enable-lora", "--max-loras", 1, "--lora-modules", f"a={adapters[0]}", second]
    flags += ["--served-model-name", "m", "m2", "--api-server-count", 2, "--max-model-len", 1024]
    flags += ["--enable-prompt-tokens-details", *events_flags()]
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HOME": str(tmp_path_factory.mktemp("cache"))}
    with Server(tiny(), *flags, env=env | RUNTIME_UPDATES | slow_steps_env()) as running:
        yield running


def load(server, name, path, **fields):
    return server.post(LOAD, {"lora_name": name, "lora_path": str(path)} | fields)


@contextmanager
def loaded(server, name, path):
    response = load(server, name, path)
    assert response.text == f"Success: LoRA adapter '{name}' added successfully."
    try:
        yield
    finally:
        server.post(UNLOAD, {"lora_name": name})


def answer(server, model):
    return server.ask(COMPLETIONS, BODY | {"model": model})["choices"]


def model_names(server):
    return [model["id"] for model in server.get("/v1/models").json["data"]]


def mapped_adapters(process):
    """The inodes of the adapters that a process has mapped."""
    with open(f"/proc/{process.pid}/maps") as maps:
        return {line.split()[4] for line in maps if "stoker-adapter" in line}


def wait_until_mapped(server, count):
    """Wait until each API server has this many different adapters in memory."""
    wait_until(lambda: all(len(mapped_adapters(each)) == count for each in server.children("api")))


def test_the_list_of_models_has_each_adapter_with_its_parent(lora_server, adapters):
    models = lora_server.client().models.list().data

    assert [(each.id, each.parent) for each in models] == [
        *(("m", None), ("m2", None)),
        *(("a", "m"), ("b", "m2")),
    ]
    assert models[2].root == str(adapters[0])
    missing = lora_server.post(COMPLETIONS, BODY | {"model": "c"})
    assert (missing.status, missing.json["error"]["param"]) == (404, "model")


def test_every_protocol_runs_the_adapter_and_names_it(lora_server):
    model = "b"

    def ask(path, **fields):
        reply = lora_server.ask(path, GREEDY | {"model": model} | fields)
        assert reply["model"] == model
        return reply

    text = ask(CHAT, messages=HELLO)["choices"][0]["message"]["content"]
    base = lora_server.ask(CHAT, GREEDY | {"messages": HELLO})
    assert text != base["choices"][0]["message"]["content"]
    ids = lora_server.ask("/tokenize", {"model": model, "messages": HELLO})["tokens"]
    assert ask(COMPLETIONS, prompt=ids)["choices"][0]["text"] == text
    assert ask(f"{CHAT}/batch", messages=[HELLO] * 2)["choices"][1]["message"]["content"] == text
    assert ask("/v1/messages", messages=HELLO)["content"][0]["text"] == text
    assert ask("/v1/responses", input="hello")["output"][0]["content"][0]["text"] == text
    chunks = lora_server.ask(CHAT, GREEDY | {"model": model, "messages": HELLO, "stream": True})
    assert {chunk["model"] for chunk in chunks} == {model}


def test_cache_hits_and_the_fingerprint_go_by_content(lora_server, adapter, adapters):
    def ask(model):
        reply = lora_server.ask(COMPLETIONS, GREEDY | {"model": model, "prompt": random_ids(50, 7)})
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"], reply["system_fingerprint"], cached

    base, first = ask("m"), ask("a")
    assert (first[1] != base[1], first[2]) == (True, 0)
    with loaded(lora_server, "c", adapter):
        assert ask("c") == (*first[:2], 48)
        wait_until_mapped(lora_server, 2)
        shutil.copytree(adapters[1], adapter, dirs_exist_ok=True)
        assert load(lora_server, "c", adapter, load_inplace=True).status == 200
        replaced = ask("c")
    assert (replaced[0] != first[0], replaced[1] != first[1], replaced[2]) == (True, True, 0)
    assert ask("b") == (*replaced[:2], 48)


def test_a_running_request_keeps_its_adapter_and_then_frees_it(lora_server, adapters):
    body = LONG_BODY | {"model": "c"}
    with loaded(lora_server, "c", adapters[2]):
        (expected,) = stream_all(lora_server, [body])
        with midstream(lora_server, body) as (stream,):
            assert load(lora_server, "c", adapters[0], load_inplace=True).status == 200
            assert lora_server.post(UNLOAD, {"lora_name": "c"}).status == 200
            assert lora_server.post(COMPLETIONS, body).status == 404
            lora_server.kill_worker()  # The new one has to fetch the adapter.

    assert stream.result() == expected
    wait_until_mapped(lora_server, 2)


@pytest.mark.full
def test_a_replaced_api_server_has_an_adapter_whose_files_are_gone(lora_server, adapters, tmp_path):
    with loaded(lora_server, "c", shutil.copytree(adapters[2], tmp_path / "c")):
        shutil.rmtree(tmp_path / "c")
        expected = answer(lora_server, "c")
        old, other = lora_server.children("api")
        with lora_server.recovering():
            old.kill()
        with frozen(other):
            assert model_names(lora_server)[2:] == ["a", "b", "c"]
            assert answer(lora_server, "c") == expected


def test_a_load_is_answered_once_every_api_server_has_the_adapter(lora_server, adapters):
    first, second = lora_server.children("api")
    with ThreadPoolExecutor(1) as pool:
        try:
            with frozen(second):
                loading = pool.submit(load, lora_server, "c", adapters[2])
                wait_until(lambda: "c" in model_names(lora_server))
                assert not loading.done()
            assert loading.result().status == 200
            with frozen(first):
                assert "c" in model_names(lora_server)
        finally:
            loading.result()
            lora_server.post(UNLOAD, {"lora_name": "c"})


def test_a_bad_adapter_is_a_400_and_leaves_its_name_as_it_was(lora_server, adapter):
    expected = answer(lora_server, "a")
    with changing_tensors(adapter) as tensors:
        name = max(tensors)
        tensors[name][0, 0] = float("nan")

    response = load(lora_server, "a", adapter, load_inplace=True)

    assert response.status == 400
    assert f"{name} holds nan" in response.json["error"]["message"]
    assert answer(lora_server, "a") == expected


@pytest.mark.parametrize(
    ("path", "fields", "status", "problem"),
    [
        (LOAD, {"lora_name": "a"}, 400, "load_inplace"),
        (LOAD, {"lora_name": "m2", "load_inplace": True}, 400, "base model"),
        (LOAD, {"lora_name": ""}, 400, "Its name"),
        (LOAD, {"lora_name": "x" * 100_000}, 400, "Its name"),
        (LOAD, {"lora_name": "two\nlines"}, 400, "Its name"),
        (LOAD, {"lora_name": "c", "lora_path": "a\0b"}, 400, "Its path"),
        (LOAD, {"lora_name": "c", "lora_path": ""}, 400, "Its path"),
        (LOAD, {}, 400, "lora_name"),
        (UNLOAD, {"lora_name": "x" * 100_000}, 404, "cannot be found"),
        (UNLOAD, {"lora_name": "m"}, 404, "cannot be found"),
    ],
)
def test_a_bad_request_is_refused(lora_server, adapters, path, fields, status, problem):
    response = lora_server.post(path, {"lora_path": str(adapters[2])} | fields)

    assert (response.status, problem in response.json["error"]["message"]) == (status, True)
    assert model_names(lora_server) == ["m", "m2", "a", "b"]


def test_a_load_that_is_stuck_holds_up_nobody(lora_server, adapter, adapters):
    def find_helper():
        for api_server in lora_server.children("api"):
            for child in api_server.children():
                with suppress(psutil.Error):
                    if child.name() == "stoker-adapter":
                        return child
        return None

    change_config(adapter, alpha_pattern={SLOW_PATTERN: 1})
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(load, lora_server, "stuck", adapter)
        helper = wait_until(find_helper)
        with loaded(lora_server, "c", adapters[2]):
            assert answer(lora_server, "c") != answer(lora_server, "a")
        with suppress(psutil.NoSuchProcess):  # On a slow machine, the server has given it up.
            helper.kill()
        assert stuck.result().status == 400


@pytest.mark.full
def test_an_adapter_from_the_hub_is_its_latest_commit(lora_server, adapters, hub):
    def push(adapter):
        hub.push({path.name: path.read_bytes() for path in adapter.iterdir()})

    push(adapters[0])
    with loaded(lora_server, "c", NAME):
        assert answer(lora_server, "c") == answer(lora_server, "a")
        push(adapters[1])
        assert load(lora_server, "c", NAME, load_inplace=True).status == 200
        assert answer(lora_server, "c") == answer(lora_server, "b")


def test_the_metric_lists_the_adapters_in_use(lora_server):
    def labels():
        samples = Scrape(lora_server).samples
        (info,) = [each for each in samples if each.name == "vllm:lora_requests_info"]
        return tuple(info.labels[f"{state}_lora_adapters"] for state in ("running", "waiting"))

    with midstream(lora_server, LONG_BODY | {"model": "a"}) as (stream,):
        connection, response = lora_server.open_stream(**LONG_BODY | {"model": "b"})
        with closing(connection), response:
            wait_until(lambda: labels() in (("a", "b"), ("a,b", "")))
    stream.result()
    wait_until(lambda: labels() == ("", ""))
    assert Scrape(lora_server)("vllm:lora_requests_info", max_lora="1") > 0


@pytest.mark.full
def test_kv_events_name_the_adapter_also_after_a_recovery(lora_server):
    prompt = random_ids(17, seed=9)

    def names(subscriber):
        stored = [each for each in subscriber.events_since(-1) if "token_ids" in each]
        return {each["lora_name"] for each in stored if each["token_ids"] == prompt[:16]}

    for model in ("m", "a", "m"):  # The last makes sure that the others' steps are on record.
        lora_server.complete(prompt, model=model, max_tokens=1)
    lora_server.kill_worker()
    with Subscriber(*find_endpoints(lora_server)) as subscriber:
        subscriber.follow_until(lambda: names(subscriber) == {None, "a"})


def test_the_routes_are_off_without_the_variable(server):
    for path in (LOAD, UNLOAD):
        response = server.post(path, {"lora_name": "a", "lora_path": "a"})
        assert (response.status, "VLLM_ALLOW_RUNTIME_LORA" in response.text) == (404, True)


def test_the_routes_need_the_api_key(agent_server):
    assert {agent_server.post(path, {}).status for path in (LOAD, UNLOAD)} == {401}


@pytest.mark.full
def test_a_bad_adapter_stops_the_start_and_the_check(tiny, adapter):
    change_config(adapter, use_dora=True)
    flags = ["--enable-lora", "--lora-modules", f"tuned={adapter}"]
    for command in ("serve", "check"):
        status, log = fail_to_start(tiny(), *flags, command=(*STOKER, command))
        assert (status, "'tuned' cannot be loaded" in log, "Traceback" in log) == (1, True, False)

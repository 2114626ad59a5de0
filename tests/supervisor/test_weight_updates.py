"""Weight updates on real servers: the bits, the versions that replies name, and faults."""

import json
import shutil

import psutil
import pytest
import torch

from tests.support import kv_transfer, training
from tests.support.adapters import write_adapter
from tests.support.faults import Stream, frozen, midstream
from tests.support.kv_events import Subscriber, events_flags, find_endpoints
from tests.support.metrics import Scrape
from tests.support.mounts import Mount, can_mount
from tests.support.server import CHAT, COMPLETIONS, wait_until
from tests.support.tiny import read_weights, write_checkpoint, write_json, write_weights
from tests.support.tiny_pooling import tiny_pooling_model
from tests.support.training import (
    BODY,
    LONG_BODY,
    answer,
    cached_tokens,
    call,
    error_of,
    in_background,
    serve,
    try_folder,
    try_tensors,
    update,
    version,
)

HUGE = 8 << 40
NORM = "model.norm.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
MESSAGES = [{"role": "user", "content": "the fire"}]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tuned"), "llama", seed=1)


@pytest.fixture(scope="module")
def answers(tiny, tuned):
    """A server of the first weights, and what it and a fresh server of the tuned ones answer."""
    servers = serve(tiny(), wait=False), serve(tuned, wait=False)
    with kv_transfer.running(*servers) as (server, fresh):
        old, new = answer(server), answer(fresh)
        assert old[0] != new[0]
        fresh.stop()
        yield server, old, new


@pytest.fixture
def server(answers, tiny):
    """That server, on the first weights."""
    server, old, _ = answers
    call(server, "/wake_up")
    if server.get("/ready").status != 200 or answer(server) != old:
        update(server, tiny())
    return server


@pytest.fixture
def old(answers):
    return answers[1]


@pytest.fixture
def new(answers):
    return answers[2]


def tokens(stream):
    choices, errors = stream.result()
    assert not errors
    return [[t for chunk in choices[i] for t in chunk["token_ids"]] for i in sorted(choices)]


def spans(stream):
    return [chunks[-1]["weight_versions"] for _, chunks in sorted(stream.result()[0].items())]


def wait_for_switch(server):
    """Wait until an update is loaded and holds new requests. Returns the successor."""
    wait_until(lambda: len(server.children("weight holder")) == 2)
    successor = next(each for each in server.children("weight holder") if not each.children())

    def is_holding():
        probe = Stream(server, BODY | {"max_tokens": 1})
        waiting = "vllm:num_requests_waiting_by_reason"
        wait_until(lambda: probe.done or Scrape(server)(waiting, reason="deferred"))
        return not probe.done

    wait_until(is_holding)
    return successor


def test_an_update_gives_a_fresh_servers_bits_and_no_old_block(server, tiny, tuned, old, new):
    answer(server)
    assert cached_tokens(server) == 64
    update(server, tuned)
    assert cached_tokens(server) == 0
    assert answer(server) == new
    assert update(server, read_weights(tiny()), "step 7") == "step 7"
    assert answer(server) == old


def test_tensors_that_an_update_leaves_out_keep_their_values(server, tiny, tuned, old, new):
    tensors = read_weights(tuned)
    update(server, {NORM: tensors.pop(NORM)})
    assert answer(server) not in (old, new)
    update(server, tensors)
    assert answer(server) == new


def test_a_bad_update_names_its_fault_and_changes_nothing(server, tuned, tmp_path, old):
    tensors, before, worker = read_weights(tuned), version(server), server.worker
    not_finite = tensors[QUERY].clone()
    not_finite[-1, -1] = torch.nan
    for change, message in [
        ({"model.extra.weight": torch.ones(2)}, "unexpected:\n  model.extra.weight"),
        ({NORM: torch.ones(3)}, f"{NORM} is [3]"),
        ({QUERY: not_finite}, f"{QUERY} holds a value that is not finite"),
    ]:
        assert message in error_of(try_tensors(server, tensors | change))

    folder = shutil.copytree(tuned, tmp_path / "folder")
    write_weights(folder, {name: each for name, each in tensors.items() if name != NORM})
    assert f"missing:\n  {NORM}" in error_of(try_folder(server, folder))
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is cut short" in error_of(try_folder(server, folder))
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert "is a pickle" in error_of(try_folder(server, folder))
    with (folder / "model.safetensors").open("wb") as sparse:
        header = json.dumps({NORM: {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}})
        sparse.write(len(header).to_bytes(8, "little") + header.encode())
        sparse.truncate(sparse.tell() + HUGE)
    assert "of memory is available" in error_of(try_folder(server, folder))
    (folder / "model.safetensors").unlink()
    assert "is not a folder" in error_of(try_folder(server, tmp_path / "absent"))

    assert (answer(server), version(server)) == (old, before)
    assert worker.is_running()


def test_every_protocol_names_the_version(server):
    call(server, "/update_weight_version", new_version="v1")
    chat = {"messages": MESSAGES, "max_tokens": 2, "temperature": 0}
    stream = {"stream": True}
    response = {"input": "the fire", "max_output_tokens": 16}

    def named_events(path, body):
        lines = server.post(path, body | stream).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]

    assert server.ask(CHAT, chat)["weight_version"] == "v1"
    batch = server.ask(f"{CHAT}/batch", chat | {"messages": [MESSAGES] * 2})
    for holder in (
        server.ask(COMPLETIONS, BODY | stream)[-1]["choices"][0],
        server.ask(CHAT, chat)["choices"][0],
        batch["choices"][1],
        server.ask("/v1/messages", chat),
        named_events("/v1/messages", chat)[-2],
        server.ask("/v1/responses", response),
        named_events("/v1/responses", response)[-1]["response"],
    ):
        assert holder["weight_version"] == "v1"
        assert [(each["version"], each["start"]) for each in holder["weight_versions"]] == [
            ("v1", 0)
        ]


def test_running_requests_end_on_the_old_weights_though_their_worker_dies(server, tuned, new):
    expected, before = tokens(Stream(server, LONG_BODY)), version(server)
    with midstream(server, LONG_BODY) as (running,), in_background(update, server, tuned) as done:
        wait_for_switch(server)
        held = Stream(server, BODY)
        server.kill_worker()
        assert not done.done()
    after = done.result()
    assert tokens(running) == expected
    assert spans(running) == [[{"version": before, "start": 0, "end": 900}]] * 2
    assert tokens(held) == [new[0][0][0]]
    assert spans(held) == [[{"version": after, "start": 0, "end": 8}]]


def test_a_kept_request_goes_on_with_the_new_weights_and_says_where(server, tuned):
    body = LONG_BODY | {"n": 1, "temperature": 0}
    (expected,), before = tokens(Stream(server, body)), version(server)
    with midstream(server, body) as (stream,):
        call(server, "/pause?mode=keep")
    after = update(server, tuned)
    call(server, "/resume")
    (output,), ((first, second),) = tokens(stream), spans(stream)
    cut = first["end"]
    assert first == {"version": before, "start": 0, "end": cut}
    assert second == {"version": after, "start": cut, "end": 900}
    rest = body | {"prompt": body["prompt"] + output[:cut], "max_tokens": 900 - cut}
    assert output == expected[:cut] + tokens(Stream(server, rest))[0]


def test_the_death_of_the_process_that_loads_an_update_leaves_the_old_weights(server, tuned, old):
    with (
        midstream(server, LONG_BODY) as (stream,),
        in_background(try_folder, server, tuned) as done,
    ):
        wait_for_switch(server).kill()
        message = error_of(done.result(), 503)
    assert "nothing has changed" in message
    assert "was killed by SIGKILL" in message
    assert len(tokens(stream)[0]) == 900
    assert answer(server) == old


def test_updates_leak_nothing_and_are_no_failures(server, tiny, tuned):
    def measure():
        wait_until(lambda: len(training.descendants(server)) == 3)
        holder, supervisor = server.child("weight holder"), psutil.Process(server.process.pid)
        return holder.memory_info().rss, holder.num_fds(), supervisor.num_fds()

    update(server, tuned)
    (memory, *fds), log_length = measure(), len(server.log)
    for folder in [tiny(), tuned] * 4:
        update(server, folder)
    assert measure()[0] < memory + (16 << 20)
    wait_until(lambda: all(now <= before for now, before in zip(measure()[1:], fds, strict=True)))
    assert "ERROR" not in server.log[log_length:]


def test_a_new_worker_has_the_new_weights(server, tuned, new):
    update(server, tuned)
    server.crash_worker()
    assert answer(server) == new


def test_after_a_sleep_at_level_2_the_server_waits_for_a_whole_update(server, tuned, new):
    call(server, "/sleep?level=2")
    call(server, "/wake_up")
    assert (server.get("/health").status, server.get("/ready").status) == (200, 503)
    assert "waiting for a weight update" in server.get("/ready").text
    assert "waiting for a weight update" in error_of(server.post(COMPLETIONS, BODY), 503)
    assert "Requests get 503 until an update" in server.log
    tensors = read_weights(tuned)
    assert "must have every tensor" in error_of(try_tensors(server, {NORM: tensors[NORM]}))
    update(server, tensors)
    assert server.get("/ready").status == 200
    assert answer(server) == new


@pytest.mark.full
def test_no_death_of_a_weight_holder_brings_old_weights_back(server, tiny, tuned, old, new):
    folder = shutil.copytree(tuned, tuned.with_name("deleted"))
    update(server, folder)
    shutil.rmtree(folder)
    with server.recovering():
        server.child("weight holder").kill()
    assert answer(server) == new

    with midstream(server, LONG_BODY) as (stream,), in_background(update, server, tiny()) as done:
        wait_for_switch(server)
        server.worker.parent().kill()
    done.result()
    assert [len(each) for each in spans(stream)] == [1, 1]
    assert answer(server) == old

    call(server, "/sleep?level=2")
    server.child("weight holder").kill()
    wait_until(lambda: "Recovered after" in server.log)
    call(server, "/wake_up")
    assert server.post(COMPLETIONS, BODY).status == 503
    update(server, tuned)
    assert answer(server) == new


@pytest.mark.full
def test_a_config_that_was_saved_again_is_taken_and_another_is_refused(server, tuned, tmp_path):
    import transformers

    folder = shutil.copytree(tuned, tmp_path / "folder")
    transformers.AutoConfig.from_pretrained(tuned).save_pretrained(folder)
    with serve(folder, wait=False) as fresh:
        update(server, folder)
        fresh.wait_ready()
        assert answer(server) == answer(fresh)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"rms_norm_eps": 0.5})
    assert "rms_norm_eps is 0.5 and not" in error_of(try_folder(server, folder))


@pytest.mark.full
def test_a_partial_update_takes_nothing_from_a_checkpoint_that_has_changed(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    with serve(model) as server:
        before = answer(server)
        tensors = read_weights(training.retrain(model))
        assert "files have changed" in error_of(try_tensors(server, {NORM: tensors[NORM]}))
        assert answer(server) == before


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        ("-tp", 2, "--quantization", "w8a8"),
        ("-dp", 2, "--speculative-config", "DRAFT"),
    ],
    ids=["tp", "dp"],
)
def test_all_ranks_switch_or_none(tiny, tuned, flags):
    draft = json.dumps({"model": str(tiny()), "num_speculative_tokens": 2})
    flags = [draft if each == "DRAFT" else each for each in flags]
    bodies = [BODY | {"cache_salt": str(i)} for i in range(6)]  # They go to each replica.
    servers = serve(tiny(), *flags, wait=False), serve(tuned, *flags, wait=False)
    with kv_transfer.running(*servers) as (server, fresh):
        old, tensors = answer(server), read_weights(tuned)
        bad = tensors[QUERY].clone()
        bad[-1] = torch.inf  # Under tensor parallelism, only the last rank reads this row.
        assert "not finite" in error_of(try_tensors(server, tensors | {QUERY: bad}))
        assert [answer(server, body) for body in bodies] == [old] * 6
        update(server, {NORM: tensors.pop(NORM)})
        update(server, tensors)
        with server.recovering():
            server.rank(1).kill()
        assert [answer(server, body) for body in bodies] == [answer(fresh)] * 6


@pytest.mark.full
def test_an_update_waits_for_a_stalled_api_server_and_outlives_its_caller(tiny, tuned, new):
    with serve(tiny(), "--api-server-count", 2) as server:
        stalled, caller = server.children("api")
        with frozen(stalled), in_background(try_folder, server, tuned):
            wait_until(lambda: len(server.children("weight holder")) == 2)
            caller.kill()
            assert "Updated the weights" not in server.log
        wait_until(lambda: "Updated the weights" in server.log and "Serving again" in server.log)
        with frozen(stalled):
            assert (answer(server), version(server)) == (new, "update-1")


@pytest.mark.full
@pytest.mark.skipif(not can_mount(), reason="needs bindfs and /dev/fuse")
def test_a_stalled_disk_fails_the_update_and_nothing_else(tiny, tuned, tmp_path, old, new):
    with Mount(tmp_path) as mount, serve(tiny(), "--stall-timeout", 8) as server:
        shutil.copytree(tuned, mount.behind / "tuned")
        with mount.frozen(), in_background(try_folder, server, mount.path / "tuned") as done:
            server.kill_worker()
            assert answer(server) == old
            assert "made no progress" in error_of(done.result(), 503)
        update(server, mount.path / "tuned")
        assert answer(server) == new


@pytest.mark.full
def test_stores_events_and_tickets_know_no_block_of_the_old_weights(tiny, tuned, new):
    flags = (*kv_transfer.nixl_flags("kv_both"), *events_flags(), "--kv-offloading-size", 0.1)
    with (
        serve(tiny(), *flags, env=kv_transfer.SECRET) as server,
        Subscriber(*find_endpoints(server)) as subscriber,
    ):
        subscriber.wait_joined()
        params = kv_transfer.prefill(server, BODY)
        subscriber.follow_until(lambda: subscriber.count_cached(BODY["prompt"]) == 64)
        update(server, tuned)
        subscriber.follow_until(lambda: not subscriber.blocks)
        assert "differ in the model" in error_of(server.post(COMPLETIONS, params))
        assert cached_tokens(server) == 0
        assert answer(server)[0] == new[0]


@pytest.mark.full
def test_adapters_stay_through_an_update_and_a_dead_worker(tiny, tuned, tmp_path):
    flags = ("--enable-lora", "--lora-modules", f"a={write_adapter(tmp_path, tiny())}")
    body = BODY | {"model": "a"}
    servers = serve(tiny(), *flags, wait=False), serve(tuned, *flags, wait=False)
    with kv_transfer.running(*servers) as (server, fresh):
        answer(server, body)
        update(server, tuned)
        assert answer(server, body) == answer(fresh, body) != answer(fresh)
        server.kill_worker()
        assert answer(server, body) == answer(fresh, body)


@pytest.mark.full
def test_an_encoder_is_updated_too(tmp_path):
    model = tiny_pooling_model(tmp_path / "model", "bert_embed")
    with serve(model, "--max-model-len", 64) as server:
        body = {"input": "the fire"}
        before = server.ask("/v1/embeddings", body)
        update(server, training.retrain(shutil.copytree(model, tmp_path / "tuned")))
        assert server.ask("/v1/embeddings", body)["data"] != before["data"]
        update(server, model)
        after = server.ask("/v1/embeddings", body)
        assert (after["data"], after["weight_version"]) == (before["data"], "update-2")

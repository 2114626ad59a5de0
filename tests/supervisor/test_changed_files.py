"""A process that is started again has what the first one read, or an error names the file."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from stoker.checkpoint import checksums
from stoker.checkpoint.checksums import FilesChanged
from stoker.checkpoint.files import ReadFailed
from stoker.checkpoint.source import find_model
from stoker.config import (
    CacheConfig,
    Config,
    ModelConfig,
    ParallelConfig,
    SpeculationConfig,
)
from stoker.control import Loaded, ShardChecksums
from stoker.replica.startup import prepare
from stoker.replica.verifier import Verifier
from stoker.supervisor.crew import Crew
from stoker.supervisor.preflight import find_files
from stoker.supervisor.processes import Process
from tests.support.faults import UNMARKED, Stream, hooked
from tests.support.quantizers import write_twins
from tests.support.server import COMPLETIONS, Server, wait_until
from tests.support.tiny import read_weights, write_json, write_tokenizer, write_weights

SHARD = "model-00002-of-00003.safetensors"
SMALL = ("--max-model-len", 1024, "--num-gpu-blocks-override", 128)
BODY = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "logprobs": 1}
BODY |= {"allowed_token_ids": UNMARKED}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def flip_a_bit(path, at=50_000):
    """In place, and with the same size and time of modification."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy_over(folder):
    for path in list(folder.iterdir()):
        shutil.copyfile(path, folder / "copy").replace(path)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def other_shapes(folder):
    shorter = {name: each[:-1].clone() for name, each in load_file(folder / SHARD).items()}
    save_file(shorter, folder / SHARD)


def begin(folder, **sections):
    model = sections.pop("model", ModelConfig(name=str(folder), max_len=64))
    return find_files(Config(model=model, cache=CacheConfig(blocks=16), **sections))


def hold(start, meanwhile=lambda: None):
    """As a weight holder loads. `meanwhile` comes between its first reads and its last."""
    verifier = Verifier(start)
    with verifier.reading():
        prepared = prepare(start.config, start.folders)
        verifier.downloaded([str(find_model(model)) for model in start.config.models])
        sources = prepared.open_weights(start.folders)
        prepared.load_weights(sources, lambda: None)
        meanwhile()
        loaded = prepared.tensor_checksums(sources)
        start.shards = verifier.confirm(prepared, sources, loaded, lambda: None)
    return start


CHANGES = {
    "a bit of a matrix": (SHARD, lambda folder: flip_a_bit(folder / SHARD)),
    "a bit of a norm": (SHARD, lambda folder: flip_a_bit(folder / SHARD, -2)),
    "other shapes": (SHARD, other_shapes),
    "removed": (SHARD, lambda folder: (folder / SHARD).unlink()),
    "cut short": (SHARD, lambda folder: os.truncate(folder / SHARD, 9000)),
    "config": ("config.json", lambda folder: edit_json(folder / "config.json", rope_theta=2.0)),
    "torn config": ("config.json", lambda folder: (folder / "config.json").write_text("{")),
    "new file": ("quantize_config.json", lambda f: write_json(f / "quantize_config.json", {})),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["between loads", "during the first"])
def test_a_change_is_refused_with_the_name_of_the_file(folder, change, when):
    name, make = CHANGES[change]
    start = begin(folder)
    if when == "between loads":
        hold(start)
        make(folder)
    with pytest.raises(FilesChanged) as error:
        hold(start, lambda: when == "during the first" and make(folder))
    assert str(folder / name) in str(error.value)
    assert "00001-of" not in str(error.value)


def test_equal_bytes_are_no_change(folder):
    start = hold(begin(folder), lambda: copy_over(folder))
    copy_over(folder)
    assert hold(start, lambda: copy_over(folder)).shards == hold(begin(folder)).shards


def test_a_rank_of_several_accepts_no_write_during_its_first_load(folder):
    start = begin(folder, parallel=ParallelConfig(tensor=2))
    with pytest.raises(FilesChanged, match=f"{SHARD} was written during the load"):
        hold(start, (folder / SHARD).touch)


def test_the_draft_and_the_scales_of_quantized_weights_are_checked_too(tiny, folder, tmp_path):
    (tmp_path / "twins").mkdir()
    quantized, _ = write_twins(tiny(), tmp_path / "twins", "awq")
    start = hold(begin(quantized, speculation=SpeculationConfig(tokens=2, model=str(folder))))
    flip_a_bit(folder / SHARD)
    with pytest.raises(FilesChanged, match=str(folder / SHARD)):
        hold(start)
    flip_a_bit(folder / SHARD)
    weights = read_weights(quantized)
    shards = json.loads((quantized / "model.safetensors.index.json").read_text())["weight_map"]
    name = next(name for name in shards if name.endswith(".scales"))
    weights[name][0, 0] *= 2
    write_weights(quantized, {name: weights[name] for name in shards})
    with pytest.raises(FilesChanged, match=str(quantized / shards[name])):
        hold(start)


def test_a_link_may_move_only_to_equal_files(tiny, folder, tmp_path):
    def point_at(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    link = tmp_path / "current"
    point_at(tiny())
    start = hold(begin(link))
    point_at(folder)
    hold(start)
    flip_a_bit(folder / SHARD)
    with pytest.raises(FilesChanged, match=str(link / SHARD)):
        hold(start)


def test_a_disk_error_is_not_taken_for_a_change(folder):
    start = hold(begin(folder))
    (folder / SHARD).unlink()
    (folder / SHARD).symlink_to(SHARD)  # A loop, which fails to open even for root.
    with pytest.raises(ReadFailed, match=SHARD):
        hold(start)


def test_replicas_that_first_load_other_weights_do_not_start():
    crews = Crew.all(ParallelConfig(data=2), sites=None)
    for crew, checksum in zip(crews, (b"one", b"other"), strict=True):
        crew.ranks[0].holder = holder = Process("weight holder")
        holder.inbox.append(Loaded(shards=ShardChecksums(tensors={SHARD: checksum})))
        holder.close()
    crews[0]._hear(crews[0].ranks[0])
    with pytest.raises(FilesChanged, match=SHARD):
        crews[1]._hear(crews[1].ranks[0])


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "generation_config.json",
        "preprocessor_config.json",
        "config.json",
    ],
)
def test_an_api_server_checks_each_file_that_it_reads(folder, name):
    start = begin(folder)
    with (folder / name).open("a") as file:
        file.write("x")
    with pytest.raises(FilesChanged, match=str(folder / name)):
        checksums.verify(start.front_files)


def reply(server):
    body = server.ask(COMPLETIONS, BODY)
    return body["choices"], body["system_fingerprint"]


def assert_exits_at_once(server, path):
    assert server.process.wait(120) == 1
    assert server.log.count(f"{path} has other content") == 1
    assert "restarts" not in server.log


def test_a_stream_ends_with_an_error_and_never_under_other_weights(folder):
    with Server(folder, *SMALL) as server:
        expected = reply(server)
        copy_over(folder)
        with server.recovering():
            server.child("replica").kill()
        assert reply(server) == expected

        flip_a_bit(folder / SHARD)
        server.worker.suspend()  # So that the stream cannot finish first.
        stream = Stream(server, BODY)
        server.child("replica").kill()
        assert_exits_at_once(server, folder / SHARD)
        stream.join(60)
        assert not stream.choices
        assert "files have changed" in stream.errors[0]["message"]


def test_the_replicas_and_api_servers_that_hold_the_right_files_serve_on(folder):
    with Server(folder, *SMALL, "-dp", 2, "--api-server-count", 2) as server:
        expected = reply(server)
        flip_a_bit(folder / SHARD)
        edit_json(folder / "generation_config.json", temperature=0.5)
        server.rank(1).parent().kill()
        first, second = server.children("api")
        first.kill()
        wait_until(lambda: server.log.count("the others serve what was first loaded") == 2)
        assert f"{folder / SHARD} has other content" in server.log
        assert [reply(server) for _ in range(4)] == [expected] * 4

        second.kill()
        assert server.process.wait(120) == 1
        assert f"{folder / 'generation_config.json'} has other content" in server.log[-1000:]


def test_a_worker_that_loads_its_own_weights_checks_them(folder):
    with Server(folder, *SMALL, "--device", "npu", env=hooked(SIMULATED_CARD="lender")) as server:
        flip_a_bit(folder / SHARD)
        server.worker.kill()
        assert_exits_at_once(server, folder / SHARD)


def test_a_grammar_helper_does_not_use_another_tokenizer(folder):
    with Server(folder) as server:
        write_tokenizer(folder, byte_level=False)
        reply = server.post("/v1/completions", {"prompt": "a", "guided_regex": "ab+"})
        assert "tokenizer.json has other content" in reply.json["error"]["message"]

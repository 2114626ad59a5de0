"""A restarted process reads the same model files as the first one, or fails and names the file."""

import json
import os
import shutil
from functools import partial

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
    SpeculativeConfig,
)
from stoker.ipc.control_messages import ShardChecksums, StartupInfo, WeightsLoaded
from stoker.supervisor.preflight import prepare_startup
from stoker.supervisor.process import LocalProcess
from stoker.supervisor.worker_group import WorkerGroup
from stoker.worker.checkpoint_verifier import CheckpointVerifier
from stoker.worker.setup import set_up_worker
from tests.support.faults import HARMLESS_TOKEN_IDS, Stream, fault_hooks_env
from tests.support.quantizers import write_twins
from tests.support.server import COMPLETIONS, Server, wait_until
from tests.support.tiny import read_weights, write_json, write_tokenizer, write_weights

SHARD = "model-00002-of-00003.safetensors"
SMALL = ("--max-model-len", 1024, "--num-gpu-blocks-override", 128)
BODY = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "logprobs": 1}
BODY |= {"allowed_token_ids": HARMLESS_TOKEN_IDS}


@pytest.fixture
def model_dir(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def flip_a_bit(path, at=50_000):
    """Change a file in place, keeping its size and modification time."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy_over(model_dir):
    """Replace every file with a copy of itself."""
    for path in list(model_dir.iterdir()):
        shutil.copyfile(path, model_dir / "copy").replace(path)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def change_shapes(model_dir):
    shorter = {name: each[:-1].clone() for name, each in load_file(model_dir / SHARD).items()}
    save_file(shorter, model_dir / SHARD)


def make_startup(model_dir, tp_size=1, draft: SpeculativeConfig | None = None) -> StartupInfo:
    config = Config(
        model=ModelConfig(name=str(model_dir), max_model_len=64),
        cache=CacheConfig(num_gpu_blocks_override=16),
        parallel=ParallelConfig(tensor_parallel_size=tp_size),
        speculative=draft,
    )
    return prepare_startup(config)


def do_nothing():
    pass


def load_weights(startup: StartupInfo, meanwhile=do_nothing) -> StartupInfo:
    """Load as a weight holder does. `meanwhile` runs between its first reads and its last."""
    verifier = CheckpointVerifier(startup)
    with verifier.reading():
        setup = set_up_worker(startup.config, startup.model_dirs)
        verifier.check_download([str(find_model(model)) for model in startup.config.models])
        sources = setup.open_weights(startup.model_dirs)
        setup.load_weights(sources, do_nothing)
        meanwhile()
        loaded = setup.tensor_checksums(sources)
        startup.shard_checksums = verifier.confirm(setup, sources, loaded, do_nothing)
    return startup


CHANGES = {
    "a bit of a matrix": (SHARD, lambda model_dir: flip_a_bit(model_dir / SHARD)),
    "a bit of a norm": (SHARD, lambda model_dir: flip_a_bit(model_dir / SHARD, -2)),
    "other shapes": (SHARD, change_shapes),
    "removed": (SHARD, lambda model_dir: (model_dir / SHARD).unlink()),
    "cut short": (SHARD, lambda model_dir: os.truncate(model_dir / SHARD, 9000)),
    "config": (
        "config.json",
        lambda model_dir: edit_json(model_dir / "config.json", rope_theta=2.0),
    ),
    "torn config": ("config.json", lambda model_dir: (model_dir / "config.json").write_text("{")),
    "new file": ("quantize_config.json", lambda f: write_json(f / "quantize_config.json", {})),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["between loads", "during the first"])
def test_a_change_is_refused_with_the_name_of_the_file(model_dir, change, when):
    name, apply_change = CHANGES[change]
    startup = make_startup(model_dir)
    meanwhile = partial(apply_change, model_dir)
    if when == "between loads":
        load_weights(startup)
        apply_change(model_dir)
        meanwhile = do_nothing
    with pytest.raises(FilesChanged) as error:
        load_weights(startup, meanwhile)
    assert str(model_dir / name) in str(error.value)
    assert "00001-of" not in str(error.value)


def test_equal_bytes_are_no_change(model_dir):
    startup = load_weights(make_startup(model_dir), lambda: copy_over(model_dir))
    copy_over(model_dir)
    assert (
        load_weights(startup, lambda: copy_over(model_dir)).shard_checksums
        == load_weights(make_startup(model_dir)).shard_checksums
    )


def test_a_rank_of_several_accepts_no_write_during_its_first_load(model_dir):
    startup = make_startup(model_dir, tp_size=2)
    with pytest.raises(FilesChanged, match=f"{SHARD} was written during the load"):
        load_weights(startup, (model_dir / SHARD).touch)


def test_the_draft_and_the_scales_of_quantized_weights_are_checked_too(tiny, model_dir, tmp_path):
    (tmp_path / "twins").mkdir()
    quantized, _ = write_twins(tiny(), tmp_path / "twins", "awq")
    startup = load_weights(
        make_startup(
            quantized, draft=SpeculativeConfig(num_speculative_tokens=2, model=str(model_dir))
        )
    )
    flip_a_bit(model_dir / SHARD)
    with pytest.raises(FilesChanged, match=str(model_dir / SHARD)):
        load_weights(startup)
    flip_a_bit(model_dir / SHARD)
    weights = read_weights(quantized)
    shards = json.loads((quantized / "model.safetensors.index.json").read_text())["weight_map"]
    name = next(name for name in shards if name.endswith(".scales"))
    weights[name][0, 0] *= 2
    write_weights(quantized, {name: weights[name] for name in shards})
    with pytest.raises(FilesChanged, match=str(quantized / shards[name])):
        load_weights(startup)


def test_a_link_may_move_only_to_equal_files(tiny, model_dir, tmp_path):
    def point_at(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    link = tmp_path / "current"
    point_at(tiny())
    startup = load_weights(make_startup(link))
    point_at(model_dir)
    load_weights(startup)
    flip_a_bit(model_dir / SHARD)
    with pytest.raises(FilesChanged, match=str(link / SHARD)):
        load_weights(startup)


def test_a_disk_error_is_not_taken_for_a_change(model_dir):
    startup = load_weights(make_startup(model_dir))
    (model_dir / SHARD).unlink()
    (model_dir / SHARD).symlink_to(SHARD)  # A loop, which fails to open even for root.
    with pytest.raises(ReadFailed, match=SHARD):
        load_weights(startup)


def test_replicas_that_first_load_other_weights_do_not_start():
    groups = WorkerGroup.create_all(ParallelConfig(data_parallel_size=2), executor=None)
    for group, checksum in zip(groups, (b"one", b"other"), strict=True):
        holder = LocalProcess("weight holder")
        group.ranks[0].holder = holder
        holder.inbox.append(
            WeightsLoaded(shard_checksums=ShardChecksums(tensors={SHARD: checksum}))
        )
        holder.close()
    groups[0]._handle_messages(groups[0].ranks[0])
    with pytest.raises(FilesChanged, match=SHARD):
        groups[1]._handle_messages(groups[1].ranks[0])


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
def test_an_api_server_checks_each_file_that_it_reads(model_dir, name):
    startup = make_startup(model_dir)
    with (model_dir / name).open("a") as file:
        file.write("x")
    with pytest.raises(FilesChanged, match=str(model_dir / name)):
        checksums.verify(startup.api_server_checksums)


def reply(server):
    body = server.ask(COMPLETIONS, BODY)
    return body["choices"], body["system_fingerprint"]


def assert_exits_at_once(server, path):
    assert server.process.wait(120) == 1
    assert server.log.count(f"{path} has other content") == 1
    assert "restarts" not in server.log


def test_a_stream_ends_with_an_error_and_never_under_other_weights(model_dir):
    with Server(model_dir, *SMALL) as server:
        expected = reply(server)
        copy_over(model_dir)
        with server.recovering():
            server.child("weight holder").kill()
        assert reply(server) == expected

        flip_a_bit(model_dir / SHARD)
        server.worker.suspend()  # So that the stream cannot finish first.
        stream = Stream(server, BODY)
        server.child("weight holder").kill()
        assert_exits_at_once(server, model_dir / SHARD)
        stream.join(60)
        assert not stream.choices
        assert "files have changed" in stream.errors[0]["message"]


@pytest.mark.full
def test_the_replicas_and_api_servers_that_hold_the_right_files_serve_on(model_dir):
    with Server(model_dir, *SMALL, "-dp", 2, "--api-server-count", 2) as server:
        expected = reply(server)
        flip_a_bit(model_dir / SHARD)
        edit_json(model_dir / "generation_config.json", temperature=0.5)
        server.rank(1).parent().kill()
        first, second = server.children("api")
        first.kill()
        wait_until(lambda: server.log.count("the others serve what was first loaded") == 2)
        assert f"{model_dir / SHARD} has other content" in server.log
        assert [reply(server) for _ in range(4)] == [expected] * 4

        second.kill()
        assert server.process.wait(120) == 1
        assert f"{model_dir / 'generation_config.json'} has other content" in server.log[-1000:]


@pytest.mark.full
def test_a_worker_that_loads_its_own_weights_checks_them(model_dir):
    with Server(
        model_dir, *SMALL, "--device", "npu", env=fault_hooks_env(SIMULATED_GPU="exporter")
    ) as server:
        flip_a_bit(model_dir / SHARD)
        server.worker.kill()
        assert_exits_at_once(server, model_dir / SHARD)


@pytest.mark.full
def test_a_grammar_helper_does_not_use_another_tokenizer(model_dir):
    with Server(model_dir) as server:
        write_tokenizer(model_dir, byte_level=False)
        reply = server.post("/v1/completions", {"prompt": "a", "guided_regex": "ab+"})
        assert "tokenizer.json has other content" in reply.json["error"]["message"]

"""A new version of Stoker hits the old one's entries, unless it computes other bits."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import stoker
from stoker.cli import store as command
from stoker.kv_store.directory import StoreDirectory
from stoker.kv_store.quota import Ledger, Quota
from stoker.models.layers.rotary_embedding import RopeConfig
from stoker.ops import _kernels
from tests.support.in_process import make_request, run_requests
from tests.support.kv_store import InProcessStore, entry_files
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until

# Three entries and a ledger, as Stoker 0.1.0 wrote them for a tiny llama of one layer.
RELEASED = Path(__file__).with_name("released")
FLAGS = ("--max-model-len", 512, "--num-gpu-blocks-override", 256, "--no-enable-prefix-caching")
BODY = {"prompt": random_ids(100, 0), "max_tokens": 8, "logprobs": 3, "seed": 1}
# An editable install's finder comes before PYTHONPATH.
SITECUSTOMIZE = """
import sys
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
"""


def edited_copy(root):
    """Copy the package, and add a comment to every file."""
    copy = root / "stoker"
    shutil.copytree(Path(stoker.__file__).parent, copy, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(_kernels.__file__, copy / "ops")
    for path in copy.rglob("*.py"):
        path.write_text("# Another comment.\n" + path.read_text())
    (root / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return copy


@pytest.mark.full
def test_a_server_from_an_edited_copy_loads_the_first_ones_blocks(tiny, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    flags = *FLAGS, "--enable-prompt-tokens-details", "--kv-store", store
    with Server(tiny(), *flags) as server:
        first = server.ask(COMPLETIONS, BODY)
        wait_until(lambda: server.ask(COMPLETIONS, BODY) and len(entry_files(store)) >= 6)
    written = entry_files(store)

    copy = edited_copy(tmp_path)
    moved = shutil.copytree(tiny(), tmp_path / "model")
    with Server(moved, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert any(each.path.startswith(str(copy)) for each in server.worker.memory_maps())

        def hits():  # A load that is late on a busy machine is a miss.
            reply = server.ask(COMPLETIONS, BODY)
            assert reply["choices"] == first["choices"]
            assert reply["system_fingerprint"] == first["system_fingerprint"]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96

        wait_until(hits)
    assert entry_files(store) == written  # So the hit was not on blocks of its own.


def count_loaded_tokens(store, model_dir, **options):
    with InProcessStore(store) as opened:
        request = make_request(0, BODY["prompt"], max_tokens=1)
        return run_requests(opened.load_engine_core(model_dir, **options), request)[0][
            0
        ].num_external_tokens


def one_bit_off(self, head_dim, frequencies=RopeConfig.frequencies):
    return frequencies(self, head_dim).nextafter(torch.tensor(0.0))


@pytest.mark.parametrize(
    ("target", "value", "kernels", "hit"),
    [
        ("torch.__version__", "9.9", None, 96),
        ("stoker.weights.reading.CHUNK_BYTES", 4096, None, 96),
        ("stoker.models.families.qwen3.NUMERICS_VERSION", 0, None, 96),
        ("stoker.worker.identity.SAMPLER_VERSION", 0, None, 96),
        ("torch.__version__", "9.9", "reference", 0),
        ("stoker.ops.reference.base.ReferenceBase.numerics_version", 0, "reference", 0),
        ("stoker.ops.cpu.base.CpuBase.numerics_version", 0, None, 0),
        ("stoker.ops._kernels.libm_samples", lambda: b"other", None, 0),
        ("stoker.models.NUMERICS_VERSION", 0, None, 0),
        ("stoker.models.families.llama.NUMERICS_VERSION", 0, None, 0),
        ("stoker.worker.identity.LAYOUT_VERSION", 0, None, 0),
        ("stoker.models.layers.rotary_embedding.RopeConfig.frequencies", one_bit_off, None, 0),
    ],
)
def test_only_what_changes_this_models_bits_makes_its_blocks_miss(
    tiny, tmp_path, monkeypatch, target, value, kernels, hit
):
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)
    count_loaded_tokens(tmp_path, tiny(), kernels=kernels)
    monkeypatch.setattr(target, value)
    assert count_loaded_tokens(tmp_path, tiny(), kernels=kernels) == hit


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "store", copy_function=shutil.copyfile)


def test_entries_of_the_first_release_verify_and_prune(released, capsys):
    def run_command(verb, *words, status=0):
        assert command.main([verb, str(released), *words, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    assert (run_command("show")["entries"], run_command("verify")["sound"]) == (3, 3)
    old, damaged, sound = entry_files(released)
    os.utime(old, (0, 0))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    assert run_command("verify", status=1)["sound"] == 2
    assert run_command("prune", "--older-than", "7d", "--corrupt")["removed"] == 2
    assert entry_files(released) == [sound]


def test_a_writer_follows_a_ledger_of_the_first_release_and_evicts_its_entry_files(released):
    quota = Quota(
        StoreDirectory(str(released)), capacity_bytes=1_120_000
    )  # Room for four such entries.
    quota.prepare()
    assert quota.used_bytes == 3 * 8192
    assert list(quota._ledgers.values()) == [Ledger(claimed=24960, added=24960)]
    assert quota.reserve(16384)
    assert len(entry_files(released)) == 2
    ledgers = [json.loads(path.read_text()) for path in released.glob("*/writers/*.json")]
    assert [list(each) for each in ledgers] == [["claimed", "added", "doomed", "removed"]] * 2

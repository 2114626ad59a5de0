"""`system_fingerprint` changes with all that can change a reply, and with nothing else.

So does the digest by which a batch keeps its results, except with the machine and the code.
"""

import json
import shutil
from functools import reduce
from typing import NamedTuple

import pytest
from msgspec import structs

from stoker.batch.records import setup_digest
from stoker.config import (
    CacheConfig,
    Config,
    DeviceConfig,
    KVStoreConfig,
    ModelConfig,
    SpeculativeConfig,
)
from stoker.engine.context import load_engine_context
from stoker.engine.fingerprint import api_server_digest, system_fingerprint
from stoker.engine.generation_config import GenerationDefaults, read_defaults
from stoker.ipc.control_messages import AttachReplica, StartupInfo
from stoker.ipc.model_info import ModelInfo
from stoker.supervisor.preflight import prepare_startup
from stoker.worker.setup import set_up_worker
from tests.support.tiny import read_weights, write_json, write_weights


def replaced(struct, path, value):
    name, _, rest = path.partition(".")
    value = replaced(getattr(struct, name), rest, value) if rest else value
    return structs.replace(struct, **{name: value})


class Digests(NamedTuple):
    """The `system_fingerprint`, and the digest that ids of batch results end with."""

    fingerprint: str
    batch_setup: str


def digests(model_dir, *changes):
    """Compute both digests in this process, by the same calls as a server's processes."""
    config = Config(
        model=ModelConfig(name=str(model_dir), max_model_len=64),
        cache=CacheConfig(num_gpu_blocks_override=32),
        device=DeviceConfig(device_type="cpu", num_threads=1),
    )
    startup = prepare_startup(reduce(lambda each, change: replaced(each, *change), changes, config))
    setup = set_up_worker(startup.config, startup.model_dirs)
    sources = setup.open_weights(startup.model_dirs)
    setup.read_tensors(sources, lambda: None)
    identity = setup.load_matrices(sources, lambda: None)
    context = load_engine_context(startup)
    replica = AttachReplica(
        setup.model_info, setup.plan, [], 0, identity.fingerprint.hex(), identity.model.hex()
    )
    context.engine.incidents.record_attached(replica)
    defaults = read_defaults(startup.config, model_dir, None)
    return Digests(context.fingerprint, setup_digest(startup, defaults, replica))


@pytest.fixture(scope="module")
def baseline(tiny):
    return digests(tiny())


@pytest.fixture
def model_dir(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        ("model.hf_overrides", {"rms_norm_eps": 0.01}),
        ("model.dtype", "float16"),
        ("model.quantization", "w8a8"),
        ("model.dummy_weights", True),
        ("model.skip_tokenizer_init", True),
        ("model.tokenizer_mode", "hf"),
        ("model.max_model_len", 48),
        ("cache.cache_dtype", "fp8"),
        ("parallel.tensor_parallel_size", 2),
        ("parallel.pipeline_parallel_size", 2),
        ("sampling.seed", 1),
        ("sampling.logprobs_mode", "raw_logits"),
        ("sampling.override_generation_config", {"top_k": 5}),
        ("chat.chat_template", "{{ messages }}"),
        ("chat.default_chat_template_kwargs", {"enable_thinking": False}),
        ("chat.tool_call_parser", "hermes"),
        ("chat.reasoning_parser", "qwen3"),
        ("structured_outputs.disable_any_whitespace", True),
        ("multimodal.mm_processor_kwargs", {"do_image_splitting": False}),
    ],
    ids=lambda change: change[0],
)
def test_a_setting_that_can_change_a_reply_changes_it(tiny, baseline, change):
    assert set(digests(tiny(), change)).isdisjoint(baseline)


@pytest.mark.parametrize("kernels", ["portable", "reference"])
def test_another_machine_changes_it_and_keeps_a_batchs_results(tiny, baseline, kernels):
    other = digests(tiny(), ("device.kernels", kernels))
    assert other.fingerprint != baseline.fingerprint
    assert other.batch_setup == baseline.batch_setup


@pytest.mark.parametrize(
    ("name", "value"), [("__version__", "99"), ("_library_version", lambda library: "99")]
)
def test_an_upgrade_changes_it_and_keeps_a_batchs_results(tiny, baseline, monkeypatch, name, value):
    monkeypatch.setattr(f"stoker.engine.fingerprint.{name}", value)
    upgraded = digests(tiny())
    assert upgraded.fingerprint != baseline.fingerprint
    assert upgraded.batch_setup == baseline.batch_setup


@pytest.mark.parametrize(("mode", "counts"), [("auto", False), ("hf", True)])
def test_transformers_counts_only_if_it_builds_the_tokenizer(tiny, monkeypatch, mode, counts):
    startup = StartupInfo(Config(model=ModelConfig(name="m", tokenizer_mode=mode)), [], str(tiny()))
    found = set()
    for version in ("1", "2"):
        monkeypatch.setattr(
            "stoker.engine.fingerprint._library_version", {"transformers": version}.get
        )
        found.add(api_server_digest(startup, GenerationDefaults()))
    assert len(found) == (2 if counts else 1)


def test_a_batchs_setup_digest_is_stable():
    """A change would rerun every batch after an upgrade. Omit a new setting at its default."""
    startup = StartupInfo(Config(model=ModelConfig(name="m")), [], None)
    replica = AttachReplica(ModelInfo(64, 8, 8), None, [], model_digest="ab")
    assert setup_digest(startup, GenerationDefaults(), replica) == "4be468ace3e50d64"


def test_batch_invariance_changes_it(tiny):
    pytest.importorskip("triton")
    triton = "device.kernels", "triton"
    invariant = digests(tiny(), triton, ("device.batch_invariant", True))
    assert set(invariant).isdisjoint(digests(tiny(), triton))


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_one_number_among_the_weights_changes_it(model_dir, baseline, name):
    weights = read_weights(model_dir)
    weights[name].view(-1)[77] += 1
    write_weights(model_dir, weights)
    assert set(digests(model_dir)).isdisjoint(baseline)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"rope_theta": 100.0}),
        ("generation_config.json", {"temperature": 0.5}),
        ("generation_config.json", {"eos_token_id": 7}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}),
        ("tokenizer_config.json", {"response_template": {"fields": {"content": {}}}}),
    ],
)
def test_an_edit_to_a_small_file_changes_it(model_dir, baseline, name, changes):
    write_json(model_dir / name, json.loads((model_dir / name).read_text()) | changes)
    assert set(digests(model_dir)).isdisjoint(baseline)


def test_a_copy_in_other_shards_under_settings_that_change_no_bit_keeps_it(
    tiny, model_dir, baseline
):
    write_weights(model_dir, dict(sorted(read_weights(model_dir).items(), reverse=True)))
    config = json.loads((model_dir / "config.json").read_text())
    write_json(model_dir / "config.json", {"_name_or_path": str(model_dir)} | config)
    changes = {
        "model.dtype": "bfloat16",
        "http.port": 1,
        "http.served_model_names": ("other",),
        "cache.num_gpu_blocks_override": 64,
        "cache.block_size": 32,
        "cache.enable_prefix_caching": False,
        "kv_store": KVStoreConfig(memory_bytes=1 << 20),
        "device.num_threads": 2,
        "device.enforce_eager": True,
        "scheduler.max_num_batched_tokens": 32,
        "speculative": SpeculativeConfig(num_speculative_tokens=2, model=str(tiny("qwen3"))),
        "parallel.data_parallel_size": 2,
        "parallel.api_server_count": 2,
    }
    assert digests(model_dir, *changes.items()) == baseline


def test_different_replicas_give_one_fingerprint_whichever_came_up_last():
    one, other = (AttachReplica(ModelInfo(64, 8, 8), None, [], fingerprint=each) for each in "ab")
    both = system_fingerprint(b"", [one, other])
    assert both == system_fingerprint(b"", [other, one]) != system_fingerprint(b"", [one])
    assert system_fingerprint(b"", [one, one]) == system_fingerprint(b"", [one])

"""The memory plan: its sizes, and the errors that it gives when something does not fit."""

import json
import re

import pytest

from stoker import models
from stoker.config import CacheConfig, Config, ModelConfig, SchedulerConfig
from stoker.errors import UsageError, WillNotFit
from stoker.ops.cpu import CpuOps
from stoker.weights.spec import ModelSpec
from stoker.worker.memory_plan import plan_memory
from tests.support.tiny import read_weights

GIB = 1 << 30
EIGHT_B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def declare(hf_config, threads=1):
    spec = ModelSpec(CpuOps("portable", threads), "bfloat16")
    return spec, models.build(hf_config, spec)


def plan(memory, max_len=None, tokens=None, threads=1, **cache):
    config = Config(
        model=ModelConfig(name="m", max_model_len=max_len),
        cache=CacheConfig(**cache),
        scheduler=SchedulerConfig(max_num_batched_tokens=tokens),
    )
    spec, model = declare(EIGHT_B, threads)
    return plan_memory(config, model, [spec], memory)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_the_declared_parameters_are_those_of_the_checkpoint(tiny, family):
    spec, _ = declare(json.loads((tiny(family) / "config.json").read_text()))
    stored = read_weights(tiny(family)).items()
    used = [t for name, t in stored if not re.search(r"^mtp\.|eh_proj", name)]
    assert spec.num_parameters == sum(t.numel() for t in used)


def test_the_default_kv_cache_is_modest_but_holds_one_full_request():
    roomy, tight = plan(128 * GIB), plan(36 * GIB)
    assert roomy.bytes_per_token == 131072
    assert 26 * GIB < roomy.kv_cache_bytes < 29 * GIB
    assert tight.kv_cache_tokens == 131072


def test_each_way_of_sizing_the_kv_cache():
    assert (
        plan(64 * GIB, 1024, num_gpu_blocks_override=100, kv_cache_memory_bytes=GIB).num_blocks
        == 100
    )
    assert (
        plan(64 * GIB, 1024, kv_cache_memory_bytes=GIB, gpu_memory_utilization=0.1).kv_cache_bytes
        == GIB
    )
    assert 31.99 * GIB < plan(64 * GIB, 1024, gpu_memory_utilization=0.5).used_bytes <= 32 * GIB
    assert plan(64 * GIB, 1024, cache_dtype="float32").bytes_per_token == 262144


def test_the_token_budget_gives_way_before_the_context():
    lowered = plan(40 * GIB, tokens=131072)
    assert (lowered.max_model_len, lowered.max_num_batched_tokens) == (131072, 16384)
    assert lowered.used_bytes <= 40 * GIB


def test_a_step_has_room_for_every_decode_and_for_what_the_cores_can_reach():
    max_num_seqs = SchedulerConfig().max_num_seqs
    steps = [plan(64 * GIB, threads=threads).max_num_batched_tokens for threads in (1, 32, 160)]
    assert steps == [max_num_seqs + 64, max_num_seqs + 512, 2048]
    assert plan(64 * GIB, tokens=4096).max_num_batched_tokens == 4096


def test_the_length_that_an_error_suggests_is_the_one_that_auto_takes():
    longest = plan(24 * GIB, "auto").max_model_len
    with pytest.raises(WillNotFit, match=f"--max-model-len {longest} "):
        plan(24 * GIB)
    assert plan(24 * GIB, longest).max_model_len == longest


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"memory": 8 * GIB}, WillNotFit, "weights 15.0 GiB.*may use 8.0 GiB"),
        (
            {"memory": 24 * GIB, "kv_cache_memory_bytes": 20 * GIB},
            WillNotFit,
            "--kv-cache-memory-bytes",
        ),
        ({"memory": 24 * GIB, "kv_cache_memory_bytes": 5}, WillNotFit, "holds 0"),
        ({"memory": 64 * GIB, "max_len": 131073}, UsageError, "--max-model-len 131072"),
    ],
)
def test_what_cannot_fit_says_so_with_the_numbers(arguments, error, words):
    with pytest.raises(error, match=words):
        plan(**arguments)

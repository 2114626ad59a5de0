"""Steps on the meta device: no device-to-host read, and kernels that compile without a GPU."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from stoker.models import FAMILIES
from stoker.ops.interface import LogprobRequest, SamplingMetadata
from tests.support import meta_device
from tests.support.server import clean_environment
from tests.support.tiny import BASE, DELTA, LATENT, SHARED_EXPERT, write_json

QUICK = ("gemma3_text", "glm_moe_dsa", "qwen3_next")  # A family for each kind of KV cache.


@pytest.fixture(autouse=True)
def gpu():
    """Disables the simulated GPU, which forbids the `is_available` call of fake tensors."""


def check_launch(kernel, grid, *arguments, **fixed):
    assert all(type(size) is int and size > 0 for size in grid)
    assert {x.device.type for x in arguments if isinstance(x, torch.Tensor)} == {"meta"}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in FAMILIES],
)
@pytest.mark.parametrize(("kind", "fake"), [("cuda", False), ("cuda", True), ("npu", False)])
def test_a_decode_step_reads_no_value_and_mixes_no_devices(tiny, family, kind, fake):
    """Fake tensors catch mixed devices, and plain meta ones catch a copy to the host."""
    setup = meta_device.prepare_on_meta(
        tiny(family), kind=kind, max_model_len=1024, quantization="w4a8" if fake else None
    )
    ops, runner = setup.model.ops, meta_device.open_runner(setup)
    ops.launch = check_launch
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        fed = torch.empty(3, dtype=torch.int32, device="meta")
        logits = runner.launch(
            meta_device.make_batch(setup, (0, 1), (40, 41), (99, 100)),
            is_decode=True,
            prev_sampled_ids=fed,
        )()
        assert (logits.shape, logits.device.type) == ((3, setup.model.vocab_size), "meta")
    if kind == "cuda":
        params = SamplingMetadata(
            top_p=0.9, banned_token_ids=[1], allowed_token_ids=[2], grammar_bitmask=b"a"
        )
        assert ops.sample_with_logprobs(
            torch.empty(logits.shape, device="meta"),
            [params] * 3,
            [LogprobRequest(0, 0, 5)],
            False,
            True,
        ).token_ids.is_meta


@pytest.mark.full
def test_kernels_compile_for_ampere_and_hopper_and_shapes_cause_no_more(tmp_path):
    """benchmarks/gpu_compile.py does the same for any config, and in every precision."""
    common = BASE | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    configs = {
        "qwen3_next": DELTA | SHARED_EXPERT | {"full_attention_interval": 2, "head_dim": 128},
        "glm_moe_dsa": LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
        "bamba": {"mamba_n_heads": 4, "mamba_d_head": 64, "attn_layer_indices": [1]},
        "mpnet": {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 514},
    }
    runs = []
    for (family, config), arch in zip(configs.items(), ("80", "90", "90", "80"), strict=True):
        (directory := tmp_path / family).mkdir()
        write_json(
            directory / "config.json",
            common | config | {"model_type": family, "num_hidden_layers": 2},
        )
        command = [
            sys.executable,
            "benchmarks/gpu_compile.py",
            directory,
            "--archs",
            arch,
            "--variants",
            "bfloat16",
        ]
        environment = clean_environment() | {"TRITON_INTERPRET": "0"}
        runs.append(subprocess.run(command, env=environment, capture_output=True, text=True))
    for run in runs:
        assert run.returncode == 0, run.stdout + run.stderr

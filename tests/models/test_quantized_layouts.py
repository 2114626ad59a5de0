"""Mixed precision, stacked experts and shards of quantized checkpoints, which stay quantized."""

import json
import logging
import re
import shutil

import pytest
import torch

from stoker.config import Config, DeviceConfig, ModelConfig, ParallelConfig, RankInfo
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import RankPlacement
from stoker.models.layers.linear import GatedMLP
from stoker.models.standalone import load_weights
from stoker.ops import open_device
from stoker.weights.headers import read_headers
from stoker.weights.quantization import read_quant_config
from stoker.weights.sharding import ParallelState
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec, ParamScope
from stoker.worker.setup import set_up_worker
from tests.models.test_families import hf_prompt_logprobs, prompt_logprobs
from tests.support import in_process, oracle
from tests.support.quantizers import STACKS, VARIANTS, write_twins
from tests.support.tiny import read_weights, write_json, write_weights

IDS = oracle.random_ids(40, 1)
PROJECTIONS = r".*_proj\.weight"
STACKED = [name for name in VARIANTS if name.startswith("stacked")]


def set_up(directory, **options):
    return set_up_worker(Config(model=ModelConfig(name="", **options)), [directory])


def quant_specs(setup):
    return setup.declared_models[0].spec.quant_specs


def assert_agrees(quantized, floats):
    found = prompt_logprobs(quantized, IDS, dtype="float32", threads=1)
    assert (found - hf_prompt_logprobs(floats, IDS)).abs().max() < 1e-4


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in STACKED])
def test_a_variant_is_read_and_is_planned_from_its_config(tiny, tmp_path, name):
    only = f"{PROJECTIONS}|lm_head.weight" if name == "mixed-modelopt" else PROJECTIONS
    quantized, floats = write_twins(tiny(), tmp_path, name, only=only)
    assert_agrees(quantized, floats)
    exact, estimated = set_up(quantized), set_up(quantized, dummy_weights=True)
    assert quant_specs(exact).keys() == set(
        filter(re.compile(only).fullmatch, read_weights(floats))
    )
    assert estimated.plan.weight_bytes == pytest.approx(exact.plan.weight_bytes, rel=0.02)


def test_modelopt_may_list_its_layers_only_in_its_own_file(tiny, tmp_path):
    def add_cache_scales(tensors):
        for name in ("k_proj.k_scale", "v_proj.v_scale"):
            tensors[f"model.layers.0.self_attn.{name}"] = torch.tensor(0.5)

    quantized, floats = write_twins(tiny(), tmp_path, "mixed-modelopt", add_cache_scales)
    config = json.loads((quantized / "config.json").read_text())
    settings = config.pop("quantization_config")
    write_json(quantized / "hf_quant_config.json", {"quantization": settings})
    for in_config in ({}, {"quantization_config": {"quant_algo": "MIXED_PRECISION"}}):
        write_json(quantized / "config.json", config | in_config)
        assert_agrees(quantized, floats)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "mxfp4" in n else pytest.mark.full) for n in STACKED]
)
def test_the_stacked_experts_of_gpt_oss(tiny, tmp_path, name):
    quantized, floats = write_twins(tiny("gpt_oss"), tmp_path, name, only=STACKS)
    assert_agrees(quantized, floats)
    spec = set_up(quantized).declared_models[0].spec
    experts = {name for name in spec.stored_shapes if re.search(r"experts\.\d", name)}
    assert spec.quant_specs.keys() == experts != set()


def test_dummy_weights_for_gpt_oss_have_the_size_of_the_real_ones(tiny, tmp_path):
    quantized, _ = write_twins(tiny("gpt_oss"), tmp_path, "stacked-mxfp4", only=STACKS)
    dummy = set_up(quantized, dummy_weights=True)
    assert quant_specs(dummy) == quant_specs(set_up(quantized))
    dummy.load_weights(dummy.open_weights([quantized]), lambda: None)
    dummy.initialize_cache(heartbeat := in_process.Heartbeat())
    request = in_process.make_request(0, IDS, max_tokens=1, logprobs=0)
    ((output,),) = in_process.run_requests(dummy.make_engine_core(heartbeat), request)
    assert -20 < output.logprobs.logprob < 0


def test_interleaved_experts_that_are_stored_apart_are_refused(tiny, tmp_path):
    def split_an_expert(tensors):
        tensors["model.layers.0.mlp.experts.0.gate_proj.weight"] = torch.ones(8, 8)

    quantized, _ = write_twins(tiny("gpt_oss"), tmp_path, "stacked-mxfp4", split_an_expert, STACKS)
    with pytest.raises(CheckpointError, match="gate_proj and up_proj apart"):
        set_up(quantized)


def stack_transposed(directory):
    """Stack a checkpoint's experts as [expert, in, out]."""
    tensors = read_weights(directory)
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        prefix = name.removesuffix("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{i}.{each}_proj.weight").T for i in range(8)])
            for each in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 2), f"{prefix}down_proj": down}
    write_weights(directory, tensors)


@pytest.mark.parametrize("name", STACKED)
def test_a_native_family_reads_transposed_stacks(tiny, tmp_path, name):
    source = shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")
    stack_transposed(source)  # gate_up_proj is square, so only down_proj shows the order.
    quantized, floats = write_twins(source, tmp_path, name, only=STACKS)
    found, expected, stacked, separate = (
        prompt_logprobs(each, IDS, dtype="float32", threads=1)
        for each in (quantized, floats, source, tiny("qwen3_moe"))
    )
    assert torch.equal(stacked, separate)
    assert (found - expected).abs().max() < 1e-4
    assert len(quant_specs(set_up(quantized))) == sum(
        "experts" in name for name in read_weights(tiny("qwen3_moe"))
    )


def test_a_quantized_vision_tower_stays_quantized(tiny, tmp_path):
    only = r".*vision.*(proj|fc\d)\.weight"
    quantized, floats = write_twins(tiny("gemma3"), tmp_path, "nvfp4-modelopt", only=only)
    num_matrices = sum(bool(re.fullmatch(only, name)) for name in read_weights(floats))
    assert len(quant_specs(set_up(quantized))) == num_matrices > 0


def run_mlp_shard(directory, x, intermediate_size, tp_size, rank, online=None):
    parallel_state = ParallelState(RankInfo(ParallelConfig(tensor_parallel_size=tp_size), rank))
    quant_config = read_quant_config(directory, json.loads((directory / "config.json").read_text()))
    parallel_state.is_quantized = quant_config is not None
    spec = ModelSpec(open_device(DeviceConfig(num_threads=1)), "float32", parallel_state, online)
    mlp = GatedMLP(ParamScope(spec), x.shape[1], intermediate_size)
    load_weights(spec, CheckpointSource(read_headers(directory), spec, quant_config))
    return mlp(x).clone(), spec


def write_mlp(root, name, intermediate_size):
    generator = torch.Generator().manual_seed(0)
    gate, up, down = torch.randn(3, intermediate_size, 64, generator=generator) / 8
    tensors = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down.T}
    (source := root / "source").mkdir()
    write_json(source / "config.json", {})
    write_weights(source, {name: each.contiguous() for name, each in tensors.items()})
    return *write_twins(source, root, name, only=".*"), torch.randn(5, 64, generator=generator)


@pytest.mark.parametrize("tp_size", [2, 4, 8])
@pytest.mark.parametrize(
    ("name", "size"), [("mxfp4", 2880), ("nvfp4-compressed", 1872), ("fp8-block", 1408)]
)
def test_ranks_divide_an_mlp_between_its_blocks(tmp_path, name, size, tp_size):
    quantized, floats, x = write_mlp(tmp_path, name, size)
    outputs, specs = zip(
        *(run_mlp_shard(quantized, x, size, tp_size, rank) for rank in range(tp_size)), strict=True
    )
    expected, _ = run_mlp_shard(floats, x, size, 1, 0)
    assert torch.allclose(sum(outputs), expected, atol=1e-4)
    assert all(spec.matrix_format(each).segments for spec in specs for each in spec.matrices)
    assert max(spec.weight_bytes for spec in specs) < 1.01 * specs[0].weight_bytes


def test_fp8_at_load_rounds_alike_on_any_number_of_ranks(tmp_path):
    _, floats, x = write_mlp(tmp_path, "fp8-tensor", 256)
    outputs = [run_mlp_shard(floats, x, 256, 4, rank, "fp8")[0] for rank in range(4)]
    expected, spec = run_mlp_shard(floats, x, 256, 1, 0, "fp8")
    assert all(spec.matrix_format(each).segments for each in spec.matrices)
    assert torch.allclose(sum(outputs), expected, atol=1e-5)


def test_a_shard_within_a_block_is_held_in_floats_with_a_warning(tmp_path, caplog):
    quantized, floats, x = write_mlp(tmp_path, "mxfp4", 32)
    with caplog.at_level(logging.WARNING):
        outputs = [run_mlp_shard(quantized, x, 32, 2, rank)[0] for rank in range(2)]
    assert torch.allclose(sum(outputs), run_mlp_shard(floats, x, 32, 1, 0)[0], atol=1e-5)
    assert "such as down_proj.weight, take the memory of floats" in caplog.text


def test_the_transformers_backend_divides_an_mlp_between_its_blocks(tiny, tmp_path):
    quantized, _ = write_twins(tiny(), tmp_path, "mxfp4")
    config = Config(
        model=ModelConfig(name="", model_impl="transformers"),
        parallel=ParallelConfig(tensor_parallel_size=4),
    )
    name = "model.layers.0.mlp.down_proj.weight"
    columns = []
    for rank in (0, 3):
        spec = set_up_worker(config, [quantized], RankPlacement(rank=rank)).declared_models[0].spec
        columns += next(each.shards[name].ranges for each in spec.matrices if name in each.parts)
    assert columns == [range(96), range(288, 352)]

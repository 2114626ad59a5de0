"""Quantized checkpoints, compared with transformers running their dequantized weights."""

import json
import re
import shutil

import pytest
import torch

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import Config, DeviceConfig, ModelConfig
from stoker.errors import CheckpointError
from stoker.ops import open_device
from stoker.weights import loader
from stoker.weights.headers import read_headers
from stoker.weights.quantization import read_quant_config
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec, ParamScope
from stoker.worker.setup import set_up_worker
from tests.models.test_families import hf_prompt_logprobs, prompt_logprobs
from tests.support import in_process, oracle
from tests.support.quantizers import FORMATS, PACKED, write_twins
from tests.support.server import Server
from tests.support.tiny import read_weights, write_json, write_weights

IDS = oracle.random_ids(67, 1)
INT8_ACTIVATION_FORMATS = [name for name in FORMATS if "a8" in name.lower()]
DOWN = "model.layers.0.mlp.down_proj."
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantized_weights(tiny, tmp_path, name):
    quantized, floats = write_twins(tiny(), tmp_path, name)
    truth = hf_prompt_logprobs(floats, IDS)

    def ours(directory, **options):
        return prompt_logprobs(directory, IDS, dtype="float32", **options)

    assert (ours(quantized, kernels="reference") - truth).abs().max() < 1e-4
    # Quantizing only the activations should cost less than quantizing the weights too.
    w8a8_result = (ours(floats, quantization="w8a8") - truth).abs().mean()
    for options in ({"kernels": "portable"}, {}, {"quantization": "w8a8"}):
        found = ours(quantized, **options)
        if name in INT8_ACTIVATION_FORMATS or "quantization" in options:
            assert (found - truth).abs().mean() < 1.2 * w8a8_result
        else:
            assert (found - truth).abs().max() < 1e-4
        assert torch.equal(found, ours(quantized, chunk=1, threads=1, **options))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("glm_moe_dsa", "fp8-block"),
        ("glm_moe_dsa", "gptq-reordered"),
        ("glm_moe_dsa", "ascend-W4A8_DYNAMIC"),
        ("qwen3_next", "fp8-block"),
        ("qwen3_next", "ascend-W4A8_DYNAMIC"),
        ("qwen3_moe", "gptq-reordered"),
        ("gemma3", "gptq-reordered"),
        ("glm_moe_dsa", "nvfp4-compressed"),
    ],
)
def test_quantized_moe_mla_and_recurrent_layers(tiny, tmp_path, family, name):
    quantized, floats = write_twins(tiny(family), tmp_path, name)
    found = prompt_logprobs(quantized, IDS, dtype="float32")
    truth = hf_prompt_logprobs(floats, IDS)
    assert torch.equal(found, prompt_logprobs(quantized, IDS, dtype="float32", chunk=1))
    if (
        name in INT8_ACTIVATION_FORMATS
    ):  # The median, since rounding may flip a choice of experts or keys.
        w8a8_result = prompt_logprobs(floats, IDS, dtype="float32", quantization="w8a8")
        assert (found - truth).abs().median() < 1.2 * (w8a8_result - truth).abs().median()
    else:
        assert (found - truth).abs().max() < 1e-4


# One format for each packing, and FP8.
QUICK_FORMATS = ("gptq-reordered", "awq", "w4a16", "ascend-W4A8_DYNAMIC", "fp8-block")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_FORMATS else pytest.mark.full)
        for name in FORMATS
    ],
)
def test_long_rows_and_partial_groups_multiply_correctly_and_stay_compact(tmp_path, name):
    generator = torch.Generator().manual_seed(0)
    outputs = {"a_proj.weight": 200, "b_proj.weight": 312}
    (source := tmp_path / "source").mkdir()
    write_json(source / "config.json", {})
    write_weights(
        source, {k: torch.randn(n, 4168, generator=generator) for k, n in outputs.items()}
    )
    x = torch.randn(37, 4168, generator=generator)
    results = []
    quantized, floats = write_twins(source, tmp_path, name)
    for directory, kernels in ((floats, "reference"), (quantized, None)):
        ops = open_device(DeviceConfig(kernels=kernels))
        spec = ModelSpec(ops, "float32")
        weight = ParamScope(spec).declare_matrix(outputs, 4168)
        quant_config = read_quant_config(directory, read_hf_config(directory, ModelConfig(name="")))
        checkpoint = CheckpointSource(read_headers(directory), spec, quant_config)
        loader.load_matrices(spec, checkpoint, lambda: None)
        ops.start(in_process.Heartbeat())
        results.append(ops.linear(x, weight.value).clone())
    assert torch.equal(ops.linear(x[5:6], weight.value), results[1][5:6])
    # An int8 input is off by a third of a step, and a step is about a fiftieth of its size.
    error = (results[1] - results[0]).std() / results[0].std()
    assert error < (0.007 if name in INT8_ACTIVATION_FORMATS else 1e-5)
    on_disk = sum(path.stat().st_size for path in quantized.glob("*.safetensors"))
    assert spec.weight_bytes < 1.16 * on_disk  # A group of 64 outputs may be held twice.


def test_the_recipe_for_glm_5_is_served_and_survives_a_kill(tiny, tmp_path):
    quantized, _ = write_twins(tiny("glm_moe_dsa"), tmp_path, "ascend-W4A8_DYNAMIC")
    with Server(quantized, "--quantization", "ascend") as server:
        before = server.complete(IDS, seed=1, logprobs=1)
        server.kill_worker()
        assert server.complete(IDS, seed=1, logprobs=1) == before
        assert "ascend, " in server.log


@pytest.mark.parametrize(
    "name", ["gptq-reordered", "awq", "fp8-block", "w4a16", "ascend-W8A8", "nvfp4-modelopt"]
)
def test_a_plan_and_dummy_weights_need_only_the_config(tiny, tmp_path, name):
    quantized, _ = write_twins(tiny(), tmp_path, name)
    config = Config(model=ModelConfig(name="", dummy_weights=True))
    exact = set_up_worker(Config(model=ModelConfig(name="")), [quantized]).plan.weight_bytes
    estimated = set_up_worker(config, [quantized])
    assert estimated.plan.weight_bytes == pytest.approx(exact, rel=0.15)
    estimated.load_weights(estimated.open_weights([quantized]), lambda: None)
    estimated.initialize_cache(heartbeat := in_process.Heartbeat())
    (outputs,) = in_process.run_requests(
        estimated.make_engine_core(heartbeat), in_process.make_request(0, IDS, max_tokens=2)
    )
    assert outputs[-1].finish_reason == "length"


ATTENTION = [f"model.layers.{i}.self_attn.{x}_proj" for i in range(9) for x in "qkvo"]
MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
ONLY_MLP = {"a": PACKED(num_bits=4)["config_groups"]["a"] | {"targets": ["re:.*mlp.*_proj$"]}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("llama", "gptq", {"dynamic": {"-:.*attn.*": {}, "-:.*mtp.*": {}}}),
        ("llama", "gptq", {"modules_in_block_to_quantize": [MLP[:2], MLP[2:]]}),
        ("llama", "awq", {"modules_to_not_convert": ["attn"]}),
        ("llama", "fp8-block", {"modules_to_not_convert": ["self_attn", "gate", "lm_head"]}),
        ("llama", "fp8-block", {"modules_to_not_convert": ["model.layers.*.self_attn"]}),
        ("llama", "fp8-tensor", {"ignored_layers": ATTENTION}),
        ("llama", "fp8-tensor", MODELOPT | {"ignore": ["*self_attn*"]}),
        ("llama", "nvfp4-modelopt", {"exclude_modules": ["model.layers.*.self_attn*", "lm_head"]}),
        ("llama", "w4a16", {"ignore": ["re:.*self_attn", "re:(", "lm_head"]}),
        ("llama", "w4a16", {"config_groups": ONLY_MLP}),
        ("llama", "gptq", AUTO_ROUND | {"extra_config": {".*self_attn.*": {"bits": 16}}}),
        ("gemma3", "w4a16", {"ignore": [r"re:model\.language_model\..*attn", "re:.*vision"]}),
        ("gemma3", "w4a16", {"ignore": [r"re:language_model\.model\..*attn", "re:.*vision"]}),
    ],
)
def test_the_plan_before_a_download_counts_what_was_left_in_floats(
    tiny, tmp_path, family, name, settings
):
    only = r"(?!.*vision).*mlp.*_proj\.weight"
    quantized, _ = write_twins(tiny(family), tmp_path, name, only=only, **settings)
    config = Config(model=ModelConfig(name=""))
    exact = set_up_worker(config, [quantized])
    for path in quantized.glob("*.safetensors"):
        path.unlink()
    estimated = set_up_worker(config, [quantized])
    assert (
        estimated.declared_models[0].spec.quant_specs.keys()
        == exact.declared_models[0].spec.quant_specs.keys()
    )
    assert estimated.plan.weight_bytes == pytest.approx(exact.plan.weight_bytes, rel=0.01)


def store_eights(tensors):
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name].view(torch.uint8).fill_(0x88)


def in_text_config(directory):
    config = json.loads((directory / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    write_json(directory / "config.json", config)


def as_modelopt_file(directory):
    config = json.loads((directory / "config.json").read_text())
    del config["quantization_config"]
    write_json(directory / "config.json", config)
    quantization = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": []}
    write_json(directory / "hf_quant_config.json", {"quantization": quantization})


@pytest.mark.parametrize(
    ("family", "name", "settings", "move"),
    [
        ("llama", "gptq", {"change": store_eights}, None),
        ("llama", "gptq", {"checkpoint_format": "gptq_v2"}, None),
        ("llama", "gptq", AUTO_ROUND | {"extra_config": {DOWN: {"bits": 4}}}, None),
        ("llama", "awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, None),
        ("llama", "fp8-tensor", MODELOPT, None),
        ("llama", "fp8-tensor", {}, as_modelopt_file),
        ("gemma3", "fp8-tensor", {}, in_text_config),
    ],
)
def test_the_same_weights_as_other_quantizers_describe_them(
    tiny, tmp_path, family, name, settings, move
):
    quantized, floats = write_twins(tiny(family), tmp_path, name, **settings)
    if move:
        move(quantized)
    found = prompt_logprobs(quantized, IDS, dtype="float32")
    assert (found - hf_prompt_logprobs(floats, IDS)).abs().max() < 1e-4


def set_first_value(name, value):
    return lambda tensors: tensors[DOWN + name].view(-1)[:1].copy_(torch.tensor([value]))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq", {"bits": 3}, "GPTQ in 3 bits"),
        ("gptq", {"bits": 8}, "is \\[4, 32\\], not \\[4, 64\\]"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"change": set_first_value("qzeros", 0x77777778)}, "said to be symmetric"),
        ("gptq-v2-int8", {"sym": True}, "said to be symmetric"),
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ("gptq", AUTO_ROUND | {"packing_format": None, "sym": False}, "without a packing_format"),
        ("gptq", AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound's mx_fp"),
        ("gptq", AUTO_ROUND | {"extra_config": {DOWN: {"bits": 2}}}, "GPTQ in 2 bits"),
        ("fp8-tensor", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("gptq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"dynamic": {".*": {"bits": 8}}}, "dynamic"),
        ("gptq-reordered", {"desc_act": False}, "g_idx"),
        ("gptq", {"change": lambda t: t.pop(DOWN + "scales")}, "down_proj.scales is missing"),
        ("gptq", {"change": lambda t: t.update({DOWN + "bias": torch.ones(128)})}, "the bias"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"change": set_first_value("scales", torch.inf)}, "not finite"),
        ("w4a16", {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        ("nvfp4-modelopt", {"group_size": 32}, "NVFP4 in groups of 32"),
        ("nvfp4-modelopt", {"group_size": "16"}, "hf_quant_config.json is not usable"),
        ("nvfp4-modelopt", {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ("nvfp4-modelopt", {"quant_algo": "MIXED_PRECISION"}, "without its quantized_layers"),
        ("nvfp4-modelopt", {"change": lambda t: t.pop(DOWN + "weight_scale_2")}, "_2 is missing"),
        ("nvfp4-modelopt", {"change": set_first_value("weight_scale", torch.nan)}, "not finite"),
        ("nvfp4-compressed", {"change": set_first_value("weight_global_scale", 0)}, "not finite"),
        ("mxfp4", {"change": set_first_value("weight_scale", 255)}, "not finite"),
        ("mixed-modelopt", {"change": lambda t: t.pop(DOWN + "weight_scale")}, "scale is missing"),
        ("w4a16", {"transform_config": {"a": 1}}, "transforms"),
        ("w4a16", {"change": lambda t: t.update({DOWN + "more": torch.ones(1)})}, "unexpected"),
        ("w4a8", {"change": set_first_value("weight", 9)}, "not a valid int4"),
        ("fp8-block", {"change": set_first_value("weight", torch.nan)}, "not a valid fp8"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_scale_inv is"),
        ("ascend-W4A8_DYNAMIC", {"group_size": 256}, "in groups"),
        ("ascend-W4A8_DYNAMIC", {"version": "0"}, "weight is"),
        ("ascend-W8A8", {DOWN + "weight": "W4A4_MXFP4"}, "W4A4_MXFP4"),
        ("ascend-W8A8_DYNAMIC", {"change": set_first_value("weight_offset", 0.5)}, "zero points"),
    ],
)
def test_an_unsupported_or_damaged_format_is_refused_by_name(
    tiny, tmp_path, name, settings, message
):
    quantized, _ = write_twins(tiny(), tmp_path, name, **settings)
    with pytest.raises(CheckpointError, match=message):
        in_process.load_engine_core(quantized)


def test_the_flag_must_name_the_stored_format(tiny, tmp_path):
    with pytest.raises(CheckpointError, match="not stored as awq, but as gptq"):
        in_process.load_engine_core(write_twins(tiny(), tmp_path, "gptq")[0], quantization="awq")


@pytest.mark.parametrize(("dtype", "weight_only"), [("float32", True), ("bfloat16", False)])
def test_only_float32_uses_weight_only_matmuls(tiny, tmp_path, dtype, weight_only):
    quantized, _ = write_twins(tiny(), tmp_path, "awq")
    spec = (
        set_up_worker(Config(model=ModelConfig(name="", dtype=dtype)), [quantized])
        .declared_models[0]
        .spec
    )
    segments = [
        segment for weight in spec.matrices for segment in spec.matrix_format(weight).segments
    ]
    assert {quant_spec.weight_only for _, quant_spec in segments if quant_spec} == {weight_only}


@pytest.mark.parametrize(
    "model_impl", ["auto", pytest.param("transformers", marks=pytest.mark.full)]
)
def test_fp8_at_load_equals_a_checkpoint_with_a_scale_for_each_channel(tiny, tmp_path, model_impl):
    floats = read_weights(tiny("qwen3_moe"))
    for name in filter(re.compile(r".*_proj\.weight").fullmatch, floats):
        scales = floats[name].float().abs().amax(1, keepdim=True) / 448
        floats[name] = (floats[name] / scales).to(torch.float8_e4m3fn).float() * scales
    rounded = shutil.copytree(tiny("qwen3_moe"), tmp_path / "rounded")
    write_weights(rounded, floats)
    options = {"dtype": "float32", "quantization": "fp8", "model_impl": model_impl}
    found = prompt_logprobs(tiny("qwen3_moe"), IDS, **options)
    assert (found - hf_prompt_logprobs(rounded, IDS)).abs().max() < 1e-4
    assert torch.equal(found, prompt_logprobs(tiny("qwen3_moe"), IDS, chunk=5, **options))
    sizes = [
        set_up_worker(Config(model=ModelConfig(name="", quantization=each)), [tiny()]).plan
        for each in ("fp8", None)
    ]
    assert sizes[0].weight_bytes < 0.7 * sizes[1].weight_bytes

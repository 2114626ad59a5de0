"""The Transformers backend reads the values that transformers' from_pretrained does."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import DeviceConfig, ModelConfig
from stoker.errors import CheckpointError
from stoker.models.transformers.checkpoint import map_checkpoint, select_declared
from stoker.models.transformers.random_model import randomize
from stoker.ops import open_device
from stoker.ops.reference.quantization import dequantize
from stoker.weights import loader, reading, views
from stoker.weights.digest import stored_digest
from stoker.weights.headers import read_headers
from stoker.weights.quantization import estimate_quant_specs, read_quant_config
from stoker.weights.sharding import ShardSpec
from stoker.weights.sources import CheckpointSource, DummySource
from stoker.weights.spec import ModelSpec, ParamScope, TiedHead
from tests.models.test_families import hf_prompt_logprobs, prompt_logprobs
from tests.support import oracle
from tests.support.quantizers import FORMATS, unpacked, write_twins

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
CONFIGS = {
    # Transposed matrices, and a tied head.
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32},
    # Renamed and stacked experts, more than ten so that their order is not alphabetical.
    "mixtral": SIZES | {"num_local_experts": 12},
    # Transposed experts, with biases.
    "gpt_oss": SIZES | {"num_local_experts": 3},
    # A fused QKV projection that is split, and a persistent buffer.
    "sarvam_moe": SIZES | EXPERTS | {"first_k_dense_replace": 0},
    # Three convolutions that are concatenated.
    "olmo_hybrid": SIZES | {"num_hidden_layers": 2},
    # Renamed prefixes, and a vision tower.
    "llava": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": TOWER},
}


def create(model_type, **changes):
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(CONFIGS[model_type] | changes)
    )
    if model_type == "llava":
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator))
    return model


def declared_values(model):
    """A model's tensors under their declared names, and the names of the transposed ones."""
    values, transposed, seen = {}, set(), set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen or "vision_tower" in name:
            continue
        seen.add(id(tensor))
        prefix, _, last_part = name.rpartition(".")
        module = model.get_submodule(prefix)
        if isinstance(module, Conv1D) and last_part == "weight":
            values[name] = tensor.T
            transposed.add(name)
        elif tensor.ndim == 3 and last_part in ("gate_up_proj", "up_proj", "down_proj"):
            parts = last_part.removesuffix("_proj").split("_")
            stack = tensor.mT if getattr(module, "is_transposed", False) else tensor
            for expert, matrix in enumerate(stack):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    values[f"{prefix}.{expert}.{part}_proj.weight"] = rows
        else:
            values[name] = tensor
    return values, transposed


def declare(model):
    spec = ModelSpec(open_device(DeviceConfig(kernels="reference")), "float32")
    root = ParamScope(spec)
    values, transposed = declared_values(model)
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    prefixes = {module: f"{name}." for name, module in model.named_modules()}
    for name, value in values.items():
        if value.ndim == 2 and value.is_floating_point():
            is_embedding = name in (f"{prefixes[embeddings]}weight", f"{prefixes[head]}weight")
            root.declare_matrix({name: len(value)}, value.shape[1], is_embedding=is_embedding)
        else:
            root.declare_tensor(name, tuple(value.shape))
    if head.weight is embeddings.weight:

        def untie():
            root.declare_matrix({f"{prefixes[head]}weight": len(head.weight)}, head.in_features)

        spec.tied_head = TiedHead(prefixes[embeddings], prefixes[head], untie)
    map_checkpoint(model, spec, transposed)
    return spec


def quant_config_of(directory):
    return read_quant_config(directory, read_hf_config(directory, ModelConfig(name="")))


def open_checkpoint(model, directory):
    spec = declare(model)
    return spec, CheckpointSource(read_headers(directory), spec, quant_config_of(directory))


def read(spec, source, name, shard=None):
    shape = spec.stored_shapes[name]
    if name in spec.quant_specs:
        return dequantize(source.read_quantized(name, shape, shard))
    chunks = [chunk.float().clone() for chunk in source.read_chunks(name, shape, shard)]
    return torch.cat(chunks).view(shard.shape(shape) if shard else shape)


def assert_reads(model, directory, expected_model=None):
    """Check every weight, and two shards of each matrix, against a transformers model's."""
    spec, source = open_checkpoint(model, directory)
    expected, _ = declared_values(expected_model or model)
    assert spec.stored_shapes.keys() == expected.keys()
    parameters = (expected_model or model).state_dict()
    for name, value in expected.items():
        assert torch.equal(select_declared(spec, parameters, name), value), name
        assert torch.equal(read(spec, source, name), value.float()), name
        if value.ndim == 2 and min(value.shape) >= 32:
            rows = read(spec, source, name, ShardSpec(0, (range(8), range(16, 32))))
            assert torch.equal(rows, torch.cat([value[:8], value[16:32]])), name
            half = value.shape[1] // 2
            columns = read(spec, source, name, ShardSpec(1, (range(half, 2 * half),)))
            assert torch.equal(columns, value[:, half : 2 * half]), name
    return spec, source


def save(model, directory, change=lambda tensors: None, *, published=True):
    model.save_pretrained(directory, save_original_format=published)
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
    return directory


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_published_and_the_in_memory_layout_give_the_same_weights(
    model_type, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 5000)
    model = create(model_type)
    digests = set()
    for published in (True, False):
        directory = save(model, tmp_path / str(published), published=published)
        spec, source = assert_reads(model, directory)
        loader.read_tensors(spec, source, lambda: None)
        loader.load_matrices(spec, source, lambda: None)
        digests.add(stored_digest(spec))
    assert len(digests) == 1


def test_an_expert_is_streamed_from_its_own_tensor_and_file(tmp_path, monkeypatch):
    model = create("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    spec, source = open_checkpoint(model, tmp_path)
    monkeypatch.setattr(reading, "CHUNK_BYTES", 4096)
    monkeypatch.delattr(views, "read_tensor")
    name = "model.layers.0.mlp.experts.10.up_proj.weight"
    stored = source.headers["model.layers.0.block_sparse_moe.experts.10.w3.weight"]
    assert source.files_of(name) == {stored.path}
    assert len(list(source.read_chunks(name, spec.stored_shapes[name]))) == 8


def test_a_conversion_that_permutes_runs_once_for_all_its_weights(tmp_path, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    model = create("mixtral")
    interleave = core_model_loading.Interleave(dim=1)
    converter = core_model_loading.WeightConverter("w13", "gate_up_proj", [interleave])
    monkeypatch.setattr(
        conversion_mapping,
        "_checkpoint_conversion_mapping_cache",
        {"mixtral": [converter], "legacy": []},
    )
    save(model, tmp_path)
    assert "model.layers.0.mlp.experts.w13" in read_headers(tmp_path)
    spec, source = assert_reads(model, tmp_path)

    source.release()
    reads = []
    read_tensor = views.read_tensor
    monkeypatch.setattr(
        views, "read_tensor", lambda stored: reads.append(stored) or read_tensor(stored)
    )
    for _ in range(2):  # The second load reads again, so that it notices a changed file.
        loader.load_matrices(spec, source, lambda: None)
    assert len(reads) == 2


def test_a_base_model_with_old_buffers_loads(tmp_path):
    def as_first_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 32, 32, dtype=torch.bool)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
        tensors["wpe.weight"] = tensors["wpe.weight"].double()

    model = create("gpt2")
    assert_reads(model, save(model, tmp_path, as_first_published))


@pytest.mark.parametrize("stored", ["head only", "the same", "different"])
def test_a_tied_head_is_used_as_transformers_uses_it(stored, tmp_path):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"] + (stored == "different")
        if stored == "head only":
            del tensors["transformer.wte.weight"]

    model = create("gpt2")
    save(model, tmp_path, store_head)
    spec, _ = assert_reads(model, tmp_path, type(model).from_pretrained(tmp_path))
    assert (spec.tied_head is None) == (stored == "different")


def test_other_tied_parameters_that_differ_are_refused(tmp_path):
    model = create("gpt2")
    save(model, tmp_path)
    model.transformer.ln_f.bias = model.transformer.h[0].ln_1.bias
    with pytest.raises(CheckpointError, match=r"ties \S*ln_1.bias to transformer.ln_f.bias"):
        open_checkpoint(model, tmp_path)


def test_integer_and_scalar_buffers_load_exactly_and_have_dummy_values(tmp_path):
    model = create("gpt2")
    model.register_buffer("expert_ids", torch.tensor([[3, 1], [0, 2], [1, 2]]))
    model.register_buffer("limit", torch.tensor(2.5))
    spec, _ = assert_reads(model, save(model, tmp_path))
    loader.read_tensors(spec, DummySource(spec), lambda: None)
    dummy = {name: weight.value for weight in spec.tensors for name in weight.parts}
    assert dummy["expert_ids"].tolist() == [[0, 1]] * 3
    assert dummy["limit"].tolist() == 1

    model.expert_ids[0, 0] = 2**24 + 1
    spec, source = open_checkpoint(model, save(model, tmp_path))
    with pytest.raises(CheckpointError, match="expert_ids holds integers that are too large"):
        loader.read_tensors(spec, source, lambda: None)


def test_a_parameter_that_may_be_left_out_gets_its_initial_value_unless_that_is_random(tmp_path):
    def leave_out(tensors):
        del tensors["transformer.ln_f.weight"]

    model = create("gpt2")
    model._keys_to_ignore_on_load_missing = {"ln_f", "wpe"}
    spec, source = open_checkpoint(model, save(model, tmp_path, leave_out))
    assert read(spec, source, "transformer.ln_f.weight").tolist() == [1] * 64
    save(model, tmp_path, lambda tensors: tensors.pop("transformer.wpe.weight"))
    with pytest.raises(CheckpointError, match=r"missing:\n  transformer.wpe.weight"):
        open_checkpoint(model, tmp_path)


EXPERT = "model.layers.0.block_sparse_moe.experts.4.w3.weight"
ROUTER = "model.layers.0.block_sparse_moe.gate.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (EXPERT, None, f"1 tensor is missing:\n  {EXPERT}\n"),
        (ROUTER, None, f"1 tensor is missing:\n  {ROUTER}\n"),
        (ROUTER, torch.ones(3, 64), f"{ROUTER} is [3, 64], not [12, 64]"),
        (EXPERT, torch.ones(3, 64), "[1, 128, 64] and [1, 3, 64] do not fit together"),
        (EXPERT, torch.ones(128, 64, dtype=torch.int8), f"{EXPERT} is I8"),
        (f"{ROUTER}_2", torch.ones(1), f"1 tensor is unexpected:\n  {ROUTER}_2\n"),
        ("model.layers.1.input_layernorm.weight", torch.ones(64), "1 tensor is unexpected"),
    ],
)
def test_a_mismatch_is_reported_in_the_checkpoints_names(name, tensor, message, tmp_path):
    def damage(tensors):
        tensors.pop(name, None)
        if tensor is not None:
            tensors[name] = tensor

    model = create("mixtral", num_local_experts=12)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(model, save(model, tmp_path, damage))


LINEARS = r"(?!.*(vision|experts\.1\.w3)).*(proj|w[123]|query_key_value)\.weight"
QUICK_CASES = [
    ("mixtral", "gptq-reordered"),
    ("sarvam_moe", "awq"),
    ("sarvam_moe", "fp8-block"),
    ("llava", "w4a16"),
    ("llava", "ascend-W4A8_DYNAMIC"),
]


@pytest.mark.parametrize(
    ("model_type", "name"),
    QUICK_CASES
    + [
        pytest.param("sarvam_moe", name, marks=pytest.mark.full)
        for name in FORMATS
        if ("sarvam_moe", name) not in QUICK_CASES
    ],
)
def test_quantized_matrices_stay_quantized(model_type, name, tmp_path):
    model = create(model_type)
    quantized, floats = write_twins(save(model, tmp_path / "source"), tmp_path, name, only=LINEARS)
    spec, _ = assert_reads(model, quantized, type(model).from_pretrained(floats))
    projections = {each for each in spec.stored_shapes if re.search(r"[a-z]_proj\.weight", each)}
    floats = {"model.layers.0.mlp.experts.1.up_proj.weight"} if model_type == "mixtral" else set()
    assert projections - floats - {"model.layers.0.self_attn.o_proj.weight"} <= set(
        spec.quant_specs
    )
    assert floats.isdisjoint(spec.quant_specs)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])  # [out, in] and [in, out].
@pytest.mark.parametrize("block", [(32, 32), (0, 0)])
def test_experts_that_are_stacked_in_fp8_stay_quantized(model_type, block, tmp_path):
    model = create(model_type)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    parameters = model.state_dict()

    def quantize_stacks(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            floats, stored = zip(*(unpacked(each, 0, block) for each in tensors[name]), strict=True)
            parameters[name].copy_(torch.stack(floats))
            tensors[name] = torch.stack([each["weight"] for each in stored])
            tensors[f"{name}_scale_inv"] = torch.stack([each["weight_scale"] for each in stored])
            tensors[f"{name}_activation_scale"] = torch.ones(len(stored))

    spec, source = assert_reads(model, save(model, tmp_path, quantize_stacks, published=False))
    assert len(spec.quant_specs) == 3 * model.config.num_local_experts
    loader.load_matrices(spec, source, lambda: None)


@pytest.mark.parametrize(
    ("scale_name", "dtype", "unused_name"),
    [
        ("weight_scale_inv", torch.bfloat16, "activation_scale"),
        ("qscale_weight", torch.bfloat16, "qscale_act"),
        ("scale", torch.float8_e8m0fnu, "input_scale"),
    ],
)
def test_fp8_scales_are_read_under_each_published_name(scale_name, dtype, unused_name, tmp_path):
    model = create("mixtral")
    model.config.quantization_config = {"quant_method": "fp8"}
    prefix = "model.layers.0.self_attn.q_proj."

    def quantize(tensors):
        tensors[f"{prefix}weight"] = tensors[f"{prefix}weight"].to(torch.float8_e4m3fn)
        tensors[prefix + scale_name] = torch.tensor(0.25).to(dtype)
        tensors[prefix + unused_name] = torch.tensor(3.0)
        model.state_dict()[f"{prefix}weight"].copy_(tensors[f"{prefix}weight"].float() / 4)

    spec, _ = assert_reads(model, save(model, tmp_path, quantize))
    assert list(spec.quant_specs) == [f"{prefix}weight"]


def test_a_quantizer_stores_a_transposed_matrix_like_any_other(tmp_path):
    def transpose(tensors):
        for name in filter(re.compile(r".*\.c_\w+\.weight").fullmatch, tensors):
            tensors[name] = tensors[name].T.contiguous()

    model = create("gpt2")
    source = save(model, tmp_path / "source", transpose)
    quantized, floats = write_twins(source, tmp_path, "gptq", only=r".*\.c_\w+\.weight")
    spec, source = open_checkpoint(model, quantized)
    expected = {k: v for path in floats.glob("*.safetensors") for k, v in load_file(path).items()}
    assert len(spec.quant_specs) == 4
    for name in spec.quant_specs:
        assert torch.equal(read(spec, source, name), expected[name])


@pytest.mark.parametrize(
    ("model_type", "ignored", "declared"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"),
        ("mixtral", r"re:.*experts\.10\.w3", "model.layers.0.mlp.experts.10.up_proj"),
        (
            "llava",
            "language_model.model.layers.0.mlp.up_proj",
            "model.language_model.layers.0.mlp.up_proj",
        ),
    ],
)
def test_the_estimate_follows_a_list_of_stored_modules(model_type, ignored, declared, tmp_path):
    spec = declare(create(model_type))

    def estimate(**settings):
        hf_config = {"quantization_config": FORMATS["w4a16"][1] | settings}
        return estimate_quant_specs(read_quant_config(tmp_path, hf_config), spec).keys()

    assert estimate() - estimate(ignore=[ignored]) == {f"{declared}.weight"}


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("mixtral", "gptq-reordered"),
        pytest.param("sarvam_moe", "awq", marks=pytest.mark.full),
        pytest.param("sarvam_moe", "fp8-block", marks=pytest.mark.full),
    ],
)
def test_a_quantized_model_computes_what_its_dequantized_weights_do(model_type, name, tmp_path):
    model = create(model_type)
    randomize(model, seed=0)
    quantized, floats = write_twins(save(model, tmp_path / "source"), tmp_path, name, only=LINEARS)
    ids = oracle.random_ids(40, seed=1, below=SIZES["vocab_size"])
    found = prompt_logprobs(quantized, ids, dtype="float32", threads=1)
    assert (found - hf_prompt_logprobs(floats, ids)).abs().max() < 1e-4

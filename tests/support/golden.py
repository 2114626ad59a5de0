"""Golden digests of what each back end computes, with the version numbers that they belong to.

    python -m tests.support.golden [--same-bits]

records the digests whose version numbers were raised, for this machine's instruction sets. Inputs
are made from integers, so the digests depend neither on the processor nor on torch's or BLAS's
kernels.
"""

import argparse
import ast
import hashlib
import json
import math
import platform
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import stoker.ops
from stoker import models
from stoker.config import DTYPE_BYTES, CacheConfig, Config, DeviceConfig, ModelConfig
from stoker.intmath import ceil_div
from stoker.ipc.heartbeat import Heartbeat
from stoker.models.pooling import build as pooling
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.cpu.base import CpuBase, libm_digest
from stoker.ops.interface import (
    BlockTable,
    EncoderBatch,
    ForwardBatch,
    LoraFormat,
    LoraRows,
    StateSlots,
)
from stoker.ops.interface.quantization import QuantizedTensor, QuantSpec
from stoker.weights.sources import WeightSource
from stoker.worker import identity, lora_loader
from stoker.worker.kv_connector import layout as kv_layout
from stoker.worker.setup import set_up_worker
from tests.support import in_process, tiny, tiny_pooling
from tests.support.images import tile_item

FILE = Path(__file__).with_name("golden.json")
COMMAND = "python -m tests.support.golden"
ISAS = ("portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")

TOKENS = 272  # Whole blocks, and more than one KV segment of attention.
STEPS = [range(259), range(259, 270), range(270, 271), range(271, TOKENS)]

_GPTQ = {"quant_method": "gptq", "group_size": 32}
_GPTQ4 = {"stored": _GPTQ | {"bits": 4, "sym": False, "desc_act": True}}
_GPTQ8 = {"stored": _GPTQ | {"bits": 8}}
_FP8 = {"stored": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
_NVFP4 = {"stored": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
_MXFP4 = {"stored": {"quant_method": "mxfp4"}}  # Of experts only.
# Each exercises kernels that plain bfloat16 does not.
VARIANTS = {
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "fp8-cache": {"cache_dtype": "fp8"},
    "w8a8": {"quantization": "w8a8"},
    "w4a8": {"quantization": "w4a8"},
    "gptq4": _GPTQ4,
    "gptq8": _GPTQ8,
    "gptq4-float32": _GPTQ4 | {"dtype": "float32"},
    "gptq8-float32": _GPTQ8 | {"dtype": "float32"},
    "fp8": _FP8,
    "nvfp4": _NVFP4,
    "nvfp4-float32": _NVFP4 | {"dtype": "float32"},
}
CASES = {family: (family, {}) for family in models.FAMILIES}
CASES |= {f"llama {name}": ("llama", options) for name, options in VARIANTS.items()}
# This family has the MoE, MLA and indexer that llama lacks.
CASES |= {
    f"glm_moe_dsa {name}": ("glm_moe_dsa", VARIANTS[name])
    for name in ("float16", "float32", "fp8-cache", "w4a8", "fp8")
}
CASES["qwen3_moe mxfp4"] = ("qwen3_moe", _MXFP4)
# An encoder's bits outlive any cache, in its users' indexes.
ENCODER_CASES = {family: (family, {"dtype": "float32"}) for family in tiny_pooling.ENCODERS}
ENCODER_CASES |= {
    f"bert {name}": ("bert", options)
    for name, options in {"bfloat16": {"dtype": "bfloat16"}, **VARIANTS}.items()
    if name in ("bfloat16", "float16", "w8a8", "w4a8")
}

SAMPLINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "temperature": 0.75, "top_k": 20, "top_p": 0.875, "min_p": 0.015625},
    {"seed": 3, "repetition_penalty": 1.25, "frequency_penalty": 0.5, "presence_penalty": 0.25},
]

# These back ends' bits depend on the hardware, so a digest of their source is recorded instead.
SOURCES = {"reference": ["reference"], "triton": ["gpu", "reference"]}
# Files whose code cannot affect the KV cache.
_NO_CACHED_BITS = ("sampling.py", "interpreter.py", "__init__.py")


def integers(name, *shape):
    """Pseudo-random int8 values that depend only on `name`, on every machine."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return torch.frombuffer(bytearray(data), dtype=torch.int8).view(shape)


class IntegerWeights(WeightSource):
    """Weights that are small integers over powers of two, which every float type holds exactly."""

    def __init__(self, model_spec):
        self._quant_specs = model_spec.quant_specs

    def stored_bytes(self, name, shape):
        return math.prod(shape)

    def read_chunks(self, name, shape, cut=None):
        values = integers(name, *shape).float()
        if name.endswith("A_log"):
            yield values / 64 - 3
        elif name.endswith("bias"):
            yield values / 256
        elif len(shape) == 1:
            yield values / 512 + 1
        else:
            yield values / (64 << (math.prod(shape[1:]).bit_length() // 2))

    def read_quantized(self, name, shape, cut=None):
        spec: QuantSpec = self._quant_specs[name]
        outputs, inputs = shape
        qweight = integers(name, *shape)
        num_groups = ceil_div(inputs, spec.group_size)
        scales = (integers(f"{name} scales", outputs, num_groups).float() + 384) / 2**18
        if spec.is_fp4:
            powers = (1 << (integers(f"{name} scales", outputs, num_groups).int() & 3)) / 2**8
            global_scales = scales[:, 0] * 512 if spec.qtype == "nvfp4" else None
            return QuantizedTensor(
                spec, "bytes", inputs, qweight & 15, powers, global_scales=global_scales
            )
        if spec.panel_scales:
            scales = scales[:1].expand(outputs, num_groups).contiguous()
        if spec.qtype == "int4":
            qweight = qweight >> 4
            scales = scales * 16
        elif spec.qtype == "fp8":
            qweight = qweight.float().to(torch.float8_e4m3fn)
        zeros = integers(f"{name} zeros", outputs, num_groups) >> 6 if spec.has_zeros else None
        perm = None
        if spec.act_order:
            perm = integers(f"{name} order", inputs).argsort(stable=True).int()
        return QuantizedTensor(spec, "bytes", inputs, qweight, scales, zeros, perm)


def describe(family, stored=None):
    """The config.json of a family's tiny model, with `stored` as its quantization_config."""
    config = text = tiny.BASE | tiny.FAMILIES[family]
    if family in tiny.NESTED:
        kind, rest = tiny.NESTED[family]
        config = rest | {"text_config": text | {"model_type": kind}, "torch_dtype": "bfloat16"}
    if family == "gemma3":
        config |= {"mm_tokens_per_image": 64}  # Torch then averages one value, which is exact.
    return config | {"model_type": family, "quantization_config": stored}


def load(isa, family, stored=None, **options):
    """Load a tiny decoder. Return its setup, heartbeat and store layout."""
    setup, heartbeat, digest = load_config(isa, describe(family, stored), 128, **options)
    specs, rank_info = [setup.declared_models[0].spec], setup.model.parallel_state.rank_info
    return setup, heartbeat, kv_layout.StoreLayout(specs, setup.plan, rank_info, [digest])


def load_config(isa, hf_config, num_blocks=None, dtype=None, cache_dtype=None, quantization=None):
    """Load a model on integer weights. Return its setup, heartbeat and identity in the store."""
    model = ModelConfig(
        name=hf_config["model_type"],
        dtype=dtype,
        quantization=quantization,
        dummy_weights=True,
        max_model_len=TOKENS,
    )
    config = Config(
        model=model,
        cache=CacheConfig(num_gpu_blocks_override=num_blocks, cache_dtype=cache_dtype),
        device=DeviceConfig(device_type="cpu", kernels=isa, num_threads=1),
    )
    with tempfile.TemporaryDirectory() as directory:
        tiny.write_json(Path(directory, "config.json"), hf_config)
        setup = set_up_worker(config, [directory])
    model_spec = setup.declared_models[0].spec
    heartbeat = Heartbeat()
    for table in model_spec.computed_tables.values():
        _round_to_bfloat16(table)
    digest = setup.load_weights([IntegerWeights(model_spec)], heartbeat.tick)
    for weight in model_spec.tensors:
        if any(name.endswith("A_log") for name in weight.parts):
            _round_to_bfloat16(weight.value)
    setup.initialize_cache(heartbeat)
    return setup, heartbeat, digest


def _round_to_bfloat16(x):
    """Round to bfloat16, since the last bits of torch's pow and exp depend on the processor."""
    from_tie = (x.view(torch.int32) & 0xFFFF) - 0x8000
    assert from_tie.abs().min() > 8, "another processor could round this the other way"
    x.copy_(x.bfloat16())


def blocks_digest(isa, family, **options):
    """A digest of a prompt's final hidden states, and of the KV blocks sent to the store."""
    setup, _, layout = load(isa, family, **options)
    model = setup.model
    hasher = hashlib.sha256()
    ids = integers("prompt", TOKENS).int() + 128
    blocks = list(range(TOKENS // setup.plan.block_size))
    table = BlockTable(_int32(blocks), _int32([0]))
    for step in STEPS:
        positions = _int32(step)
        write_slots = [-1] * (len(step) - 1) + [0]  # Only the last row's state is kept.
        batch = ForwardBatch(
            ids[step.start : step.stop],
            positions,
            positions,
            _int32([0, len(step)]),
            dict.fromkeys(range(len(setup.plan.kv_cache_groups)), table),
            [step],
            step.stop,
            StateSlots(_int32([0 if step.start else -1]), _int32(write_slots)),
        )
        if model.mm_encoder and not step.start:
            batch.mm_embeds = [(3, _encode_image(model.mm_encoder))]
        hidden = model(model.embed(batch), batch)
        assert np.isfinite(hidden.numpy()).all()
        hasher.update(hidden.numpy().tobytes())
    for number, pool in enumerate(setup.plan.kv_cache_groups):
        for part in layout.shards_saved_here(number):
            payloads = layout.copy_out(part, [0] if pool.is_recurrent else blocks).wait()
            assert any(payloads)
            hasher.update(payloads)
    return hasher.hexdigest()[:16]


def describe_encoder(family):
    return tiny_pooling.ENCODERS[family][1] | {"model_type": family}


def encoder_digest(isa, family, **options):
    """A digest of two texts' hidden states, and of their means."""
    setup, *_ = load_config(isa, describe_encoder(family), **options)
    lengths = [5, TOKENS]
    positions = _int32([*range(5), *range(TOKENS)])
    starts = _int32([0, 5, 5 + TOKENS])
    ids = integers("texts", sum(lengths)).int() + 128
    hidden = setup.model.encode(EncoderBatch(ids, positions, positions * 0, starts, lengths))
    means = setup.model.ops.reduce_rows(hidden, starts[:-1], starts[1:], "mean")
    assert np.isfinite(hidden.numpy()).all()
    return hashlib.sha256(torch.cat([hidden, means]).numpy().tobytes()).hexdigest()[:16]


def _int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


def _encode_image(vision):
    side = vision.config.image_size
    pixels = integers("image", side, side, 3).numpy().tobytes()
    job = vision.encode(tile_item(0, vision.max_item_tokens, pixels))
    try:
        while True:
            next(job)
    except StopIteration as finished:
        return finished.value


def replies_digest(isa):
    """A digest of the sampled tokens and logprobs under each of `SAMPLINGS`."""
    setup, heartbeat, _ = load(isa, "llama")
    prompt = (integers("prompt", 20).int() + 128).tolist()
    requests = [
        in_process.make_request(number, prompt, max_tokens=24, logprobs=3, **sampling)
        for number, sampling in enumerate(SAMPLINGS)
    ]
    replies = in_process.run_requests(setup.make_engine_core(heartbeat), *requests)
    return _digest([in_process.client_view(outputs)["tokens"] for outputs in replies])


def lora_digest(isa):
    """A digest of the LoRA kernels' results, in each dtype of the slots."""
    ops, hasher = CpuOps(isa, 1), hashlib.sha256()
    rows = LoraRows(_int32([0, -1, 0]))
    for dtype in DTYPE_BYTES:
        (lora,) = ops.allocate_loras([LoraFormat(200, (90,), 1, 20, dtype)])
        a, b, x, out = (
            integers(name, *shape).float() / 77
            for name, shape in {
                "a": (20, 200),
                "b": (90, 20),
                "x": (3, 200),
                "out": (3, 90),
            }.items()
        )
        ops.load_lora(lora, 0, 0, a, b, 0.3)
        ops.add_lora(out, x, lora, rows)
        ops.add_lora_embeddings(out, _int32([7, 8, 199]), 0, lora, rows)
        hasher.update(out.numpy().tobytes())
    return hasher.hexdigest()[:16]


def label_digest(isa):
    """The root of every store key. If it changes by accident, every KV store starts cold."""
    # An emulated build has store keys of its own, but must record those of the hardware.
    with mock.patch.object(_kernels, "EMULATED", False):
        _, _, layout = load(isa, "llama")
    (namespace,) = layout.namespaces(0)
    return namespace.prefix.hex()[:16]


def source_digest(backend, root=Path(stoker.ops.__file__).parent):
    """A digest of a back end's source, without its comments, docstrings and formatting."""
    texts = []
    for path in sorted(path for name in SOURCES[backend] for path in (root / name).rglob("*.py")):
        if path.name not in _NO_CACHED_BITS:
            tree = ast.parse(path.read_text())
            for node in ast.walk(tree):
                documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
                if documented and ast.get_docstring(node) is not None:
                    node.body = node.body[1:] or [ast.Pass()]
            # Versions of Python quote strings differently.
            texts.append(ast.unparse(tree).translate({ord(c): None for c in "\"'"}))
    return _digest(texts)


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _versions(family, inputs, cache_dtype=None, quantization=None, **_):
    shared, own = models.numerics_versions(family)
    numbers = f"kernels {CpuBase.numerics_version}, models {shared}, family {own}"
    if cache_dtype == "fp8":
        numbers += f", fp8 cache {identity.FP8_CACHE_VERSION}"
    if quantization:
        numbers += f", integers {identity.CPU_INTEGER_VERSION}"
    return f"{numbers}, layout {kv_layout.LAYOUT_VERSION}, inputs {_digest(inputs)[:6]}"


def _encoder_versions(family, options):
    numbers = f"kernels {CpuBase.numerics_version}, models {models.NUMERICS_VERSION}"
    if "quantization" in options:
        numbers += f", integers {identity.CPU_INTEGER_VERSION}"
    inputs = _digest([describe_encoder(family), options])[:6]
    return f"{numbers}, pooling {pooling.NUMERICS_VERSION}, inputs {inputs}"


def cpu_checks(isa):
    """For each check's name, its version numbers and a function that computes its digest."""
    checks = {
        f"{isa} {name}": (
            _versions(family, [describe(family), options], **options),
            partial(blocks_digest, isa, family, **options),
        )
        for name, (family, options) in CASES.items()
    }
    for name, (family, options) in ENCODER_CASES.items():
        checks[f"{isa} {name}"] = (
            _encoder_versions(family, options),
            partial(encoder_digest, isa, family, **options),
        )
    llama = _versions("llama", [describe("llama"), SAMPLINGS])
    sampler = f"sampler {identity.SAMPLER_VERSION}, {llama}"
    checks[f"{isa} replies"] = sampler, partial(replies_digest, isa)
    checks[f"{isa} lora"] = f"lora {lora_loader.NUMERICS_VERSION}", partial(lora_digest, isa)
    checks[f"{isa} names"] = llama, partial(label_digest, isa)
    return checks


def source_checks():
    """Like `cpu_checks`, for the back ends whose source is recorded."""
    from stoker.ops.gpu import GpuOps
    from stoker.ops.reference import ReferenceOps

    return {
        f"{name} source": (f"kernels {ops.numerics_version}", partial(source_digest, name))
        for name, ops in (("reference", ReferenceOps), ("triton", GpuOps))
    }


def read():
    return json.loads(FILE.read_text())


def cannot_run(isa):
    """The reason why this machine cannot check that instruction set, or None if it can."""
    if isa not in _kernels.supported_isas():
        return f"this machine lacks {isa}"
    if platform.machine() != "x86_64":
        return "the digests were recorded on x86-64"
    if read()["libm"] != libm_digest():
        return "the digests were recorded with a C library that rounds differently"
    return None


def main():
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__.splitlines()[0])
    parser.add_argument(
        "--same-bits",
        action="store_true",
        help="State that the edits to ops/reference and ops/gpu change no cached bit",
    )
    same_bits = parser.parse_args().same_bits
    recorded = read()
    checks = source_checks()
    for isa in ISAS:
        if reason := cannot_run(isa):
            print(f"Not recording {isa}: {reason}.")
        else:
            checks |= cpu_checks(isa)
    refused = []
    for name, (versions, compute) in checks.items():
        found = f"{compute()} with {versions}"
        before = recorded.get(name, "")
        waived = same_bits and name.endswith(" source")
        if found != before and before.endswith(f" with {versions}") and not waived:
            refused.append(name)
        else:
            recorded[name] = found
    FILE.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
    if refused:
        sys.exit(f"These changed, and no version number was raised: {', '.join(refused)}.")


if __name__ == "__main__":
    main()

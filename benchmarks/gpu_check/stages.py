"""The cases of each stage, the most valuable first."""

import shutil
from collections.abc import Iterator
from typing import Any

from gpu_check.runner import Case
from gpu_check.sizes import Sizes

KERNEL_SECONDS = 90
TESTS_SECONDS = 210
SERVER_SECONDS = 180

Kernel = tuple[str, dict[str, Any]]  # A case's name, and the arguments of `kernels.check`.


def first_case(gpus: str) -> Case:
    """The case that every stage begins with. `gpus` is nvidia-smi's description."""
    return Case("versions and compute mode", "gpu_check.device:versions", {"gpus": gpus}, 90)


def works(sizes: Sizes) -> list[Case]:
    device = {
        "one launch": "one_launch",
        "two captures": "two_captures",
        "IPC between two processes": "shared_memory",
        "a broken kernel is noticed": "broken_kernel",
    }
    kernels = [*_dense(sizes), *_quantized(sizes), *_other_families(sizes)]
    kernels += [*_transformers_backend(sizes), *_text_encoders(sizes)]
    return [
        *(
            Case(name, f"gpu_check.device:{function}", {}, KERNEL_SECONDS, concurrent=True)
            for name, function in device.items()
        ),
        *(
            Case(name, "gpu_check.kernels:check", shape, KERNEL_SECONDS, concurrent=True)
            for name, shape in kernels
        ),
        Case("tests/gpu", "gpu_check.suite:run", {}, TESTS_SECONDS),
        Case("a server survives a killed worker", "gpu_check.serving:recovery", {}, SERVER_SECONDS),
    ]


def timings(sizes: Sizes) -> list[Case]:
    kernels = [*_timed_kernels(sizes), *_attention(sizes), *_sampling(sizes)]
    servers = ["Stoker"]
    if shutil.which("vllm") and not sizes.rehearsal:
        servers.append("vLLM")
    return [
        Case("the GPU's limits", "gpu_check.timing:limits", {}, KERNEL_SECONDS),
        *(
            Case(name, "gpu_check.timing:kernel", shape, KERNEL_SECONDS, concurrent=True)
            for name, shape in kernels
        ),
        *(
            Case(
                f"{name} under load",
                "gpu_check.serving:under_load",
                {"server": name},
                SERVER_SECONDS,
            )
            for name in servers
        ),
    ]


STAGES = {"works": works, "timings": timings}


def _kernel(name: str, problem: str, **shape: Any) -> Kernel:
    return name, {"problem": problem, **shape}


def _row_counts(sizes: Sizes) -> dict[str, int]:
    """Batch sizes that each select a different matmul tile."""
    return {"one stream": 1, "decode": sizes.streams, "prefill": sizes.context}


def _heads(sizes: Sizes) -> dict[str, int]:
    return {"heads": sizes.heads, "kv_heads": sizes.kv_heads, "head_dim": sizes.head_dim}


def _matmuls(sizes: Sizes, *formats: str) -> Iterator[Kernel]:
    for name in formats:
        weights = {"invariant": True} if name == "invariant" else {"weights": name}
        for step, rows in _row_counts(sizes).items():
            shape = {"rows": rows, "inputs": sizes.hidden, "outputs": 2 * sizes.mlp}
            yield _kernel(f"{name} matmul, {step}", "matmul", **shape, **weights)


def _attention(sizes: Sizes) -> Iterator[Kernel]:
    shape = _heads(sizes) | {"keys": sizes.context}
    yield _kernel("attention, one stream", "attention", **shape, streams=1)
    yield _kernel("attention, decode", "attention", **shape, streams=sizes.streams)
    yield _kernel("attention, prefill", "attention", **shape, prompt=sizes.context)


def _sampling(sizes: Sizes) -> Iterator[Kernel]:
    yield _kernel("top-k and top-p, one stream", "sampling", rows=1, vocab=sizes.vocab)
    yield _kernel("top-k and top-p, decode", "sampling", rows=sizes.streams, vocab=sizes.vocab)


def _mixed_step(sizes: Sizes) -> dict[str, int]:
    return {"keys": sizes.context, "streams": sizes.streams, "prompt": sizes.context // 8 - 1}


def _timed_kernels(sizes: Sizes) -> Iterator[Kernel]:
    """The kernels, at the shapes for which vLLM's kernel times on an H100 are published."""
    matrix = {"inputs": sizes.hidden, "outputs": 4 * sizes.hidden}
    for step, rows in _row_counts(sizes).items():
        yield _kernel(f"16-bit matmul, {step}", "matmul", rows=rows, **matrix)
        yield _kernel(f"invariant matmul, {step}", "matmul", rows=rows, **matrix, invariant=True)
        for weights in ("fp8", "int8", "int4"):
            name = f"{weights} matmul, {step}"
            yield _kernel(name, "matmul", rows=rows, **matrix, weights=weights)
        for weights in (None, "fp8"):
            name = f"{weights or '16-bit'} MoE, {step}"
            yield _kernel(name, "experts", **sizes.experts, rows=rows, weights=weights)
    decode = {"keys": sizes.context, "streams": sizes.streams}
    yield _kernel("fp8 KV cache, decode", "attention", **_heads(sizes), **decode, cache="fp8")
    yield _kernel("delta rule, one stream", "delta_rule", **sizes.delta, streams=1)
    yield _kernel("delta rule, decode", "delta_rule", **sizes.delta, streams=sizes.streams)
    yield _kernel("delta rule, prefill", "delta_rule", **sizes.delta, prompt=sizes.context)
    prompt = {"keys": sizes.context, "prompt": sizes.context}
    yield _kernel("MLA, prefill", "mla_attention", **sizes.latent, **prompt)


def _dense(sizes: Sizes) -> Iterator[Kernel]:
    """The kernels that a dense model such as Llama needs."""
    rows, hidden = sizes.context, sizes.hidden
    logits = {"rows": sizes.streams, "vocab": sizes.vocab}
    mixed = _heads(sizes) | _mixed_step(sizes)
    yield from _attention(sizes)
    yield _kernel("attention, mixed step", "attention", **mixed)
    yield _kernel("RMS norm of rows", "rms_norm", rows=rows, width=hidden, size=hidden)
    yield _kernel("RMS norm of heads", "rms_norm", rows=rows, width=hidden, size=sizes.head_dim)
    yield _kernel("RoPE", "rope", rows=rows, heads=sizes.heads, head_dim=sizes.head_dim)
    yield _kernel("SiLU gate", "activation", rows=rows, width=sizes.mlp, kind="silu")
    yield _kernel("logits", "matmul", rows=sizes.streams, inputs=hidden, outputs=sizes.vocab)
    yield from _sampling(sizes)
    yield _kernel("penalties and masks", "constrained_sampling", **logits, context=sizes.context)
    yield _kernel("penalties from tables", "tabled_sampling", **logits)
    yield _kernel("logprobs", "logprobs", **logits)
    yield from _matmuls(sizes, "invariant")
    yield _kernel("invariant attention", "attention", **mixed, invariant=True)


def _quantized(sizes: Sizes) -> Iterator[Kernel]:
    yield from _matmuls(sizes, "fp8", "int4", "int8", "gptq", "nvfp4", "mxfp4")
    fp8 = _heads(sizes) | {"cache": "fp8"}
    decode = {"keys": sizes.context, "streams": sizes.streams}
    yield _kernel("fp8 KV cache, decode", "attention", **fp8, **decode)
    yield _kernel("fp8 KV cache, mixed step", "attention", **fp8, **_mixed_step(sizes))


def _other_families(sizes: Sizes) -> Iterator[Kernel]:
    rows, streams, mixed = sizes.context, sizes.streams, _mixed_step(sizes)
    yield _kernel("softmax routing", "routing", rows=rows, count=128, chosen=8)
    yield _kernel("grouped routing", "routing", rows=streams, count=256, chosen=8, groups=8)
    for weights in (None, "fp8", "nvfp4"):
        for step, count in _row_counts(sizes).items():
            name = f"{weights or '16-bit'} MoE, {step}"
            yield _kernel(name, "experts", **sizes.experts, rows=count, weights=weights)
    yield _kernel("sliding window", "attention", **_heads(sizes), **mixed, window=rows // 4)
    yield _kernel("attention with wide heads", "attention", **sizes.wide_heads, **mixed)
    yield _kernel("GELU gate", "activation", rows=rows, width=sizes.mlp, kind="gelu")
    yield _kernel("layer norm", "layer_norm", rows=rows, width=1152)  # Gemma 3's vision tower.
    yield _kernel("delta rule, decode", "delta_rule", **sizes.delta, streams=streams)
    yield _kernel("delta rule, prefill", "delta_rule", **sizes.delta, prompt=rows)
    heads, rank = sizes.latent["heads"], sizes.latent["rank"]
    yield _kernel("batched matmul", "bmm", rows=rows, heads=heads, inputs=128, outputs=rank)
    latent = sizes.latent | {"keys": sizes.context}
    yield _kernel("MLA, one stream", "mla_attention", **latent, streams=1)
    yield _kernel("MLA, mixed step", "mla_attention", **latent | mixed)
    yield _kernel("fp8 MLA", "mla_attention", **latent | mixed, cache="fp8")
    top_k = sizes.indexer["count"]
    yield _kernel("sparse MLA", "mla_attention", **latent | mixed, top_k=top_k)
    yield _kernel("indexer", "indexer", **sizes.indexer, **mixed)
    projections = {"inputs": sizes.hidden, "outputs": sizes.hidden}
    yield _kernel("LoRA, decode", "lora", rows=streams, **projections)
    yield _kernel("LoRA, prefill", "lora", rows=rows, **projections)


def _text_encoders(sizes: Sizes) -> Iterator[Kernel]:
    """The kernels of embedding models, rerankers and classifiers."""
    rows, heads = sizes.context, min(sizes.heads, 12)
    shapes = {
        "MiniLM": {"head_dim": 32},
        "MPNet": {"head_dim": 64, "reach": 128},
        "ModernBERT": {"head_dim": 64, "window": 64},
    }
    for family, shape in shapes.items():
        name = f"encoder attention of {family}"
        yield _kernel(name, "encoder_attention", rows=rows, heads=heads, **shape)
    for reduction in ("mean", "max", "weighted_mean"):
        name = f"{reduction} pooling"
        yield _kernel(name, "reduce_rows", rows=rows, width=768, reduction=reduction)
    for kind in ("gelu_erf", "relu", "tanh"):
        yield _kernel(f"{kind} activation", "activation", rows=rows, width=sizes.mlp, kind=kind)


def _transformers_backend(sizes: Sizes) -> Iterator[Kernel]:
    """The kernels that only the Transformers backend launches."""
    rows, streams, mixed = sizes.context, sizes.streams, _mixed_step(sizes)
    experts = sizes.experts
    programs = {
        "add_and_norm": {"width": sizes.hidden},
        "norm_and_rope": {"heads": sizes.heads, "head_dim": sizes.head_dim},
        "silu_gate": {"width": sizes.mlp},
        "router": {"count": experts["count"], "chosen": experts["chosen"]},
        "expert_sum": {"chosen": experts["chosen"], "width": experts["hidden"]},
    }
    for layer, shape in programs.items():
        yield _kernel(f"row program {layer}", "row_program", rows=rows, layer=layer, **shape)
    logits = {"rows": streams, "width": sizes.vocab}
    yield _kernel("row program soft_cap", "row_program", layer="soft_cap", **logits)
    yield _kernel("grouped matmul", "grouped_matmul", rows=streams, **experts)
    yield _kernel("mxfp4 grouped matmul", "grouped_matmul", rows=rows, **experts, weights="mxfp4")
    yield _kernel("soft-capped attention", "attention", **sizes.wide_heads, **mixed, softcap=2.0)
    with_sinks = _heads(sizes) | {"keys": sizes.context, "has_sinks": True}
    yield _kernel("attention sinks, one stream", "attention", **with_sinks, streams=1)
    yield _kernel("attention sinks, mixed step", "attention", **with_sinks | mixed)
    step = {"streams": streams, "prompt": mixed["prompt"]}
    yield _kernel("convolution", "convolution", channels=2 * sizes.hidden, **step)
    heads, dim = sizes.delta["value_heads"], sizes.delta["head_dim"]
    # The key heads, the value heads, and the width of each.
    mixers = {
        "Mamba-2": (1, 2 * heads, dim, dim // 2, {}),
        "Mamba": (1, 2 * sizes.hidden, 16, 1, {"decay_per_channel": True}),
        "delta rule": (sizes.delta["key_heads"], heads, dim, dim, {"has_beta": True}),
        "Kimi": (heads, heads, dim, dim, {"decay_per_channel": True, "has_beta": True}),
    }
    for name, (key_heads, value_heads, key_dim, value_dim, options) in mixers.items():
        yield _kernel(
            f"linear attention of {name}",
            "linear_attention",
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            **step,
            **options,
        )

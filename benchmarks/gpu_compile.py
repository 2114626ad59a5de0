"""Compile every kernel that a model would launch, for GPUs that need not be present.

Each model runs steps of several sizes on the meta device, and each launch goes through Triton's own
specialization. It fails if a kernel spills registers, takes more shared memory than the GPU has,
multiplies without tensor cores, or is compiled again for another shape.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import triton

sys.path.insert(0, str(Path(__file__).parent.parent))

from stoker import models
from stoker.checkpoint import qwen_processor
from stoker.checkpoint.pooling import ENCODER_TYPES
from stoker.config import LoraConfig
from stoker.ipc.engine_messages import Array, MultiModalItem, ResolvedPooling
from stoker.ops.gpu.base import COMPILE_OPTIONS
from stoker.ops.interface import LogprobRequest, PendingCopy, SamplingMetadata, TokenTable
from stoker.scheduler.text_scheduler import Text
from stoker.worker.pooling.text_runner import TextRunner
from stoker.worker.setup import WorkerSetup
from tests.support import meta_device, qwen_images

# For sm_80 the limit is that of sm_86 and sm_89, which run the same code with less.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 120: 99 << 10}
MATMUL_KERNELS = (
    "matmul",
    "paged_attention",
    "mla_attention",
    "indexer_scores",
    "encoder_attention",
    "lora_shrink",
    "lora_expand",
)
SINE_STACK_BYTES = 32
LAYERS = 6  # Enough for every kind.
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
VARIANTS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "invariant": {"invariant": True},
    "w8a8": {"quantization": "w8a8"},
    "w4a8": {"quantization": "w4a8", "cache": "fp8"},
    "fp8": {"overrides": {"quantization_config": FP8}},
    "nvfp4": {"overrides": {"quantization_config": NVFP4}},
    "lora": {"lora": LoraConfig()},
}
# Streams, and the tokens of a prompt. The second list must compile nothing new.
STEPS = [(1, 0), (12, 0), (64, 0), (256, 0), (0, 5), (0, 100), (3, 1000), (3, 8000)]
OTHER_STEPS = [(2, 0), (7, 0), (33, 0), (130, 0), (0, 16), (1, 255), (16, 1024), (5, 2049)]


class Usage(NamedTuple):
    """The resources of one compiled kernel."""

    registers: int
    spilled: int
    shared: int
    tensor_cores: bool | None  # None: it has no 16-bit matmul.


def usage(kernel: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counts = {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", text)}
    first_type, second_type, *_ = kernel.src.signature.values()
    operand_type = second_type if kernel.name == "lora_expand" else first_type
    multiplies = kernel.name in MATMUL_KERNELS and operand_type not in ("*fp32", "*i32")
    fast = bool(re.search(r"\b(wg)?mma\.", kernel.asm["ptx"])) if multiplies else None
    # Libdevice's sine and cosine may keep an array on the stack, for huge arguments.
    spilled = counts["STACK"] - SINE_STACK_BYTES * ("__local_depot" in kernel.asm["ptx"])
    return Usage(counts["REG"], max(0, spilled), kernel.metadata.shared, fast)


def compiled(directory: Path, arch: int, variant: str) -> tuple[list[Any], list[Any]]:
    """The kernels of STEPS, and any more that OTHER_STEPS needed."""
    setup, kernels = _prepare(directory, arch, variant), {}

    def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **fixed: Any) -> None:
        made = kernel.run(*arguments, grid=grid, warmup=True, **COMPILE_OPTIONS | fixed)
        kernels[made.hash] = made

    run_step = _open_text_encoder(setup) if setup.text_encoder else _open_decoder(setup)
    setup.model.ops.launch = launch
    with meta_device.targeting(arch):
        for step in STEPS:
            run_step(*step)
        if not setup.text_encoder and setup.model.mm_encoder:
            _encode_image(setup.model.mm_encoder)
        count = len(kernels)
        for step in OTHER_STEPS:
            run_step(*step)
    return list(kernels.values())[:count], list(kernels.values())[count:]


def _prepare(directory: Path, arch: int, variant: str) -> WorkerSetup:
    options, description = (
        dict(VARIANTS[variant]),
        json.loads((directory / "config.json").read_text()),
    )
    text = description.get("text_config", description)
    cut = {}  # The Transformers backend keeps all layers, since configs list their kinds freely.
    if description.get("model_type") in ENCODER_TYPES:
        options |= {"max_model_len": None, "lora": None}
    elif models.is_native(description, "auto"):
        cut["num_hidden_layers"] = min(LAYERS, text["num_hidden_layers"])
    overrides = options.pop("overrides", {}) | (
        cut if text is description or not cut else {"text_config": cut}
    )
    with tempfile.TemporaryDirectory() as scratch:
        if qwen_processor.has_qwen_tower(description):  # It is built only if it has a processor.
            for path in directory.glob("*config.json"):
                shutil.copyfile(path, Path(scratch, path.name))
            directory = Path(scratch)
            settings = msgspec.json.encode(qwen_processor.published_settings(description))
            (directory / "preprocessor_config.json").write_bytes(settings)
        return meta_device.prepare_on_meta(
            directory, capability=arch, hf_overrides=overrides, **options
        )


def _open_decoder(setup: WorkerSetup) -> Callable[[int, int], None]:
    """The function that runs one of STEPS, and samples."""
    runner = meta_device.open_runner(setup)

    def run_step(streams: int, prompt: int) -> None:
        ranges = [(99, 100)] * streams
        if prompt:
            ranges.append((7, 7 + prompt))
        batch = meta_device.make_batch(setup, *ranges)
        rows = runner.launch(batch, is_decode=not prompt)()
        logits = runner.compute_logits(rows, [0]) if prompt else rows
        counts = TokenTable(np.zeros(logits.shape[1], np.float32))
        draws = [
            SamplingMetadata(
                top_p=0.9, banned_token_ids=[1], grammar_bitmask=b"a", count_table=counts
            )
        ] * len(logits)
        setup.model.ops.sample_with_logprobs(
            logits, draws, [LogprobRequest(0, 0, streams % 5 + 1)], False, True
        )

    return run_step


def _open_text_encoder(setup: WorkerSetup) -> Callable[[int, int], None]:
    """The function that runs one of STEPS, as one-token texts and any longer one, and pools."""
    meta_device.allocate(setup)
    encoder, max_len = setup.model, setup.plan.max_model_len
    device = encoder.ops.device
    device.download = lambda x: PendingCopy.completed(torch.zeros(x.shape, dtype=x.dtype))
    runner = TextRunner(encoder, device, max_len)
    pooling = ResolvedPooling(task=encoder.pooler.info.tasks[0])

    def run_step(streams: int, prompt: int) -> None:
        lengths = [1] * streams + [min(prompt, max_len)] * bool(prompt)
        runner.execute_model([Text(0, array("i", [1] * each), pooling) for each in lengths])

    return run_step


def _encode_image(encoder: Any) -> None:
    if encoder.uses_mrope:
        side = encoder.config.patch_size * encoder.config.spatial_merge_size
        list(encoder.encode(qwen_images.grid_item(0, 50, 50, side)))
    else:
        side = encoder.config.image_size
        arrays = {"pixels": Array("uint8", (side, side, 3), bytes(3 * side**2))}
        list(encoder.encode(MultiModalItem(0, 0, b"", arrays)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="each with a model's config.json")
    parser.add_argument("--archs", nargs="+", type=int, choices=SHARED_BYTES, default=[80, 90])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options, problems = parser.parse_args(), []
    torch.set_num_threads(1)
    print("| Kernel | Architecture | Versions | Registers | Spilled bytes | Shared KiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for arch in options.archs:
        found: dict[str, dict[str, Usage]] = defaultdict(dict)
        for directory in options.directories:
            for variant in options.variants:
                kernels, late = compiled(directory, arch, variant)
                where = f"{directory.name} in {variant} on sm_{arch}"
                problems += [
                    f"{k.name} {_constants(k)} was compiled for a new shape: {where}" for k in late
                ]
                for kernel in (k for k in kernels if k.hash not in found[k.name]):
                    used = found[kernel.name][kernel.hash] = usage(kernel)
                    if (
                        used.spilled
                        or used.shared > SHARED_BYTES[arch]
                        or used.tensor_cores is False
                    ):
                        problems.append(f"{kernel.name} {_constants(kernel)} has {used}: {where}")
        for name, versions in sorted(found.items()):
            registers, spilled, shared = (max(u[i] for u in versions.values()) for i in range(3))
            cells = name, f"sm_{arch}", len(versions), registers, spilled, shared >> 10
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


def _constants(kernel: Any) -> str:
    names = kernel.src.fn.arg_names
    return " ".join(
        f"{names[at]}={v}" for (at, *_), v in kernel.src.constants.items() if names[at].isupper()
    )


if __name__ == "__main__":
    sys.exit(main())

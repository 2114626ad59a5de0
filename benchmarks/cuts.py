"""A large model cut to a few layers, on dummy weights: its memory and speed, against the limits."""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path
from typing import Any

import torch
from limits import measure_machine
from own_server import Server, serving

from stoker.checkpoint.description import read_description
from stoker.config import Config, ModelConfig, SchedulerConfig
from stoker.replica.startup import Prepared, prepare

PROMPT, DECODED = 4096, 64
# Each keeps every kind of layer.
CUTS: dict[str, dict[str, int]] = {
    "glm4": {"num_hidden_layers": 2},
    "gemma3": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "qwen3_next": {"num_hidden_layers": 4, "num_experts": 128},
    "glm_moe_dsa": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32},
}
NO_HEAD = {"vocab_size": 512, "pad_token_id": 0}


def cut(folder: Path, changes: dict[str, int]) -> ModelConfig:
    description = json.loads((folder / "config.json").read_text())
    changes = CUTS[description["model_type"]] | changes
    overrides = {"text_config": changes} if "text_config" in description else changes
    return ModelConfig(
        name=str(folder), hf_overrides=overrides, dummy_weights=True, max_len=PROMPT + DECODED
    )


async def complete(server: Server, prompt: int, output: int) -> float:
    body = {"prompt": random.choices(range(3, 512), k=prompt), "max_tokens": output}
    began = time.monotonic()
    async with server.session.post("/v1/completions", json=body | {"ignore_eos": True}) as reply:
        assert (await reply.json())["usage"]["completion_tokens"] == output
    return time.monotonic() - began


async def by_stoker(model: ModelConfig) -> tuple[float, float, int]:
    """Seconds for the prompt and for a decoded token, and the peak memory."""
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", "1"]
    flags += [
        "--max-model-len",
        str(model.max_len),
        "--hf-overrides",
        json.dumps(model.hf_overrides),
    ]
    async with serving(model.name, *flags) as server:
        await complete(server, 8, 4)
        decode = (await complete(server, 8, DECODED + 1) - await complete(server, 8, 1)) / DECODED
        # Buffers and blocks are kept, so the end of the prompt is the peak.
        return await complete(server, PROMPT, 1), decode, server.memory


def by_transformers(model: ModelConfig) -> float:
    import transformers

    description: Any = read_description(Path(model.name), model)
    description = description.get("text_config", description)
    config = transformers.AutoConfig.for_model(**description)
    build: Any = transformers.AutoModelForCausalLM.from_config
    theirs = build(config, dtype=torch.float32)  # Its fastest, without bfloat16 instructions.
    with torch.inference_mode():
        began = time.monotonic()
        theirs(torch.randint(3, 512, (1, PROMPT)), logits_to_keep=1)
    return time.monotonic() - began


def planned(model: ModelConfig) -> Prepared:
    return prepare(Config(model=model, scheduler=SchedulerConfig(max_seqs=1)), [model.name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with a model's config.json")
    for folder in parser.parse_args().folders:
        whole, headless = cut(folder, {}), cut(folder, NO_HEAD)
        memory = asyncio.run(by_stoker(whole))[2] / planned(whole).plan.used
        machine, prepared = measure_machine(), planned(headless)
        prefill, decode, _ = asyncio.run(by_stoker(headless))
        blueprint = prepared.parts[0].blueprint
        read = sum(
            share * blueprint.ops.matrix_bytes(blueprint.layout(weight))
            for weight, share in prepared.model.use.items()
        )
        # The products with weights alone, so attention counts as time and not as work.
        arithmetic = 2 * PROMPT * prepared.model.active_parameters / prefill / machine.float32
        print(
            f"{folder.name}: memory {memory:.0%} of the plan; decode at "
            f"{read / decode / machine.bandwidth:.0%} of bandwidth; prefill in {prefill:.1f} s, at "
            f"{arithmetic:.0%} of peak; transformers {by_transformers(headless):.1f} s ({machine})",
            flush=True,
        )


if __name__ == "__main__":
    main()

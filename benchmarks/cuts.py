"""A large model cut to a few layers, on dummy weights: its memory and speed, against the limits."""

import argparse
import asyncio
import base64
import io
import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from limits import measure_machine
from own_server import Server, serving
from PIL import Image
from scenarios import Stream, ids

from stoker.checkpoint.description import read_description
from stoker.config import Config, ModelConfig, SchedulerConfig
from stoker.ops.interface import PagedKV
from stoker.replica.startup import Prepared, prepare

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import tiny

PROMPT, DECODED = 4096, 64
# Each keeps every kind of layer.
CUTS: dict[str, dict[str, int]] = {
    "glm4": {"num_hidden_layers": 2},
    "gemma3": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "qwen3_next": {"num_hidden_layers": 4, "num_experts": 128},
    "glm_moe_dsa": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32},
}
NO_HEAD = {"vocab_size": 512}


def cut(folder: Path, changes: dict[str, int]) -> ModelConfig:
    description = json.loads((folder / "config.json").read_text())
    changes = CUTS[description["model_type"]] | changes
    overrides = {"text_config": changes} if "text_config" in description else changes
    return ModelConfig(
        name=str(folder), hf_overrides=overrides, dummy_weights=True, max_len=PROMPT + DECODED
    )


def flags(model: ModelConfig) -> list[str]:
    sizes = ["--max-num-seqs", "1", "--max-model-len", str(model.max_len)]
    return [*sizes, "--load-format", "dummy", "--hf-overrides", json.dumps(model.hf_overrides)]


async def token_times(server: Server, prompt: int, output: int) -> list[float]:
    """In seconds from the request."""
    began = time.monotonic()
    stream = Stream(server, prompt=ids(prompt, prompt, 512), max_tokens=output, temperature=1)
    await stream.task
    assert len(stream.times) == output
    return [each - began for each in stream.times]


async def speeds(model: ModelConfig) -> tuple[float, float]:
    """Seconds for the prompt, and for a decoded token."""
    async with serving(model.name, *flags(model), "--skip-tokenizer-init") as server:
        times = await token_times(server, 8, DECODED)
        (prefill,) = await token_times(server, PROMPT, 1)
        return prefill, median(b - a for a, b in pairwise(times))


async def peak_memory(model: ModelConfig, folder: Path) -> int:
    """The plan has room for a picture where the model takes them, so that model is shown one."""
    description = json.loads(Path(model.name, "config.json").read_text())
    marks = tiny.PICTURE_TOKENS.get(description["model_type"], {})
    tokenizer = tiny.write_tokenizer(folder, special=marks.values())
    description |= {key: tokenizer.token_to_id(mark) for key, mark in marks.items()}
    tiny.write_json(folder / "config.json", description)
    tiny.write_json(folder / "preprocessor_config.json", {})
    parts = tiny.PARTS.replace("MARKER", next(iter(marks.values()), ""))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", parts))
    async with serving(str(folder), *flags(model)) as server:

        async def work() -> None:
            await (show_picture(server) if marks else asyncio.sleep(0))
            await token_times(server, PROMPT, 1)

        working, peak = asyncio.create_task(work()), 0
        while not working.done():
            await asyncio.wait([working], timeout=0.5)
            peak = max(peak, server.memory)
        working.result()
        return peak


async def show_picture(server: Server) -> None:
    Image.effect_noise((896, 896), 50).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    body = {"messages": [message], "max_tokens": 1}
    async with server.session.post("/v1/chat/completions", json=body) as reply:
        assert reply.ok, await reply.text()


def attention_products(prepared: Prepared) -> int:
    """With the keys that each token may see. Latent and recurrent layers count as no work."""
    total = 0
    for cache in prepared.parts[0].blueprint.caches:
        if isinstance(cache.kind, PagedKV):
            keys = sum(min(n + 1, cache.kind.window or PROMPT) for n in range(PROMPT))
            total += 2 * cache.query_width * keys
    return total


def by_transformers(model: ModelConfig) -> float:
    import transformers

    transformers.logging.set_verbosity_error()  # Stop ids lie outside the cut vocabulary.
    description: Any = read_description(Path(model.name), model)
    description = description.get("text_config", description)
    config = transformers.AutoConfig.for_model(**description | {"pad_token_id": None})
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
        with TemporaryDirectory() as scratch:
            memory = asyncio.run(peak_memory(whole, Path(scratch))) / planned(whole).plan.used
        machine, prepared = measure_machine(), planned(headless)
        prefill, decode = asyncio.run(speeds(headless))
        blueprint = prepared.parts[0].blueprint
        read = sum(
            share * blueprint.ops.matrix_bytes(blueprint.layout(weight))
            for weight, share in prepared.model.use.items()
        )
        products = PROMPT * prepared.model.active_parameters + attention_products(prepared)
        arithmetic = 2 * products / prefill / machine.float32
        print(
            f"{folder.name}: memory {memory:.0%} of the plan; decode at "
            f"{read / decode / machine.bandwidth:.0%} of bandwidth; prefill in {prefill:.1f} s, at "
            f"{arithmetic:.0%} of peak; transformers {by_transformers(headless):.1f} s ({machine})",
            flush=True,
        )


if __name__ == "__main__":
    main()

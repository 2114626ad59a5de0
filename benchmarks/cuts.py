"""Memory and speed of a large model, cut to a few layers and on dummy weights.

Speeds are given against the machine's limits and against transformers.
"""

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
from scenarios import CompletionStream, random_ids

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import Config, ModelConfig, SchedulerConfig
from stoker.ops.interface import KVSpec
from stoker.worker.setup import WorkerSetup, set_up_worker

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import tiny

PROMPT_TOKENS, DECODE_TOKENS = 4096, 64
# Config overrides by model type. Each keeps every kind of layer that the model has.
CUTS: dict[str, dict[str, int]] = {
    "glm4": {"num_hidden_layers": 2},
    "gemma3": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "qwen3_next": {"num_hidden_layers": 4, "num_experts": 128},
    "glm_moe_dsa": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32},
}
NO_HEAD = {"vocab_size": 512}  # Makes the LM head negligible, as it is in the whole model.


def cut_config(directory: Path, changes: dict[str, int]) -> ModelConfig:
    description = json.loads((directory / "config.json").read_text())
    changes = CUTS[description["model_type"]] | changes
    overrides = {"text_config": changes} if "text_config" in description else changes
    return ModelConfig(
        name=str(directory),
        hf_overrides=overrides,
        dummy_weights=True,
        max_model_len=PROMPT_TOKENS + DECODE_TOKENS,
    )


def server_flags(model: ModelConfig) -> list[str]:
    sizes = ["--max-num-seqs", "1", "--max-model-len", str(model.max_model_len)]
    return [*sizes, "--load-format", "dummy", "--hf-overrides", json.dumps(model.hf_overrides)]


async def token_times(server: Server, prompt: int, output: int) -> list[float]:
    """Stream one completion, and return each token's arrival in seconds after the request."""
    start = time.monotonic()
    stream = CompletionStream(
        server, prompt=random_ids(prompt, prompt, 512), max_tokens=output, temperature=1
    )
    await stream.task
    assert len(stream.times) == output
    return [each - start for each in stream.times]


async def time_stoker(model: ModelConfig) -> tuple[float, float]:
    """Return the seconds for the prefill, and for one decode step."""
    async with serving(model.name, *server_flags(model), "--skip-tokenizer-init") as server:
        times = await token_times(server, 8, DECODE_TOKENS)
        (prefill,) = await token_times(server, PROMPT_TOKENS, 1)
        return prefill, median(b - a for a, b in pairwise(times))


async def peak_memory(model: ModelConfig, directory: Path) -> int:
    """Return the server's peak PSS during a long prefill.

    The memory plan of a multimodal model has room for an image, so such a model gets one first.
    """
    description = json.loads(Path(model.name, "config.json").read_text())
    image_tokens = tiny.IMAGE_TOKENS.get(description["model_type"], {})
    tokenizer = tiny.write_tokenizer(directory, special=image_tokens.values())
    description |= {key: tokenizer.token_to_id(token) for key, token in image_tokens.items()}
    tiny.write_json(directory / "config.json", description)
    tiny.write_json(directory / "preprocessor_config.json", {})
    parts = tiny.CONTENT_PARTS_TEMPLATE.replace("MARKER", next(iter(image_tokens.values()), ""))
    (directory / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", parts))
    async with serving(str(directory), *server_flags(model)) as server:

        async def work() -> None:
            if image_tokens:
                await send_image(server)
            await token_times(server, PROMPT_TOKENS, 1)

        working = asyncio.create_task(work())
        peak = 0
        while not working.done():
            await asyncio.wait([working], timeout=0.5)
            peak = max(peak, server.pss_bytes)
        working.result()
        return peak


async def send_image(server: Server) -> None:
    file = io.BytesIO()
    Image.effect_noise((896, 896), 50).save(file, "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    body = {"messages": [message], "max_tokens": 1}
    async with server.session.post("/v1/chat/completions", json=body) as reply:
        assert reply.ok, await reply.text()


def attention_multiply_adds(setup: WorkerSetup) -> int:
    """The multiply-adds of a prefill's attention. MLA and recurrent layers count as none."""
    total = 0
    for cache in setup.declared_models[0].spec.caches:
        if isinstance(cache.spec, KVSpec):
            keys = sum(
                min(n + 1, cache.spec.sliding_window or PROMPT_TOKENS) for n in range(PROMPT_TOKENS)
            )
            total += 2 * cache.query_width * keys
    return total


def time_transformers(model: ModelConfig) -> float:
    """Return the seconds that transformers takes for the same prefill."""
    import transformers

    transformers.logging.set_verbosity_error()  # Stop ids lie outside the cut vocabulary.
    description: Any = read_hf_config(Path(model.name), model)
    description = description.get("text_config", description)
    config = transformers.AutoConfig.for_model(**description | {"pad_token_id": None})
    build: Any = transformers.AutoModelForCausalLM.from_config
    theirs = build(config, dtype=torch.float32)  # Its fastest, without bfloat16 instructions.
    with torch.inference_mode():
        start = time.monotonic()
        theirs(torch.randint(3, 512, (1, PROMPT_TOKENS)), logits_to_keep=1)
    return time.monotonic() - start


def plan_model(model: ModelConfig) -> WorkerSetup:
    return set_up_worker(
        Config(model=model, scheduler=SchedulerConfig(max_num_seqs=1)), [model.name]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="each with a model's config.json")
    for directory in parser.parse_args().directories:
        whole = cut_config(directory, {})
        headless = cut_config(directory, NO_HEAD)
        with TemporaryDirectory() as scratch:
            memory = (
                asyncio.run(peak_memory(whole, Path(scratch))) / plan_model(whole).plan.used_bytes
            )
        machine = measure_machine()
        setup = plan_model(headless)
        prefill, decode = asyncio.run(time_stoker(headless))
        spec = setup.declared_models[0].spec
        bytes_read = sum(
            fraction * spec.ops.matrix_bytes(spec.matrix_format(weight))
            for weight, fraction in setup.model.weight_usage.items()
        )
        multiply_adds = PROMPT_TOKENS * setup.model.active_parameters
        multiply_adds += attention_multiply_adds(setup)
        bandwidth_fraction = bytes_read / decode / machine.bandwidth
        baseline = time_transformers(headless)
        peak_fraction = 2 * multiply_adds / prefill / machine.float32
        print(
            f"{directory.name}: memory {memory:.0%} of the plan; decode at "
            f"{bandwidth_fraction:.0%} of bandwidth; prefill in {prefill:.1f} s, at "
            f"{peak_fraction:.0%} of peak; transformers {baseline:.1f} s ({machine})",
            flush=True,
        )


if __name__ == "__main__":
    main()

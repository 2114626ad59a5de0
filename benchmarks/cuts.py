"""Memory and speed of a large model, cut to a few layers and on dummy weights.

Speeds are given against the machine's limits and against transformers. cut_configs.py has the cuts.
"""

import argparse
import asyncio
import base64
import io
import json
import math
import shutil
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from cut_configs import (
    SMALL_VOCAB,
    Cut,
    Json,
    cut_config,
    find_cut,
    shares_caches,
    with_small_vocab,
)
from limits import Machine, measure_machine
from msgspec.structs import replace
from own_server import Server, serving
from PIL import Image
from scenarios import CompletionStream, random_ids

from stoker.checkpoint.hf_config import read_hf_config
from stoker.checkpoint.qwen_processor import published_settings
from stoker.config import Config, ModelConfig, MultiModalConfig, SchedulerConfig
from stoker.ipc.engine_messages import EngineCoreRequest, MultiModalItem, ResolvedSampling
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface import KVSpec, StateSpec
from stoker.worker.engine_core import EngineCore
from stoker.worker.setup import WorkerSetup, set_up_worker

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import qwen_images, tiny, tiny_vision

PROMPT_TOKENS, QUICK_PROMPT_TOKENS = 4096, 512
DECODE_PROMPT_TOKENS, DECODE_TOKENS = 8, 64
PARTS = ("memory", "speed", "transformers", "tower")
IMAGE_SIDE = 896
DECODE_ROUNDS = 5


class DecodeRound(NamedTuple):
    """A probe of the machine, and the median decode step just after it.

    A virtual machine's bandwidth can change by half within a minute, so one probe is not enough.
    """

    machine: Machine
    seconds: float

    @property
    def readable_bytes(self) -> float:
        """What the machine could have read during the step."""
        return self.seconds * self.machine.bandwidth


def write_model(config: Json, source: Path, directory: Path, args: Any) -> ModelConfig:
    """Write a config.json, and copy the quantizer's settings from beside the real one."""
    directory.mkdir()
    tiny.write_json(directory / "config.json", config)
    for path in source.glob("*quant*.json"):
        shutil.copyfile(path, directory / path.name)
    return ModelConfig(
        name=str(directory),
        model_impl=args.model_impl,
        dummy_weights=True,
        max_model_len=args.prompt_tokens + DECODE_TOKENS,
    )


def server_flags(model: ModelConfig) -> list[str]:
    sizes = ["--max-num-seqs", "1", "--max-model-len", str(model.max_model_len)]
    return [*sizes, "--load-format", "dummy", "--model-impl", model.model_impl]


def plan_model(model: ModelConfig, *, language_model_only: bool) -> WorkerSetup:
    config = Config(
        model=model,
        scheduler=SchedulerConfig(max_num_seqs=1),
        multimodal=MultiModalConfig(language_model_only=language_model_only),
    )
    return set_up_worker(config, [model.name])


async def token_times(server: Server, prompt: int, output: int, **fields: Any) -> list[float]:
    """Stream one completion, and return each token's arrival in seconds after the request."""
    start = time.monotonic()
    ids = random_ids(prompt, prompt, SMALL_VOCAB)
    stream = CompletionStream(server, prompt=ids, max_tokens=output, temperature=1, **fields)
    await stream.task
    assert len(stream.times) == output
    return [each - start for each in stream.times]


async def time_server(
    model: ModelConfig, prompt_tokens: int, prefill_fields: Json
) -> tuple[float, list[DecodeRound]]:
    """Return the seconds for the prefill, and the rounds of decoding."""
    flags = [*server_flags(model), "--skip-tokenizer-init", "--language-model-only"]
    flags += ["--spec-tokens", "0"]  # Random weights repeat themselves.
    async with serving(model.name, *flags) as server:
        rounds = []
        for _ in range(DECODE_ROUNDS):
            machine = measure_machine()
            times = await token_times(server, DECODE_PROMPT_TOKENS, DECODE_TOKENS)
            rounds.append(DecodeRound(machine, median(b - a for a, b in pairwise(times))))
        (prefill,) = await token_times(server, prompt_tokens, 1, **prefill_fields)
        return prefill, rounds


def load_engine_core(setup: WorkerSetup) -> EngineCore:
    heartbeat = Heartbeat()
    setup.load_weights(setup.open_weights([setup.config.model.name]), heartbeat.tick)
    setup.initialize_cache(heartbeat)
    return setup.make_engine_core(heartbeat)


def step_times(core: EngineCore, prompt: int, output: int, **fields: Any) -> list[float]:
    """Run one request, and return the seconds that each of its steps takes."""
    ids = random_ids(prompt, prompt, SMALL_VOCAB)
    sampling = ResolvedSampling(max_tokens=output, **fields)
    core.add_request(EngineCoreRequest(prompt, ids, prompt, sampling))
    times = [time.monotonic()]
    while core.has_requests:
        list(core.step())
        times.append(time.monotonic())
    return [b - a for a, b in pairwise(times)]


def time_in_process(
    setup: WorkerSetup, prompt_tokens: int, prefill_fields: Json
) -> tuple[float, list[DecodeRound]]:
    """Like `time_server`, but with one round and only an engine core, which starts sooner."""
    core = load_engine_core(setup)
    machine = measure_machine()
    decode = median(step_times(core, DECODE_PROMPT_TOKENS, DECODE_TOKENS))
    return sum(step_times(core, prompt_tokens, 1, **prefill_fields)), [DecodeRound(machine, decode)]


def measure_speed(model: ModelConfig, config: Json, args: Any) -> tuple[list[str], Machine]:
    """Describe the median round of decoding and the prefill, and return that round's machine."""
    tokens = args.prompt_tokens
    setup = plan_model(model, language_model_only=True)
    # Otherwise the last layer skips the prompt, which saves a cut far more than a whole model.
    fields = {} if shares_caches(config) else {"prompt_logprobs": 0}
    if args.quick:
        prefill, rounds = time_in_process(setup, tokens, fields)
    else:
        prefill, rounds = asyncio.run(time_server(model, tokens, fields))
    rounds.sort(key=lambda each: each.readable_bytes)
    middle = rounds[len(rounds) // 2]
    best, typical, worst = (
        decode_bytes(setup) / each.readable_bytes for each in (rounds[0], middle, rounds[-1])
    )
    results = [
        f"decode in {middle.seconds * 1000:.1f} ms, at {typical:.0%} of bandwidth "
        f"({worst:.0%} to {best:.0%})",
        f"prefill of {tokens:,} in {prefill:.2f} s",
    ]
    # Layers that share caches skip the prompt, and quantized ones multiply in int8.
    if not (shares_caches(config) or setup.declared_models[0].spec.quant_specs):
        peak = max(each.machine.float_peak for each in rounds)
        of_peak = 2 * prefill_multiply_adds(setup, tokens) / prefill / peak
        results[-1] += f", at {of_peak:.0%} of peak"
    return results, middle.machine


def write_text_files(directory: Path, cut: Cut) -> bool:
    """Add a stand-in tokenizer, template and image settings. Returns whether it takes images."""
    config = json.loads((directory / "config.json").read_text())
    if config["model_type"] in ("gemma4", "mistral3"):  # These take transformers' processors.
        family = tiny_vision.FAMILIES[config["model_type"]]
        family = family._replace(image_processor=dict(cut.preprocessor))
        tokenizer = tiny_vision.write_processor(directory, family)
        ids = {f"{key}_id": tokenizer.token_to_id(token) for key, token in family.tokens.items()}
        config.pop("image_token_index", None)  # The older name of image_token_id.
        tiny.write_json(directory / "config.json", config | ids)
        return True
    image_tokens = tiny.IMAGE_TOKENS.get(config["model_type"], {})
    others = tiny.OTHER_TOKENS.get(config["model_type"], ())
    tokenizer = tiny.write_tokenizer(directory, special=[*image_tokens.values(), *others])
    config |= {key: tokenizer.token_to_id(token) for key, token in image_tokens.items()}
    tiny.write_json(directory / "config.json", config)
    tiny.write_json(directory / "preprocessor_config.json", dict(cut.preprocessor))
    parts = tiny.CONTENT_PARTS_TEMPLATE.replace("MARKER", tiny.image_marker(config["model_type"]))
    (directory / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", parts))
    return bool(image_tokens)


def largest_image_side(config: Json, cut: Cut, prompt_tokens: int) -> int:
    """The side of a square that the processor makes as large as it and the context allow."""
    if config["model_type"] in tiny.QWEN_VISION_FAMILIES:
        return math.isqrt(prompt_tokens) * published_settings(config).factor
    return int(cut.preprocessor.get("size", {}).get("longest_edge", IMAGE_SIDE))


async def peak_memory(model: ModelConfig, prompt_tokens: int, image_side: int | None) -> int:
    """Return the server's peak PSS during a long prefill.

    The memory plan of a multimodal model has room for an image, so such a model gets one first.
    """
    text_only = [] if image_side else ["--language-model-only"]
    async with serving(model.name, *server_flags(model), *text_only) as server:

        async def work() -> None:
            if image_side:
                await send_image(server, image_side)
            await token_times(server, prompt_tokens, 1)

        working = asyncio.create_task(work())
        peak = 0
        while not working.done():
            await asyncio.wait([working], timeout=0.5)
            peak = max(peak, server.pss_bytes)
        working.result()
        return peak


async def send_image(server: Server, side: int) -> None:
    file = io.BytesIO()
    Image.effect_noise((side, side), 50).save(file, "jpeg")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    body = {"messages": [message], "max_tokens": 1}
    async with server.session.post("/v1/chat/completions", json=body) as reply:
        assert reply.ok, await reply.text()


def decode_bytes(setup: WorkerSetup) -> float:
    """The bytes that the median decode step must read: active matrices, caches and states.

    Embedding tables, the LM head, norms and biases count as none.
    """
    spec = setup.declared_models[0].spec
    total = sum(
        fraction * spec.ops.matrix_bytes(spec.matrix_format(weight))
        for weight, fraction in setup.model.weight_usage.items()
    )
    context = DECODE_PROMPT_TOKENS + DECODE_TOKENS // 2
    for cache in spec.caches:
        entries = 1 if isinstance(cache.spec, StateSpec) else context
        total += entries * spec.ops.cache_bytes(cache.spec, setup.plan.cache_dtype)
    return total


def prefill_multiply_adds(setup: WorkerSetup, prompt_tokens: int) -> float:
    """The multiply-adds of matmuls and attention. MLA and recurrent layers count as none."""
    total = prompt_tokens * setup.model.active_parameters
    for cache in setup.declared_models[0].spec.caches:
        if isinstance(cache.spec, KVSpec):
            window = cache.spec.sliding_window or prompt_tokens
            total += 2 * cache.query_width * sum(min(n + 1, window) for n in range(prompt_tokens))
    return total


def time_transformers(model: ModelConfig, prompt_tokens: int, machine: Machine) -> float:
    """Return the seconds that transformers takes for the same prefill, on unquantized weights."""
    import transformers

    transformers.logging.set_verbosity_error()  # Image ids lie outside the cut vocabulary.
    description: Any = read_hf_config(Path(model.name), model)
    for key in ("auto_map", "quantization_config"):
        description.pop(key, None)
    config = transformers.AutoConfig.for_model(**description).get_text_config()
    theirs = build_in_transformers(config, machine)
    # As `generate` does. Layers that share caches then take only the last token.
    options = {"logits_to_keep": 1} if shares_caches(description) else {}
    with torch.inference_mode():
        theirs(torch.randint(3, SMALL_VOCAB, (1, DECODE_PROMPT_TOKENS)))
        start = time.monotonic()
        theirs(torch.randint(3, SMALL_VOCAB, (1, prompt_tokens)), **options)
    return time.monotonic() - start


def time_qwen_towers(model: ModelConfig, machine: Machine) -> tuple[float, float]:
    """Return the seconds that Stoker's tower and transformers' take for one image."""
    import transformers

    description: Any = read_hf_config(Path(model.name), model)
    config = transformers.AutoConfig.for_model(**description).vision_config
    token_side = config.patch_size * config.spatial_merge_size
    item = qwen_images.grid_item(0, IMAGE_SIDE // token_side, IMAGE_SIDE // token_side, token_side)
    small = qwen_images.grid_item(0, 2, 2, token_side)

    def seconds(encode: Callable[[MultiModalItem], object]) -> float:
        encode(small)
        start = time.monotonic()
        encode(item)
        return time.monotonic() - start

    setup = plan_model(replace(model, max_model_len=item.num_embeds), language_model_only=False)
    load_engine_core(setup)
    encoder: Any = setup.model.mm_encoder
    our_seconds = seconds(lambda each: list(encoder.encode(each)))

    theirs = build_in_transformers(config, machine)
    with torch.inference_mode():
        return our_seconds, seconds(
            lambda each: theirs(*qwen_images.image_inputs(config, [each]).values())
        )


def build_in_transformers(config: Any, machine: Machine) -> Any:
    """transformers' model of a decoder or a tower, with dummy weights and no LM head."""
    import transformers
    from transformers.initialization import no_init_weights

    # Without instructions for it, bfloat16 is several times slower than float32.
    dtype = torch.bfloat16 if machine.bfloat16 > machine.float32 else torch.float32
    build: Any = transformers.AutoModel.from_config
    with no_init_weights():
        model = build(config, dtype=dtype)
    with torch.inference_mode():
        fill_weights(model)
    return model


def fill_weights(module: torch.nn.Module) -> None:
    """Fill a module as --load-format dummy would. Its own initializers would take minutes."""
    noise = torch.randn(2**22, generator=torch.Generator().manual_seed(0))
    for name, tensor in module.state_dict().items():
        if tensor.dim() <= 1:
            tensor.fill_(0 if name.endswith("bias") else 1)
            continue
        scaled = noise * tensor.shape[-1] ** -0.5
        for chunk in tensor.view(-1).split(len(noise)):
            chunk.copy_(scaled[: len(chunk)])


def measure(source: Path, scratch: Path, args: Any) -> str:
    """Measure the parts that were asked for, and describe them."""
    config = json.loads((source / "config.json").read_text())
    cut = find_cut(config)
    config = cut_config(config, cut)
    tokens = args.prompt_tokens
    results = []
    if "memory" in args.only:
        whole = write_model(config, source, scratch / "whole", args)
        has_images = write_text_files(scratch / "whole", cut)
        image_side = largest_image_side(config, cut, tokens) if has_images else None
        peak = asyncio.run(peak_memory(whole, tokens, image_side))
        planned = plan_model(whole, language_model_only=not has_images).plan.used_bytes
        results.append(f"memory {peak / planned:.0%} of the plan's {planned / 2**30:.1f} GiB")
    if args.only == ["memory"]:
        return results[0]

    headless = write_model(with_small_vocab(config), source, scratch / "headless", args)
    if "speed" in args.only:
        speeds, machine = measure_speed(headless, config, args)
        results += speeds
    else:
        machine = measure_machine()
    if "transformers" in args.only:
        results.append(f"transformers {time_transformers(headless, tokens, machine):.2f} s")
    if "tower" in args.only and config["model_type"] in tiny.QWEN_VISION_FAMILIES:
        write_text_files(scratch / "headless", cut)
        ours, theirs = time_qwen_towers(headless, machine)
        results.append(f"tower on {IMAGE_SIDE}² pixels in {ours:.2f} s, against {theirs:.2f} s")
    return f"{'; '.join(results)} ({machine})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="each with a model's config.json")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="what to measure")
    parser.add_argument("--model-impl", default="auto", choices=("auto", "vllm", "transformers"))
    parser.add_argument("--prompt-tokens", type=int, help=f"by default {PROMPT_TOKENS}")
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"time an engine core with no server; by default only speed, on {QUICK_PROMPT_TOKENS}",
    )
    args = parser.parse_args()
    args.only = args.only or (["speed"] if args.quick else list(PARTS))
    args.prompt_tokens = args.prompt_tokens or (
        QUICK_PROMPT_TOKENS if args.quick else PROMPT_TOKENS
    )
    for source in args.directories:
        with TemporaryDirectory() as scratch:
            print(f"{source.name}: {measure(source, Path(scratch), args)}", flush=True)


if __name__ == "__main__":
    main()

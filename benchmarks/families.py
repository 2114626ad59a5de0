"""Sorts every causal family of the installed transformers into agrees, refused or wrong.

For each, transformers saves a tiny checkpoint with random weights. Stoker starts it as a worker
does, self-check included, and serves several requests through the scheduler. Their logprobs must
match those of `from_pretrained` on the same files, and be the same bits alone, in a batch and from
the prefix cache. The weights, the tokens and the chunks are not those of the self-check.

It prints the list for docs/models.md, and fails if any family is wrong or crashes.
"""

import argparse
import gc
import json
import multiprocessing
import random
import re
import signal
import sys
import tempfile
import textwrap
import traceback
from collections import Counter, defaultdict
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import transformers
from family_configs import default_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stoker import models
from stoker.checkpoint.hf_config import Json
from stoker.config import (
    CacheConfig,
    Config,
    DeviceConfig,
    ModelConfig,
    ModelImpl,
    MultiModalConfig,
    SchedulerConfig,
)
from stoker.errors import StokerError
from stoker.ipc.engine_messages import EngineCoreRequest, Logprobs, ResolvedSampling
from stoker.ipc.heartbeat import Heartbeat
from stoker.models.transformers.hf_model import describe
from stoker.models.transformers.random_model import build_small_model
from stoker.models.transformers.self_check import check_small_copy
from stoker.models.transformers.small_config import NUM_TEXT_TOKENS
from stoker.ops import open_device
from stoker.weights.spec import ModelSpec
from stoker.worker.engine_core import EngineCore
from stoker.worker.setup import WorkerSetup, set_up_worker

SEED = 1234
PROMPT_SHARES = (1.0, 0.55, 0.07)  # Of the longest prompt.
MAX_TOKENS = 150  # Of a prompt and its output.
OUTPUT_TOKENS = 12
TOP_LOGPROBS = 20
# Of a logprob, relative to the standard deviation of the logits at its position.
TOLERANCE = 2e-3
TIME_LIMIT_SECONDS = 300

Verdict = Literal["agrees", "refused", "wrong", "crashed", "not built"]


class Result(NamedTuple):
    """What became of one family."""

    verdict: Verdict
    detail: str
    is_native: bool = False
    max_tokens: int | None = None  # If Stoker limits the context to less than the model does.


class Reply(NamedTuple):
    """A request's tokens, and the logprobs of those that it reported."""

    token_ids: list[int]
    logprobs: list[Logprobs]


def run_family(hf_config: Json | str, model_impl: ModelImpl, directory: Path) -> Result:
    """Judge a config, or a model type's default one. Its tiny checkpoint goes into `directory`."""
    try:
        if isinstance(hf_config, str):
            hf_config = default_config(hf_config)
    except Exception as error:
        return Result("not built", f"transformers rejects its default config: {describe(error)}")
    config = make_config(directory, model_impl)
    try:
        # A tiny checkpoint proves nothing about a family that is refused at its real size.
        spec = ModelSpec(open_device(config.device), "float32")
        limit = models.build(hf_config, spec, None, model_impl).context_limit
        is_native = models.is_native(hf_config, model_impl)
        if not is_native:
            check_small_copy(hf_config)
    except StokerError as error:
        return Result("refused", str(error))
    try:
        _, hf_model = build_small_model(hf_config, SEED)
        hf_model.save_pretrained(directory)
    except Exception as error:
        return Result("not built", describe(error))
    try:
        setup = set_up_worker(config, [directory])
        core = start_engine(setup, directory)
    except StokerError as error:
        return Result("refused", str(error))
    result = judge(core, setup.plan.max_model_len, directory)
    return result._replace(is_native=is_native, max_tokens=limit.num_tokens if limit else None)


def make_config(directory: Path, model_impl: ModelImpl) -> Config:
    return Config(
        model=ModelConfig(name=str(directory), dtype="float32", model_impl=model_impl),
        scheduler=SchedulerConfig(max_num_batched_tokens=45, max_num_seqs=4),
        cache=CacheConfig(num_gpu_blocks_override=1024),
        device=DeviceConfig(device_type="cpu", num_threads=1),
        multimodal=MultiModalConfig(language_model_only=True),
    )


def judge(core: EngineCore, max_model_len: int, directory: Path) -> Result:
    """Serve some requests, and compare the replies with transformers and with each other."""
    generator = random.Random(SEED)
    longest = min(MAX_TOKENS, max_model_len) - OUTPUT_TOKENS
    prompts = [
        generator.choices(range(NUM_TEXT_TOKENS), k=round(share * longest))
        for share in PROMPT_SHARES
    ]
    batched = generate(core, prompts, prompt_logprobs=TOP_LOGPROBS)
    # With a salt, they are computed again.
    alone = [generate(core, [prompt], TOP_LOGPROBS, cache_salt="alone")[0] for prompt in prompts]
    cached = generate(core, prompts, prompt_logprobs=None)

    error = largest_error(directory, batched)
    if not error <= TOLERANCE:
        return Result("wrong", f"A logprob is off by {error:.2g} standard deviations.")
    if alone != batched:
        return Result("wrong", "A request alone gets other bits than in a batch.")
    if any(a.logprobs != b.logprobs[-OUTPUT_TOKENS:] for a, b in zip(cached, batched, strict=True)):
        return Result("wrong", "A hit in the prefix cache changes the bits.")
    return Result("agrees", f"to {error:.0e}")


def start_engine(setup: WorkerSetup, directory: Path) -> EngineCore:
    heartbeat = Heartbeat()
    setup.load_weights(setup.open_weights([directory]), heartbeat.tick)
    setup.initialize_cache(heartbeat)
    return setup.make_engine_core(heartbeat)


def generate(
    core: EngineCore,
    prompts: list[list[int]],
    prompt_logprobs: int | None,
    cache_salt: str | None = None,
) -> list[Reply]:
    sampling = ResolvedSampling(
        max_tokens=OUTPUT_TOKENS, seed=SEED, logprobs=TOP_LOGPROBS, prompt_logprobs=prompt_logprobs
    )
    replies = [Reply(list(prompt), []) for prompt in prompts]
    for index, prompt in enumerate(prompts):
        core.add_request(EngineCoreRequest(index, prompt, len(prompt), sampling, cache_salt))
    while core.has_requests:
        for output in chain.from_iterable(core.step()):
            reply = replies[output.request_id]
            reply.logprobs.extend(output.prompt_logprobs or ())
            if output.new_token_id is not None and output.logprobs:
                reply.token_ids.append(output.new_token_id)
                reply.logprobs.append(output.logprobs)
    return replies


@torch.no_grad()
def largest_error(directory: Path, replies: list[Reply]) -> float:
    """The largest error of any reported logprob, as `TOLERANCE` measures it."""
    (architecture,) = json.loads((directory / "config.json").read_text())["architectures"]
    oracle = getattr(transformers, architecture).from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    errors = []
    for token_ids, logprobs in replies:
        logits = oracle(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0, :-1]
        for row, token_id, reported in zip(logits.double(), token_ids[1:], logprobs, strict=True):
            expected = row.log_softmax(-1)[[token_id, *reported.top_token_ids]]
            actual = torch.tensor([reported.logprob, *reported.top_logprobs])
            errors.append((actual - expected).abs().max() / row[:NUM_TEXT_TOKENS].std())
    return float(torch.stack(errors).max())


def run_in_fork(hf_config: Json | str, model_impl: ModelImpl) -> Result:
    """A fork has the imports done, and takes a crash or a hang with it."""

    def run(directory: Path, results: Connection) -> None:
        signal.alarm(TIME_LIMIT_SECONDS)
        try:
            results.send(run_family(hf_config, model_impl, directory))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            results.send(Result("crashed", f"{describe(error)} ({place})"))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory, receiver:
        process = context.Process(target=run, args=(Path(directory), sender))
        process.start()
        sender.close()
        try:
            result: Result = receiver.recv()
        except EOFError:
            process.join()
            return Result("crashed", f"The process ended with status {process.exitcode}.")
        process.join()
    return result


def warm_up() -> None:
    """Run one family here. transformers imports much at first use, which each fork would repeat."""
    with tempfile.TemporaryDirectory() as directory:
        run_family({"model_type": "gpt2", "n_layer": 1}, "transformers", Path(directory))


def format_list(results: dict[str, Result]) -> str:
    """The results as Markdown."""
    counts = Counter(result.verdict for result in results.values())
    totals = ", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common())
    groups = defaultdict(list)
    rows = []
    for name, (verdict, detail, is_native, max_tokens) in results.items():
        if verdict == "agrees":
            limit = f" (up to {max_tokens:,} tokens)" if max_tokens else ""
            how = "natively" if is_native else "on the Transformers backend"
            groups[how].append(f"`{name}`{limit}")
        else:
            reason = re.sub(r"^Stoker (cannot run this|will not serve) .*?: ", "", detail)
            rows.append(f"| `{name}` | {verdict} | {' '.join(reason.split()).replace('|', '/')} |")
    paragraphs = [f"{len(results)} families of transformers {transformers.__version__}. {totals}."]
    paragraphs += [
        textwrap.fill(f"Agree {how}: {', '.join(names)}.", 100, break_on_hyphens=False)
        for how, names in sorted(groups.items())
    ]
    if rows:
        paragraphs.append("\n".join(["| Family | Result | Reason |", "|---|---|---|", *rows]))
    return "\n\n".join(paragraphs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or regular expressions for them")
    parser.add_argument("--model-impl", choices=["auto", "transformers"], default="auto")
    parser.add_argument(
        "--configs", nargs="+", type=Path, help="config.json files to shrink in place of defaults"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    cases: dict[str, Json | str] = {name: name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    if args.configs:
        cases = {path.parent.name: json.loads(path.read_bytes()) for path in args.configs}
    warm_up()
    gc.freeze()  # Or each fork's collections would walk, and copy, all of torch.
    results = {}
    for name, hf_config in cases.items():
        if not args.names or any(re.fullmatch(pattern, name) for pattern in args.names):
            result = results[name] = run_in_fork(hf_config, args.model_impl)
            print(f"{name}: {result.verdict} {result.detail}", file=sys.stderr, flush=True)
    gc.unfreeze()
    if not results:
        parser.error("no family has such a name")
    print(format_list(results))
    sys.exit(any(result.verdict in ("wrong", "crashed") for result in results.values()))


if __name__ == "__main__":
    main()

"""Measure what LoRA costs: the `batch` workload on the base model, and spread over adapters.

Each server alternates between the two, so that both see the same noise. Stoker also runs without
--enable-lora, to show what the flag costs when no adapter is used. A peer is a shell command as in
peers.py, to which vLLM's LoRA flags are added.
"""

import argparse
import asyncio
import itertools
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from limits import PRECISIONS, Shape
from measure import FIRST_ID, check, rate_of
from peers import MODEL, stoker_command
from servers import HOST, free_port, running, wait_until_healthy
from workloads import SAMPLING, WORKLOADS

from stoker.bench.client import ApiClient
from stoker.bench.config import Endpoint, LoadConfig
from stoker.bench.load import run_load
from stoker.bench.report import format_failures
from stoker.bench.request import SampleRequest
from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
from stoker.errors import StokerError
from stoker.progress import print_status
from tests.support.adapters import write_adapter

WORKLOAD = WORKLOADS["batch"]
BASE, ADAPTERS, FLAG_OFF = "base", "adapters", "base, without --enable-lora"

# By kind of run: the server's URL, and the model names that its requests take in turn.
Runs = dict[str, tuple[str, list[str]]]


@contextmanager
def serving(command: str) -> Iterator[str]:
    port = free_port()
    with running(command.replace("{port}", str(port))) as process:
        wait_until_healthy(process, port)
        yield f"http://{HOST}:{port}"


async def measure_rate(url: str, names: list[str], vocab: int) -> float:
    """Output tokens per second, on prompts that no cache has."""
    requests = [
        SampleRequest(
            random.choices(range(FIRST_ID, vocab), k=WORKLOAD.prompt),
            WORKLOAD.prompt,
            WORKLOAD.output,
            model=name,
        )
        for name in itertools.islice(itertools.cycle(names), WORKLOAD.requests)
    ]
    target = Endpoint(url=f"{url}/v1/completions", is_chat=False, timeout_seconds=1800)
    async with ApiClient(target) as client:
        load = LoadConfig(max_concurrency=WORKLOAD.concurrency)
        run = await run_load(client, requests, SAMPLING, load)
    if summary := format_failures(run.results):
        raise StokerError(summary)
    check(run, WORKLOAD)
    return rate_of(run, WORKLOAD)


def report(server: str, runs: Runs, vocab: int, num_rounds: int) -> None:
    """Print each kind's median rate, and the median of its ratios to the base within a round."""
    rates = defaultdict(list)
    for index in range(num_rounds + 1):  # The first round warms up.
        for kind, (url, names) in runs.items():
            rate = asyncio.run(measure_rate(url, names, vocab))
            print_status(f"{server}, {kind}: {rate:.1f} tokens/s")
            if index:
                rates[kind].append(rate)
    for kind, own in rates.items():
        ratio = median(rate / base for rate, base in zip(own, rates[BASE], strict=True))
        print(f"| {server} | {kind} | {median(own):.0f} | {ratio:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=PRECISIONS, default="bfloat16", help="for Stoker")
    parser.add_argument("--adapters", type=int, default=8, help="on all linear layers")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--slots", type=int, default=8, help="--max-loras")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--peer", metavar="NAME=COMMAND", action="append", default=[])
    args = parser.parse_args()
    directory = find_model(ModelConfig(name=args.model))
    vocab = Shape.read(directory / "config.json").vocab
    names = [f"adapter-{index}" for index in range(args.adapters)]
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(names):
            write_adapter(Path(scratch, name), directory, seed, r=args.rank, lora_alpha=1)
        base_flags = f" --served-model-name {BASE}"
        lora_flags = (
            f" --enable-lora --max-loras {args.slots} --max-lora-rank {args.rank} --lora-modules "
            + shlex.join(f"{name}={scratch}/{name}" for name in names)
        )
        stoker = stoker_command(args.model, args.precision, "")
        print("| Server | Requests | Output tokens/s | Of the base |\n|---|---|--:|--:|")
        for server, _, command in [("Stoker", "", stoker), *(p.partition("=") for p in args.peer)]:
            with ExitStack() as stack:
                url = stack.enter_context(serving(command + base_flags + lora_flags))
                runs = {BASE: (url, [BASE]), ADAPTERS: (url, names)}
                if command == stoker:
                    runs[FLAG_OFF] = stack.enter_context(serving(command + base_flags)), [BASE]
                report(server, runs, vocab, args.rounds if command == stoker else args.peer_rounds)


if __name__ == "__main__":
    main()

"""Two ranks measured: their throughput, the router's cache hit rate, and a lost replica's pause."""

import random
import signal
import time
from contextlib import AsyncExitStack
from statistics import mean, median
from typing import Any

from measure import Trial, drive
from own_server import Server, serving
from scenarios import STREAMS, CompletionStream, gather_choices, main, random_ids
from workloads import Workload

PARALLEL_FLAGS = {"one rank": "", "TP 2": "-tp 2", "DP 2": "-dp 2", "PP 2": "-pp 2"}
SMALL = ("--max-model-len", "2048", "--kv-cache-memory-bytes", "2G")
LOADS = {
    "1 stream": Workload(requests=1, concurrency=1, prompt=32, output=64),
    "16 streams": Workload(requests=16, concurrency=16, prompt=128, output=128),
}
ROUNDS = 2
CONVERSATIONS, TURNS = 24, 3
PREFIX, QUESTION, ANSWER = 256, 32, 16  # Tokens.


async def speed(model: str, flags: list[str]) -> None:
    """Compare parallel configs, which alternate on the same prompts so that noise hits all."""
    rates: dict[tuple[str, str], list[float]] = {}
    for turn in range(ROUNDS):
        for parallel, parallel_flags in PARALLEL_FLAGS.items():
            async with serving(model, *SMALL, *parallel_flags.split(), *flags) as server:
                for name, load in LOADS.items():
                    measurement = await drive(
                        server.url, Trial(load, 30000, 1, 900, f"{name} {turn}")
                    )
                    rates.setdefault((name, parallel), []).extend(measurement.rates)
    for (name, parallel), each in sorted(rates.items()):
        ratios = [ours / one for ours, one in zip(each, rates[name, "one rank"], strict=True)]
        spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
        print(f"{name:12}{parallel:9}{median(each):6.1f} tokens/s, {median(ratios):.0%} ({spread})")


async def routing(model: str, flags: list[str]) -> None:
    """Compare the prefix cache hit rate of the replica router with that of round robin."""
    for name, server_flags in {"by cache": [["-dp", "2"]], "round robin": [[], []]}.items():
        async with AsyncExitStack() as stack:
            servers = [
                await stack.enter_async_context(serving(model, *SMALL, *parallel, *flags))
                for parallel in server_flags
            ]
            await _converse(servers)
            hits = sum([await each.metric("vllm:prefix_cache_hits_total") for each in servers])
            queries = sum(
                [await each.metric("vllm:prefix_cache_queries_total") for each in servers]
            )
            print(f"{name}: {hits / queries:.1%} of {queries:,.0f} prompt tokens were cached")


async def _converse(servers: list[Server]) -> None:
    """Run multi-turn conversations, each with its own prefix, in a random order."""
    histories = [random_ids(PREFIX, seed) for seed in range(CONVERSATIONS)]
    rng = random.Random(0)
    for _ in range(TURNS):
        streams = []
        for index, history in enumerate(rng.sample(histories, len(histories))):
            history.extend(random_ids(QUESTION, rng.getrandbits(32)))
            body = {"prompt": list(history), "max_tokens": ANSWER, "return_token_ids": True}
            streams.append(
                (history, CompletionStream(servers[index % len(servers)], seed=0, **body))
            )
            if index >= 4:
                await streams[index - 4][1].task
        for history, stream in streams:
            await stream.task
            history.extend(token for choice in stream.choices for token in choice["token_ids"])


def start_streams(server: Server, context: int, salt: str) -> list[CompletionStream]:
    """Start sixteen seeded streams. The salt only keeps the prefix cache from helping."""
    fields = {"max_tokens": 48, "logprobs": 1, "cache_salt": salt}
    return [
        CompletionStream(server, prompt=random_ids(context, i), seed=i, **fields)
        for i in range(STREAMS)
    ]


async def run_baseline(server: Server, context: int) -> tuple[list[Any], float]:
    """Return the replies of `start_streams` without a fault, and the longest TTFT."""
    start = time.monotonic()
    streams = start_streams(server, context, "baseline")
    return await gather_choices(streams), max(stream.times[0] for stream in streams) - start


async def pause(model: str, flags: list[str]) -> None:
    """Measure the pause of sixteen streams on two replicas, when one replica crashes."""
    async with serving(model, *SMALL, "-dp", "2", *flags) as server:
        expected, prefill = await run_baseline(server, 128)
        streams = start_streams(server, 128, "killed")
        for stream in streams:
            await stream.wait_for_tokens(1)
        context = mean(128 + len(stream.times) for stream in streams)
        (await server.worker(1)).send_signal(signal.SIGSEGV)
        same = await gather_choices(streams) == expected
        longest = max(stream.longest_gap for stream in streams)
        resumed = await server.metric("stoker_requests_resumed_total")
        lost = resumed * context
        rate = STREAMS // 2 * 128 / prefill
        print(f"{resumed:.0f} streams moved, and the longest pause was {longest:.1f} s")
        print(f"About {lost:,.0f} tokens were lost: {lost / rate:.1f} s of a replica's prefill")
        print("Every reply is unchanged." if same else "Replies changed.")


SCENARIOS = {each.__name__: each for each in (speed, routing, pause)}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")

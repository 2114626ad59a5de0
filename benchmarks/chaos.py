"""A chaos test: mixed load on loopback, while the server's own workers are killed and frozen.

Every finished reply is compared with the same request's reply from an undisturbed server. The run
is seeded and stops by itself. It exits with 1 if anything was lost, changed or leaked.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import sys
import time
from collections import Counter
from typing import Any, NamedTuple

import aiohttp
from own_server import Server, serving

Json = dict[str, Any]

WORDS = ["the", "fire", "heats", "water", "and", "steam", "drives", "a", "train", "to", "town"]
STALL_SECONDS = 2
DROPPED_FRACTION = 0.1  # Of requests, which the client abandons.
FAULTS = {signal.SIGKILL: 6, signal.SIGSTOP: 2, signal.SIGSEGV: 1}  # With their relative odds.
MEMORY_SLACK_BYTES = 32 << 20


def make_requests(count: int, rng: random.Random) -> list[tuple[str, Json]]:
    """Seeded requests with shared prefixes and varied sampling, as (route, body)."""

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    prefixes = ["", "", text(40), text(90)]
    extras: list[Json] = [
        {"temperature": 0},
        {"top_k": 40, "top_p": 0.9},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"n": 2},
        {"stop": [".", " and the"]},
        {"min_tokens": 4, "bad_words": ["steam"]},
    ]
    requests = []
    for seed in range(count):
        prompt = rng.choice(prefixes) + text(rng.randint(2, 30))
        body = {"seed": seed, "max_tokens": rng.randint(4, 32), "stream": rng.random() < 0.7}
        body |= rng.choice(extras)
        if rng.random() < 0.5:
            body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
            requests.append(("/v1/chat/completions", body))
        else:
            body |= {"prompt": prompt, "logprobs": 2, "echo": rng.random() < 0.1}
            requests.append(("/v1/completions", body))
    return requests


class Resources(NamedTuple):
    """What a server holds, for finding leaks."""

    num_processes: int
    num_fds: int
    pss_bytes: int


def resources_of(server: Server) -> Resources:
    processes = server.processes
    return Resources(len(processes), sum(each.num_fds() for each in processes), server.pss_bytes)


async def send_request(session: aiohttp.ClientSession, route: str, body: Json) -> list[Json]:
    """Send a request, and return its choices or chunks by index, without ids and timestamps."""
    async with session.post(route, json=body) as response:
        response.raise_for_status()
        text = await response.text()
    if body["stream"] and not text.endswith("data: [DONE]\n\n"):
        raise ValueError("the stream was cut short")
    parts = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if body["stream"] else [text]
    events = list(map(json.loads, parts))
    if errors := [event["error"] for event in events if "error" in event]:
        raise ValueError(errors[0]["message"])
    return sorted((c for event in events for c in event["choices"]), key=lambda c: c["index"])


class ChaosRun:
    """One chaos run against one server."""

    def __init__(self, options: argparse.Namespace, server: Server) -> None:
        self.options = options
        self.server = server
        self.requests = make_requests(options.distinct, random.Random(options.seed))
        self.counts: Counter[str] = Counter()
        self.recoveries: list[float] = []

    async def run(self) -> bool:
        """Run the test, print the report, and return whether the server passed."""
        session = self.server.session
        expected = await self._send_all(session)
        before = resources_of(self.server)
        deadline = time.monotonic() + self.options.seconds
        clients = [
            self._run_client(session, i, expected, deadline) for i in range(self.options.clients)
        ]
        await asyncio.gather(self._inject_faults(deadline), *clients)
        if await self._send_all(session) != expected:
            self.counts["changed"] += 1
        return self._report(before, resources_of(self.server))

    async def _send_all(self, session: aiohttp.ClientSession) -> list[list[Json]]:
        slots = asyncio.Semaphore(self.options.clients)

        async def one(request: tuple[str, Json]) -> list[Json]:
            async with slots:
                return await send_request(session, *request)

        replies = await asyncio.gather(*map(one, self.requests))
        await asyncio.sleep(0.5)  # For the last connections to close.
        return replies

    async def _run_client(
        self, session: aiohttp.ClientSession, number: int, expected: list[Any], deadline: float
    ) -> None:
        rng = random.Random(f"{self.options.seed} client {number}")
        while time.monotonic() < deadline:
            index = rng.randrange(len(self.requests))
            timeout = rng.random() ** 2 if rng.random() < DROPPED_FRACTION else None
            try:
                reply = await asyncio.wait_for(
                    send_request(session, *self.requests[index]), timeout
                )
                self.counts["finished"] += 1
                if reply != expected[index]:
                    self.counts["changed"] += 1
            except (TimeoutError, ValueError, aiohttp.ClientError) as error:
                dropped = timeout is not None and isinstance(error, TimeoutError)
                self.counts["dropped by the client" if dropped else "lost"] += 1
                if not dropped:
                    print(f"Request {index} was lost: {error!r}", file=sys.stderr)

    async def _inject_faults(self, deadline: float) -> None:
        rng = random.Random(f"{self.options.seed} faults")
        faults = 0
        while (pause := self.options.gap * rng.uniform(0.1, 1.9)) < deadline - time.monotonic():
            await asyncio.sleep(pause)
            (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
            start = time.monotonic()
            faults += 1
            (await self.server.worker()).send_signal(fault)
            await self.server.wait_for("Serving again", faults)
            self.counts[fault.name] += 1
            seconds = time.monotonic() - start
            if fault == signal.SIGSTOP:
                seconds -= STALL_SECONDS  # The time that it takes to notice a hang.
            self.recoveries.append(seconds)

    def _report(self, before: Resources, after: Resources) -> bool:
        # Each fault logs one error. A worker that finds a leaked KV block raises, and adds one.
        num_unprovoked = self.server.log.count(" ERROR ") - len(self.recoveries)
        for name in ("finished", "lost", "changed", "dropped by the client"):
            print(f"Requests {name}: {self.counts[name]:,}")
        print("Faults:", ", ".join(f"{self.counts[fault.name]} {fault.name}" for fault in FAULTS))
        longest = max(self.recoveries, default=0)
        print(f"Longest restart, not counting the stall timeout: {longest:.2f} s")
        print(f"Failures that were not provoked, leaked blocks included: {num_unprovoked}")
        print(f"Processes: {before.num_processes} before, {after.num_processes} after")
        print(f"Descriptors: {before.num_fds} before, {after.num_fds} after")
        print(
            f"Memory (PSS): {before.pss_bytes >> 20} MiB before, {after.pss_bytes >> 20} MiB after"
        )
        leaked = (
            after.num_processes > before.num_processes
            or after.num_fds > before.num_fds
            or after.pss_bytes > before.pss_bytes + MEMORY_SLACK_BYTES
        )
        failed = self.counts["lost"] or self.counts["changed"] or num_unprovoked or leaked
        return bool(self.counts["finished"] and self.recoveries and not failed)


async def serve_and_run(options: argparse.Namespace, flags: list[str]) -> bool:
    # A small KV cache and small steps bring preemption, eviction and chunking into play.
    small = ["--max-model-len=512", "--num-gpu-blocks-override=48", "--max-num-batched-tokens=96"]
    supervision = [f"--stall-timeout={STALL_SECONDS}", "--disable-uvicorn-access-log"]
    async with serving(options.model, *small, *supervision, *flags) as server:
        return await ChaosRun(options, server).run()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--gap", type=float, default=9, help="mean seconds between faults")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--distinct", type=int, default=100, help="different requests in the mix")
    parser.add_argument("--seed", type=int, default=0)
    passed = asyncio.run(serve_and_run(*parser.parse_known_args()))
    print("The server passed." if passed else "The server failed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

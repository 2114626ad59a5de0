"""Mixed load on loopback, while the server's own workers are killed and frozen.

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
from typing import Any

import aiohttp
from own_server import Server, serving

Json = dict[str, Any]

WORDS = ["the", "fire", "heats", "water", "and", "steam", "drives", "a", "train", "to", "town"]
STALL_SECONDS = 2
DROPPED_SHARE = 0.1
FAULTS = {signal.SIGKILL: 6, signal.SIGSTOP: 2, signal.SIGSEGV: 1}
MEMORY_SLACK = 32 << 20


def make_requests(count: int, rng: random.Random) -> list[tuple[str, Json]]:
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


def holdings(server: Server) -> tuple[int, int, int]:
    """Processes, descriptors and memory."""
    return len(server.family), sum(each.num_fds() for each in server.family), server.memory


async def ask(session: aiohttp.ClientSession, route: str, body: Json) -> list[Json]:
    """All of a reply that does not name the moment: its choices or chunks, choice by choice."""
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


class Run:
    def __init__(self, options: argparse.Namespace, server: Server) -> None:
        self.options, self.server = options, server
        self.requests = make_requests(options.distinct, random.Random(options.seed))
        self.counts: Counter[str] = Counter()
        self.recoveries: list[float] = []

    async def go(self) -> bool:
        session = self.server.session
        expected = await self._calmly(session)
        before, deadline = holdings(self.server), time.monotonic() + self.options.seconds
        clients = [
            self._client(session, i, expected, deadline) for i in range(self.options.clients)
        ]
        await asyncio.gather(self._saboteur(deadline), *clients)
        self.counts["changed"] += await self._calmly(session) != expected
        return self._report(before, holdings(self.server))

    async def _calmly(self, session: aiohttp.ClientSession) -> list[list[Json]]:
        slots = asyncio.Semaphore(self.options.clients)

        async def one(request: tuple[str, Json]) -> list[Json]:
            async with slots:
                return await ask(session, *request)

        replies = await asyncio.gather(*map(one, self.requests))
        await asyncio.sleep(0.5)  # For the last connections to close.
        return replies

    async def _client(
        self, session: aiohttp.ClientSession, number: int, expected: list[Any], deadline: float
    ) -> None:
        rng = random.Random(f"{self.options.seed} client {number}")
        while time.monotonic() < deadline:
            index = rng.randrange(len(self.requests))
            patience = rng.random() ** 2 if rng.random() < DROPPED_SHARE else None
            try:
                reply = await asyncio.wait_for(ask(session, *self.requests[index]), patience)
                self.counts["finished"] += 1
                self.counts["changed"] += reply != expected[index]
            except (TimeoutError, ValueError, aiohttp.ClientError) as error:
                dropped = patience is not None and isinstance(error, TimeoutError)
                self.counts["dropped by the client" if dropped else "lost"] += 1
                if not dropped:
                    print(f"Request {index} was lost: {error!r}", file=sys.stderr)

    async def _saboteur(self, deadline: float) -> None:
        rng, faults = random.Random(f"{self.options.seed} faults"), 0
        while (pause := self.options.gap * rng.uniform(0.1, 1.9)) < deadline - time.monotonic():
            await asyncio.sleep(pause)
            (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
            began, faults = time.monotonic(), faults + 1
            (await self.server.worker()).send_signal(fault)
            await self.server.wait_for("Serving again", faults)
            self.counts[fault.name] += 1
            self.recoveries.append(
                time.monotonic() - began - STALL_SECONDS * (fault == signal.SIGSTOP)
            )

    def _report(self, before: tuple[int, int, int], after: tuple[int, int, int]) -> bool:
        # A worker that finds a block held while nothing runs raises, and is counted here.
        unasked = self.server.log.count(" ERROR ") - len(self.recoveries)
        for name in ("finished", "lost", "changed", "dropped by the client"):
            print(f"Requests {name}: {self.counts[name]:,}")
        print("Faults:", ", ".join(f"{self.counts[fault.name]} {fault.name}" for fault in FAULTS))
        print(f"Longest restart, past any stall: {max(self.recoveries, default=0):.2f} s")
        print(f"Failures that were not provoked, leaked blocks included: {unasked}")
        print(f"Processes: {before[0]} before, {after[0]} after")
        print(f"Descriptors: {before[1]} before, {after[1]} after")
        print(f"Memory (PSS): {before[2] >> 20} MiB before, {after[2] >> 20} MiB after")
        leaked = after[0] > before[0] or after[1] > before[1] or after[2] > before[2] + MEMORY_SLACK
        harmed = self.counts["lost"] or self.counts["changed"] or unasked or leaked
        return bool(self.counts["finished"] and self.recoveries and not harmed)


async def run(options: argparse.Namespace, flags: list[str]) -> bool:
    # A small pool and small steps bring preemption, eviction and chunking into play.
    small = ["--max-model-len=512", "--num-gpu-blocks-override=48", "--max-num-batched-tokens=96"]
    watchful = [f"--stall-timeout={STALL_SECONDS}", "--disable-uvicorn-access-log"]
    async with serving(options.model, *small, *watchful, *flags) as server:
        return await Run(options, server).go()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--gap", type=float, default=9, help="mean seconds between faults")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--distinct", type=int, default=100, help="different requests in the mix")
    parser.add_argument("--seed", type=int, default=0)
    held = asyncio.run(run(*parser.parse_known_args()))
    print("The server held." if held else "The server did not hold.")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())

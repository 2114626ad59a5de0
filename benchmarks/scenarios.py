"""Timings of single scenarios: start-up, a long prompt, a killed worker, overload, speculation."""

import argparse
import asyncio
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from pydoc_data.topics import topics
from typing import Any

from own_server import STOKER, Server, serving

Scenario = Callable[[str, list[str]], Coroutine[Any, Any, None]]

COMPLETIONS = "/v1/completions"
STREAMS = 16
RECOVERY_CONTEXT = 1000
PROBE = """
import http.client, sys, time
for _ in range(4000):
    began, connection = time.monotonic(), http.client.HTTPConnection(sys.argv[1])
    connection.request("GET", "/health")
    healthy = connection.getresponse().status == 200
    print(time.monotonic() - began if healthy else "inf", flush=True)
    time.sleep(0.05)
"""


class CompletionStream:
    """A streaming completion that runs in the background, and records when each chunk arrives."""

    def __init__(self, server: Server, **body: Any) -> None:
        self.times: list[float] = []
        self.choices: list[Any] = []
        self.task = asyncio.create_task(self._read(server, {"ignore_eos": True} | body))

    async def _read(self, server: Server, body: dict[str, Any]) -> None:
        async with server.session.post(COMPLETIONS, json=body | {"stream": True}) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self.times.append(time.monotonic())
                    self.choices += json.loads(line[6:])["choices"]

    async def wait_for_tokens(self, tokens: int) -> None:
        while len(self.times) < tokens and not self.task.done():
            await asyncio.sleep(0.01)

    @property
    def gaps(self) -> list[float]:
        return [b - a for a, b in itertools.pairwise(self.times)]

    @property
    def longest_gap(self) -> float:
        return max(self.gaps)


def random_ids(count: int, seed: int, vocab: int = 30000) -> list[int]:
    return random.Random(seed).choices(range(256, vocab), k=count)


async def gather_choices(streams: list[CompletionStream]) -> list[Any]:
    await asyncio.gather(*(stream.task for stream in streams))
    return [stream.choices for stream in streams]


async def startup(model: str, flags: list[str]) -> None:
    """Measure the time to the first answer, an idle server's CPU use, and the time for --help."""
    async with serving(model, *flags) as server:
        await CompletionStream(server, prompt="Hello", max_tokens=8).task
        print(f"First answer: {time.monotonic() - server.began:.2f} s after the command")
        await asyncio.sleep(1)
        before = sum(sum(each.cpu_times()[:2]) for each in server.processes)
        await asyncio.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in server.processes) - before
        print(f"Idle: {used / 10:.1%} of a core, and {server.pss_bytes >> 20} MiB")
    start = time.monotonic()
    subprocess.run([*STOKER, "--help"], capture_output=True, check=True)
    print(f"Help: {time.monotonic() - start:.2f} s")


async def long_prompt(model: str, flags: list[str]) -> None:
    """Measure how a prompt of 4,096 tokens delays four running streams."""
    async with serving(model, *flags) as server:
        streams = [
            CompletionStream(server, prompt=random_ids(32, i), max_tokens=4000) for i in range(4)
        ]
        await streams[-1].wait_for_tokens(10)
        start = time.monotonic()
        await CompletionStream(server, prompt=random_ids(4096, 9), max_tokens=1).task
        gap = max(stream.longest_gap for stream in streams)
        print(f"The prompt took {time.monotonic() - start:.1f} s; the longest gap was {gap:.2f} s")
        for stream in streams:
            stream.task.cancel()


async def recovery(model: str, flags: list[str]) -> None:
    """Measure the pause of sixteen streams of 1,000 tokens, when their worker is killed or crashes.

    The first round fills the prefix cache, so that in the others all sixteen decode together.
    """

    def start_streams() -> list[CompletionStream]:
        fields = {"max_tokens": 48, "logprobs": 1}
        return [
            CompletionStream(server, prompt=random_ids(RECOVERY_CONTEXT, i), seed=i, **fields)
            for i in range(STREAMS)
        ]

    async with serving(model, *flags) as server:
        expected = await gather_choices(start_streams())
        await gather_choices(streams := start_streams())
        step = statistics.median(gap for stream in streams for gap in stream.gaps)
        print(f"An ordinary step takes {step:.3f} s")
        for count, fault in enumerate([*[signal.SIGKILL] * 5, signal.SIGSEGV], 1):
            streams = start_streams()
            for stream in streams:
                await stream.wait_for_tokens(8)
            await asyncio.sleep(step * count / 6)  # A different part of a step each time.
            num_running = sum(not stream.task.done() for stream in streams)
            (await server.worker()).send_signal(fault)
            restart = await server.wait_for(r"Serving again after ([\d.]+) s", count)
            same = "the same" if await gather_choices(streams) == expected else "OTHER"
            pause = max(stream.longest_gap for stream in streams)
            print(
                f"{fault.name} under {num_running} streams: a new worker after {restart} s, "
                f"a longest pause of {pause:.2f} s, {same} replies"
            )


async def flood(model: str, flags: list[str]) -> None:
    """Time /health under ten times the load that the server can take, and a body of 100 MB."""
    async with serving(model, *flags) as server:
        outcomes: Counter[int] = Counter()
        waits: dict[str, list[float]] = {"refusal": []}

        async def send(seed: int) -> None:
            start = time.monotonic()
            body = {"prompt": random_ids(8, seed), "max_tokens": 4}
            async with server.session.post(COMPLETIONS, json=body) as response:
                await response.read()
            outcomes[response.status] += 1
            if response.status == 503:
                waits["refusal"].append(time.monotonic() - start)

        async def huge() -> Any:
            for _ in range(100):
                yield b" " * 1_000_000

        start = time.monotonic()
        await asyncio.gather(*map(send, range(128)))
        rate = 10 * 128 / (time.monotonic() - start)
        before = server.pss_bytes
        # The probe has its own process, or it would time this client's busy event loop too.
        probe = [sys.executable, "-c", PROBE, server.url.removeprefix("http://")]
        prober = subprocess.Popen(probe, stdout=subprocess.PIPE)
        tasks = []
        start = time.monotonic()
        for i in range(int(20 * rate)):
            await asyncio.sleep(start + i / rate - time.monotonic())
            tasks.append(asyncio.create_task(send(1000 + i)))
        headers = {"Content-Type": "application/json"}
        async with server.session.post("/tokenize", data=huge(), headers=headers) as response:
            print(f"A body of 100 MB: {response.status}")
        during = await asyncio.to_thread(lambda: server.pss_bytes)
        await asyncio.gather(*tasks)
        prober.terminate()
        waits["health"] = list(map(float, prober.communicate()[0].split()))
        print(f"{rate:.0f} requests a second for 20 s: {dict(outcomes)}")
        print(f"Memory: {before >> 20} MiB before, {during >> 20} MiB at the end of the flood")
        for name, times in waits.items():
            if times:
                median, longest = statistics.median(times), max(times)
                print(
                    f"Time to {name}: median {median * 1e3:.0f} ms, longest {longest * 1e3:.0f} ms"
                )


async def speculation(model: str, flags: list[str]) -> None:
    """Compare the flags with no speculation, on an answer that copies and on prose."""
    passage = " ".join(topics["objects"].split()[4:150])
    cases = {
        "copying": {"prompt": f"{passage}\n\nThe same again:\n\n{passage[:60]}", "temperature": 0},
        "prose": {"prompt": "The steam engine changed the world because", "seed": 0},
    }
    async with serving(model, "--spec-tokens", "0") as plain, serving(model, *flags) as speculative:
        for name, body in cases.items():
            rates: dict[Server, list[float]] = {plain: [], speculative: []}
            replies = []
            for server in [plain, speculative] * 3:
                stream = CompletionStream(server, max_tokens=128, **body)
                replies += await gather_choices([stream])
                rates[server].append(127 / (stream.times[-1] - stream.times[0]))
            slow, fast = map(statistics.median, rates.values())
            same = "the same" if all(reply == replies[0] for reply in replies) else "another"
            print(f"{name}: {slow:.1f} to {fast:.1f} tokens/s ({fast / slow:.2f}x), {same} text")


SCENARIOS = {
    "start": startup,
    "long_prompt": long_prompt,
    "recovery": recovery,
    "flood": flood,
    "speculation": speculation,
}


def main(scenarios: Mapping[str, Scenario], description: str | None, model: str) -> None:
    """Run the scenario that the command line names."""
    parser = argparse.ArgumentParser(
        description=description, epilog="Other flags go to the server."
    )
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--model", default=model)
    options, flags = parser.parse_known_args()
    asyncio.run(scenarios[options.scenario](options.model, flags))


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")

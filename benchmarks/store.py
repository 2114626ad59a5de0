"""The KV store's gains and costs, on a disk that works, freezes or fails. Mounts need root."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from measure import Trial, drive
from own_server import Server, serving
from scenarios import COMPLETIONS, CompletionStream, gather_choices, main, random_ids
from workloads import Workload

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.mounts import Mount

FLAGS = ("--kv-cache-memory-bytes", "3G", "--enable-prompt-tokens-details")
NO_CACHE = "--no-enable-prefix-caching"
LONG_PROMPT_TOKENS = 4096
SMALL_KV_CACHE = ("--num-gpu-blocks-override", "272", "--max-model-len", "4200")
ROUNDS = 16
LOADS = {
    "16 streams": Workload(requests=16, concurrency=16, prompt=64, output=64),
    "long prompts": Workload(requests=2, concurrency=2, prompt=1024, output=10, counts_prompt=True),
}


class Answer(NamedTuple):
    """One completion, with its number of cached prompt tokens and its latency."""

    choices: Any
    cached: int
    seconds: float


async def complete(
    server: Server, length: int, seed: int, tokens: int = 1, vocab: int = 30000
) -> Answer:
    body = {
        "prompt": random_ids(length, seed, vocab),
        "max_tokens": tokens,
        "logprobs": 5,
        "seed": seed,
    }
    start = time.monotonic()
    async with server.session.post(COMPLETIONS, json=body | {"ignore_eos": True}) as response:
        response.raise_for_status()
        reply = await response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(reply["choices"], cached, time.monotonic() - start)


def entry_files(directory: str | Path) -> list[Path]:
    return sorted(Path(directory).glob("stoker-kv-v1/??/*.kv"))


def drop_from_page_cache(paths: list[Path]) -> None:
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def hit(model: str, flags: list[str]) -> None:
    """Measure the TTFT of a long prompt that only the KV store has, against a cold prefill."""
    with TemporaryDirectory() as directory:
        command = (model, *FLAGS, "--kv-store", directory, *flags)

        async def measure_hit(name: str, *, used: bool = False) -> None:
            cache_flags = SMALL_KV_CACHE if used else ()
            async with serving(*command, *cache_flags) as server:
                if used:  # This keeps the KV cache's first page faults out of the time.
                    await complete(server, LONG_PROMPT_TOKENS, 1)
                warm = await complete(server, LONG_PROMPT_TOKENS, 0)
            bits = "the same bits" if warm.choices == cold.choices else "OTHER BITS"
            gain = f"{cold.seconds / warm.seconds:.0f} times sooner"
            print(f"{name}: {warm.seconds:.2f} s, {gain}, {warm.cached:,} cached, {bits}")

        async with serving(*command) as first:
            cold = await complete(first, LONG_PROMPT_TOKENS, 0)
            print(f"Cold: {cold.seconds:.1f} s")
            await measure_hit("On a second server that is new")
            await measure_hit("On a second server with a full KV cache", used=True)
        await measure_hit("After a restart")
        drop_from_page_cache(entry_files(directory))
        await measure_hit("With an empty page cache")


async def recovery(model: str, flags: list[str]) -> None:
    """Measure the pause of a stream with a long context, when a crash loses the KV cache."""
    async with serving(model, *FLAGS, "--kv-offloading-size", "4", *flags) as server:
        body = {
            "prompt": random_ids(LONG_PROMPT_TOKENS, 0),
            "max_tokens": 64,
            "logprobs": 1,
            "seed": 0,
        }
        expected = await gather_choices([CompletionStream(server, **body)])
        for death in range(1, 4):
            stream = CompletionStream(server, **body)
            await stream.wait_for_tokens(24)
            (await server.worker()).send_signal(signal.SIGSEGV)
            restart = await server.wait_for(r"Serving again after ([\d.]+) s", death)
            same = "the same" if await gather_choices([stream]) == expected else "ANOTHER"
            print(f"A worker after {restart} s, a pause of {stream.longest_gap:.2f} s, {same} text")
            await asyncio.sleep(10)


async def writing(model: str, flags: list[str]) -> None:
    """Measure what writing to the store costs. Two servers alternate on prompts that never hit."""
    with TemporaryDirectory() as directory:
        async with (
            serving(model, *FLAGS, *flags) as plain,
            serving(model, *FLAGS, "--kv-store", directory, *flags) as storing,
        ):
            for name, load in LOADS.items():
                ratios = []
                for turn in range(ROUNDS):
                    trial = Trial(load, 30000, 1, 900, f"{name} {turn}")
                    rates = {}
                    for server in [storing, plain] if turn % 2 else [plain, storing]:
                        (rates[server],) = (await drive(server.url, trial)).rates
                        os.sync()  # The next run must not pay for this one's writes.
                    ratios.append(rates[storing] / rates[plain])
                print(f"{name}: {mean(ratios):.1%} ± {stdev(ratios) / ROUNDS**0.5:.1%}")
            dropped = await storing.metric("stoker_store_dropped_writes_total")
            print(
                f"{len(entry_files(directory)):,} entries were written, and {dropped:.0f} dropped"
            )


async def _run_batch(server: Server, seeds: range) -> tuple[list[Answer], float]:
    """Run one request for each seed, four at a time. Return the answers and the seconds."""
    slots = asyncio.Semaphore(4)
    start = time.monotonic()

    async def one(seed: int) -> Answer:
        async with slots:
            return await complete(server, 256, seed, 16)

    return await asyncio.gather(*map(one, seeds)), time.monotonic() - start


async def _wait_for_hit(server: Server, seed: int) -> float:
    """Repeat a request until it hits the store, and return the seconds that this took."""
    start = time.monotonic()
    while not (await complete(server, 256, seed)).cached:
        if time.monotonic() > start + 120:
            raise SystemExit(f"Hits did not return:\n{server.log[-3000:]}")
    return time.monotonic() - start


async def frozen(model: str, flags: list[str]) -> None:
    """Freeze the store's mount during a run that writes to it and cannot hit."""
    with TemporaryDirectory() as directory, Mount(Path(directory)) as mount:
        command = (model, *FLAGS, NO_CACHE, *flags)
        with_store = (*command, "--kv-store", str(mount.path))
        async with serving(*command) as plain, serving(*with_store) as server:
            await _wait_for_hit(server, 0)
            for turn in range(1, 4):
                seeds = range(100 * turn, 100 * turn + 24)
                expected, usual = await _run_batch(plain, seeds)
                run = asyncio.create_task(_run_batch(server, seeds))
                statuses = set()
                await asyncio.sleep(usual / 4)
                with mount.frozen():
                    while not run.done():
                        async with server.session.get("/health") as response:
                            statuses.add(response.status)
                        await asyncio.sleep(0.25)
                answers, seconds = await run
                same = sum(a.choices == b.choices for a, b in zip(answers, expected, strict=True))
                back = await _wait_for_hit(server, 0)
                print(f"{seconds / usual:.2f} times {usual:.1f} s, {same} of {len(seeds)} the same")
                print(f"  /health gave {statuses}, and hits returned {back:.1f} s after the thaw")
        with mount.frozen():
            async with serving(*with_store) as server:
                print(f"Started while frozen in {time.monotonic() - server.began:.1f} s")
                await complete(server, 256, 0)
                start = time.monotonic()
            print(f"Exited with {server.process.returncode} in {time.monotonic() - start:.1f} s")


@contextmanager
def _small_disk(directory: str) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M", "stoker", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


async def faults(model: str, flags: list[str]) -> None:
    """Check replies while a real 64 MiB file system fills, turns read-only and is corrupted."""
    command = (model, *FLAGS, NO_CACHE, *flags)
    seeds = range(8)
    async with serving(*command) as plain:
        expected = [answer.choices for answer in (await _run_batch(plain, seeds))[0]]

    async def check(fault: str) -> None:
        answers, _ = await _run_batch(server, seeds)
        same = sum(a.choices == b for a, b in zip(answers, expected, strict=True))
        cached = sum(answer.cached for answer in answers)
        print(f"{fault}: {same} of {len(seeds)} the same, {cached:,} tokens cached")

    async def kill_writer() -> None:
        while not any(Path(directory).glob("stoker-kv-v1/??/*.part")):
            await asyncio.sleep(0)
        next(each for each in server.processes if each.name() == "stoker-store").kill()

    with TemporaryDirectory() as directory, _small_disk(directory):
        async with serving(*command, "--kv-store", directory) as server:
            await asyncio.gather(kill_writer(), check("A writer killed"))
            await check("Filling")
            await check(f"Full, with {shutil.disk_usage(directory).free >> 10} KiB free")
            subprocess.run(["mount", "-o", "remount,ro,size=1G", directory], check=True)
            await check("Read-only")
            subprocess.run(["mount", "-o", "remount,rw", directory], check=True)
            await server.wait_for("works again")
            await check("Writable again")
            await check("Fully written")
            for path in entry_files(directory)[::10]:
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 999)[0] ^ 1]), 999)
            await check("Flipped bytes")
            for path in entry_files(directory)[::10]:
                os.truncate(path, 5000)
            await check("Truncated files")
            print(*(line for line in server.log.splitlines() if "store" in line), sep="\n")


SCENARIOS = {each.__name__: each for each in (hit, recovery, writing, frozen, faults)}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")

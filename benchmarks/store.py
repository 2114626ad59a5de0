"""What the KV store gives and costs, on a disk that works, freezes or fails. Mounts need root."""

import asyncio
import os
import shutil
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
from scenarios import COMPLETIONS, Stream, finish, ids, main
from workloads import Workload

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.mounts import Mount

FLAGS = ("--kv-cache-memory-bytes", "3G", "--enable-prompt-tokens-details")
NO_CACHE = "--no-enable-prefix-caching"
LONG = 4096
SMALL_POOL = ("--num-gpu-blocks-override", "272", "--max-model-len", "4200")
ROUNDS = 16
LOADS = {
    "16 streams": Workload(requests=16, concurrency=16, prompt=64, output=64),
    "long prompts": Workload(requests=2, concurrency=2, prompt=1024, output=10, counts_prompt=True),
}


class Answer(NamedTuple):
    choices: Any
    cached: int
    seconds: float


async def ask(
    server: Server, length: int, seed: int, tokens: int = 1, vocab: int = 30000
) -> Answer:
    body = {"prompt": ids(length, seed, vocab), "max_tokens": tokens, "logprobs": 5, "seed": seed}
    began = time.monotonic()
    async with server.session.post(COMPLETIONS, json=body | {"ignore_eos": True}) as response:
        response.raise_for_status()
        reply = await response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(reply["choices"], cached, time.monotonic() - began)


def files(folder: str | Path) -> list[Path]:
    return sorted(Path(folder).glob("stoker-kv-v1/??/*.kv"))


def leave_page_cache(paths: list[Path]) -> None:
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def hit(model: str, flags: list[str]) -> None:
    """The first token of a long prompt, on a server that has never seen it."""
    with TemporaryDirectory() as folder:
        command = (model, *FLAGS, "--kv-store", folder, *flags)

        async def again(name: str, *, used: bool = False) -> None:
            async with serving(*command, *SMALL_POOL * used) as server:
                if used:  # Or the time includes the first touch of the pool's memory.
                    await ask(server, LONG, 1)
                warm = await ask(server, LONG, 0)
            bits = "the same bits" if warm.choices == cold.choices else "OTHER BITS"
            gain = f"{cold.seconds / warm.seconds:.0f} times sooner"
            print(f"{name}: {warm.seconds:.2f} s, {gain}, {warm.cached:,} cached, {bits}")

        async with serving(*command) as first:
            cold = await ask(first, LONG, 0)
            print(f"Cold: {cold.seconds:.1f} s")
            await again("On a second server that is new")
            await again("On a second server with a full pool", used=True)
        await again("After a restart")
        leave_page_cache(files(folder))
        await again("With an empty page cache")


async def recovery(model: str, flags: list[str]) -> None:
    """The pause of a stream with a long context, when its worker is killed."""
    async with serving(model, *FLAGS, "--kv-offloading-size", "4", *flags) as server:
        body = {"prompt": ids(LONG, 0), "max_tokens": 64, "logprobs": 1, "seed": 0}
        expected = await finish([Stream(server, **body)])
        for death in range(1, 4):
            stream = Stream(server, **body)
            await stream.reaches(24)
            (await server.worker()).kill()
            restart = await server.wait_for(r"Serving again after ([\d.]+) s", death)
            same = "the same" if await finish([stream]) == expected else "ANOTHER"
            print(f"A worker after {restart} s, a pause of {stream.longest_gap:.2f} s, {same} text")
            await asyncio.sleep(10)


async def writing(model: str, flags: list[str]) -> None:
    """Servers take turns on the same new prompts, so nothing hits."""
    with TemporaryDirectory() as folder:
        async with (
            serving(model, *FLAGS, *flags) as plain,
            serving(model, *FLAGS, "--kv-store", folder, *flags) as storing,
        ):
            for name, load in LOADS.items():
                shares = []
                for turn in range(ROUNDS):
                    trial, rates = Trial(load, 30000, 1, 900, f"{name} {turn}"), {}
                    for server in [plain, storing][:: (-1) ** turn]:
                        (rates[server],) = (await drive(server.url, trial)).rates
                        os.sync()  # Or the next would pay for it.
                    shares.append(rates[storing] / rates[plain])
                print(f"{name}: {mean(shares):.1%} ± {stdev(shares) / ROUNDS**0.5:.1%}")
            dropped = await storing.metric("stoker_store_dropped_writes_total")
            print(f"{len(files(folder)):,} entries were written, and {dropped:.0f} dropped")


async def _batch(server: Server, seeds: range) -> tuple[list[Answer], float]:
    turns, began = asyncio.Semaphore(4), time.monotonic()

    async def one(seed: int) -> Answer:
        async with turns:
            return await ask(server, 256, seed, 16)

    return await asyncio.gather(*map(one, seeds)), time.monotonic() - began


async def _until_hit(server: Server, seed: int) -> float:
    began = time.monotonic()
    while not (await ask(server, 256, seed)).cached:
        if time.monotonic() > began + 120:
            raise SystemExit(f"Hits did not return:\n{server.log[-3000:]}")
    return time.monotonic() - began


async def frozen(model: str, flags: list[str]) -> None:
    """The mount freezes under a run that is writing, and with nothing that could hit."""
    with TemporaryDirectory() as folder, Mount(Path(folder)) as mount:
        command = (model, *FLAGS, NO_CACHE, *flags)
        with_store = (*command, "--kv-store", str(mount.path))
        async with serving(*command) as plain, serving(*with_store) as server:
            await _until_hit(server, 0)
            for turn in range(1, 4):
                seeds = range(100 * turn, 100 * turn + 24)
                expected, usual = await _batch(plain, seeds)
                run, statuses = asyncio.create_task(_batch(server, seeds)), set()
                await asyncio.sleep(usual / 4)
                with mount.frozen():
                    while not run.done():
                        async with server.session.get("/health") as response:
                            statuses.add(response.status)
                        await asyncio.sleep(0.25)
                answers, seconds = await run
                same = sum(a.choices == b.choices for a, b in zip(answers, expected, strict=True))
                back = await _until_hit(server, 0)
                print(f"{seconds / usual:.2f} times {usual:.1f} s, {same} of {len(seeds)} the same")
                print(f"  /health gave {statuses}, and hits returned {back:.1f} s after the thaw")
        with mount.frozen():
            async with serving(*with_store) as server:
                print(f"Started while frozen in {time.monotonic() - server.began:.1f} s")
                await ask(server, 256, 0)
                began = time.monotonic()
            print(f"Exited with {server.process.returncode} in {time.monotonic() - began:.1f} s")


@contextmanager
def _small_disk(folder: str) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M", "stoker", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


async def faults(model: str, flags: list[str]) -> None:
    """On a real file system of 64 MiB."""
    command, seeds = (model, *FLAGS, NO_CACHE, *flags), range(8)
    async with serving(*command) as plain:
        expected = [answer.choices for answer in (await _batch(plain, seeds))[0]]

    async def check(fault: str) -> None:
        answers, _ = await _batch(server, seeds)
        same = sum(a.choices == b for a, b in zip(answers, expected, strict=True))
        cached = sum(answer.cached for answer in answers)
        print(f"{fault}: {same} of {len(seeds)} the same, {cached:,} tokens cached")

    async def kill_writer() -> None:
        while not any(Path(folder).glob("stoker-kv-v1/??/*.part")):
            await asyncio.sleep(0)
        next(each for each in server.family if each.name() == "stoker-store").kill()

    with TemporaryDirectory() as folder, _small_disk(folder):
        async with serving(*command, "--kv-store", folder) as server:
            await asyncio.gather(kill_writer(), check("A writer killed"))
            await check("Filling")
            await check(f"Full, with {shutil.disk_usage(folder).free >> 10} KiB free")
            subprocess.run(["mount", "-o", "remount,ro,size=1G", folder], check=True)
            await check("Read-only")
            subprocess.run(["mount", "-o", "remount,rw", folder], check=True)
            await server.wait_for("works again")
            await check("Mended")
            await check("Whole")
            for path in files(folder)[::10]:
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 999)[0] ^ 1]), 999)
            await check("Flipped bytes")
            for path in files(folder)[::10]:
                os.truncate(path, 5000)
            await check("Cut files")
            print(*(line for line in server.log.splitlines() if "store" in line), sep="\n")


SCENARIOS = {each.__name__: each for each in (hit, recovery, writing, frozen, faults)}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")

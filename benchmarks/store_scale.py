"""The KV store at scale: a deployment of eight ranks, and a directory of many entries."""

import asyncio
import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from own_server import STOKER, Server, serving
from scenarios import main
from store import FLAGS, NO_CACHE, complete

from stoker.kv_store.directory import StoreDirectory

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import deployments, tiny
from tests.support.mounts import Mount

BENCH = """--backend openai --model glm-5 --tokenizer ./GLM-5-w4a8 --dataset-name random
    --num-prompts 200 --random-input-len 4096 --random-output-len 10 --max-concurrency 25
    --request-rate inf --seed 12345678 --percentile-metrics ttft --metric-percentiles 90,99"""
SAVED = "--save-result --result-filename result.json"
CAPACITY_BYTES = 420 << 20  # Little more than the larger directory holds.


async def _bench(server: Server, name: str) -> None:
    hits = await server.metric("vllm:external_prefix_cache_hits_total")
    command = [*STOKER, "bench", "serve", "--base-url", server.url, *f"{BENCH} {SAVED}".split()]
    await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    result = json.loads(Path("result.json").read_text())
    hits = await server.metric("vllm:external_prefix_cache_hits_total") - hits
    print(
        f"{name}: {result['completed']} of 200 in {result['duration']:.0f} s, "
        f"and {hits / result['total_input_tokens']:.1%} of the prompts' tokens were loaded",
        flush=True,
    )


async def deployment(_: str, flags: list[str]) -> None:
    """Benchmark a tiny GLM-5 with UCM's settings, then freeze the store and kill a rank."""
    with TemporaryDirectory() as directory, chdir(directory), Mount(Path(directory)) as mount:
        Path("GLM-5-w4a8").symlink_to(deployments.prepare(Path(directory), "glm_moe_dsa"))
        line = shlex.split(deployments.COMMAND_LINES["glm_moe_dsa"])
        async with serving("./GLM-5-w4a8", *line, *flags) as server:
            await _bench(server, "From an empty store")
            await _bench(server, "Again")
            done = await server.metric("vllm:request_success_total")
            third = asyncio.create_task(_bench(server, "Frozen, and a rank killed"))
            while await server.metric("vllm:request_success_total") < done + 20:
                await asyncio.sleep(0.2)
            with mount.frozen():
                (await server.worker(5)).kill()
                await third
            words = ("WARNING", "ERROR", "Serving again")
            print(*(s for s in server.log.splitlines() if any(w in s for w in words)), sep="\n")


def _disk_usage(directory: str) -> int:
    """The bytes that `du` counts. It may report an error, since files come and go."""
    result = subprocess.run(["du", "-s", "-B1", directory], capture_output=True, check=False)
    return int(result.stdout.split()[0])


async def entries(_: str, flags: list[str]) -> None:
    """Measure start-up, lookups and eviction with many entries.

    The model is tiny, so that the store takes a large part of the time.
    """
    with TemporaryDirectory() as directory:
        model = str(
            tiny.write_checkpoint(Path(directory, "model"), "llama", max_position_embeddings=4096)
        )
        vocab = json.loads(Path(model, "config.json").read_text())["vocab_size"]
        path = f"{directory}/kv"
        count = 0
        command = (model, *FLAGS, NO_CACHE, "--kv-store", path, *flags)
        async with serving(*command) as server:
            await complete(server, 1024, 0, vocab=vocab)
        for wanted in (10_000, 100_000):
            for _count in range(count, wanted):
                StoreDirectory(path).write(secrets.token_bytes(32), b"")
            count = wanted
            starts = []
            os.sync()
            for turn in range(3):
                async with serving(*command) as server:
                    while not (await complete(server, 1024, 0, vocab=vocab)).cached:
                        pass
                    starts.append(time.monotonic() - server.began)
                    if turn == 2:
                        await asyncio.sleep(5)
                        for _count in range(200):
                            await complete(server, 1024, 0, vocab=vocab)
                        seconds = await server.metric("stoker_store_lookup_seconds_sum")
                        seconds /= await server.metric("stoker_store_lookup_seconds_count")
            print(f"{wanted:,}: the first hit {median(starts):.2f} s after the command, ", end="")
            print(f"and {seconds * 1e3:.2f} ms for a look-up")

        async def write(server: Server, first: int) -> None:
            for seed in range(first, first + 600):
                await complete(server, 1024, seed, vocab=vocab)

        limited = (*command, "--kv-store-size", str(CAPACITY_BYTES))
        async with serving(*limited) as one, serving(*limited) as other:
            writers = asyncio.gather(write(one, 1000), write(other, 2000))
            sizes = []
            while not writers.done():
                sizes.append(await asyncio.to_thread(_disk_usage, path))
            await writers
            written = sum(
                [await s.metric("stoker_store_written_bytes_total") for s in (one, other)]
            )
        print(f"Two servers wrote {written / CAPACITY_BYTES:.1f} times the capacity.")
        peak = max(sizes) / CAPACITY_BYTES
        print(f"The directory held at most {peak:.1%} of it, in {len(sizes)} samples")
        print(f"At the end it held {_disk_usage(path) / CAPACITY_BYTES:.1%}")


SCENARIOS = {each.__name__: each for each in (deployment, entries)}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "")

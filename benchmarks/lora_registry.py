"""Measures what registered adapters cost: memory, open files, start-up time and /v1/models.

    python benchmarks/lora_registry.py --adapters 1000

It compares a server that has one adapter with one that has many, all different.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from own_server import Server, serving

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
from tests.support.adapters import WEIGHTS, write_adapter

NUM_REPEATS = 15
MEGABYTE = 1e6


def write_adapters(directory: Path, model: Path, count: int) -> list[Path]:
    """Write adapters with PEFT's default rank and targets, which differ in their last value."""
    first = write_adapter(directory / "0", model, r=8, target_modules=["q_proj", "v_proj"])
    paths = [first]
    for index in range(1, count):
        paths.append(shutil.copytree(first, directory / str(index)))
        with (paths[-1] / WEIGHTS).open("r+b") as file:
            file.seek(-4, 2)
            file.write(index.to_bytes(4, "little"))
    return paths


def total_memory(server: Server) -> int:
    """The processes' memory, and the adapters' anonymous files, whether or not they are mapped."""
    fds = Path(f"/proc/{server.process.pid}/fd").iterdir()
    files = {fd.stat().st_ino: fd.stat().st_size for fd in fds if "adapter" in str(fd.readlink())}
    maps = (each for process in server.processes for each in process.memory_maps())
    return sum(files.values()) + sum(each.pss for each in maps if "adapter" not in each.path)


async def median_milliseconds(call: Callable[[int], Awaitable[None]]) -> str:
    times = []
    for index in range(NUM_REPEATS):
        start = time.monotonic()
        await call(index)
        times.append(time.monotonic() - start)
    return f"{1000 * median(times):.0f} ms"


async def measure(model: Path, paths: list[Path], num_api_servers: int) -> dict[str, str]:
    flags = ["--max-model-len=1024", f"--api-server-count={num_api_servers}", "--enable-lora"]
    flags += ["--lora-modules", *(f"{path.name}={path}" for path in paths)]
    async with serving(str(model), *flags) as server:

        async def ask(method: str, route: str, **body: object) -> None:
            async with server.session.request(method, route, json=body or None) as response:
                response.raise_for_status()
                await response.read()

        def complete(index: int) -> Awaitable[None]:
            name = paths[index % len(paths)].name
            return ask("POST", "/v1/completions", model=name, prompt="Hello", max_tokens=1)

        def load(index: int) -> Awaitable[None]:
            route = "/v1/load_lora_adapter"
            return ask("POST", route, lora_name=f"new-{index}", lora_path=str(paths[0]))

        api_server = next(each for each in server.processes if each.name() == "stoker-api")
        results = {
            "Files": f"{sum((path / WEIGHTS).stat().st_size for path in paths) / MEGABYTE:,.0f} MB",
            "Memory": f"{total_memory(server) / MEGABYTE:,.0f} MB",
            "Open files of the supervisor": f"{server.processes[0].num_fds():,}",
            "Open files of an API server": f"{api_server.num_fds():,}",
            "Start-up": await server.wait_for(r"Ready in (\S+ s)"),
            "`/v1/models`": await median_milliseconds(lambda _: ask("GET", "/v1/models")),
            "A first token, with each adapter in turn": await median_milliseconds(complete),
            "Loading one more": await median_milliseconds(load),
        }
        api_server.kill()
        seconds = await server.wait_for(r"Serving again after (\S+ s)")
        return results | {"Replacing an API server": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--api-servers", type=int, default=2)
    args = parser.parse_args()
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    model = find_model(ModelConfig(name=args.model))
    with tempfile.TemporaryDirectory() as directory:
        paths = write_adapters(Path(directory), model, args.adapters)
        one, many = (
            asyncio.run(measure(model, each, args.api_servers)) for each in (paths[:1], paths)
        )
    print(f"| | 1 adapter | {args.adapters:,} adapters |\n|---|---|---|")
    for name in one:
        print(f"| {name} | {one[name]} | {many[name]} |")


if __name__ == "__main__":
    main()

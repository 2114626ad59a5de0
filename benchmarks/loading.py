"""How fast weights load from the disk and from the page cache, against plain reads."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from store import drop_from_page_cache

from stoker import system
from stoker.checkpoint.tensors import shard_names
from stoker.config import Config, ModelConfig
from stoker.intmath import ceil_div
from stoker.worker.setup import set_up_worker

THREADS = 4
CHUNK_BYTES = 2 << 20
ROUNDS = 3


def time_reads(files: list[Path], *, keep: bool) -> float:
    """Time plain reads. With `keep`, they go into fresh memory, the least that a loader must do."""

    def read_part(path: Path, index: int) -> object:
        part_bytes = ceil_div(path.stat().st_size, THREADS)
        buffer = memoryview(system.reserve_memory(part_bytes if keep else CHUNK_BYTES))
        with path.open("rb", buffering=0) as file:
            file.seek(index * part_bytes)
            for at in range(0, part_bytes, CHUNK_BYTES):
                offset = at if keep else 0
                file.readinto(buffer[offset : offset + CHUNK_BYTES])
        return buffer

    start = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        _buffers = [list(pool.map(partial(read_part, path), range(THREADS))) for path in files]
    return time.monotonic() - start


def time_load(directory: Path, quantization: str | None) -> float:
    model = ModelConfig(name=str(directory), quantization=quantization, max_model_len=256)
    setup = set_up_worker(Config(model=model), [directory])
    start = time.monotonic()
    setup.load_weights(setup.open_weights([directory]), lambda: None)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    files = [directory / name for name in shard_names(directory)]
    size = sum(path.stat().st_size for path in files)
    methods: dict[str, Callable[[], float]] = {
        "Read and dropped": partial(time_reads, files, keep=False),
        "Read into memory": partial(time_reads, files, keep=True),
        "Loaded": partial(time_load, directory, None),
        "Loaded as w8a8": partial(time_load, directory, "w8a8"),
        "Loaded as w4a8": partial(time_load, directory, "w4a8"),
    }
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
    for _ in range(ROUNDS):
        for name, method in methods.items():
            drop_from_page_cache(files)
            rates[name].append((size / method(), size / method()))
    print("| GB/s | From the disk | From the page cache |\n|---|--:|--:|")
    for name, pairs in rates.items():
        cold, warm = (median(column) / 1e9 for column in zip(*pairs, strict=True))
        print(f"| {name} | {cold:.2f} | {warm:.2f} |")


if __name__ == "__main__":
    main()

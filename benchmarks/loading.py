"""How fast weights load, from the disk and from the page cache, beside plain reads of the files."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from store import leave_page_cache

from stoker import system
from stoker.checkpoint.tensors import shard_names
from stoker.config import Config, ModelConfig
from stoker.replica.startup import prepare

THREADS, CHUNK, ROUNDS = 4, 2 << 20, 3


def read(files: list[Path], *, keep: bool) -> float:
    """With `keep`, into fresh memory, which is the least that any loader must do."""

    def part(path: Path, index: int) -> object:
        share = -(-path.stat().st_size // THREADS)
        room = memoryview(system.reserve(share if keep else CHUNK))
        with path.open("rb", buffering=0) as file:
            file.seek(index * share)
            for at in range(0, share, CHUNK):
                file.readinto(room[at * keep :][:CHUNK])
        return room

    began = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        _held = [list(pool.map(partial(part, path), range(THREADS))) for path in files]
    return time.monotonic() - began


def load(folder: Path, quantization: str | None) -> float:
    model = ModelConfig(name=str(folder), quantization=quantization, max_len=256)
    prepared = prepare(Config(model=model), [folder])
    began = time.monotonic()
    prepared.load_weights(prepared.open_weights([folder]), lambda: None)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files = [folder / name for name in shard_names(folder)]
    size = sum(path.stat().st_size for path in files)
    ways: dict[str, Callable[[], float]] = {
        "Read and dropped": partial(read, files, keep=False),
        "Read into memory": partial(read, files, keep=True),
        "Loaded": partial(load, folder, None),
        "Loaded as w8a8": partial(load, folder, "w8a8"),
        "Loaded as w4a8": partial(load, folder, "w4a8"),
    }
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            leave_page_cache(files)
            rates[name].append((size / way(), size / way()))
    print("| GB/s | From the disk | From the page cache |\n|---|--:|--:|")
    for name, pairs in rates.items():
        cold, warm = (median(column) / 1e9 for column in zip(*pairs, strict=True))
        print(f"| {name} | {cold:.2f} | {warm:.2f} |")


if __name__ == "__main__":
    main()

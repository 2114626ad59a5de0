"""Compare Stoker's embeddings with ONNX Runtime, OpenVINO and sentence-transformers.

Stoker is sent texts over HTTP, and tokenizes them. The peers run in process on token ids, each in
the setting and batch size that was fastest in a trial. `make bench-encoders` installs them.
"""

import argparse
import base64
import http.client
import json
import multiprocessing
import os
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, TypeVar

import encoder_runtimes as runtimes
import numpy as np
from encoder_runtimes import Setting
from servers import HOST, free_port, running, wait_until_healthy
from tokenizers import Tokenizer

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
from stoker.progress import print_status

T = TypeVar("T")

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
STOKER = "**Stoker**"
STOKER_FLAGS = {
    "float32": "--dtype float32",
    "bfloat16": "--dtype bfloat16",
    "int8": "--quantization w8a8",
}
NUM_PASSAGES = 256
PASSAGE_TOKENS = (32, 256)
NUM_QUERIES = 200
QUERY_TOKENS = 12
TEXTS_PER_REQUEST = 64


class Texts(NamedTuple):
    """Some texts, and the token ids of each."""

    strings: list[str]
    ids: list[list[int]]


class Workload(NamedTuple):
    """What each contender is timed on, and other passages to warm up and calibrate with."""

    passages: Texts
    queries: Texts
    warm_up: Texts


class Run(NamedTuple):
    """One contender's timings, and its embeddings of the passages."""

    passages_per_second: float
    query_seconds: float  # The median.
    embeddings: np.ndarray


class Tuned(NamedTuple):
    """A peer's fastest settings in one precision."""

    for_passages: Setting
    batch_size: int
    for_queries: Setting


def make_workload(model: str) -> Workload:
    """Cut Python's reference manual, which is English prose with some code, into pieces."""
    directory = find_model(ModelConfig(name=model), weights=False)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    words = (word for name in sorted(topics) for word in topics[name].split() if len(word) < 30)
    rng = random.Random(0)

    def cut(lengths: Sequence[int]) -> Texts:
        strings = []
        for length in lengths:
            taken, room = [], length - 2  # For the special tokens.
            while (room := room - count_tokens(word := next(words))) >= 0 or not taken:
                taken.append(word)
            strings.append(" ".join(taken))
        return Texts(strings, [each.ids for each in tokenizer.encode_batch(strings)])

    def count_tokens(word: str) -> int:
        return len(tokenizer.encode(word, add_special_tokens=False))

    return Workload(
        cut([rng.randint(*PASSAGE_TOKENS) for _ in range(NUM_PASSAGES)]),
        cut([QUERY_TOKENS] * NUM_QUERIES),
        cut([rng.randint(*PASSAGE_TOKENS) for _ in range(TEXTS_PER_REQUEST)]),
    )


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """A runtime's threads and their affinities must be gone before the next is timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def try_setting(setting: Setting, workload: Workload) -> tuple[dict[int, float], float]:
    """A short trial: passages a second at each batch size, and the seconds of a query."""
    run = setting.load()
    by_length = sorted(workload.passages.ids, key=len)
    middle = by_length[NUM_PASSAGES // 2 - 16 : NUM_PASSAGES // 2 + 16]
    rates = {
        size: runtimes.time_passages(run, setting, middle, size)[0] for size in runtimes.BATCH_SIZES
    }
    return rates, statistics.median(runtimes.time_queries(run, workload.queries.ids[:50]))


def tune(model: str, directory: Path, workload: Workload) -> dict[tuple[str, str], Tuned]:
    """Each peer's fastest settings, by precision and name."""
    rates, latencies = defaultdict(dict), defaultdict(dict)
    for setting in runtimes.list_settings(model, directory):
        key = setting.precision, setting.runtime
        by_size, latencies[key][setting] = in_new_process(try_setting, setting, workload)
        rates[key] |= {(setting, size): rate for size, rate in by_size.items()}
        figures = ", ".join(f"{rate:.1f} in batches of {size}" for size, rate in by_size.items())
        print_status(f"{setting.runtime}, {setting.precision}, {setting.description}: {figures}")
    return {
        key: Tuned(*max(rates[key], key=rates[key].get), min(each, key=each.get))
        for key, each in latencies.items()
    }


def run_peer(tuned: Tuned, workload: Workload) -> Run:
    run = tuned.for_passages.load()
    rate, embeddings = runtimes.time_passages(
        run, tuned.for_passages, workload.passages.ids, tuned.batch_size
    )
    if tuned.for_queries.description != tuned.for_passages.description:
        del run
        run = tuned.for_queries.load()
    seconds = statistics.median(runtimes.time_queries(run, workload.queries.ids))
    return Run(rate, seconds, embeddings)


def run_stoker(model: str, precision: str, workload: Workload) -> Run:
    """Time a new server from one connection, which sends a request when the last is answered."""
    port = free_port()
    command = shlex.join([sys.executable, "-m", "stoker", "serve", model, "--device", "cpu"])
    with (
        running(f"{command} --host {HOST} --port {port} {STOKER_FLAGS[precision]}") as process,
        closing(http.client.HTTPConnection(HOST, port)) as connection,
    ):
        wait_until_healthy(process, port)
        embed(connection, workload.warm_up.strings)
        texts, embeddings = workload.passages.strings, []
        began = time.perf_counter()
        for first in range(0, len(texts), TEXTS_PER_REQUEST):
            embeddings += embed(connection, texts[first : first + TEXTS_PER_REQUEST])
        rate = len(texts) / (time.perf_counter() - began)
        seconds = []
        for query in workload.queries.strings:
            began = time.perf_counter()
            embed(connection, [query])
            seconds.append(time.perf_counter() - began)
    return Run(rate, statistics.median(seconds), np.stack(embeddings))


def embed(connection: http.client.HTTPConnection, texts: list[str]) -> list[np.ndarray]:
    """Ask for base64, as OpenAI's client does."""
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    reply = json.loads(response.read())
    if response.status != 200:
        raise SystemExit(f"Stoker answered {response.status}: {reply}")
    return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]


def mean_cosine(a: np.ndarray, b: np.ndarray) -> float:
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return float(np.mean(np.sum(a * b, axis=1) / norms))


def compare(model: str, repeats: int) -> str:
    """Time every contender in turn, `repeats` times over, and return a Markdown table."""
    workload = make_workload(model)
    runs: dict[str, dict[str, list[Run]]] = {each: defaultdict(list) for each in STOKER_FLAGS}
    with tempfile.TemporaryDirectory() as directory:
        in_new_process(runtimes.export, model, Path(directory), workload.warm_up.ids)
        peers = tune(model, Path(directory), workload)
        for _ in range(repeats):
            for precision, by_name in runs.items():
                print_status(f"{model}: timing {precision}")
                by_name[STOKER].append(run_stoker(model, precision, workload))
                for (peer_precision, name), tuned in peers.items():
                    if peer_precision == precision:
                        by_name[name].append(in_new_process(run_peer, tuned, workload))
    return format_table(model, runs, peers)


def format_table(
    model: str, runs: dict[str, dict[str, list[Run]]], peers: dict[tuple[str, str], Tuned]
) -> str:
    reference = runs["float32"]["sentence-transformers"][0].embeddings
    lines = [
        f"| {model} | Runtime | Passages/s | Range | Query, ms | Cosine to float32 | Setting |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for precision, by_name in runs.items():
        rates, queries = {}, {}
        for name, each in by_name.items():
            all_rates = [run.passages_per_second for run in each]
            rates[name] = statistics.median(all_rates)
            queries[name] = 1000 * statistics.median(run.query_seconds for run in each)
            setting = f"`{STOKER_FLAGS[precision]}`"
            if tuned := peers.get((precision, name)):
                setting = f"{tuned.for_passages.description}, batches of {tuned.batch_size}"
            lines.append(
                f"| {precision} | {name} | {rates[name]:.1f} "
                f"| {min(all_rates):.1f} to {max(all_rates):.1f} | {queries[name]:.2f} "
                f"| {mean_cosine(each[0].embeddings, reference):.5f} | {setting} |"
            )
        rate, query = rates.pop(STOKER), queries.pop(STOKER)
        if rates:
            lines.append(
                f"| | Stoker against the best | {rate / max(rates.values()):.2f} times | "
                f"| {query - min(queries.values()):+.2f} | | |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="embedders that pool by mean")
    parser.add_argument("--repeats", type=int, default=3, help="rounds; the median counts")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be above 0")
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    for model in args.models:
        print(compare(model, args.repeats), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

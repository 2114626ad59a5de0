"""One benchmark from start to finish."""

import asyncio
import gc
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from stoker.bench.client import Client, Model, NoListing
from stoker.bench.datafile import Entry, read_entries
from stoker.bench.load import Run, run_load
from stoker.bench.metrics import measure
from stoker.bench.options import Benchmark, FileData, Load, PrefixData, RandomData
from stoker.bench.progress import progress, say
from stoker.bench.recorded import recorded_prompts
from stoker.bench.reply import Prompt, Reply
from stoker.bench.report import failures, table
from stoker.bench.results import ResultFile
from stoker.bench.synthetic import prefix_prompts, random_prompts
from stoker.checkpoint.source import find_tokenizer
from stoker.errors import StokerError
from stoker.logs import printable
from stoker.text.template import load_template
from stoker.text.tokenizer import Tokenizer

RETRY_SECONDS = 0.5


class _Vocabulary(NamedTuple):
    name: str
    folder: Path
    tokenizer: Tokenizer


def run_benchmark(benchmark: Benchmark) -> None:
    """Print the table and save the result. Raises StokerError if no request succeeds."""
    entries = read_entries(benchmark.data) if isinstance(benchmark.data, FileData) else []
    model = asyncio.run(_wait_for_model(benchmark))
    model_id = benchmark.model or model.root or model.name
    vocabulary = None if benchmark.skip_tokenizer else _load_vocabulary(benchmark, model)
    folder = vocabulary.folder if vocabulary else None
    file = ResultFile(benchmark, benchmark.saving, model_id, folder) if benchmark.saving else None

    say(f"Preparing prompts for {printable(model.name)}.")
    prompts = _with_adapters(_prompts(benchmark, entries, vocabulary), benchmark)
    del entries  # The whole of ShareGPT is about a gigabyte.
    run = asyncio.run(_send(benchmark, prompts, {"model": model.name, **benchmark.fields}))

    good = [reply for reply in run.replies if not reply.error]
    uncounted = [reply for reply in good if reply.output_tokens is None]
    for reply in uncounted:
        reply.output_tokens = _count_output(reply, vocabulary)
    figures = measure(run, benchmark.report)
    print(table(figures, benchmark.load, benchmark.report), flush=True)
    if uncounted:
        source = "their text" if vocabulary else "their chunks"
        say(f"{len(uncounted)} replies gave no usage: their tokens were counted from {source}.")
    else:
        _warn_of_lengths(benchmark, good)
    if summary := failures(run.replies):
        say(summary)
    if file and not good and file.would_replace():
        raise StokerError("No request succeeded.", f"{file.path} keeps its earlier result.")
    if file:
        file.write(figures, run.replies, vocabulary.name if vocabulary else None)
        say(f"Saved the result to {printable(str(file.path))}.")
    if not good:
        raise StokerError("No request succeeded.")


async def _wait_for_model(benchmark: Benchmark) -> Model:
    async with Client(benchmark.target) as client:
        if not benchmark.ready_seconds:
            return await _find_model(client, benchmark)
        say(f"Waiting up to {benchmark.ready_seconds:g} s for {client.address}.")
        problem = "It gave no answer."
        try:
            async with asyncio.timeout(benchmark.ready_seconds):
                while True:
                    try:
                        model = await _find_model(client, benchmark)
                        # Not one of the run's prompts, which would then be in the prefix cache.
                        reply = await client.send(Prompt("Hello", 1, 1), {"model": model.name})
                        if not reply.error:
                            return model
                        problem = reply.error
                    except StokerError as error:
                        problem = str(error)
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise StokerError(
                f"The server was not ready within {benchmark.ready_seconds:g} s.", problem
            ) from None


async def _find_model(client: Client, benchmark: Benchmark) -> Model:
    name = benchmark.served_name or benchmark.model
    try:
        listed = await client.models()
    except NoListing:
        if not name:
            raise
        listed = []
    if not name:
        return listed[0]
    return next((model for model in listed if model.name == name), Model(name, None))


def _load_vocabulary(benchmark: Benchmark, model: Model) -> _Vocabulary:
    names = (
        [benchmark.tokenizer]
        if benchmark.tokenizer
        else [benchmark.model or model.name, model.root]
    )
    problems = []
    for name in dict.fromkeys(filter(None, names)):
        try:
            folder = find_tokenizer(name)
            return _Vocabulary(name, folder, Tokenizer(folder, mode=benchmark.tokenizer_mode))
        except StokerError as error:
            if benchmark.tokenizer:
                raise
            problems.append(f"\n  {printable(f'{name}: {error}')}")
    raise StokerError(
        "Cannot find the model's tokenizer.",
        "Give its folder or hub id with --tokenizer. These were tried:" + "".join(problems),
    )


def _prompts(
    benchmark: Benchmark, entries: Sequence[Entry], vocabulary: _Vocabulary | None
) -> list[Prompt]:
    data, count, seed = benchmark.data, benchmark.count, benchmark.load.seed
    if vocabulary is None:
        assert isinstance(data, FileData), "only a file can do without a tokenizer"
        return recorded_prompts(data, entries, None, None, count, seed)
    tokenizer = vocabulary.tokenizer
    if isinstance(data, RandomData):
        return random_prompts(data, tokenizer, count, seed)
    if isinstance(data, PrefixData):
        return prefix_prompts(data, tokenizer, count, seed)
    template = None
    if data.apply_template:
        template = load_template(vocabulary.folder, tokenizer.variables)
        if template is None:
            raise StokerError(
                f"{printable(vocabulary.name)} has no chat template.",
                "Pass --skip-chat-template to send the prompts as they are.",
            )
    return recorded_prompts(data, entries, tokenizer, template, count, seed)


def _with_adapters(prompts: list[Prompt], benchmark: Benchmark) -> list[Prompt]:
    if not benchmark.adapters:
        return prompts
    names = (
        cycle(benchmark.adapters)
        if benchmark.adapters_in_turn
        else random.Random(benchmark.load.seed).choices(benchmark.adapters, k=len(prompts))
    )
    return [replace(prompt, model=name) for prompt, name in zip(prompts, names, strict=False)]


async def _send(benchmark: Benchmark, prompts: list[Prompt], fields: dict[str, Any]) -> Run:
    load, shown = benchmark.load, benchmark.progress
    async with Client(benchmark.target) as client:
        if warmups := prompts[:1] * benchmark.warmups:
            with progress("Warm-up", len(warmups), shown=shown) as on_reply:
                at_once = Load(concurrency=load.concurrency)
                warm = await run_load(client, warmups, fields, at_once, on_reply=on_reply)
            if summary := failures(warm.replies):
                say(f"In the warm-up, {summary}")
        say(f"Sending {len(prompts):,} requests to {client.address}.")
        # A full collection in mid-run would be charged to the server as latency.
        gc.freeze()
        try:
            with progress("Requests", len(prompts), shown=shown) as on_reply:
                return await run_load(
                    client, prompts, fields, load, id_prefix=benchmark.id_prefix, on_reply=on_reply
                )
        finally:
            gc.unfreeze()


def _count_output(reply: Reply, vocabulary: _Vocabulary | None) -> int:
    if vocabulary is None:
        return len(reply.pieces)
    text = reply.text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair.
    return len(vocabulary.tokenizer.encode(text, special=False))


def _warn_of_lengths(benchmark: Benchmark, replies: Sequence[Reply]) -> None:
    """Say so when the server did other work than was asked, or the figures would mislead."""
    short = sum(reply.generated < reply.prompt.max_tokens for reply in replies)
    if short and benchmark.fields.get("ignore_eos"):
        say(f"{short} replies were shorter than asked, in spite of ignore_eos.")
    ours = sum(reply.prompt.tokens for reply in replies)
    theirs = sum(reply.input_tokens for reply in replies)
    # The chat route adds its template, and servers disagree by a token about BOS.
    if ours and not benchmark.target.chat and abs(theirs - ours) > len(replies) + ours // 50:
        say(
            f"The server counted {theirs:,} prompt tokens where the tokenizer gave {ours:,}. "
            "Check that --tokenizer is the model's."
        )

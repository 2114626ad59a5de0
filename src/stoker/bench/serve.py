"""Runs one benchmark from start to finish."""

import asyncio
import gc
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

from stoker.bench.client import ApiClient, ApiError, ServedModel, Unreachable
from stoker.bench.config import (
    BenchmarkConfig,
    FileDataset,
    LoadConfig,
    RerankDataset,
)
from stoker.bench.datasets.reader import read_entries
from stoker.bench.datasets.sampling import LoadedTokenizer, load_tokenizer, sample_requests
from stoker.bench.load import LoadResult, run_load
from stoker.bench.metrics import calculate_metrics
from stoker.bench.report import format_failures, format_table
from stoker.bench.request import RequestResult, SampleRequest, send_request
from stoker.bench.result_file import ResultFile
from stoker.errors import StokerError
from stoker.logs import escape_control_chars
from stoker.progress import print_status, request_progress

RETRY_SECONDS = 0.5


def run_benchmark(benchmark: BenchmarkConfig) -> None:
    """Run the benchmark, print its table and save it. Raises StokerError if nothing succeeds."""
    entries = read_entries(benchmark.dataset) if isinstance(benchmark.dataset, FileDataset) else []
    model = asyncio.run(_wait_for_model(benchmark))
    model_id = benchmark.model or model.root or model.name
    loaded = None if benchmark.skip_tokenizer_init else _load_tokenizer(benchmark, model)
    tokenizer_dir = loaded.directory if loaded else None
    file = (
        ResultFile(benchmark, benchmark.save, model_id, tokenizer_dir) if benchmark.save else None
    )

    print_status(f"Preparing prompts for {escape_control_chars(model.name)}.")
    requests = sample_requests(
        benchmark.dataset, entries, loaded, benchmark.num_prompts, benchmark.load.seed
    )
    requests = _assign_lora_modules(requests, benchmark)
    del entries  # The whole of ShareGPT is about a gigabyte.
    run = asyncio.run(_send_all(benchmark, requests, {"model": model.name, **benchmark.extra_body}))

    succeeded = [result for result in run.results if not result.error]
    uncounted = [result for result in succeeded if result.output_tokens is None]
    for result in uncounted:
        result.output_tokens = _count_output_tokens(result, loaded)
    metrics = calculate_metrics(run, benchmark.report, benchmark.endpoint.is_pooling)
    print(format_table(metrics, benchmark.load, benchmark.report), flush=True)
    if uncounted:
        source = "their text" if loaded else "their chunks"
        print_status(
            f"{len(uncounted)} responses gave no usage: their tokens were counted from {source}."
        )
    else:
        _warn_of_lengths(benchmark, succeeded)
    if summary := format_failures(run.results):
        print_status(summary)
    if file and not succeeded and file.would_replace():
        raise StokerError("No request succeeded.", f"{file.path} keeps its earlier result.")
    if file:
        file.write(metrics, run.results, loaded.name if loaded else None)
        print_status(f"Saved the result to {escape_control_chars(str(file.path))}.")
    if not succeeded:
        raise StokerError("No request succeeded.")


async def _wait_for_model(benchmark: BenchmarkConfig) -> ServedModel:
    """Find the model. With --ready-check-timeout-sec, retry until it completes a request."""
    async with ApiClient(benchmark.endpoint) as client:
        if not benchmark.ready_timeout_seconds:
            return await _find_model(client, benchmark)
        print_status(f"Waiting up to {benchmark.ready_timeout_seconds:g} s for {client.address}.")
        problem = "It gave no answer."
        # Not one of the run's prompts, which would then be in the prefix cache.
        probe = SampleRequest("Hello", 1, 1)
        if isinstance(benchmark.dataset, RerankDataset):
            probe = SampleRequest(("Hello",), 1, 0, query="Hello")
        try:
            async with asyncio.timeout(benchmark.ready_timeout_seconds):
                while True:
                    try:
                        model = await _find_model(client, benchmark)
                        result = await send_request(client, probe, {"model": model.name})
                        if not result.error:
                            return model
                        problem = result.error
                    except StokerError as error:
                        problem = str(error)
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise StokerError(
                f"The server was not ready within {benchmark.ready_timeout_seconds:g} s.", problem
            ) from None


async def _find_model(client: ApiClient, benchmark: BenchmarkConfig) -> ServedModel:
    """Return the model that the flags name, or else the first that the server lists."""
    name = benchmark.served_model_name or benchmark.model
    try:
        listed = await client.list_models()
    except Unreachable as error:
        raise StokerError(
            f"Cannot reach a server at {client.address}. {error}",
            "Check that it is running, and --base-url or --host and --port.",
        ) from None
    except ApiError as error:
        if name:
            return ServedModel(name, None)
        is_refused = error.status in (401, 403)
        remedy = "Set OPENAI_API_KEY to its key." if is_refused else "Name one with --model."
        raise StokerError(str(error), remedy) from None
    if not name:
        return listed[0]
    return next((model for model in listed if model.name == name), ServedModel(name, None))


def _load_tokenizer(benchmark: BenchmarkConfig, model: ServedModel) -> LoadedTokenizer:
    """Load --tokenizer, or else the tokenizer of the model's name or of its `root`."""
    names = (
        [benchmark.tokenizer]
        if benchmark.tokenizer
        else [benchmark.model or model.name, model.root]
    )
    problems = []
    for name in dict.fromkeys(filter(None, names)):
        try:
            return load_tokenizer(name, benchmark.tokenizer_mode)
        except StokerError as error:
            if benchmark.tokenizer:
                raise
            problems.append(f"\n  {escape_control_chars(f'{name}: {error}')}")
    raise StokerError(
        "Cannot find the model's tokenizer.",
        "Give its directory or model id with --tokenizer. These were tried:" + "".join(problems),
    )


def _assign_lora_modules(
    requests: list[SampleRequest], benchmark: BenchmarkConfig
) -> list[SampleRequest]:
    if not benchmark.lora_modules:
        return requests
    names = (
        cycle(benchmark.lora_modules)
        if benchmark.is_lora_round_robin
        else random.Random(benchmark.load.seed).choices(benchmark.lora_modules, k=len(requests))
    )
    return [replace(request, model=name) for request, name in zip(requests, names, strict=False)]


async def _send_all(
    benchmark: BenchmarkConfig, requests: list[SampleRequest], extra_body: dict[str, Any]
) -> LoadResult:
    """Send the warm-up requests, and then the measured ones."""

    async def run_phase(
        label: str, requests: list[SampleRequest], load: LoadConfig, id_prefix: str = ""
    ) -> LoadResult:
        if not benchmark.show_progress:
            return await run_load(client, requests, extra_body, load, id_prefix=id_prefix)
        with request_progress(label, len(requests)) as record:
            return await run_load(
                client,
                requests,
                extra_body,
                load,
                id_prefix=id_prefix,
                on_result=lambda result: record(bool(result.error)),
            )

    async with ApiClient(benchmark.endpoint) as client:
        if benchmark.num_warmups:
            unpaced = LoadConfig(max_concurrency=benchmark.load.max_concurrency)
            warmup = await run_phase("Warm-up", [requests[0]] * benchmark.num_warmups, unpaced)
            if summary := format_failures(warmup.results):
                print_status(f"In the warm-up, {summary}")
        print_status(f"Sending {len(requests):,} requests to {client.address}.")
        # A full garbage collection in mid-run would be charged to the server as latency.
        gc.freeze()
        try:
            return await run_phase("Requests", requests, benchmark.load, benchmark.id_prefix)
        finally:
            gc.unfreeze()


def _count_output_tokens(result: RequestResult, loaded: LoadedTokenizer | None) -> int:
    """Count the output tokens of a response that reported no usage."""
    if loaded is None:
        return len(result.text_deltas)
    text = result.text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair.
    return len(loaded.tokenizer.encode(text, special=False))


def _warn_of_lengths(benchmark: BenchmarkConfig, results: Sequence[RequestResult]) -> None:
    """Warn if the server's token counts differ from those requested, which skews the metrics."""
    num_short = sum(result.output_len < result.request.max_tokens for result in results)
    if num_short and benchmark.extra_body.get("ignore_eos"):
        print_status(f"{num_short} outputs were shorter than requested, despite ignore_eos.")
    local_count = sum(result.request.prompt_len for result in results)
    server_count = sum(result.input_tokens for result in results)
    num_inputs = sum(result.request.num_inputs for result in results)
    # The chat route adds its template, and servers disagree by a token about BOS.
    if (
        local_count
        and not benchmark.endpoint.is_chat
        and abs(server_count - local_count) > num_inputs + local_count // 50
    ):
        advice = "Check that --tokenizer is the model's."
        if benchmark.endpoint.is_pooling and server_count < local_count:
            advice = "It truncates an input that is longer than the model's limit."
        print_status(
            f"The server counted {server_count:,} prompt tokens where the tokenizer gave "
            f"{local_count:,}. {advice}"
        )

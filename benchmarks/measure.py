"""Timing one server on one workload."""

import asyncio
import itertools
import random
import time
from statistics import median
from typing import NamedTuple

import agent_tasks
from results import Measurement
from servers import HOST, free_port, running, sampling_memory, wait_until_healthy
from workloads import SAMPLING, WARM_UP, Workload

from stoker.bench.client import ApiClient
from stoker.bench.config import Endpoint, LoadConfig
from stoker.bench.load import LoadResult, run_load
from stoker.bench.report import format_failures
from stoker.bench.request import SampleRequest
from stoker.errors import StokerError

FIRST_ID = 256  # Many vocabularies keep their special tokens below this.


class Trial(NamedTuple):
    """The settings of one measurement. Every server gets the same, and so the same prompts."""

    workload: Workload
    vocab: int
    repeats: int
    time_limit: float  # Seconds for each repeat.
    seed: str


def is_url(server: str) -> bool:
    return server.startswith(("http://", "https://"))


def measure(server: str, trial: Trial) -> Measurement:
    """Measure a server, which is given as a shell command or as the URL of a running one."""
    if is_url(server):
        return asyncio.run(drive(server.rstrip("/").removesuffix("/v1"), trial))
    port = free_port()
    workload = trial.workload
    values = {"port": port, "concurrency": workload.concurrency, "context": workload.context}
    for name, value in values.items():  # Not format(): a command may hold JSON.
        server = server.replace(f"{{{name}}}", str(value))
    start = time.perf_counter()
    with running(server) as process, sampling_memory(process.pid) as samples:
        wait_until_healthy(process, port)
        ready = time.perf_counter()
        measurement = asyncio.run(drive(f"http://{HOST}:{port}", trial))
    measurement.start_seconds = ready - start
    measurement.memory_bytes = max(samples)
    return measurement


async def drive(url: str, trial: Trial) -> Measurement:
    """Warm a running server up, and then run the trial's workload on it."""
    workload = trial.workload
    rng = random.Random(trial.seed)
    token_ids = range(FIRST_ID, trial.vocab)
    prefix = rng.choices(token_ids, k=workload.prefix)
    request_numbers = itertools.count()
    route = "chat/completions" if workload.task else "completions"
    # The time limit must expire before a request's own, which would count as a failure.
    target = Endpoint(
        url=f"{url}/v1/{route}", is_chat=bool(workload.task), timeout_seconds=2 * trial.time_limit
    )

    def make_prompt(work: Workload) -> str | list[int]:
        if work.task:
            return agent_tasks.prompt(work.task, next(request_numbers))
        if workload.task:
            return "Count to three."
        return prefix + rng.choices(token_ids, k=work.prompt)

    async def run_once(work: Workload, **more_fields: object) -> LoadResult:
        requests = [
            SampleRequest(make_prompt(work), work.prompt, work.output) for _ in range(work.requests)
        ]
        load = LoadConfig(max_concurrency=work.concurrency)
        async with asyncio.timeout(trial.time_limit):
            run = await run_load(client, requests, fields | more_fields, load)
        if summary := format_failures(run.results):
            raise StokerError(summary)
        return run

    rates, replies = [], []
    async with ApiClient(target) as client:
        fields = {"model": (await client.list_models())[0].name}
        fields |= agent_tasks.FIELDS[workload.task] if workload.task else SAMPLING
        try:
            # llama.cpp keeps a prefix in each slot, and copies it to the slots of further choices.
            await run_once(WARM_UP, **({"n": workload.concurrency} if prefix else {}))
        except TimeoutError:
            raise StokerError(f"The warm-up took over {trial.time_limit:g} s.") from None
        for _ in range(trial.repeats):
            try:
                run = await run_once(workload)
            except TimeoutError:
                return Measurement(rate_bound=max([workload.tokens / trial.time_limit, *rates]))
            check(run, workload)
            rates.append(rate_of(run, workload))
            replies += run.results
    return Measurement(
        rates=rates,
        first_token_seconds=median(reply.ttft for reply in replies),
        token_seconds=median(reply.tpot for reply in replies),
    )


def rate_of(run: LoadResult, workload: Workload) -> float:
    if not workload.task:
        return workload.tokens / run.duration_seconds
    num_decoded = sum(reply.output_len - 1 for reply in run.results)
    return num_decoded / sum(reply.latency - reply.ttft for reply in run.results)


def check(run: LoadResult, workload: Workload) -> None:
    """Raise unless every reply has the token counts that its request asked for."""
    for reply in run.results:
        if reply.output_tokens is None:
            raise StokerError("A reply gave no usage, so its length cannot be checked.")
        if workload.task:
            if len(reply.chunk_times) < 2:
                raise StokerError("A reply came in one piece, so its decoding cannot be timed.")
            continue
        if reply.output_tokens != workload.output:
            raise StokerError(f"A reply has {reply.output_tokens} tokens, not {workload.output}.")
        if reply.input_tokens < (length := workload.prefix + workload.prompt):
            raise StokerError(f"A prompt of {length} was cut to {reply.input_tokens}.")

"""The run of one configuration: start it, inject its faults under load, and check what is left."""

import asyncio
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from chaos_run import leaks
from chaos_run.client import Client
from chaos_run.configurations import MAX_MODEL_LEN, Configuration, write_adapters
from chaos_run.load import Load
from chaos_run.monitors import Monitors
from chaos_run.schedule import Fault, make_schedule
from chaos_run.server import TIMEOUT_SECONDS, Failed, Server
from chaos_run.target import Target
from chaos_run.workload import ADAPTERS, COMPLETIONS, make_exchanges

NUM_CLIENTS = 8
NUM_EXCHANGES = 48
MAX_MESSAGES_BETWEEN_FAULTS = 30
# The load stops after this many, for the checks that need an idle server.
FAULTS_PER_ROUND = 50


@dataclass
class Result:
    """What happened in one configuration."""

    name: str
    faults: Counter[str] = field(default_factory=Counter)
    hits: Counter[str] = field(default_factory=Counter)  # The faults that hit work in flight.
    fault_milliseconds: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    metrics: Counter[str] = field(default_factory=Counter)
    num_failures: int = 0  # Of workers, as the log reports them.
    num_failures_in_step: int = 0
    num_caches_kept: int = 0
    before: list[leaks.Resources] = field(default_factory=list)  # For each server.
    after: list[leaks.Resources] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    seconds: float = 0


class ConfigurationRun:
    """Tests one configuration. Its seed and its number of faults determine the schedule."""

    def __init__(self, configuration: Configuration, seed: int, directory: Path) -> None:
        self._configuration = configuration
        self._seed = f"{seed} {configuration.name}"
        self._prompt_rng = random.Random(self._seed)
        self._directory = directory
        self._store_directory = directory / "store"
        self._servers: list[Server] = []
        self._monitors: Monitors | None = None
        self._result = Result(configuration.name)

    async def run(self, model: Path, flags: list[str], num_faults: int) -> Result:
        result = self._result
        began = time.monotonic()
        async with AsyncExitStack() as stack:
            try:
                load = await self._start(stack, model, flags)
                stack.callback(lambda: result.problems.extend(load.problems))
                result.outcomes = load.outcomes
                await self._test(load, num_faults)
            except* Exception as group:
                result.problems += [
                    f"{type(error).__name__}: {error}" for error in group.exceptions
                ]
            for server in self._servers:
                self._read_reports(server)
        result.seconds = time.monotonic() - began
        return result

    async def _start(self, stack: AsyncExitStack, model: Path, flags: list[str]) -> Load:
        configuration = self._configuration
        variables = {"OMP_NUM_THREADS": str(configuration.num_threads)}
        if configuration.has_monitors:
            self._monitors = Monitors(stack)
            flags = [*flags, *self._monitors.flags]
            variables |= self._monitors.variables
        adapter_directory = self._directory / "adapters"
        if configuration.mix is ADAPTERS:
            await asyncio.to_thread(write_adapters, adapter_directory, model)
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        lines = configuration.command_lines(model, self._store_directory, adapter_directory)
        for index, line in enumerate(lines):
            server = Server(self._directory / f"server-{index}", [*line, *flags], variables)
            stack.callback(server.close)
            self._servers.append(server)
        clients = []
        for server in self._servers:
            await server.wait_until_ready()
            clients.append(Client(server))
            stack.push_async_callback(clients[-1].close)
        if self._monitors:
            await self._monitors.attach(self._servers[0], clients[0])
        exchanges = make_exchanges(configuration.mix, NUM_EXCHANGES, random.Random(self._seed))
        return Load(clients, exchanges, NUM_CLIENTS, self._directory)

    async def _test(self, load: Load, num_faults: int) -> None:
        result = self._result
        await load.record_undisturbed_answers()
        await self._check_while_idle(load)
        result.before = [await leaks.measure_when_steady(server) for server in self._servers]
        schedule = make_schedule(self._configuration.parts, num_faults, random.Random(self._seed))
        for first in range(0, num_faults, FAULTS_PER_ROUND):
            async with load.running(f"{self._seed} {first}"):
                for number, fault in enumerate(schedule[first : first + FAULTS_PER_ROUND], first):
                    await self._inject(load, fault, number)
            await self._check_while_idle(load)
        await load.use_grammar_helpers()
        for server, client, before in zip(self._servers, load.clients, result.before, strict=True):
            result.metrics.update(await client.metrics())
            result.after.append(await leaks.measure_when_settled(server, before))
            result.problems += result.after[-1].leaks_since(before)
        for server in self._servers:
            result.problems += await leaks.kill_and_find_remains(server)

    async def _inject(self, load: Load, fault: Fault, number: int) -> None:
        rng = random.Random(f"{self._seed} fault {number}")
        index = rng.randrange(len(self._servers))
        target = Target(self._servers[index], load.clients[index], load, rng, self._store_directory)
        began = time.monotonic()
        max_messages = 3 if self._configuration.is_pooling else MAX_MESSAGES_BETWEEN_FAULTS
        await target.wait_for_progress(rng.randint(1, max_messages))
        with (self._directory / "faults.log").open("a") as file:
            print(f"{time.time():.3f} {number} server {index}: {fault.name}", file=file)
        try:
            is_hit = await asyncio.wait_for(fault.inject(target), 2 * TIMEOUT_SECONDS)
        except TimeoutError:
            raise Failed(f"The server hung in fault {number} ({fault.name}).") from None
        self._result.hits[fault.name] += is_hit
        self._result.faults[fault.name] += 1
        self._result.fault_milliseconds[fault.name] += round(1000 * (time.monotonic() - began))
        if load.problems or any(server.unprovoked_reports for server in self._servers):
            raise Failed(f"The test stopped after fault {number} ({fault.name}).")

    async def _check_while_idle(self, load: Load) -> None:
        """Send a new prompt of full length, which can only finish if no block has leaked."""
        if self._configuration.is_pooling:
            return
        prompt = self._prompt_rng.choices(range(256), k=MAX_MODEL_LEN - 1)
        body = {"prompt": prompt, "max_tokens": 1}
        for client in load.clients:
            try:
                await asyncio.wait_for(client.ask("POST", COMPLETIONS, body), TIMEOUT_SECONDS)
            except TimeoutError:
                raise Failed("A request that needs every KV cache block did not finish.") from None
        if self._monitors:
            await self._monitors.check_cache(prompt)
            await self._monitors.check_traces()

    def _read_reports(self, server: Server) -> None:
        result = self._result
        of_workers = [report for report in server.reports if report.text.startswith("The worker")]
        result.num_failures += len(of_workers)
        result.num_failures_in_step += sum(report.was_in_step for report in of_workers)
        result.num_caches_kept += sum(report.is_cache_kept for report in of_workers)
        result.problems += [f"Not provoked: {each.text}" for each in server.unprovoked_reports]

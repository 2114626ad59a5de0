"""The load: clients that repeat a set of exchanges, and compare each answer with the first."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from chaos_run.client import ApiServerKilled, BadReply, Client
from chaos_run.exchanges import Exchange, NewSchema, stable_part
from chaos_run.server import TIMEOUT_SECONDS, Failed

DROPPED_FRACTION = 0.1  # Of exchanges, which the client abandons.
MAX_DROP_SECONDS = 0.5
# A new cache salt after this many exchanges, so that blocks are computed and stored all the time.
EXCHANGES_PER_SALT = 100


class Load:
    """Runs exchanges against the servers of one configuration, and counts their outcomes."""

    def __init__(
        self, clients: list[Client], exchanges: list[Exchange], num_clients: int, directory: Path
    ) -> None:
        """The first answer that is lost or changed is written to `directory`."""
        self.clients = clients
        self.outcomes: Counter[str] = Counter()
        self.problems: list[str] = []
        self.in_flight: dict[int, Exchange] = {}  # By their number in the order of starting.
        self._exchanges = exchanges
        self._num_clients = num_clients
        self._directory = directory
        self._expected: list[Any] = []
        self._num_started = 0
        self._is_running = False

    @property
    def num_messages(self) -> int:
        return sum(client.num_messages for client in self.clients)

    async def record_undisturbed_answers(self) -> None:
        """Run the exchanges on one server, one at a time and with no cached prefix."""
        for index, exchange in enumerate(self._exchanges):
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    answer = await exchange.run(self.clients[:1], {"cache_salt": f"alone {index}"})
            except (BadReply, aiohttp.ClientError, TimeoutError) as error:
                raise Failed(f"{exchange} failed before any fault: {error!r}") from error
            self._expected.append(stable_part(answer))

    @asynccontextmanager
    async def running(self, seed: str) -> AsyncIterator[None]:
        """Keep the clients busy in the block, and then wait for their last answers."""
        self._is_running = True
        rngs = [random.Random(f"{seed} client {number}") for number in range(self._num_clients)]
        async with asyncio.TaskGroup() as tasks:
            for rng in rngs:
                tasks.create_task(self._run_client(rng))
            yield
            self._is_running = False

    async def use_grammar_helpers(self) -> None:
        """Make every pool replace its dead helpers, which it does only when it has work."""
        for index, exchange in enumerate(self._exchanges):
            if isinstance(exchange, NewSchema):
                self.outcomes[await self._run_exchange(index, TIMEOUT_SECONDS)] += 1

    async def _run_client(self, rng: random.Random) -> None:
        while self._is_running:
            index = rng.randrange(len(self._exchanges))
            is_dropped = rng.random() < DROPPED_FRACTION
            patience = MAX_DROP_SECONDS * rng.random() ** 2 if is_dropped else TIMEOUT_SECONDS
            self.outcomes[await self._run_exchange(index, patience)] += 1

    async def _run_exchange(self, index: int, patience_seconds: float) -> str:
        """Run an exchange, and name its outcome."""
        number = self._num_started
        self._num_started += 1
        exchange = self.in_flight[number] = self._exchanges[index]
        fields = {"cache_salt": str(number // EXCHANGES_PER_SALT)}
        try:
            async with asyncio.timeout(patience_seconds):
                answer = stable_part(await exchange.run(self.clients, fields))
        except ApiServerKilled:
            return "lost with an API server"
        except (BadReply, aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, TimeoutError) and patience_seconds < TIMEOUT_SECONDS:
                return "dropped"
            self._record_problem(index, f"was lost: {error!r}", None)
            return "lost"
        finally:
            del self.in_flight[number]
        if answer != self._expected[index]:
            self._record_problem(index, "changed", answer)
            return "changed"
        return "identical"

    def _record_problem(self, index: int, what: str, answer: Any) -> None:
        exchange = self._exchanges[index]
        if not self.problems:
            files = {"request": exchange.body, "expected": self._expected[index], "got": answer}
            for name, content in files.items():
                (self._directory / f"{name}.json").write_text(json.dumps(content, indent=1))
        self.problems.append(f"The answer to request {index}, for {exchange.route}, {what}")

"""What a fault acts on, and the waits that keep faults within what the server must survive."""

import asyncio
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil

from chaos_run.client import Client
from chaos_run.load import Load
from chaos_run.server import FailureReport, Server

MAX_JITTER_SECONDS = 0.004
MAX_IDLE_FAILURES = 4  # In a row, between steps.


@dataclass
class Target:
    """A server under load, with the random choices of one fault."""

    server: Server
    client: Client
    load: Load
    rng: random.Random
    store_directory: Path

    def choose_worker(self) -> psutil.Process:
        """The worker of a random rank."""
        pids = self.server.worker_pids
        return psutil.Process(pids[self.rng.choice(sorted(pids))])

    async def choose_process(self, *names: str) -> psutil.Process:
        """A random one of the processes that `Server.find` finds, once there is one."""
        found = await self.server.wait_until(lambda: self.server.find(*names), f"a {names[-1]}")
        return found[int(self.rng.random() * len(found))]

    def signal(self, victim: psutil.Process, number: signal.Signals) -> None:
        """Send a signal after which the server may report that this process has failed."""
        self.server.victim_pids.add(victim.pid)
        victim.send_signal(number)

    async def stop(self, victim: psutil.Process) -> None:
        """Send SIGSTOP, and wait until it has taken effect."""
        self.signal(victim, signal.SIGSTOP)
        await self.server.wait_until(
            lambda: victim.status() == psutil.STATUS_STOPPED, f"pid {victim.pid} to stop"
        )

    async def wait_for_progress(self, num_messages: int) -> None:
        """Wait for this many more events or replies, and then for a random part of a step."""
        goal = self.load.num_messages + num_messages
        await self.server.wait_until(lambda: self.load.num_messages >= goal, "any output")
        await asyncio.sleep(self.rng.uniform(0, MAX_JITTER_SECONDS))

    async def wait_for_requests(self) -> None:
        """Wait until the exchanges that are now in flight have ended. Others start meanwhile."""
        numbers = set(self.load.in_flight)
        await self.server.wait_until(
            lambda: numbers.isdisjoint(self.load.in_flight), "the requests in flight to end"
        )

    async def wait_for_recovery(self, victim: psutil.Process) -> FailureReport:
        """Wait until a process is replaced, and until another fault would count as a new one.

        The server rejects a request that is in flight at one crash after another without advancing,
        and gives up after five restarts that serve nothing. Neither is a fault of the server's.
        """
        report = await self.server.wait_for_recovery(victim.pid)
        is_near_rejection = report.has_suspects or "SIGSEGV" in report.text
        may_be_futile = not any(
            each.was_in_step for each in self.server.reports[-MAX_IDLE_FAILURES:]
        )
        if is_near_rejection or may_be_futile or not report.has_resumed_requests:
            await self.wait_for_requests()
        return report

"""Starts a Stoker server on loopback for a benchmark, which may then signal its processes."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

STOKER = [sys.executable, "-m", "stoker"]
START_SECONDS = 600
REQUEST_SECONDS = 900


class Server:
    """A running `stoker serve`, with its log and an HTTP session."""

    url: str
    session: aiohttp.ClientSession

    def __init__(self, model: str, flags: list[str], directory: str) -> None:
        self._log = Path(directory, "log")
        command = [*STOKER, "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
        self.began = time.monotonic()
        with self._log.open("w") as log:
            environment = os.environ | {"XDG_STATE_HOME": directory}
            self.process = subprocess.Popen(command, stderr=log, env=environment)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    @property
    def pss_bytes(self) -> int:
        return sum(each.memory_full_info().pss for each in self.processes)

    async def wait_for(self, pattern: str, count: int = 1) -> str:
        """Wait until the log matches `pattern` this many times, and return the last match."""
        async with asyncio.timeout(START_SECONDS):
            while len(found := re.findall(pattern, self.log)) < count:
                if self.process.poll() is not None:
                    raise SystemExit(f"The server exited:\n{self.log[-3000:]}")
                await asyncio.sleep(0.05)
        return str(found[-1])

    async def metric(self, name: str) -> float:
        """The sum of a metric over its labels."""
        async with self.session.get("/metrics") as response:
            values = re.findall(rf"^{name}\S* (\S+)$", await response.text(), re.MULTILINE)
        return sum(map(float, values))

    async def worker(self, rank: int = 0) -> psutil.Process:
        """The current worker process of this rank."""
        pid = int(await self.wait_for(rf"(?:worker|rank {rank}) is pid (\d+)"))
        (worker,) = [each for each in self.processes if each.pid == pid]
        return worker


@asynccontextmanager
async def serving(model: str, *flags: str) -> AsyncIterator[Server]:
    """Run a server until the block ends. An exception from the block gets the end of its log."""
    with tempfile.TemporaryDirectory() as directory:
        server = Server(model, list(flags), directory)
        try:
            server.url = await server.wait_for(r"Ready .*?(http://[\d.:]+)")
            async with aiohttp.ClientSession(
                server.url,
                timeout=aiohttp.ClientTimeout(REQUEST_SECONDS),
                connector=aiohttp.TCPConnector(force_close=True, limit=0),
            ) as server.session:
                yield server
        except BaseException as error:
            error.add_note(f"The server's log ends:\n{server.log[-3000:]}")
            raise
        finally:
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(30)
            server.process.kill()

"""A Stoker that a benchmark starts on loopback, and may signal."""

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
    url: str
    session: aiohttp.ClientSession

    def __init__(self, model: str, flags: list[str], folder: str) -> None:
        self._log = Path(folder, "log")
        command = [*STOKER, "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
        self.began = time.monotonic()
        with self._log.open("w") as log:
            environment = os.environ | {"XDG_STATE_HOME": folder}
            self.process = subprocess.Popen(command, stderr=log, env=environment)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def family(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    @property
    def memory(self) -> int:
        return sum(each.memory_full_info().pss for each in self.family)

    async def wait_for(self, pattern: str, count: int = 1) -> str:
        async with asyncio.timeout(START_SECONDS):
            while len(found := re.findall(pattern, self.log)) < count:
                if self.process.poll() is not None:
                    raise SystemExit(f"The server exited:\n{self.log[-3000:]}")
                await asyncio.sleep(0.05)
        return str(found[-1])

    async def metric(self, name: str) -> float:
        async with self.session.get("/metrics") as response:
            values = re.findall(rf"^{name}\S* (\S+)$", await response.text(), re.MULTILINE)
        return sum(map(float, values))

    async def worker(self, rank: int = 0) -> psutil.Process:
        pid = int(await self.wait_for(rf"(?:worker|rank {rank}) is pid (\d+)"))
        (worker,) = [each for each in self.family if each.pid == pid]
        return worker


@asynccontextmanager
async def serving(model: str, *flags: str) -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(model, list(flags), folder)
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

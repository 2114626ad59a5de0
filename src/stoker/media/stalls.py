"""Calls that cannot be cancelled and may never return: to a file system, or to a name server."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS = 128


class Stalls:
    """Gives each call a thread that nothing waits for, not even the process's exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._room = asyncio.Semaphore(MAX_THREADS)

    async def call(self, work: Callable[[], T]) -> T:
        loop, outcome = asyncio.get_running_loop(), Future[T]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._room.release)

        await self._room.acquire()
        try:
            threading.Thread(target=run, name=self._name, daemon=True).start()
        except RuntimeError:
            self._room.release()
            raise
        return await asyncio.wrap_future(outcome)

"""Runs blocking calls that may never return, such as file system reads and DNS lookups."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS = 128


class DetachedThreads:
    """Gives each call a daemon thread, which nothing waits for, not even the process's exit.

    Such a call cannot be cancelled, so in a shared pool it would block other requests.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._free_slots = asyncio.Semaphore(MAX_THREADS)

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` on a new thread, and await its result. At most MAX_THREADS run at once."""
        loop = asyncio.get_running_loop()
        outcome = Future[T]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._free_slots.release)

        await self._free_slots.acquire()
        try:
            threading.Thread(target=run, name=self._name, daemon=True).start()
        except RuntimeError:
            self._free_slots.release()
            raise
        return await asyncio.wrap_future(outcome)

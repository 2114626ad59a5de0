"""A front's end of its connection to a replica."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from stoker.channel import Unframer
from stoker.messages import Stepped

LAST_OUTPUTS_SECONDS = 0.2


class Connection(asyncio.Protocol):
    def __init__(self, on_step: Callable[[Stepped], None]) -> None:
        self.closed = asyncio.Event()
        self._on_step = on_step
        self._unframer = Unframer[Stepped](Stepped)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for step in self._unframer.feed(data):
            self._on_step(step)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def close(self) -> None:
        """Take in the last outputs of a dead worker, and none later from one that will not die."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), LAST_OUTPUTS_SECONDS)
        self._transport.abort()

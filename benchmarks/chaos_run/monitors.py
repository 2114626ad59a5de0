"""A subscriber to KV cache events and a receiver of traces, which check what a fleet would see."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from chaos_run.client import Client
from chaos_run.configurations import BLOCK_SIZE
from chaos_run.server import Failed, Server
from tests.support import kv_events, otlp


class Monitors:
    """Watches a server that was started with `flags` and `variables`."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._receiver = stack.enter_context(otlp.grpc_receiver())
        self.flags = [*kv_events.events_flags(), *self._receiver.flags]
        self.variables = self._receiver.env

    async def attach(self, server: Server, client: Client) -> None:
        self._server = server
        self._client = client
        client.trace_ids = []
        endpoints = await server.wait_until(lambda: server.event_endpoints, "the events' ports")
        self._subscriber = kv_events.Subscriber(*endpoints)
        self._stack.enter_context(self._subscriber)
        await asyncio.to_thread(self._subscriber.wait_joined)

    async def check_cache(self, prompt: list[int]) -> None:
        """The events must lead to the blocks of a prompt that has just evicted all the others.

        A removal that was never announced leaves a block over. A store that was never announced
        makes the subscriber raise at the block's removal.
        """
        subscriber = self._subscriber
        num_blocks = len(prompt) // BLOCK_SIZE

        def holds_only_the_prompt() -> bool:
            is_held = subscriber.count_cached(prompt) == num_blocks * BLOCK_SIZE
            return is_held and len(subscriber.blocks) == num_blocks

        try:
            await asyncio.to_thread(subscriber.follow_until, holds_only_the_prompt)
        except (AssertionError, KeyError) as error:
            raise Failed(
                f"The KV cache events do not match the cache ({error!r}): the subscriber holds "
                f"{len(subscriber.blocks)} blocks, and the server {num_blocks}."
            ) from error

    async def check_traces(self) -> None:
        """Each request must have one span, unless its API server was killed before sending it."""
        spans, expected = self._receiver.spans, self._client.trace_ids
        assert expected is not None

        def count_spans() -> Counter[str]:
            return Counter(span.trace_id.hex() for span in spans)

        await self._server.wait_until(
            lambda: count_spans().keys() >= set(expected), "a span for each request"
        )
        if max(count_spans().values()) > 1:
            raise Failed("A request has more than one span.")
        expected.clear()

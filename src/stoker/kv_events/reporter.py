"""The driver's side of KV cache events."""

import socket

from stoker.ipc.channel import BufferedChannel
from stoker.ipc.model_info import MemoryPlan
from stoker.kv_events.messages import CacheSnapshot, CacheUpdate
from stoker.scheduler.block_pool import BlockContent, BlockPool, CacheChange


class CacheReporter:
    """Sends the changes of the prefix cache to the publisher, and never waits for it.

    While the publisher is behind, changes collect here. Past `max_queue_size` they are dropped,
    and a snapshot takes their place.
    """

    def __init__(self, pools: list[BlockPool], plan: MemoryPlan, max_queue_size: int) -> None:
        self._pools = pools
        self._plan = plan
        self._max_queue_size = max_queue_size
        self._changes = [pool.watch() for pool in pools]
        self._channel: BufferedChannel[None] | None = None
        self._needs_snapshot = True

    def connect(self, connection: socket.socket) -> None:
        """Take a connection to a publisher, in place of any earlier one."""
        if self._channel:
            self._channel.shutdown()
            self._channel.close()
        self._channel = BufferedChannel(connection, None)
        self._needs_snapshot = True

    def report(self) -> None:
        """Send what has changed since the last call, if the publisher can take it."""
        if self._channel is None or self._channel.has_backlog:
            if sum(map(len, self._changes)) > self._max_queue_size:
                self._needs_snapshot = True
                self._clear_changes()
        elif self._needs_snapshot:
            contents = [pool.cached_contents() for pool in self._pools]
            self._channel.send_nowait(CacheSnapshot(self._plan, contents))
            self._needs_snapshot = False
            self._clear_changes()
        elif any(self._changes):
            self._channel.send_nowait(CacheUpdate([_last_states(each) for each in self._changes]))
            self._clear_changes()

    def _clear_changes(self) -> None:
        for changes in self._changes:
            changes.clear()


def _last_states(changes: list[CacheChange]) -> dict[bytes, BlockContent | None]:
    return {each.content.block_hash: each.content if each.is_cached else None for each in changes}

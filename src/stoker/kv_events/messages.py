"""What a driver sends to the publisher. Each list has an item for each KV cache group."""

from msgspec import Struct

from stoker.ipc.model_info import MemoryPlan
from stoker.scheduler.block_pool import BlockContent


class CacheSnapshot(Struct, tag=True):
    """All that the prefix cache holds. It is a connection's first message."""

    plan: MemoryPlan
    contents: list[list[BlockContent]]


class CacheUpdate(Struct, tag=True):
    """The blocks that have changed since the last message, by hash. None means not cached."""

    changes: list[dict[bytes, BlockContent | None]]


ToPublisher = CacheSnapshot | CacheUpdate

"""The events that subscribers receive. Their names and fields are vLLM's, in MessagePack."""

from msgspec import Struct

BlockHash = int | bytes
MEDIUM = "GPU"  # vLLM's name for the memory that the model computes on, even on a CPU.


class BlockStored(Struct, tag=True, kw_only=True):
    """Consecutive blocks of one sequence have entered the prefix cache."""

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = MEDIUM
    lora_name: str | None = None
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None


class BlockRemoved(Struct, tag=True, kw_only=True):
    """Blocks have left the prefix cache."""

    block_hashes: list[BlockHash]
    medium: str = MEDIUM
    group_idx: int


class AllBlocksCleared(Struct, tag=True):
    """Tells a subscriber to forget every block. The events after it say what is cached."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class EventBatch(Struct, array_like=True):
    """The payload of one message."""

    ts: float
    events: list[Event]
    data_parallel_rank: int

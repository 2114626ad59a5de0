"""The publisher's copy of a replica's prefix cache, which turns a driver's reports into events."""

from collections.abc import Iterator, Mapping

from stoker.ipc.model_info import KVCacheGroupPlan, MemoryPlan
from stoker.kv_events.messages import CacheSnapshot, ToPublisher
from stoker.kv_events.wire import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event
from stoker.scheduler.block_pool import BlockContent

Blocks = dict[bytes, BlockContent]  # By hash.


class CacheMirror:
    """The blocks that have been announced.

    A new worker's snapshot is compared with them, so a block that it has adopted causes no event.
    """

    def __init__(self, use_int_block_hashes: bool) -> None:
        self._use_int_block_hashes = use_int_block_hashes
        self._plan: MemoryPlan | None = None
        self._groups: list[Blocks] = []

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self._groups))

    def apply(self, report: ToPublisher) -> list[Event]:
        """Take in a driver's report, and return the events for what it changes."""
        changes = self._compare(report) if isinstance(report, CacheSnapshot) else report.changes
        events: list[Event] = []
        for group, states in enumerate(changes):
            blocks = self._groups[group]
            stored = {key: new for key, new in states.items() if new and key not in blocks}
            removed = [key for key, new in states.items() if not new and key in blocks]
            blocks.update(stored)
            for key in removed:
                del blocks[key]
            # A removed block may be the parent of a stored one, so it goes last.
            events += self._describe_stored(group, stored)
            if removed:
                hashes = [self._convert_hash(key) for key in removed]
                events.append(BlockRemoved(block_hashes=hashes, group_idx=group))
        return events

    def describe_all(self) -> list[Event]:
        """The events after which a subscriber holds these blocks, whatever it held before."""
        events: list[Event] = [AllBlocksCleared()]
        for group, blocks in enumerate(self._groups):
            events += self._describe_stored(group, blocks)
        return events

    def _compare(self, snapshot: CacheSnapshot) -> list[dict[bytes, BlockContent | None]]:
        """Express a snapshot as changes: every known block is removed, unless it is in there."""
        self._plan = snapshot.plan
        self._groups = self._groups or [{} for _ in snapshot.contents]
        return [
            dict.fromkeys(reversed(blocks)) | {each.block_hash: each for each in contents}
            for blocks, contents in zip(self._groups, snapshot.contents, strict=True)
        ]

    def _describe_stored(self, group: int, blocks: Blocks) -> Iterator[BlockStored]:
        assert self._plan
        group_plan = self._plan.kv_cache_groups[group]
        slides = group_plan.sliding_window and not group_plan.is_chunked
        for chain in _split_into_chains(blocks):
            parent_hash = chain[0].parent_hash
            token_ids = b"".join(block.token_ids for block in chain)
            yield BlockStored(
                block_hashes=[self._convert_hash(block.block_hash) for block in chain],
                parent_block_hash=self._convert_hash(parent_hash) if parent_hash else None,
                token_ids=memoryview(token_ids).cast("i").tolist(),
                block_size=self._plan.block_size,
                lora_name=chain[0].lora_name,
                group_idx=group,
                kv_cache_spec_kind=_kind_of(group_plan),
                kv_cache_spec_sliding_window=group_plan.sliding_window if slides else None,
            )

    def _convert_hash(self, block_hash: bytes) -> BlockHash:
        return int.from_bytes(block_hash[-8:]) if self._use_int_block_hashes else block_hash


def _split_into_chains(blocks: Mapping[bytes, BlockContent]) -> Iterator[list[BlockContent]]:
    """Split blocks into runs of consecutive ones. A block's parent, if it is here, comes first."""
    remaining = dict(blocks)
    while remaining:
        chain = [remaining.popitem()[1]]
        while (parent_hash := chain[-1].parent_hash) and parent_hash in remaining:
            chain.append(remaining.pop(parent_hash))
        yield chain[::-1]


def _kind_of(plan: KVCacheGroupPlan) -> str:
    """vLLM's name for the kind of a KV cache group."""
    if plan.is_recurrent:
        return "mamba"
    if plan.is_chunked:
        return "chunked_local_attention"
    return "sliding_window" if plan.sliding_window else "full_attention"

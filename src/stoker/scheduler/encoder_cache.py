"""Decides which image the multimodal encoder works on, and which embeddings are kept."""

from collections import OrderedDict
from typing import NamedTuple

from stoker.ipc.engine_messages import MultiModalItem
from stoker.scheduler.sequence import Sequence

# Embeddings of recent images are kept up to this many tokens, for requests that miss the prefix
# cache. As many again may be pinned for sequences that have not reached their images yet.
ENCODER_CACHE_TOKENS = 4096


class EncoderTask(NamedTuple):
    """An image that a sequence has reached, and cannot pass until it is encoded."""

    key: bytes
    sequence: Sequence
    item: MultiModalItem


def encoder_cache_key(sequence: Sequence, item: MultiModalItem) -> bytes:
    """An image's key. It includes the salt, so that timing cannot reveal another tenant's image."""
    return sequence.salt_hash + item.digest


class EncoderCacheManager:
    """The bookkeeping of the encoder cache, by key. The model runner holds the embeddings."""

    def __init__(self) -> None:
        self.blocked: list[Sequence] = []  # By an image that is being encoded, or is queued.
        # Each key's number of embeddings, with the least recently used first.
        self._cached: OrderedDict[bytes, int] = OrderedDict()
        self._num_cached_embeds = 0
        # Images that a sequence needs until it has computed them, by the image's start.
        self._pinned: dict[tuple[Sequence, int], EncoderTask] = {}
        self._num_pinned_embeds = 0
        self._released: set[bytes] = set()  # Unpinned or evicted since `take_freed`.

    def next_task(self, running: list[Sequence], in_progress: bytes | None) -> EncoderTask | None:
        """Give sequences the embeddings that are cached, and return the next image to encode.

        The image whose key is `in_progress` comes first, or a busy server might finish none. No
        other is begun while more urgent sequences have over `ENCODER_CACHE_TOKENS` to compute: the
        encoder may be faster than prefill, and the embeddings would then outgrow the memory plan.
        """
        self._unpin_unneeded()
        tasks = [task for each in running if each.mm_items and (task := self._pin_cached(each))]
        self.blocked = [task.sequence for task in tasks]
        for task in tasks:
            if task.key == in_progress:
                return task
        if tasks and self._num_embeds_ahead_of(tasks[0].sequence, running) <= ENCODER_CACHE_TOKENS:
            return tasks[0]
        return None

    def add(self, task: EncoderTask) -> None:
        """Record that the task's image has been encoded."""
        self._cached[task.key] = task.item.num_embeds
        self._num_cached_embeds += task.item.num_embeds
        self._pin(task)
        while self._num_cached_embeds > ENCODER_CACHE_TOKENS and len(self._cached) > 1:
            evicted, num_embeds = self._cached.popitem(last=False)
            self._num_cached_embeds -= num_embeds
            self._released.add(evicted)

    def take_freed(self) -> set[bytes]:
        """The keys whose embeddings have ceased to be needed since the last call."""
        if not self._released:
            return set()
        freed = self._released.difference(
            self._cached, (task.key for task in self._pinned.values())
        )
        self._released.clear()
        return freed

    def _num_embeds_ahead_of(self, blocked: Sequence, running: list[Sequence]) -> int:
        """The embeddings of the images that more urgent running sequences are computing."""
        ahead = set(running[: running.index(blocked)])
        sizes = {
            key: item.num_embeds
            for key, sequence, item in self._pinned.values()
            if sequence in ahead and item.start <= sequence.num_computed_tokens
        }
        return sum(sizes.values())

    def _unpin_unneeded(self) -> None:
        for key, sequence, item in list(self._pinned.values()):
            holds_blocks = sequence.block_tables or sequence.state_slots
            if not holds_blocks or sequence.num_computed_tokens >= item.stop:
                del self._pinned[sequence, item.start]
                self._num_pinned_embeds -= item.num_embeds
                self._released.add(key)
                sequence.encoded_items.remove(item.start)

    def _pin_cached(self, sequence: Sequence) -> EncoderTask | None:
        """Pin a sequence's next images while they are cached. Returns one that blocks it."""
        while item := sequence.next_unencoded_item():
            task = EncoderTask(encoder_cache_key(sequence, item), sequence, item)
            is_reached = item.start <= sequence.num_computed_tokens
            has_room = self._num_pinned_embeds + item.num_embeds <= ENCODER_CACHE_TOKENS
            may_pin = is_reached or has_room or not self._pinned
            if task.key not in self._cached or not may_pin:
                return task if is_reached else None
            self._cached.move_to_end(task.key)
            self._pin(task)
        return None

    def _pin(self, task: EncoderTask) -> None:
        self._pinned[task.sequence, task.item.start] = task
        self._num_pinned_embeds += task.item.num_embeds
        task.sequence.encoded_items.add(task.item.start)

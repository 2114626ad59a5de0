"""Prompt logprobs that are kept beside the prefix cache, so that a scored prompt can take a hit.

The logits at a position give the logprob of the token after it. So a block's positions give the
logprobs of all its tokens but the first, and that of the next block's first token, which its hash
does not cover. An entry is therefore named by a block hash and the token that follows the block.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import Logprobs
from stoker.scheduler.sequence import ScheduledSeq, Sequence

# Room for over 500,000 positions with one top logprob each, in blocks of 16.
MAX_CACHED_LOGPROBS_BYTES = 32 << 20
# What Python's objects and the two tables take for an entry, beside its data.
ENTRY_OVERHEAD_BYTES = 512

LogprobsKey = tuple[bytes, int]  # A block hash, and the id of the token after the block.

_DECODER = msgspec.msgpack.Decoder(list[Logprobs])


class _Entry(NamedTuple):
    """The logprobs from one block's positions."""

    num_top: int  # The top logprobs at each position. It also serves a request for fewer.
    data: bytes


class PromptLogprobsCache:
    """Gives each sequence its prompt logprobs in order, from the cache or from the model runner.

    Past `max_bytes`, the least recently used entries go. With 0, nothing is kept.
    """

    def __init__(self, block_size: int, max_bytes: int) -> None:
        self.num_bytes = 0
        self.unsent: dict[Sequence, list[Logprobs]] = {}  # The scheduler takes these for outputs.
        self._block_size = block_size
        self._max_bytes = max_bytes
        self._entries: OrderedDict[LogprobsKey, _Entry] = OrderedDict()  # Least recent first.
        self._next_tokens: dict[bytes, list[int]] = {}  # Of the entries, by block hash.

    def look_up(self, sequence: Sequence) -> None:
        """Find how far the cache has the logprobs that a sequence owes, which limits its hit."""
        sequence.cached_logprobs_stop = 0
        self.extend_lookup(sequence)

    def extend_lookup(self, sequence: Sequence) -> None:
        """Go on from the last lookup, without checking that what it found is still there."""
        if sequence.prompt_logits_from is None:
            return
        for index in range(sequence.max_cache_hit // self._block_size, self._num_blocks(sequence)):
            entry = self._entries.get(self.key(sequence, index))
            if entry is None or entry.num_top < sequence.num_top_prompt_logprobs:
                return
            sequence.cached_logprobs_stop = (index + 1) * self._block_size

    def take_hit(self, sequence: Sequence, hit: int) -> None:
        """Give a sequence the logprobs that it owes before its hit, just after `look_up`."""
        start = sequence.prompt_logits_from
        if start is None or hit <= start:
            return
        logprobs = []
        num_top = sequence.num_top_prompt_logprobs
        for index in range(start // self._block_size, hit // self._block_size):
            entry = self._entries[self.key(sequence, index)]
            block = _DECODER.decode(entry.data)
            if entry.num_top > num_top:
                for position in block:
                    position.top_token_ids = position.top_token_ids[:num_top]
                    position.top_logprobs = position.top_logprobs[:num_top]
            logprobs += block
        sequence.partial_block_logprobs = []
        self._advance(sequence, logprobs[start % self._block_size :])

    def add(self, sequence: Sequence, logprobs: list[Logprobs]) -> None:
        """Give a sequence the next logprobs that it owes, and cache those of each full block."""
        assert sequence.prompt_logits_from is not None
        size = self._block_size
        known = sequence.partial_block_logprobs + logprobs
        stop = sequence.prompt_logits_from + len(logprobs)
        start = stop - len(known)
        # A resubmitted sequence may begin inside a block, whose entry it then cannot make.
        for index in range(ceil_div(start, size), stop // size) if self._max_bytes else ():
            block = known[index * size - start : (index + 1) * size - start]
            self._put(self.key(sequence, index), sequence.num_top_prompt_logprobs, block)
        sequence.partial_block_logprobs = known[max(0, len(known) - stop % size) :]
        self._advance(sequence, logprobs)
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._entries)))

    def coming_keys(self, scheduled: ScheduledSeq) -> Iterator[LogprobsKey]:
        """The entries that computing these positions will complete."""
        sequence, _, stop = scheduled
        if sequence.prompt_logits_from is not None:
            start = sequence.prompt_logits_from - len(sequence.partial_block_logprobs)
            num_blocks = min(stop // self._block_size, self._num_blocks(sequence))
            for index in range(ceil_div(start, self._block_size), num_blocks):
                yield self.key(sequence, index)

    def key(self, sequence: Sequence, index: int) -> LogprobsKey:
        next_token = sequence.token_ids[(index + 1) * self._block_size]
        return sequence.block_hash(index, self._block_size), next_token

    def evict(self, block_hash: bytes) -> None:
        """Drop the entries of a block, if it has any."""
        while next_tokens := self._next_tokens.get(block_hash):
            self._remove((block_hash, next_tokens[0]))

    def check_invariants(self) -> None:
        assert self.num_bytes == sum(map(_size_of, self._entries.values())) <= self._max_bytes
        keys = [(each, token) for each, tokens in self._next_tokens.items() for token in tokens]
        assert sorted(keys) == sorted(self._entries)
        assert not any(sequence.is_finished for sequence in self.unsent)

    def _num_blocks(self, sequence: Sequence) -> int:
        """How many of a sequence's blocks are followed by a token of its prompt."""
        return (sequence.num_prompt_tokens - 1) // self._block_size

    def _advance(self, sequence: Sequence, logprobs: list[Logprobs]) -> None:
        """Queue a sequence's next logprobs, and mark all its entries so far as recently used."""
        assert sequence.prompt_logits_from is not None
        stop = sequence.prompt_logits_from + len(logprobs)
        sequence.set_prompt_logits_from(stop)
        self.unsent.setdefault(sequence, []).extend(logprobs)
        # Last first, so that a prefix outlives what follows it.
        for index in reversed(range(stop // self._block_size)) if self._entries else ():
            if (key := self.key(sequence, index)) in self._entries:
                self._entries.move_to_end(key)

    def _put(self, key: LogprobsKey, num_top: int, logprobs: list[Logprobs]) -> None:
        if existing := self._entries.get(key):
            if existing.num_top >= num_top:
                return
            self._remove(key)
        block_hash, next_token = key
        # A copy, since the encoder's own buffer keeps up to half as much again in reserve.
        data = memoryview(msgspec.msgpack.encode(logprobs)).tobytes()
        self._entries[key] = entry = _Entry(num_top, data)
        self._next_tokens.setdefault(block_hash, []).append(next_token)
        self.num_bytes += _size_of(entry)

    def _remove(self, key: LogprobsKey) -> None:
        block_hash, next_token = key
        self.num_bytes -= _size_of(self._entries.pop(key))
        self._next_tokens[block_hash].remove(next_token)
        if not self._next_tokens[block_hash]:
            del self._next_tokens[block_hash]


def _size_of(entry: _Entry) -> int:
    return ENTRY_OVERHEAD_BYTES + len(entry.data)

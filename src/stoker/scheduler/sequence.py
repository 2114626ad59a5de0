"""A sequence's state in the scheduler, and the hashing of its blocks for prefix caching."""

import hashlib
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from stoker.ipc.engine_messages import EngineCoreRequest, Logprobs, MultiModalItem, ResolvedSampling
from stoker.scheduler.block_pool import BlockContent
from stoker.scheduler.budget import PRIOR_ACCEPTANCE_RATE
from stoker.scheduler.output import NO_SLOT, PLACEHOLDER_TOKEN

_STOP = attrgetter("stop")
_NO_SAMPLING = ResolvedSampling(max_tokens=0)


@dataclass(slots=True)
class BlockTable:
    """A sequence's block ids in one KV cache group, in order of position."""

    block_ids: "array[int]"
    first_held: int = 0  # Earlier blocks have left a sliding window, and were freed.


@dataclass(slots=True)
class StateSlots:
    """The slots that hold a sequence's recurrent state."""

    own: int
    source: int  # Holds the state after the computed tokens. NO_SLOT before the first token.
    # Holds the state after the confirmed tokens, and no step writes it. NO_SLOT if there are none.
    confirmed: int = NO_SLOT
    keeps_source: bool = False  # Whether the state in `source` is to be the next confirmed one.
    writes: dict[int, int] = field(default_factory=dict)  # In this step, by number of tokens.
    latest_snapshot: bytes | None = None  # The block hash of the last one taken while decoding.


class ExternalLookup(NamedTuple):
    """The record that a waiting sequence has been looked up in the KV store."""

    num_local_tokens: int  # What the prefix cache could supply before the lookup.
    blocks_needed: list[int]  # What its admission takes from each KV cache group.
    max_hit_tokens: int = 0  # The longest hit that the store could be asked for.
    num_shared_tokens: int = 0  # For how many tokens the store has the first group's blocks.


class PrefixLookup(NamedTuple):
    """What the prefix cache held of a waiting sequence."""

    num_hit_tokens: int  # What every KV cache group can supply.
    num_shared_tokens: int  # What the first group can.
    blocks_needed: list[int]  # What its admission takes from each group.
    first_missing_block: int  # The first after the shared tokens that the first group lacks.
    is_held: bool  # Whether another sequence holds the last shared block.


class Sequence:
    """One prompt and its output so far: the tokens known, the tokens computed, and their KV cache.

    A request has one sequence for each of its prompts and choices, each with its own request id.
    """

    def __init__(self, request: EngineCoreRequest, token_ids: Iterable[int] | None = None) -> None:
        self.request_id = request.request_id
        self.parent_id = (
            request.group_id
        )  # Shared by a request's sequences. None if it has only one.
        self.priority = request.priority
        self.pooling = request.pooling
        self.kv_transfer = request.kv_transfer
        self.adapter = request.adapter
        self.lora_slot: int | None = None  # Where its adapter is, once that is loaded.
        self.sampling = _NO_SAMPLING if request.pooling else request.sampling
        # If so it takes no cache hit, which would yield no hidden states.
        self.pools_every_token = False
        self.num_prompt_tokens = request.num_prompt_tokens
        self.token_ids = array("i", request.all_token_ids if token_ids is None else token_ids)
        self.mm_items = list(request.mm_items)
        self.encoded_items: set[int] = set()  # The starts of the images whose embeddings are ready.
        # A suspected poison request shares no batch until it has produced a token.
        self.is_isolated = request.isolated
        self.num_computed_tokens = 0
        # The computed tokens from which another worker could go on. Unlike the others, they
        # are in the KV cache of every rank, and not only queued on a device.
        self.num_confirmed_tokens = 0
        self._checksum = self._num_checksummed = 0
        self.block_tables: dict[int, BlockTable] = {}  # By KV cache group.
        self.state_slots: StateSlots | None = None
        # Where later requests are likely to diverge, so that a state or a window is worth keeping.
        self.snapshot_positions: tuple[int, ...] = ()
        # The first position whose logits are still wanted for prompt logprobs. A cache hit yields
        # no logits, so it may pass this position only as far as the logprobs are cached too.
        self.prompt_logits_from: int | None = None
        self.cached_logprobs_stop = 0  # How far that was at its last lookup.
        # The logprobs just before `prompt_logits_from`, until their block is full and is cached.
        self.partial_block_logprobs: list[Logprobs] = []
        self.num_cached_tokens: int | None = None  # The prefix cache's hit when it first ran.
        self.num_external_tokens = 0  # The part of that hit which came from the KV store.
        # Prompt tokens that the metrics have counted. A resubmitted output's prompt was counted.
        self.num_counted_tokens = self.num_prompt_tokens if self.num_output_tokens else 0
        self.acceptance_rate = PRIOR_ACCEPTANCE_RATE  # Of its draft tokens, as a running estimate.
        # Both lookups are cleared when it is admitted.
        self.external_lookup: ExternalLookup | None = None
        self.prefix_lookup: PrefixLookup | None = None
        self.in_flight = False  # Whether it is in a batch that is scheduled and not yet committed.
        self.is_new = True  # Whether the model runner has yet to be told of it.
        self.is_finished = False
        self.sort_key = (0, 0)  # Priority and arrival; the lower runs first. The queue sets it.
        salt = b"unsalted" if request.cache_salt is None else b"salt:" + request.cache_salt.encode()
        if request.adapter:
            salt = b"adapter:" + request.adapter.digest + salt
        self.salt_hash = hashlib.sha256(salt).digest()
        self.is_long = False  # Whether it is past the model's `long_sequence_threshold`.
        self._hashes = [self.salt_hash]  # The start of the chain, and then each block's.
        self._sibling: Sequence | None = None  # One with the same prompt, until hashes are needed.
        if self.sampling.prompt_logprobs is not None:
            self.set_prompt_logits_from(request.num_prompt_logprobs_sent)

    def __lt__(self, other: "Sequence") -> bool:
        return self.sort_key < other.sort_key

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def max_cache_hit(self) -> int:
        """How many leading tokens may come from the prefix cache."""
        if self.pools_every_token:
            return 0
        if self.prompt_logits_from is None:
            return len(self.token_ids) - 1
        return max(self.prompt_logits_from, self.cached_logprobs_stop)

    @property
    def num_top_prompt_logprobs(self) -> int:
        return self.sampling.prompt_logprobs or 0

    @property
    def is_waiting_for_adapter(self) -> bool:
        return self.adapter is not None and self.lora_slot is None

    @property
    def has_placeholder(self) -> bool:
        """Whether its last token is a placeholder for one that is still on the device."""
        return self.token_ids[-1] <= PLACEHOLDER_TOKEN

    @property
    def block_hashes(self) -> list[bytes]:
        """The block hashes that have been computed so far."""
        return self._hashes[1:]

    def block_hash(self, block: int, block_size: int) -> bytes:
        """The prefix cache's hash of a full block.

        It covers the block's tokens and images, every earlier block, the cache salt and the
        content of any adapter.
        """
        sibling, self._sibling = self._sibling, None
        if sibling and sibling.is_long == self.is_long:
            num_prompt_blocks = self.num_prompt_tokens // block_size
            sibling.block_hash(num_prompt_blocks - 1, block_size)
            self._hashes = sibling._hashes[: 1 + num_prompt_blocks]
        while len(self._hashes) <= block + 1:
            start = (len(self._hashes) - 1) * block_size
            self._hashes.append(self._hash_block_tokens(self._hashes[-1], start, block_size))
        return self._hashes[block + 1]

    def block_content(self, block: int, block_size: int) -> BlockContent:
        block_hash = self.block_hash(block, block_size)
        token_ids = self.token_ids[block * block_size : (block + 1) * block_size]
        parent_hash = self._hashes[block] if block else None
        lora_name = self.adapter.name if self.adapter else None
        return BlockContent(block_hash, parent_hash, token_ids.tobytes(), lora_name)

    def mark_long(self) -> None:
        """Start another chain of block hashes, as its KV cache differs from a short sequence's."""
        self.is_long = True
        self._hashes = [hashlib.sha256(b"long:" + self.salt_hash).digest()]

    def append_token(self, token_id: int, block_size: int) -> None:
        """Add an output token, in place of the placeholder if there is one."""
        if self.has_placeholder:
            self.token_ids[-1] = token_id
            # A hash that covered the placeholder is wrong.
            del self._hashes[1 + (len(self.token_ids) - 1) // block_size :]
        else:
            self.token_ids.append(token_id)
        self.is_isolated = False

    def checksum(self, num_tokens: int) -> int:
        """The CRC-32 of its first tokens. It reads only those added since the last call."""
        if num_tokens < self._num_checksummed:
            self._checksum = self._num_checksummed = 0
        added = self.token_ids[self._num_checksummed : num_tokens]
        self._checksum = zlib.crc32(added, self._checksum)
        self._num_checksummed = num_tokens
        return self._checksum

    def set_prompt_logits_from(self, position: int) -> None:
        """Record that the prompt logprobs from all earlier positions have been computed."""
        self.prompt_logits_from = position if position < self.num_prompt_tokens - 1 else None

    def mm_items_in(self, start: int, stop: int) -> Iterator[MultiModalItem]:
        """The images that overlap these positions. An empty range gives the one that it splits."""
        for index in range(bisect_right(self.mm_items, start, key=_STOP), len(self.mm_items)):
            if self.mm_items[index].start >= stop:
                return
            yield self.mm_items[index]

    def next_unencoded_item(self) -> MultiModalItem | None:
        """The first image among the uncomputed tokens whose embeddings are not ready."""
        ahead = self.mm_items_in(self.num_computed_tokens, len(self.token_ids))
        return next((item for item in ahead if item.start not in self.encoded_items), None)

    def _hash_block_tokens(self, parent_hash: bytes, start: int, block_size: int) -> bytes:
        content = self.token_ids[start : start + block_size].tobytes()
        for item in self.mm_items_in(start, start + block_size):
            content += item.start.to_bytes(4) + item.digest
        return hashlib.sha256(parent_hash + content).digest()


class ScheduledSeq(NamedTuple):
    """The positions of a sequence that a step computes. It never leaves the scheduler."""

    sequence: Sequence
    start: int
    stop: int


def make_sequences(request: EngineCoreRequest) -> list[Sequence]:
    """The request's own sequence and those of its siblings, which hash their prompt only once."""
    first = Sequence(request)
    sequences = [first]
    prompt = first.token_ids[: request.num_prompt_tokens]
    for sibling in request.siblings:
        sibling_request = replace(
            request,
            request_id=sibling.request_id,
            sampling=replace(request.sampling, seed=sibling.seed),
            num_prompt_logprobs_sent=sibling.num_prompt_logprobs_sent,
            isolated=sibling.isolated,
        )
        sequence = Sequence(sibling_request, prompt + array("i", sibling.output_token_ids))
        sequence._sibling = first
        sequences.append(sequence)
    return sequences

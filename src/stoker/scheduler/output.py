"""The data that passes between the scheduler and the model runner.

None of it refers to the scheduler's state. A batch has one row for each sequence, and its fields
are parallel lists or flat arrays, so that the host's work for a step needs no object per token.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stoker.ipc.engine_messages import (
    Array,
    FinishReason,
    Logprobs,
    MultiModalItem,
    ResolvedPooling,
    ResolvedSampling,
    StructuredOutputSpec,
)

NO_SLOT = -1  # In place of a slot for a recurrent state or an adapter: there is none.
# With async scheduling, `PLACEHOLDER_TOKEN - i` stands for the i-th token that the previous step
# sampled, while that token is still on the device.
PLACEHOLDER_TOKEN = -2


class BlockTables(NamedTuple):
    """The block tables of a batch in one KV cache group."""

    block_ids: "array[int]"  # The tables of all rows, end to end.
    offsets: list[int]  # For each row, where its table begins.


@dataclass(slots=True)
class TokenBatch:
    """The tokens of one forward pass, and where their KV cache lies.

    Row i computes the positions from `starts[i]` up to `stops[i]` of one sequence.
    """

    starts: list[int]
    stops: list[int]
    token_ids: "array[int]"  # The tokens at those positions, for all rows, end to end.
    block_tables: dict[int, BlockTables]  # By KV cache group.
    # These two are empty unless the model has recurrent layers. For each row: the slot from which
    # its state is read, and the slots to which it is written, by the sequence's length then.
    state_sources: list[int] = field(default_factory=list)
    state_writes: list[dict[int, int]] = field(default_factory=list)
    # By row, whether the sequence is past the model's `long_sequence_threshold`, if it has one.
    is_long: list[bool] = field(default_factory=list)
    # By row, the slot of the sequence's LoRA adapter. Empty if no row has one.
    lora_slots: list[int] = field(default_factory=list)
    # By KV cache group, one past the highest block id that was ever used. Empty if it is unknown.
    num_touched_blocks: list[int] = field(default_factory=list)

    def with_rows(
        self, rows: list[int], starts: list[int], stops: list[int], token_ids: "array[int]"
    ) -> "TokenBatch":
        """A batch of other tokens, on the KV cache of some of this batch's rows."""
        block_tables = {
            group: BlockTables(block_ids, [offsets[row] for row in rows])
            for group, (block_ids, offsets) in self.block_tables.items()
        }
        batch = TokenBatch(starts, stops, token_ids, block_tables)
        if self.state_sources:
            batch.state_sources = [self.state_sources[row] for row in rows]
            batch.state_writes = [self.state_writes[row] for row in rows]
        if self.is_long:
            batch.is_long = [self.is_long[row] for row in rows]
        if self.lora_slots:
            batch.lora_slots = [self.lora_slots[row] for row in rows]
        return batch


class NewRequestData(NamedTuple):
    """What the model runner is told about a sequence once, when it is first scheduled."""

    request_id: int
    token_ids: "array[int]"  # The prompt, and any output from before it was resubmitted.
    num_prompt_tokens: int
    sampling: ResolvedSampling
    mm_items: tuple[MultiModalItem, ...] = ()
    pooling: ResolvedPooling | None = None


class EncoderInput(NamedTuple):
    """A run of an image's embeddings that replaces placeholder tokens of the batch."""

    key: bytes  # Of the image in the encoder cache.
    embeddings: slice
    token_index: int  # In `TokenBatch.token_ids`, of the first token that is replaced.


@dataclass(slots=True)
class SchedulerOutput:
    """One batch for the model runner to compute."""

    batch_id: int
    request_ids: list[int]  # By row.
    tokens: TokenBatch
    new_requests: list[NewRequestData]
    # Sequences that were preempted or paused since the last batch. What can be rebuilt for them
    # should be freed.
    suspended_ids: list[int]
    restarted_ids: list[int]  # Those that were preempted since the last batch, paused or not.
    encoder_inputs: list[EncoderInput]
    has_prefill: bool  # Whether any sequence has more than one token left to compute.
    is_decode: bool  # Whether every row is one text token, after which a token is sampled.
    is_isolated: bool  # Whether it is one suspected poison request, which must run by itself.
    # By row, for the rows that have any: how many draft tokens the KV cache has room for.
    num_draft_slots: dict[int, int]
    # By row, for the rows that owe prompt logprobs: the first position whose logits are wanted.
    prompt_logits_from: dict[int, int]


@dataclass(slots=True)
class ModelRunnerOutput:
    """What the model runner computed for one `SchedulerOutput`.

    The first three lists have an entry for each new token. A row has several tokens, one after the
    other, if draft tokens were accepted. The runner checks no stop condition.
    """

    rows: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs | None] = field(default_factory=list)
    # Rows and positions at which a grammar was unfinished, so that a stop token ends nothing.
    mid_grammar: set[tuple[int, int]] = field(default_factory=set)
    # The rest are by row, and leave out the rows that have none.
    num_draft_tokens: dict[int, int] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    pooling_outputs: dict[int, Array] = field(default_factory=dict)
    failures: dict[int, FinishReason] = field(default_factory=dict)  # After any tokens of the row.


class MaskRequest(NamedTuple):
    """A sequence with structured output that is about to sample."""

    request_id: int
    spec: StructuredOutputSpec
    num_prompt_tokens: int
    token_ids: "array[int]"  # Lent for the length of the call, and only to be read.


class MaskProvider(Protocol):
    """What the scheduler needs of the structured output manager."""

    def prepare_masks(
        self, requests: list[MaskRequest], *, has_other_work: bool
    ) -> tuple[set[int], set[int]]:
        """Compute the mask for each request's next token, waiting only briefly.

        Returns the ids of the requests whose masks are late, and of those whose grammars failed.
        """


class DraftProvider(Protocol):
    """What the scheduler needs to know of draft tokens, so that it reserves no slot in vain."""

    def num_draft_tokens(self, request_id: int, max_guesses: int) -> int:
        """How many draft tokens the request has: all that its grammar dictates, or some guesses."""

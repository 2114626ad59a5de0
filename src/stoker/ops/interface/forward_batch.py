"""The inputs of one forward pass, with the attention metadata that locates them in the caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ops.interface.lora import LoraRows


class BlockTable(NamedTuple):
    """The block tables of a batch's sequences for one KV cache group, one after another."""

    block_ids: Tensor  # Entries behind a sequence's sliding window are meaningless.
    seq_offsets: Tensor  # Where each sequence's block ids begin.


class StateSlots(NamedTuple):
    """The recurrent state slots that a batch reads and writes. A negative slot means none."""

    read_slots: Tensor  # For each sequence, the slot that holds its state before this step.
    write_slots: Tensor  # For each row, the slot that receives the state after it.


@dataclass(slots=True)
class ForwardBatch:
    """The inputs of one forward pass. Tensors are int32, and a sequence's rows are consecutive."""

    input_ids: Tensor
    positions: Tensor  # Each token's index in its sequence, which is its place in the KV cache.
    # The last position that each row attends to: its own, unless it is a token of an image.
    last_visible: Tensor
    query_start_loc: Tensor  # Each sequence's first row, and then the number of rows.
    block_tables: dict[int, BlockTable]  # By KV cache group id.
    # Each sequence's positions, on the host. A step that is replayed must not depend on them.
    position_ranges: Sequence[range] = ()
    max_seq_len: int = 0  # Above every position, in any replay of this batch too.
    state_slots: StateSlots | None = None
    mm_embeds: Sequence[tuple[int, Tensor]] = ()  # Each image's first row, and its embeddings.
    # If set, only these sequences' last rows of the result are read, so a model may skip the rest.
    sampled_seqs: Sequence[int] | None = None
    # With M-RoPE, each token's position on each axis. If None, RoPE uses `positions`.
    rope_positions: Tensor | None = None
    # For each row, 1 if its sequence is past the model's `long_sequence_threshold`.
    is_long: Tensor | None = None
    lora_rows: LoraRows | None = None  # What the layers read, if the batch has adapters.
    # Tensors that one layer computes and later layers of the same pass reuse.
    shared: dict[str, Tensor] = field(default_factory=dict)

    @property
    def seq_index(self) -> Tensor:
        """The index of each row's sequence."""
        if "seq_index" not in self.shared:
            rows = torch.arange(
                len(self.input_ids), dtype=torch.int32, device=self.input_ids.device
            )
            found = torch.searchsorted(self.query_start_loc[1:], rows, right=True, out_int32=True)
            self.shared["seq_index"] = found
        return self.shared["seq_index"]

    def keep_only(self, rows: Tensor) -> None:
        """Tell the adapters that the rest of the pass computes only these rows."""
        if self.lora_rows:
            self.lora_rows.slots = self.lora_rows.slots[rows]
            self.lora_rows.sorted_rows = None

    def last_tokens(self, seqs: Sequence[int]) -> "LastTokens":
        indices = self.positions.new_tensor(seqs)
        rows = self.query_start_loc[indices + 1] - 1
        batch = ForwardBatch(
            input_ids=self.input_ids[rows],
            positions=self.positions[rows],
            last_visible=self.last_visible[rows],
            query_start_loc=torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device),
            block_tables={
                group: BlockTable(block_ids, seq_offsets[indices])
                for group, (block_ids, seq_offsets) in self.block_tables.items()
            },
            position_ranges=[self.position_ranges[seq][-1:] for seq in seqs],
            max_seq_len=self.max_seq_len,
        )
        return LastTokens(rows, batch)


class LastTokens(NamedTuple):
    """Some sequences' last rows in a batch, and a batch of those alone, with no recurrent state."""

    rows: Tensor
    batch: ForwardBatch

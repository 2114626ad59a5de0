"""The inputs of one forward pass, with the attention metadata that locates them in the caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class BlockTable(NamedTuple):
    """The block tables of a batch's sequences for one KV cache group, one after another."""

    blocks: Tensor  # Entries behind a sequence's sliding window are meaningless.
    starts: Tensor  # Where each sequence's block ids begin.


class StateTable(NamedTuple):
    """The recurrent state slots that a batch reads and writes. A negative slot means none."""

    sources: Tensor  # For each sequence, the slot that holds its state before this step.
    targets: Tensor  # For each row, the slot that receives the state after it.


@dataclass(slots=True)
class Batch:
    """The inputs of one forward pass. Tensors are int32, and a sequence's rows are consecutive."""

    ids: Tensor
    positions: Tensor
    # The last position that each row attends to: its own, unless it is a token of an image.
    horizons: Tensor
    starts: Tensor  # Each sequence's first row, and then the number of rows.
    tables: dict[int, BlockTable]  # By KV cache group id.
    # Each sequence's positions, on the host. A step that is replayed must not depend on them.
    spans: Sequence[range] = ()
    longest: int = 0  # Above every position, in any replay of this batch too.
    states: StateTable | None = None
    features: Sequence[tuple[int, Tensor]] = ()  # Each image's first row, and its embeddings.
    # Tensors that one layer computes and later layers of the same pass reuse.
    shared: dict[str, Tensor] = field(default_factory=dict)

    @property
    def owners(self) -> Tensor:
        """The index of each row's sequence."""
        if "seq_index" not in self.shared:
            rows = torch.arange(len(self.ids), dtype=torch.int32, device=self.ids.device)
            found = torch.searchsorted(self.starts[1:], rows, right=True, out_int32=True)
            self.shared["seq_index"] = found
        return self.shared["seq_index"]

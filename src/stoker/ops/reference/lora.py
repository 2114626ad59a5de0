"""LoRA in plain torch, and the layout of slots that the GPU kernels read too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config import DTYPE_BYTES
from stoker.ops.interface.lora import LoraFormat, LoraOps, LoraRows
from stoker.ops.reference.base import TORCH_DTYPES, ReferenceBase


class LoraSlots(NamedTuple):
    """One layer's slots. Past a slot's rank, A and B are undefined."""

    format: LoraFormat
    a: Tensor  # [slots, projections, max_rank, inputs]
    b: Tensor  # [slots, outputs of all projections, max_rank]
    ranks: Tensor  # [slots, projections], and 0 where there is no update.
    scalings: Tensor  # [slots, projections]
    part_offsets: Tensor  # `format.part_offsets`, on the device.


class ReferenceLora(ReferenceBase, LoraOps):
    """Computes one slot's rows at a time."""

    def lora_bytes(self, lora_format: LoraFormat) -> int:
        inputs, outputs, num_slots, max_rank, dtype = lora_format
        return num_slots * max_rank * (len(outputs) * inputs + sum(outputs)) * DTYPE_BYTES[dtype]

    def allocate_loras(self, formats: Sequence[LoraFormat]) -> list[LoraSlots]:
        self.device.open()
        return list(map(self._allocate_lora, formats))

    def load_lora(
        self, lora: LoraSlots, slot: int, part: int, a: Tensor, b: Tensor, scaling: float
    ) -> None:
        rank = len(a)
        first, stop = lora.format.part_offsets[part : part + 2]
        lora.a[slot, part, :rank] = self.device.upload(a.contiguous())
        lora.b[slot, first:stop, :rank] = self.device.upload(b.contiguous())
        lora.ranks[slot, part].fill_(rank)
        lora.scalings[slot, part].fill_(scaling)

    def clear_lora(self, lora: LoraSlots, slot: int) -> None:
        lora.ranks[slot].zero_()

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, rows: LoraRows) -> None:
        self._add_updates(out, lora, rows, lambda a, own: x[own].float() @ a.T)

    def add_lora_embeddings(
        self, out: Tensor, input_ids: Tensor, vocab_start: int, lora: LoraSlots, rows: LoraRows
    ) -> None:
        ids = input_ids - vocab_start
        is_local = (ids >= 0) & (ids < lora.format.in_features)
        ids = ids.where(is_local, 0)
        self._add_updates(out, lora, rows, lambda a, own: a.T[ids[own]] * is_local[own, None])

    def copy_slot_rows(self, out: Tensor, source: Tensor, rows: LoraRows, slot: int) -> None:
        torch.where((rows.slots == slot)[:, None], source, out, out=out)

    def _allocate_lora(self, lora_format: LoraFormat) -> LoraSlots:
        inputs, outputs, num_slots, max_rank, dtype = lora_format
        device = self.device.torch_device
        a = torch.empty(
            num_slots, len(outputs), max_rank, inputs, dtype=TORCH_DTYPES[dtype], device=device
        )
        return LoraSlots(
            lora_format,
            a,
            a.new_empty(num_slots, sum(outputs), max_rank),
            a.new_zeros(num_slots, len(outputs), dtype=torch.int32),
            a.new_zeros(num_slots, len(outputs), dtype=torch.float32),
            self.device.upload(torch.tensor(lora_format.part_offsets, dtype=torch.int32)),
        )

    def _add_updates(
        self,
        out: Tensor,
        lora: LoraSlots,
        rows: LoraRows,
        shrink: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`shrink(a, own)` multiplies the rows with these indices by A."""
        offsets = lora.format.part_offsets
        for slot, ranks in enumerate(lora.ranks.tolist()):
            (own,) = (rows.slots == slot).nonzero(as_tuple=True)
            for part, rank in enumerate(ranks):
                if rank and len(own):
                    outputs = slice(offsets[part], offsets[part + 1])
                    low_rank = shrink(lora.a[slot, part, :rank].float(), own)
                    b = lora.b[slot, outputs, :rank].float()
                    out[own, outputs] += (low_rank * lora.scalings[slot, part]) @ b.T
        self._tick()

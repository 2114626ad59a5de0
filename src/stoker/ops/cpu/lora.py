"""LoRA on the C++ kernels. csrc/lora_kernels.h has the layout."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.config import DTYPE_BYTES
from stoker.intmath import round_up
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, int_ptr, matrix_view, require
from stoker.ops.interface.lora import LoraFormat, LoraOps, LoraRows


class CpuLoraSlots(NamedTuple):
    """One layer's slots."""

    format: LoraFormat
    tables: _kernels.LoraTables
    # The room for each slot's A and B, by projection. A lower rank fills only the start.
    a: tuple[Tensor, ...]
    b: tuple[Tensor, ...]


class CpuLora(CpuBase, LoraOps):
    """The LoRA operations on the C++ kernels."""

    def lora_bytes(self, lora_format: LoraFormat) -> int:
        num_values = lora_format.num_slots * sum(_matrix_sizes(lora_format))
        return num_values * DTYPE_BYTES[lora_format.dtype]

    def allocate_loras(self, formats: Sequence[LoraFormat]) -> list[CpuLoraSlots]:
        if not formats:
            return []
        # A slot's layers lie together, so one that was never used takes no memory.
        (num_slots,) = {each.num_slots for each in formats}
        sizes = [self.lora_bytes(each) // num_slots for each in formats]
        memory = self.device.allocate(num_slots * sum(sizes)).view(num_slots, -1)
        return list(map(_make_slots, formats, memory.split_with_sizes(sizes, dim=1)))

    def load_lora(
        self, lora: CpuLoraSlots, slot: int, part: int, a: Tensor, b: Tensor, scaling: float
    ) -> None:
        rank = len(a)
        inputs, outputs = lora.format.in_features, lora.format.out_features[part]
        fits = a.shape == (rank, inputs) and b.shape == (outputs, rank)
        require(fits and rank <= lora.format.max_rank, "an update that does not fit its slot")
        rank = round_up(rank, _kernels.PANEL)
        packed_a, packed_b = lora.a[part][slot], lora.b[part][slot]
        _pack(a, rank, round_up(inputs, _kernels.LORA_INPUTS_MULTIPLE), packed_a)
        _pack(b, round_up(outputs, _kernels.BLOCK_N), rank, packed_b)
        lora.tables.set_update(slot, part, packed_a.data_ptr(), packed_b.data_ptr(), rank, scaling)

    def clear_lora(self, lora: CpuLoraSlots, slot: int) -> None:
        for part in range(len(lora.format.out_features)):
            lora.tables.set_update(slot, part, 0, 0, 0, 0)

    def add_lora(self, out: Tensor, x: Tensor, lora: CpuLoraSlots, rows: LoraRows) -> None:
        _check_output(out, lora, rows)
        require(x.shape == (len(out), lora.format.in_features), "rows that do not fit the update")
        self._dispatcher.add_lora(
            lora.tables, int_ptr(rows.slots), matrix_view(x), matrix_view(out)
        )

    def add_lora_embeddings(
        self, out: Tensor, input_ids: Tensor, vocab_start: int, lora: CpuLoraSlots, rows: LoraRows
    ) -> None:
        _check_output(out, lora, rows)
        require(len(input_ids) == len(out), "rows that do not fit the update")
        self._dispatcher.add_lora_embeddings(
            lora.tables, int_ptr(rows.slots), int_ptr(input_ids), vocab_start, matrix_view(out)
        )

    def copy_slot_rows(self, out: Tensor, source: Tensor, rows: LoraRows, slot: int) -> None:
        require(out.shape == source.shape and len(out) == len(rows.slots), "rows of other shapes")
        self._dispatcher.copy_slot_rows(
            int_ptr(rows.slots), slot, matrix_view(source), matrix_view(out)
        )


def _check_output(out: Tensor, lora: CpuLoraSlots, rows: LoraRows) -> None:
    expected = (len(rows.slots), sum(lora.format.out_features))
    require(out.shape == expected, "rows that do not fit the update")


def _matrix_sizes(lora_format: LoraFormat) -> list[int]:
    """The most values of each projection's A, and then of each one's B."""
    rank = round_up(lora_format.max_rank, _kernels.PANEL)
    a_size = rank * round_up(lora_format.in_features, _kernels.LORA_INPUTS_MULTIPLE)
    b_sizes = [rank * round_up(each, _kernels.BLOCK_N) for each in lora_format.out_features]
    return [a_size] * len(b_sizes) + b_sizes


def _make_slots(lora_format: LoraFormat, memory: Tensor) -> CpuLoraSlots:
    """Divide a layer's memory, which has a row for each slot, among its matrices."""
    num_parts = len(lora_format.out_features)
    values = memory.view(getattr(torch, lora_format.dtype))
    matrices = values.split_with_sizes(_matrix_sizes(lora_format), dim=1)
    tables = _kernels.LoraTables(
        getattr(_kernels.Dtype, lora_format.dtype),
        lora_format.in_features,
        lora_format.part_offsets,
        lora_format.num_slots,
        round_up(lora_format.max_rank, _kernels.PANEL),
    )
    return CpuLoraSlots(lora_format, tables, matrices[:num_parts], matrices[num_parts:])


def _pack(matrix: Tensor, outputs: int, inputs: int, into: Tensor) -> None:
    """Pad a matrix with zeros to this shape, and write it in panels to the start of `into`."""
    padded = into.new_zeros(outputs, inputs)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    if into.dtype is torch.bfloat16:  # Two inputs share a lane, and move as one word.
        padded, into = padded.view(torch.int32), into.view(torch.int32)
    panels = padded.view(outputs // _kernels.PANEL, _kernels.PANEL, -1).mT
    into[: panels.numel()].view(panels.shape).copy_(panels)

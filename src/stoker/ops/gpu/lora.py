"""LoRA on a GPU: a shrink and an expand kernel, over rows that are sorted by slot on the device."""

import torch
from torch import Tensor

from stoker.intmath import ceil_div, round_up
from stoker.ops.gpu.base import next_power_of_2, row_stride
from stoker.ops.gpu.kernels import lora as kernels
from stoker.ops.gpu.moe import GpuMoE
from stoker.ops.interface.lora import LoraRows
from stoker.ops.reference.lora import LoraSlots, ReferenceLora

# No size depends on the batch, so the kernels are always batch-invariant.
BLOCK_M = 16
BLOCK_N = 128
BLOCK_K = 64
BLOCK_R = 16
# A has so few outputs that only a split along its inputs gives a GPU enough programs.
MAX_SPLITS = 8
MIN_SPLIT_INPUTS = 256


class GpuLora(GpuMoE, ReferenceLora):
    """Every slot and every projection of a layer in one launch of each kernel."""

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, rows: LoraRows) -> None:
        inputs = lora.format.in_features
        split_size = max(MIN_SPLIT_INPUTS, round_up(ceil_div(inputs, MAX_SPLITS), BLOCK_K))
        self._shrink_and_expand(out, x, row_stride(x), None, split_size, lora, rows)

    def add_lora_embeddings(
        self, out: Tensor, input_ids: Tensor, vocab_start: int, lora: LoraSlots, rows: LoraRows
    ) -> None:
        self._shrink_and_expand(out, input_ids, 1, vocab_start, lora.format.in_features, lora, rows)

    def _shrink_and_expand(
        self,
        out: Tensor,
        x: Tensor,
        x_stride: int,
        vocab_start: int | None,
        split_size: int,
        lora: LoraSlots,
        rows: LoraRows,
    ) -> None:
        inputs, outputs, num_slots, max_rank, _ = lora.format
        if rows.sorted_rows is None:
            rows.sorted_rows = self._sort_by_expert(rows.slots, 0, num_slots)
        num_rows, num_parts = len(out), len(outputs)
        num_splits = ceil_div(inputs, split_size)
        num_tiles = min(num_rows, num_rows // BLOCK_M + num_slots)
        low_rank = out.new_empty(num_rows, num_parts, num_splits, max_rank, dtype=torch.float32)
        constants = {
            "NUM_SLOTS": num_slots,
            "NUM_PARTS": num_parts,
            "NUM_SPLITS": num_splits,
            "MAX_RANK": max_rank,
            "BLOCK_S": next_power_of_2(num_slots + 1),
            "BLOCK_M": BLOCK_M,
            "BLOCK_R": BLOCK_R,
        }
        self.launch(
            kernels.lora_shrink, (num_tiles, num_splits * ceil_div(max_rank, BLOCK_R), num_parts),
            x, lora.a, lora.ranks, low_rank, *rows.sorted_rows,
            inputs, split_size, x_stride, vocab_start, BLOCK_K=BLOCK_K, **constants,
        )  # fmt: skip
        self.launch(
            kernels.lora_expand, (num_tiles, ceil_div(max(outputs), BLOCK_N), num_parts),
            low_rank, lora.b, lora.ranks, lora.scalings, lora.part_offsets, out, *rows.sorted_rows,
            sum(outputs), row_stride(out), BLOCK_N=BLOCK_N, **constants,
        )  # fmt: skip

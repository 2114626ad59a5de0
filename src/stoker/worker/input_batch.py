"""The input tensors of a forward pass, at fixed addresses so that CUDA graphs can be replayed."""

from array import array
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.intmath import ceil_div, round_up
from stoker.ipc.model_info import MemoryPlan
from stoker.ops.interface import BlockTable, Device, ForwardBatch, StateSlots
from stoker.scheduler.output import NO_SLOT, PLACEHOLDER_TOKEN, TokenBatch
from stoker.worker.mrope import NUM_AXES, MRopePositions

NO_TOKEN = -1  # For padding, and for a token that an image's embedding replaces.
NO_POSITION = -1  # For padding.
ALIGNMENT = 64  # Of each column, in elements. Kernels are compiled for their inputs' alignment.
LORA_SLOTS = "lora_slots"  # A column that only a batch with adapters has.
_INT32_BYTES = 4

# The inputs as named arrays of int32. In this form they are sent to the other ranks.
Columns = dict[str, bytes]


class BatchShape(NamedTuple):
    """The size of a batch, including its padding."""

    num_tokens: int
    num_seqs: int


class InputBatch:
    """One persistent buffer on the host, and one on the device, with a column for each input."""

    def __init__(
        self, plan: MemoryPlan, max_num_seqs: int, device: Device, *, uses_mrope: bool = False
    ) -> None:
        self._device = device
        self._uses_mrope = uses_mrope
        self._max_model_len = plan.max_model_len
        self._paged_groups = [
            i for i, group in enumerate(plan.kv_cache_groups) if not group.is_recurrent
        ]
        self._has_recurrent_group = len(self._paged_groups) < len(plan.kv_cache_groups)
        per_token = ("input_ids", "positions", "last_visible", "write_slots", "is_long", LORA_SLOTS)
        max_num_blocks = max_num_seqs * ceil_div(plan.max_model_len, plan.block_size)
        sizes = dict.fromkeys(per_token, plan.max_num_batched_tokens)
        if uses_mrope:
            sizes["rope_positions"] = NUM_AXES * plan.max_num_batched_tokens
        sizes |= dict.fromkeys(("query_start_loc", "read_slots"), max_num_seqs + 1)
        sizes |= {f"table_offsets {group}": max_num_seqs for group in self._paged_groups}
        sizes |= {f"block_ids {group}": max_num_blocks for group in self._paged_groups}
        *offsets, total = accumulate((round_up(n, ALIGNMENT) for n in sizes.values()), initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))
        self._host_buffer = Device().allocate(_INT32_BYTES * total).view(torch.int32)
        self._device_buffer = self._host_buffer
        if not device.is_host:
            self._device_buffer = device.allocate(_INT32_BYTES * total).view(torch.int32)
        self._host_columns = {
            name: self._host_buffer[offset : offset + sizes[name]].numpy().data
            for name, offset in self._offsets.items()
        }

    def make_columns(
        self,
        batch: TokenBatch,
        mm_ranges: Iterable[range] = (),
        *,
        bidirectional_mm: bool = False,
        mrope: Mapping[int, MRopePositions] | None = None,
        padded_size: int = 0,
    ) -> Columns:
        """Lay a batch out as columns.

        `mm_ranges` are the indices of the tokens that images replace, and `mrope` has the rows
        whose sequences have images. With a `padded_size`, there are that many tokens and sequences;
        each token of padding is a sequence of its own.
        """
        input_ids = array("i", batch.token_ids)
        num_tokens = len(input_ids)
        num_pad_tokens = max(0, padded_size - num_tokens)
        num_pad_seqs = max(0, padded_size - len(batch.starts))
        if num_tokens == len(batch.starts):  # One token in each row.
            query_start_loc = array("i", range(num_tokens))
            positions = array("i", batch.starts)
        else:
            query_start_loc, positions = array("i"), array("i")
            for start, stop in zip(batch.starts, batch.stops, strict=True):
                query_start_loc.append(len(positions))
                positions.extend(range(start, stop))
        query_start_loc.extend(num_tokens + min(i, num_pad_tokens) for i in range(num_pad_seqs + 1))
        input_ids.extend([NO_TOKEN] * num_pad_tokens)
        positions.extend([NO_POSITION] * num_pad_tokens)

        last_visible = array("i", positions)
        for indices in mm_ranges:
            image = slice(indices.start, indices.stop)
            input_ids[image] = array("i", [NO_TOKEN]) * len(indices)
            if bidirectional_mm:
                last_visible[image] = array("i", [positions[indices.stop - 1]]) * len(indices)

        write_slots = array("i")
        for writes, start, stop in zip(batch.state_writes, batch.starts, batch.stops, strict=False):
            write_slots.extend(writes.get(position + 1, NO_SLOT) for position in range(start, stop))
        write_slots.extend([NO_SLOT] * num_pad_tokens)

        is_long = array("i")
        for flag, start, stop in zip(batch.is_long, batch.starts, batch.stops, strict=False):
            is_long.extend([flag] * (stop - start))

        columns = {
            "input_ids": input_ids,
            "positions": positions,
            "last_visible": last_visible,
            "write_slots": write_slots,
            "is_long": is_long,
            "query_start_loc": query_start_loc,
            "read_slots": array("i", batch.state_sources + [NO_SLOT] * num_pad_seqs),
        }
        if batch.lora_slots:
            columns[LORA_SLOTS] = array("i")
            for slot, start, stop in zip(batch.lora_slots, batch.starts, batch.stops, strict=True):
                columns[LORA_SLOTS].extend([slot] * (stop - start))
            columns[LORA_SLOTS].extend([NO_SLOT] * num_pad_tokens)
        if self._uses_mrope:
            rope_positions = np.asarray(positions).repeat(NUM_AXES).reshape(-1, NUM_AXES)
            for row, each in (mrope or {}).items():
                tokens = slice(query_start_loc[row], query_start_loc[row + 1])
                each.convert(rope_positions[tokens], batch.starts[row])
            columns["rope_positions"] = array("i", rope_positions.tobytes())
        for group in self._paged_groups:
            # A batch of padding alone has no block tables.
            block_ids, offsets = batch.block_tables.get(group, (array("i"), []))
            columns[f"table_offsets {group}"] = array("i", offsets + [0] * num_pad_seqs)
            columns[f"block_ids {group}"] = block_ids
        return {name: values.tobytes() for name, values in columns.items()}

    def write(self, columns: Columns) -> BatchShape:
        """Copy the columns into the buffers."""
        for name, values in columns.items():
            self._host_columns[name].cast("B")[: len(values)] = values
        if not self._device.is_host:
            self._upload(columns)
        return BatchShape(
            num_tokens=len(columns["input_ids"]) // _INT32_BYTES,
            num_seqs=len(columns["query_start_loc"]) // _INT32_BYTES - 1,
        )

    def fill_placeholders(self, shape: BatchShape, prev_sampled_ids: Tensor) -> None:
        """On the device, replace the placeholder tokens by what the previous step sampled."""
        input_ids = self._column("input_ids", shape.num_tokens)
        sampled = prev_sampled_ids.index_select(0, (PLACEHOLDER_TOKEN - input_ids).clamp(min=0))
        torch.where(input_ids <= PLACEHOLDER_TOKEN, sampled, input_ids, out=input_ids)

    def lora_slots(self, shape: BatchShape) -> Tensor:
        """Each token's LoRA slot, if the batch that was last written has that column."""
        return self._column(LORA_SLOTS, shape.num_tokens)

    def forward_batch(self, shape: BatchShape, *, for_capture: bool = False) -> ForwardBatch:
        """The model's view of what was last written. For capture, it must suit any later batch."""
        num_tokens, num_seqs = shape
        column = self._column
        positions = self._host_columns["positions"]
        bounds = pairwise(self._host_columns["query_start_loc"][: num_seqs + 1])
        ranges = [range(positions[a], positions[b - 1] + 1) for a, b in bounds if a < b]
        state_slots = None
        if self._has_recurrent_group:
            read_slots = column("read_slots", num_seqs)
            state_slots = StateSlots(read_slots, column("write_slots", num_tokens))
        block_tables = {
            g: BlockTable(column(f"block_ids {g}"), column(f"table_offsets {g}", num_seqs))
            for g in self._paged_groups
        }
        rope_positions = None
        if self._uses_mrope:
            rope_positions = column("rope_positions", NUM_AXES * num_tokens).view(-1, NUM_AXES)
        return ForwardBatch(
            input_ids=column("input_ids", num_tokens),
            positions=column("positions", num_tokens),
            last_visible=column("last_visible", num_tokens),
            query_start_loc=column("query_start_loc", num_seqs + 1),
            block_tables=block_tables,
            position_ranges=ranges,
            max_seq_len=self._max_model_len if for_capture else max(1, *(r.stop for r in ranges)),
            state_slots=state_slots,
            is_long=column("is_long", num_tokens),
            rope_positions=rope_positions,
        )

    def _upload(self, columns: Columns) -> None:
        """Upload the used part of each block table. The small columns go with the first."""
        names = [f"block_ids {group}" for group in self._paged_groups] or ["read_slots"]
        for index, name in enumerate(names):
            start = self._offsets[name] if index else 0
            stop = self._offsets[name] + len(columns[name]) // _INT32_BYTES
            self._device.upload(self._host_buffer[start:stop], self._device_buffer[start:stop])

    def _column(self, name: str, length: int | None = None) -> Tensor:
        """The first `length` elements of a column on the device, or all of it."""
        offset = self._offsets[name]
        return self._device_buffer[offset : offset + (length or len(self._host_columns[name]))]

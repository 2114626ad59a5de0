"""Random inputs for some sequences, and a paged cache in which their blocks are shuffled."""

from itertools import accumulate

import torch

from stoker.intmath import ceil_div
from stoker.ops.interface import BlockTable, ForwardBatch, Ops


class Paging:
    """Each sequence's input rows and block table. A chunk is (sequence, start, stop)."""

    def __init__(self, lengths, kind, widths, block_size=16):
        self.kind = kind
        self.widths = widths  # Of the operation's inputs, which are side by side in a row.
        self.block_size = block_size
        self.rows = [torch.randn(length, sum(widths)) for length in lengths]
        self.full_chunks = [(sequence, 0, length) for sequence, length in enumerate(lengths)]
        counts = [ceil_div(length, block_size) for length in lengths]
        self.tables = torch.randperm(sum(counts)).split(counts)

    def cache(self, ops: Ops, dtype):
        return ops.allocate_cache(self.kind, 0, sum(map(len, self.tables)), self.block_size, dtype)

    def inputs(self, chunks):
        rows = torch.cat([self.rows[sequence][start:stop] for sequence, start, stop in chunks])
        return rows.split(self.widths, 1)

    def batch(self, chunks) -> ForwardBatch:
        ranges = [range(start, stop) for _, start, stop in chunks]
        positions = torch.cat([torch.arange(start, stop) for _, start, stop in chunks]).int()
        tables = [self.tables[sequence] for sequence, _, _ in chunks]
        return ForwardBatch(
            input_ids=positions,
            positions=positions,
            last_visible=positions.clone(),
            query_start_loc=_offsets(ranges),
            block_tables={0: BlockTable(torch.cat(tables).int(), _offsets(tables[:-1]))},
            position_ranges=ranges,
            max_seq_len=int(positions.max()) + 1,
        )


def _offsets(runs):
    return torch.tensor([0, *accumulate(map(len, runs))]).int()

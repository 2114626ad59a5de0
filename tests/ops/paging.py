"""Random rows for some sequences, and a cache in which their blocks are shuffled."""

from itertools import accumulate

import torch

from stoker.ops.interface import Batch, BlockTable


class Paging:
    """A span is a sequence, a start and a stop."""

    def __init__(self, lengths, kind, widths, block_size=16):
        self.kind, self.widths, self.block_size = kind, widths, block_size
        self.rows = [torch.randn(length, sum(widths)) for length in lengths]
        self.whole = [(sequence, 0, length) for sequence, length in enumerate(lengths)]
        counts = [-(-length // block_size) for length in lengths]
        self.tables = torch.randperm(sum(counts)).split(counts)

    def cache(self, ops, dtype):
        return ops.cache(self.kind, 0, sum(map(len, self.tables)), self.block_size, dtype)

    def inputs(self, spans):
        return torch.cat([self.rows[s][start:stop] for s, start, stop in spans]).split(
            self.widths, 1
        )

    def batch(self, spans):
        runs = [torch.arange(start, stop) for _, start, stop in spans]
        tables, positions = [self.tables[s] for s, _, _ in spans], torch.cat(runs).int()
        table = BlockTable(torch.cat(tables).int(), _starts(tables[:-1]))
        known = [range(start, stop) for _, start, stop in spans], int(positions.max()) + 1
        return Batch(positions, positions, positions.clone(), _starts(runs), {0: table}, *known)


def _starts(runs):
    return torch.tensor([0, *accumulate(map(len, runs))]).int()

"""A step's inputs: as columns that can travel, and at fixed addresses, for replays."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.ops.interface import Batch, BlockTable, Card, StateTable
from stoker.replica.request import ON_DEVICE
from stoker.scheduler.sequence import NO_SLOT, Span

NO_ID = NO_POSITION = -1
_LINE = 64  # Kernels are compiled for the alignment of what they are given.


class Shape(NamedTuple):
    tokens: int
    sequences: int


class Inputs:
    def __init__(self, plan: MemoryPlan, sequences: int, card: Card) -> None:
        self._card, self._max_len, blocks = card, plan.max_len, -(-plan.max_len // plan.block_size)
        self._paged = [number for number, pool in enumerate(plan.pools) if not pool.recurrent]
        self._recurrent = len(self._paged) < len(plan.pools)
        sizes = dict.fromkeys(("ids", "positions", "horizons", "targets"), plan.step_tokens)
        sizes |= dict.fromkeys(("starts", "sources"), sequences + 1)
        sizes |= {f"starts {pool}": sequences for pool in self._paged}
        sizes |= {f"blocks {pool}": sequences * blocks for pool in self._paged}
        *firsts, total = accumulate((-(-n // _LINE) * _LINE for n in sizes.values()), initial=0)
        self._firsts = dict(zip(sizes, firsts, strict=True))
        self._host = Card().allocate(4 * total).view(torch.int32)
        self._fixed = self._host if card.is_host else card.allocate(4 * total).view(torch.int32)
        self._columns = {
            name: self._host[first : first + sizes[name]].numpy().data
            for name, first in self._firsts.items()
        }

    def columns(
        self,
        spans: list[Span],
        pictures: Iterable[range] = (),
        *,
        whole: bool = False,
        size: int = 0,
    ) -> dict[str, bytes]:
        """`pictures` are rows. Those of a `whole` one see each other.

        With a `size` there are that many rows and sequences. A spare row is a sequence of its own.
        """
        columns = {name: array("i") for name in self._columns}
        ids, positions = columns["ids"], columns["positions"]
        for sequence, start, stop in spans:
            columns["starts"].append(len(ids))
            positions.extend(range(start, stop))
            ids += sequence.tokens[start:stop]
            if slots := sequence.slots:
                columns["sources"].append(slots.source)
                columns["targets"].extend(
                    slots.writes.get(p + 1, NO_SLOT) for p in range(start, stop)
                )
        spare_rows, spare = max(0, size - len(ids)), max(0, size - len(spans))
        columns["starts"].extend(min(len(ids) + i, len(ids) + spare_rows) for i in range(spare + 1))
        ids.extend([NO_ID] * spare_rows)
        positions.extend([NO_POSITION] * spare_rows)
        columns["sources"].extend([NO_SLOT] * spare)
        columns["targets"].extend([NO_SLOT] * spare_rows)
        columns["horizons"] += positions
        for rows in pictures:
            ids[rows.start : rows.stop] = array("i", [NO_ID]) * len(rows)
            if whole:
                last = positions[rows.stop - 1 : rows.stop]
                columns["horizons"][rows.start : rows.stop] = last * len(rows)
        for pool in self._paged:
            blocks, starts = columns[f"blocks {pool}"], columns[f"starts {pool}"]
            for span in spans:
                starts.append(len(blocks))
                blocks += span.sequence.tables[pool].blocks
            starts.extend([0] * spare)
        return {name: values.tobytes() for name, values in columns.items()}

    def write(self, columns: dict[str, bytes]) -> Shape:
        for name, values in columns.items():
            self._columns[name].cast("B")[: len(values)] = values
        if not self._card.is_host:
            first = 0  # The small columns travel with the first table.
            for name in [f"blocks {pool}" for pool in self._paged] or ["sources"]:
                first = first and self._firsts[name]
                stop = self._firsts[name] + len(columns[name]) // 4
                self._card.upload(self._host[first:stop], self._fixed[first:stop])
                first = stop
        return Shape(len(columns["ids"]) // 4, len(columns["starts"]) // 4 - 1)

    def feed(self, shape: Shape, drawn: Tensor) -> None:
        """Put tokens that the host has not seen in the places of their stand-ins."""
        ids = self._first("ids", shape.tokens)
        tokens = drawn.index_select(0, (ON_DEVICE - ids).clamp(min=0))
        torch.where(ids <= ON_DEVICE, tokens, ids, out=ids)

    def batch(self, shape: Shape, *, replayed: bool = False) -> Batch:
        (tokens, sequences), first, positions = shape, self._first, self._columns["positions"]
        rows = pairwise(self._columns["starts"][: sequences + 1])
        spans = [range(positions[a], positions[b - 1] + 1) for a, b in rows if a < b]
        states = StateTable(first("sources", sequences), first("targets", tokens))
        return Batch(
            ids=first("ids", tokens),
            positions=first("positions", tokens),
            horizons=first("horizons", tokens),
            starts=first("starts", sequences + 1),
            tables={
                pool: BlockTable(first(f"blocks {pool}"), first(f"starts {pool}", sequences))
                for pool in self._paged
            },
            spans=spans,
            longest=self._max_len if replayed else max(1, *(span.stop for span in spans)),
            states=states if self._recurrent else None,
        )

    def _first(self, name: str, count: int | None = None) -> Tensor:
        first = self._firsts[name]
        return self._fixed[first : first + (count or len(self._columns[name]))]

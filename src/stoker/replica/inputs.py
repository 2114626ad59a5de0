"""A step's inputs: as columns that can travel, and at fixed addresses, for replays."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.ops.interface import Batch, BlockTable, StateTable
from stoker.scheduler.sequence import NO_SLOT, Span

NO_ID = -1


class Shape(NamedTuple):
    tokens: int
    sequences: int


class Inputs:
    def __init__(self, plan: MemoryPlan, max_seqs: int) -> None:
        sequences, blocks = min(max_seqs, plan.step_tokens), -(-plan.max_len // plan.block_size)
        self._paged = [number for number, pool in enumerate(plan.pools) if not pool.recurrent]
        self._recurrent = len(self._paged) < len(plan.pools)
        sizes = dict.fromkeys(("ids", "positions", "horizons", "targets"), plan.step_tokens)
        sizes |= dict.fromkeys(("starts", "sources"), sequences + 1)
        for pool in self._paged:
            sizes |= {f"blocks {pool}": sequences * blocks, f"starts {pool}": sequences}
        self._fixed = {name: np.zeros(count, np.int32) for name, count in sizes.items()}

    def columns(
        self, spans: list[Span], pictures: Iterable[range] = (), *, whole: bool = False
    ) -> dict[str, bytes]:
        """`pictures` are rows. Those of a `whole` one see each other."""
        columns = {name: array("i") for name in self._fixed}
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
        columns["starts"].append(len(ids))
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
        return {name: values.tobytes() for name, values in columns.items()}

    def write(self, columns: dict[str, bytes]) -> Shape:
        for name, values in columns.items():
            self._fixed[name].data.cast("B")[: len(values)] = values
        return Shape(len(columns["ids"]) // 4, len(columns["starts"]) // 4 - 1)

    def batch(self, shape: Shape) -> Batch:
        def first(name: str, count: int | None = None) -> Tensor:
            return torch.from_numpy(self._fixed[name][:count])

        tokens, sequences = shape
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
            states=states if self._recurrent else None,
        )

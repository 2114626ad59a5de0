"""From a step's spans to hidden states and logits."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.models.decoder import Decoder
from stoker.ops.interface import Batch, BlockTable, StateTable
from stoker.scheduler.sequence import NO_SLOT, Span


class Runner:
    """Inputs live at fixed addresses, so that a decode step can be replayed."""

    def __init__(self, model: Decoder, plan: MemoryPlan, max_seqs: int, eager: bool) -> None:
        self._model, self._eager = model, eager
        sequences, blocks = min(max_seqs, plan.step_tokens), -(-plan.max_len // plan.block_size)
        self._paged = [number for number, pool in enumerate(plan.pools) if not pool.recurrent]
        self._recurrent = len(self._paged) < len(plan.pools)
        sizes = dict.fromkeys(("ids", "positions", "horizons", "targets"), plan.step_tokens)
        sizes |= dict.fromkeys(("starts", "sources"), sequences + 1)
        for pool in self._paged:
            sizes |= {f"blocks {pool}": sequences * blocks, f"starts {pool}": sequences}
        self._inputs = {name: np.zeros(count, np.int32) for name, count in sizes.items()}
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}

    def hidden(self, spans: list[Span], features: Sequence[tuple[int, Tensor]] = ()) -> Tensor:
        """A row for every token of the spans."""
        batch = self._batch(self._write(spans), len(spans))
        batch.features = features
        if self._model.vision and self._model.vision.whole:
            for row, picture in features:
                batch.horizons[row : row + len(picture)] = batch.positions[row + len(picture) - 1]
        return self._model(batch)

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        chosen = self._model.ops.take(hidden, torch.tensor(rows, dtype=torch.int32))
        return self._model.logits(chosen)

    def last_logits(self, spans: list[Span]) -> Tensor:
        """A row for each span."""
        stops = list(accumulate(span.stop - span.start for span in spans))
        if stops[-1] == len(spans):
            return self.decode(spans)
        return self.logits(self.hidden(spans), [stop - 1 for stop in stops])

    def decode(self, spans: list[Span]) -> Tensor:
        """Logits for every token of short spans."""
        shape = self._write(spans), len(spans)
        if replay := self._replays.get(shape):
            return replay()

        def step() -> Tensor:
            return self._model.logits(self._model(self._batch(*shape)))

        if self._eager:
            return step()
        logits, self._replays[shape] = self._model.ops.record(step)
        return logits

    def _write(self, spans: list[Span]) -> int:
        columns = {name: array("i") for name in self._inputs}
        ids = columns["ids"]
        for sequence, start, stop in spans:
            columns["starts"].append(len(ids))
            columns["positions"].extend(range(start, stop))
            ids += sequence.tokens[start:stop]
            if slots := sequence.slots:
                columns["sources"].append(slots.source)
                columns["targets"].extend(
                    slots.writes.get(p + 1, NO_SLOT) for p in range(start, stop)
                )
        columns["starts"].append(len(ids))
        columns["horizons"] = columns["positions"]
        for pool in self._paged:
            blocks, starts = columns[f"blocks {pool}"], columns[f"starts {pool}"]
            for span in spans:
                starts.append(len(blocks))
                blocks += span.sequence.tables[pool].blocks
        for name, values in columns.items():
            self._inputs[name].data[: len(values)] = values
        return len(ids)

    def _batch(self, tokens: int, sequences: int) -> Batch:
        def first(name: str, count: int | None = None) -> Tensor:
            return torch.from_numpy(self._inputs[name][:count])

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

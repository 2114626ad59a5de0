"""From a step's spans to hidden states and logits."""

from array import array
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.models.decoder import Decoder
from stoker.ops.interface import Batch
from stoker.scheduler.scheduler import Span


class Runner:
    """Inputs live at fixed addresses, so that a decode step can be replayed."""

    def __init__(self, model: Decoder, plan: MemoryPlan, max_seqs: int, eager: bool) -> None:
        self._model, self._block_size, self._eager = model, plan.block_size, eager
        sequences = min(max_seqs, plan.step_tokens)
        self._inputs = {
            name: np.zeros(count, np.int32)
            for name, count in [
                *((name, plan.step_tokens) for name in ("ids", "positions", "slots")),
                *((name, sequences + 1) for name in ("starts", "block_starts")),
                ("blocks", sequences * -(-plan.max_len // plan.block_size)),
            ]
        }
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}

    def hidden(self, spans: list[Span]) -> Tensor:
        """A row for every token of the spans."""
        return self._model(self._batch(self._write(spans), len(spans)))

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
        ids, blocks, size = columns["ids"], columns["blocks"], self._block_size
        for sequence, start, stop in spans:
            table, positions = sequence.blocks, range(start, stop)
            columns["starts"].append(len(ids))
            columns["block_starts"].append(len(blocks))
            columns["positions"].extend(positions)
            columns["slots"].extend([table[p // size] * size + p % size for p in positions])
            ids += sequence.tokens[start:stop]
            blocks += table
        columns["starts"].append(len(ids))
        for name, values in columns.items():
            self._inputs[name].data[: len(values)] = values
        return len(ids)

    def _batch(self, tokens: int, sequences: int) -> Batch:
        whole = Batch(**{name: torch.from_numpy(data) for name, data in self._inputs.items()})
        return Batch(
            ids=whole.ids[:tokens],
            positions=whole.positions[:tokens],
            slots=whole.slots[:tokens],
            starts=whole.starts[: sequences + 1],
            blocks=whole.blocks,
            block_starts=whole.block_starts[:sequences],
        )

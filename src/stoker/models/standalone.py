"""Runs a model in this process, with no scheduler or worker, for comparisons with transformers.

The model's own operations run, on paged caches and state slots, as they do in a server.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stoker.config import CacheDtype
from stoker.intmath import ceil_div
from stoker.ipc.heartbeat import Heartbeat
from stoker.models.interfaces import Model
from stoker.ops.interface import BlockTable, ForwardBatch, StateSlots
from stoker.ops.interface.kv_cache import StateSpec
from stoker.weights import loader
from stoker.weights.sources import WeightSource
from stoker.weights.spec import ModelSpec

_BLOCK_SIZE = 32
_NO_SLOT = -1
_NO_TOKEN = -1

# The positions that one step computes, by the index of their sequence.
Step = dict[int, range]


def load_weights(spec: ModelSpec, source: WeightSource) -> None:
    """Load a declared model's weights, and start its back end. An accelerator must be open."""
    heartbeat = Heartbeat()
    loader.read_tensors(spec, source, heartbeat.tick)
    loader.load_matrices(spec, source, heartbeat.tick)
    spec.ops.finalize_weights()
    spec.ops.start(heartbeat)
    loader.upload_tensors(spec)


def compute_logits(
    model: Model,
    spec: ModelSpec,
    sequences: Sequence[Sequence[int]],
    chunks: Sequence[int],
    cache_dtype: CacheDtype = "float32",
) -> list[Tensor]:
    """Each sequence's logits at every position, in float32 on the host.

    The sequences share their steps. Each is prefilled in `chunks` of these sizes, and then decoded
    token by token, in steps that are captured and replayed.
    """
    runner = StandaloneRunner(model, spec, sequences, cache_dtype)
    logits: list[list[Tensor]] = [[] for _ in sequences]
    for step in plan_steps(list(map(len, sequences)), chunks):
        sizes = list(map(len, step.values()))
        result = runner.replay(step) if max(sizes) == 1 else runner.run(step)
        for index, rows in zip(step, result.split_with_sizes(sizes), strict=True):
            logits[index].append(rows)
    return [torch.cat(each) for each in logits]


def plan_steps(lengths: Sequence[int], chunks: Sequence[int]) -> Iterator[Step]:
    """The steps that take sequences of these lengths through `chunks`, and then single tokens."""
    start = 0
    sizes = iter(chunks)
    while start < max(lengths):
        stop = start + next(sizes, 1)
        yield {i: range(start, min(stop, n)) for i, n in enumerate(lengths) if start < n}
        start = stop


class StandaloneRunner:
    """Allocates a loaded model's caches for some sequences, and runs steps over them."""

    def __init__(
        self,
        model: Model,
        spec: ModelSpec,
        sequences: Sequence[Sequence[int]],
        cache_dtype: CacheDtype = "float32",
    ) -> None:
        self._model = model
        self._sequences = sequences
        self._max_seq_len = max(map(len, sequences))
        self._blocks_per_seq = ceil_div(self._max_seq_len, _BLOCK_SIZE)
        num_blocks = len(sequences) * self._blocks_per_seq
        for layer in spec.caches:
            count = len(sequences) if isinstance(layer.spec, StateSpec) else num_blocks
            layer.value = model.ops.allocate_cache(layer.spec, 0, count, _BLOCK_SIZE, cache_dtype)
        # Descending, so that no sequence's blocks are in the order of its tokens.
        self._block_ids = self._upload(list(reversed(range(num_blocks))))
        self._inputs: dict[str, Tensor] = {}
        self._ranges: list[range] = []
        self._graph: Callable[[], Tensor] | None = None

    def run(
        self,
        step: Step,
        mm_embeds: Sequence[tuple[int, Tensor]] = (),
        *,
        bidirectional_mm: bool = False,
    ) -> Tensor:
        """Run a step, and return the logits of its tokens.

        `mm_embeds` are runs of an image's embeddings, each with the first row that it replaces.
        """
        self._graph = None
        columns = self._columns(step)
        for first_row, embeds in mm_embeds:
            last_row = first_row + len(embeds) - 1
            for row in range(first_row, last_row + 1):
                columns["input_ids"][row] = _NO_TOKEN
                columns["last_visible"][row] = columns["positions"][
                    last_row if bidirectional_mm else row
                ]
        self._inputs = {name: self._upload(column) for name, column in columns.items()}
        self._ranges = list(step.values())
        return _to_host(self._forward(mm_embeds))

    def replay(self, step: Step) -> Tensor:
        """Like `run`, for a decode step. The first of each size is captured, for those after it."""
        device = self._model.ops.device
        columns = self._columns(step)
        is_captured = len(step) == len(self._ranges)
        self._ranges = list(step.values())
        if self._graph and is_captured:
            for name, column in columns.items():
                device.upload(torch.tensor(column, dtype=torch.int32), self._inputs[name])
            return _to_host(self._graph())
        self._inputs = {name: self._upload(column) for name, column in columns.items()}
        logits, self._graph = self._model.ops.capture(self._forward)
        return _to_host(logits)

    def _columns(self, step: Step) -> dict[str, list[int]]:
        threshold = self._model.long_sequence_threshold or self._max_seq_len
        return {
            "is_long": [len(self._sequences[i]) > threshold for i in step for _ in step[i]],
            "input_ids": [self._sequences[i][p] for i, each in step.items() for p in each],
            "positions": [position for each in step.values() for position in each],
            "last_visible": [position for each in step.values() for position in each],
            "query_start_loc": list(accumulate(map(len, step.values()), initial=0)),
            "table_offsets": [index * self._blocks_per_seq for index in step],
            "read_slots": [index if each.start else _NO_SLOT for index, each in step.items()],
            "write_slots": [
                index if position == each[-1] else _NO_SLOT
                for index, each in step.items()
                for position in each
            ],
        }

    def _forward(self, mm_embeds: Sequence[tuple[int, Tensor]] = ()) -> Tensor:
        inputs = self._inputs
        batch = ForwardBatch(
            input_ids=inputs["input_ids"],
            positions=inputs["positions"],
            last_visible=inputs["last_visible"],
            query_start_loc=inputs["query_start_loc"],
            block_tables={0: BlockTable(self._block_ids, inputs["table_offsets"])},
            position_ranges=self._ranges,
            max_seq_len=self._max_seq_len,
            state_slots=StateSlots(inputs["read_slots"], inputs["write_slots"]),
            mm_embeds=mm_embeds,
            is_long=inputs["is_long"],
        )
        return self._model.compute_logits(self._model(self._model.embed(batch), batch))

    def _upload(self, values: list[int]) -> Tensor:
        return self._model.ops.device.upload(torch.tensor(values, dtype=torch.int32))


def _to_host(logits: Tensor) -> Tensor:
    """A copy, since the back end reuses its buffers."""
    return logits.to("cpu", torch.float32, copy=True)

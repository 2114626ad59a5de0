"""The LoRA slots that a model declares beside its weights, and how its layers apply them.

An adapter adds a low-rank update to a module, or replaces its whole weight. The updates of all
slots are one grouped operation. A replaced weight is rare, and costs one more ordinary operation
for each slot in the batch that has one. Slots are sharded as their weights are, so tensor
parallelism needs no further collective.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from stoker.config import Dtype, LoraConfig
from stoker.ops.interface import LoraFormat, LoraHandle, LoraRows, MatrixFormat, Ops

if TYPE_CHECKING:
    from stoker.weights.spec import Weight

LoraKind = Literal["linear", "embedding", "head", "norm"]

# Embeddings and an LM head are large, so only as many slots as fit in this, and at least one, have
# room to replace them.
MAX_REPLACED_BYTES = 1 << 30


@dataclass(eq=False)
class LoraLayer:
    """The slots of one weight, whose parts are the modules that an adapter may name."""

    slots: "LoraSlots"
    kind: LoraKind
    weight: "Weight"
    modules: list[str]  # One for each of the weight's parts.
    # The worker allocates these two.
    updates: LoraHandle = None
    replacements: list[Any] = field(default_factory=list)  # By slot: a matrix handle, or a tensor.
    replaced_slots: set[int] = field(default_factory=set)  # Where a replacement is loaded.

    def apply_linear(self, out: Tensor, x: Tensor, bias: Tensor | None = None) -> None:
        """Change the output of a linear layer or an LM head, in place."""
        if rows := self.slots.rows:
            ops = self.slots.ops
            self._replace(out, rows, lambda matrix: ops.linear(x, matrix, bias))
            ops.add_lora(out, x, self.updates, rows)

    def apply_embedding(self, out: Tensor, input_ids: Tensor, vocab_start: int) -> None:
        """Change the output of an embedding lookup, in place."""
        if rows := self.slots.rows:
            ops = self.slots.ops
            self._replace(out, rows, lambda table: ops.embed(table, input_ids, vocab_start))
            ops.add_lora_embeddings(out, input_ids, vocab_start, self.updates, rows)

    def apply_rms_norm(self, out: Tensor, x: Tensor, eps: float) -> None:
        """Change the output of an RMSNorm, in place."""
        if rows := self.slots.rows:
            self._replace(out, rows, lambda weight: self.slots.ops.rms_norm(x, weight, eps))

    def _replace(self, out: Tensor, rows: LoraRows, compute: Callable[[Any], Tensor]) -> None:
        for slot in self.replaced_slots.intersection(self.slots.active_slots):
            self.slots.ops.copy_slot_rows(out, compute(self.replacements[slot]), rows, slot)


class LoraSlots:
    """One rank's slots in all layers, and which of them the rows of the current pass use."""

    def __init__(self, config: LoraConfig, ops: Ops, model_dtype: Dtype) -> None:
        self.config = config
        self.ops = ops
        self.dtype = config.lora_dtype or model_dtype
        self.layers: list[LoraLayer] = []
        self.refused_modules: set[str] = set()  # No adapter may name these, though they have slots.
        self.rows: LoraRows | None = None  # None unless a pass with adapters is under way.
        self.active_slots: Sequence[int] = ()
        self._model_dtype = model_dtype

    def declare(
        self, kind: LoraKind, weight: "Weight", modules: Sequence[str] = ()
    ) -> LoraLayer | None:
        """Give a weight slots, if any of its modules is wanted. By default, parts name those."""
        names = list(modules) or [name.removesuffix(".weight") for name in weight.parts]
        if not any(map(self.is_wanted, names)):
            return None
        self.layers.append(LoraLayer(self, kind, weight, names))
        return self.layers[-1]

    def withdraw(self, weights: Container["Weight"]) -> None:
        """Take back the slots of weights whose layers do not apply them."""
        self.layers = [layer for layer in self.layers if layer.weight not in weights]

    def is_wanted(self, module: str) -> bool:
        """Whether --lora-target-modules allows a module, and the model does."""
        if module in self.refused_modules:
            return False
        suffixes = tuple(f".{each}" for each in self.config.target_modules)
        return not suffixes or f".{module}".endswith(suffixes)

    @contextmanager
    def using(self, row_slots: Tensor, active_slots: Sequence[int]) -> Iterator[LoraRows]:
        """Within the block, layers give each row its slot's adapter."""
        self.rows, self.active_slots = LoraRows(row_slots), active_slots
        try:
            yield self.rows
        finally:
            self.rows = None

    @property
    def num_matrix_slots(self) -> int:
        """How many slots, from the first, can hold replaced embeddings and a replaced LM head.

        It goes by their whole size, so that all ranks agree.
        """
        slot_bytes = sum(
            self.ops.matrix_bytes(self._replacement_format(shape))
            for layer in self.layers
            if layer.kind in ("embedding", "head")
            for shape in layer.weight.parts.values()
        )
        return min(self.config.max_loras, max(1, MAX_REPLACED_BYTES // max(1, slot_bytes)))

    @property
    def num_bytes(self) -> int:
        """The memory of one rank's slots, in the largest pipeline stage."""
        stage_bytes = Counter[int]()
        num_matrix_slots = self.num_matrix_slots
        for layer in self.layers:
            if layer.kind == "norm":
                num_bytes = self.config.max_loras * 4 * layer.weight.shape[0]
            else:
                num_bytes = self.ops.lora_bytes(self._update_format(layer))
            if layer.kind in ("embedding", "head"):
                matrix_bytes = self.ops.matrix_bytes(self._replacement_format(layer.weight.shape))
                num_bytes += num_matrix_slots * matrix_bytes
            stage_bytes[layer.weight.pp_rank] += num_bytes
        return max(stage_bytes.values(), default=0)

    def allocate(self, layers: list[LoraLayer]) -> None:
        """Allocate the slots of these layers, which are this rank's."""
        matrices = [layer for layer in layers if layer.kind != "norm"]
        handles = self.ops.allocate_loras(list(map(self._update_format, matrices)))
        for layer, handle in zip(matrices, handles, strict=True):
            layer.updates = handle
        for layer in layers:
            if layer.kind == "norm":
                host = torch.zeros(self.config.max_loras, *layer.weight.shape)
                layer.replacements = list(self.ops.device.upload(host))
            elif layer.kind != "linear":
                formats = [self._replacement_format(layer.weight.shape)] * self.num_matrix_slots
                layer.replacements = self.ops.allocate_matrices(formats)

    def _update_format(self, layer: LoraLayer) -> LoraFormat:
        weight = layer.weight
        inputs = weight.shape[1]
        outputs = tuple(weight.local_shape(name)[0] for name in weight.parts)
        if layer.kind == "embedding":
            inputs, outputs = weight.shape[0], (weight.shape[1],)
        config = self.config
        return LoraFormat(inputs, outputs, config.max_loras, config.max_lora_rank, self.dtype)

    def _replacement_format(self, shape: Sequence[int]) -> MatrixFormat:
        return MatrixFormat(shape[0], shape[1], self._model_dtype, dtype=self._model_dtype)

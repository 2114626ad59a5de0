"""Describes which adapters a model accepts, and loads them into this rank's slots."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from stoker.ipc.lora_messages import (
    AdapterPart,
    AdapterTensor,
    LoraSupport,
    LoraTarget,
    LowRankUpdate,
    ReplacedRows,
)
from stoker.weights.lora import LoraLayer, LoraSlots
from stoker.weights.sharding import ShardSpec
from stoker.weights.spec import ModelSpec

# Raise this when the same adapter gives other bits on any back end.
NUMERICS_VERSION = 1


def describe_lora_support(spec: ModelSpec) -> LoraSupport | None:
    """What adapters a model accepts, or None without --enable-lora."""
    if spec.lora is None:
        return None
    targets = {}
    for layer in spec.lora.layers:
        for module, shape in zip(layer.modules, layer.weight.parts.values(), strict=True):
            if spec.lora.is_wanted(module):
                _, *stored_names = spec.weight_map.stored_names(f"{module}.weight")
                aliases = tuple(name.removesuffix(".weight") for name in stored_names)
                targets[module] = LoraTarget(layer.kind, shape, aliases)
    return LoraSupport(
        targets=targets,
        dtype=spec.lora.dtype,
        is_head_tied=spec.tied_head is not None,
        numerics_version=NUMERICS_VERSION,
    )


class LoraLoader:
    """Allocates a rank's slots, and writes its shard of each adapter to them."""

    def __init__(self, spec: ModelSpec, slots: LoraSlots) -> None:
        self.slots = slots
        self._ops = spec.ops
        self._layers = [layer for layer in slots.layers if spec.holds(layer.weight)]
        slots.allocate(self._layers)
        # A module's layers, each with the index of its part there.
        self._parts: dict[str, list[tuple[LoraLayer, int]]] = defaultdict(list)
        for layer in self._layers:
            for part, module in enumerate(layer.modules):
                self._parts[module].append((layer, part))
        self._replaced_modules = [frozenset[str]()] * slots.config.max_loras

    def load(self, slot: int, part: AdapterPart) -> None:
        """Load a part of an adapter. The first removes the adapter that was in the slot."""
        if part.index == 0:
            self._clear(slot)
        for change in part.changes:
            for layer, index in self._parts.get(change.module, ()):
                shard = layer.weight.shards.get(list(layer.weight.parts)[index])
                if isinstance(change, LowRankUpdate):
                    self._load_update(layer, slot, index, shard, change)
                else:
                    self._load_replacement(layer, slot, shard, change)

    def graph_key(self, active_slots: Sequence[int]) -> Hashable:
        """What decides the operations of a pass with these slots: only their replaced modules."""
        if not active_slots:
            return None
        replaced = self._replaced_modules
        return tuple((slot, replaced[slot]) for slot in active_slots if replaced[slot])

    def _clear(self, slot: int) -> None:
        self._replaced_modules[slot] = frozenset()
        for layer in self._layers:
            layer.replaced_slots.discard(slot)
            if layer.updates is not None:
                self._ops.clear_lora(layer.updates, slot)

    def _load_update(
        self, layer: LoraLayer, slot: int, part: int, shard: ShardSpec | None, update: LowRankUpdate
    ) -> None:
        a, b = _as_tensor(update.a), _as_tensor(update.b)
        # An embedding table's rows are its inputs.
        if shard and (shard.axis == 1 or layer.kind == "embedding"):
            a = torch.cat([a[:, each.start : each.stop] for each in shard.ranges], dim=1)
        elif shard:
            b = torch.cat([b[each.start : each.stop] for each in shard.ranges])
        self._ops.load_lora(layer.updates, slot, part, a, b, update.scaling)

    def _load_replacement(
        self, layer: LoraLayer, slot: int, shard: ShardSpec | None, change: ReplacedRows
    ) -> None:
        layer.replaced_slots.add(slot)
        self._replaced_modules[slot] |= {change.module}
        rows = _as_tensor(change.rows)
        if layer.kind == "norm":
            assert layer.weight.transform
            self._ops.device.upload(layer.weight.transform(rows.float()), layer.replacements[slot])
            return
        (own,) = shard.ranges if shard else (range(layer.weight.shape[0]),)
        start = max(own.start, change.first_row)
        stop = min(own.stop, change.first_row + len(rows))
        if start < stop:
            rows = rows[start - change.first_row : stop - change.first_row]
            self._ops.load_rows(layer.replacements[slot], start - own.start, rows)


def _as_tensor(tensor: AdapterTensor) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # That the bytes are not writable.
        return torch.frombuffer(tensor.data, dtype=getattr(torch, tensor.dtype)).view(tensor.shape)

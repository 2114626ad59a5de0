"""What a model's constructor declares. Nothing is read or allocated until a loader comes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import Dtype, Quantization, StoredQuantization, WeightFormat
from stoker.ops.interface import Layout, Ops
from stoker.ops.interface.quantized import PANEL, Coding
from stoker.weights.caches import LayerCache

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Weight:
    """Some of the checkpoint's tensors, joined along their first dimension."""

    parts: dict[str, Shape]  # Empty if it is derived.
    shape: Shape
    table: bool = False  # A row for each token. Int4 costs too much quality there.
    precise: bool = False  # Never quantized as it is loaded.
    dtype: Dtype | None = None  # In place of the model's.
    make: Callable[[Tensor], Tensor] | None = None
    value: Any = None  # A device's matrix, or a float32 tensor.


class Derived(NamedTuple):
    """Matrices that are computed from one stored tensor."""

    name: str
    shape: Shape
    weights: list[Weight]
    make: Callable[[Tensor], Sequence[Tensor]]


@dataclass(eq=False)
class Blueprint:
    ops: Ops
    dtype: Dtype
    quantization: Quantization | None = None
    stored_as: StoredQuantization | None = None
    codings: dict[str, Coding] = field(default_factory=dict)  # Of the parts that came quantized.
    matrices: list[Weight] = field(default_factory=list)
    tensors: list[Weight] = field(default_factory=list)
    derived: list[Derived] = field(default_factory=list)
    caches: list[LayerCache] = field(default_factory=list)
    # Patterns for tensors that a checkpoint may hold and the model does not need.
    spare: list[str] = field(default_factory=list)
    # Pairs of a declared prefix and another that a checkpoint may have in its place.
    aliases: list[tuple[str, str]] = field(default_factory=list)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of all that is read from the checkpoint."""
        weights = self.matrices + self.tensors
        shapes = {name: shape for weight in weights for name, shape in weight.parts.items()}
        return shapes | {each.name: each.shape for each in self.derived}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def weight_bytes(self) -> int:
        layouts = Counter(map(self.layout, self.matrices))
        matrices = sum(count * self.ops.matrix_bytes(layout) for layout, count in layouts.items())
        return matrices + 4 * sum(math.prod(weight.shape) for weight in self.tensors)

    def layout(self, weight: Weight) -> Layout:
        kind: WeightFormat = weight.dtype or self.dtype
        if self.quantization and not weight.precise:
            kind = "int4" if self.quantization == "w4a8" and not weight.table else "int8"
        return Layout(weight.shape[0], weight.shape[1], kind, self._pieces(weight))

    def _pieces(self, weight: Weight) -> tuple[tuple[int, Coding | None], ...]:
        pieces, end = list[tuple[int, Coding | None]](), 0
        # Float inputs make integer weights three times slower, so only float32 asks for them.
        wanted = weight.precise or (self.dtype == "float32" and not self.quantization)
        for name, shape in weight.parts.items():
            if coding := self.codings.get(name):
                exact = coding.exact and wanted
                coding = coding._replace(exact=exact, shared=coding.shared and not end % PANEL)
            if pieces and pieces[-1][1] == coding and not (coding and coding.ordered):
                pieces.pop()
            end += shape[0]
            pieces.append((end, coding))
        return tuple(pieces) if any(coding for _, coding in pieces) else ()


@dataclass(frozen=True)
class Scope:
    """A place in the checkpoint's tree of names: `scope / "mlp"` is one level down."""

    blueprint: Blueprint
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.blueprint, f"{self.prefix}{name}.")

    @property
    def ops(self) -> Ops:
        return self.blueprint.ops

    def matrix(
        self,
        outputs: dict[str, int],
        inputs: int,
        table: bool = False,
        *,
        precise: bool = False,
        dtype: Dtype | None = None,
    ) -> Weight:
        """A `precise` one is never quantized as it is loaded, nor is one with a `dtype`."""
        parts: dict[str, Shape] = {self.prefix + name: (n, inputs) for name, n in outputs.items()}
        shape = (sum(outputs.values()), inputs)
        self.blueprint.matrices.append(Weight(parts, shape, table, precise or bool(dtype), dtype))
        return self.blueprint.matrices[-1]

    def vector(self, sizes: dict[str, int]) -> Weight:
        parts: dict[str, Shape] = {self.prefix + name: (size,) for name, size in sizes.items()}
        self.blueprint.tensors.append(Weight(parts, (sum(sizes.values()),)))
        return self.blueprint.tensors[-1]

    def tensor(
        self, name: str, stored_shape: Shape, make: Callable[[Tensor], Tensor] | None = None
    ) -> Weight:
        """A contiguous float32 tensor: the stored one, or what `make` makes of it."""
        weight = Weight({self.prefix + name: stored_shape}, stored_shape, make=make)
        self.blueprint.tensors.append(weight)
        return weight

    def derived(
        self,
        name: str,
        stored_shape: Shape,
        shapes: Sequence[tuple[int, int]],
        make: Callable[[Tensor], Sequence[Tensor]],
    ) -> list[Weight]:
        """Float matrices of these shapes, which `make` makes of the whole tensor in float32."""
        weights = [Weight({}, shape, precise=True) for shape in shapes]
        self.blueprint.matrices += weights
        self.blueprint.derived.append(Derived(self.prefix + name, stored_shape, weights, make))
        return weights

    def cache(self, cache: LayerCache) -> LayerCache:
        self.blueprint.caches.append(cache)
        return cache

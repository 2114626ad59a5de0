"""What a model's constructor declares. Nothing is read or allocated until a loader comes."""

import math
from dataclasses import dataclass, field
from typing import Any

from stoker.config import Dtype, Quantization, WeightFormat
from stoker.ops.interface import Cache, Layout, Ops, PagedKV

Shape = tuple[int, ...]


@dataclass(eq=False)
class Weight:
    """One or more of the checkpoint's tensors, joined along their first dimension."""

    parts: dict[str, Shape]
    table: bool = False  # A row for each token. Int4 costs too much quality there.
    value: Any = None  # A device's matrix, or a float32 vector.

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


@dataclass(eq=False)
class LayerCache:
    kind: PagedKV
    query_width: int
    value: Cache = None


@dataclass(eq=False)
class Blueprint:
    ops: Ops
    dtype: Dtype
    quantization: Quantization | None = None
    matrices: list[Weight] = field(default_factory=list)
    vectors: list[Weight] = field(default_factory=list)
    caches: list[LayerCache] = field(default_factory=list)
    # Patterns for tensors that a checkpoint may hold and the model does not need.
    spare: list[str] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.matrices + self.vectors)

    @property
    def weight_bytes(self) -> int:
        matrices = sum(self.ops.matrix_bytes(self.layout(weight)) for weight in self.matrices)
        return matrices + 4 * sum(weight.shape[0] for weight in self.vectors)

    def layout(self, weight: Weight) -> Layout:
        kind: WeightFormat = self.dtype
        if self.quantization:
            kind = "int4" if self.quantization == "w4a8" and not weight.table else "int8"
        return Layout(weight.shape[0], weight.shape[1], kind)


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

    def matrix(self, outputs: dict[str, int], inputs: int, table: bool = False) -> Weight:
        weight = Weight(
            {self.prefix + name: (rows, inputs) for name, rows in outputs.items()}, table
        )
        self.blueprint.matrices.append(weight)
        return weight

    def vector(self, sizes: dict[str, int]) -> Weight:
        weight = Weight({self.prefix + name: (size,) for name, size in sizes.items()})
        self.blueprint.vectors.append(weight)
        return weight

    def cache(self, kind: PagedKV, query_width: int) -> LayerCache:
        self.blueprint.caches.append(LayerCache(kind, query_width))
        return self.blueprint.caches[-1]

"""What a model's constructor declares. Nothing is read or allocated until a loader comes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import Dtype, Quantization, StoredQuantization, WeightFormat
from stoker.ops.interface import Layout, Ops
from stoker.ops.interface.quantized import PANEL, Coding
from stoker.weights.caches import LayerCache
from stoker.weights.cutting import cut_coding
from stoker.weights.names import WeightMap
from stoker.weights.share import Cut, Shape, Share


@dataclass(eq=False, slots=True)
class Weight:
    """Some of the checkpoint's tensors, joined along their first dimension."""

    parts: dict[str, Shape]  # As they are stored. Empty if it is derived.
    shape: Shape  # Of what is held.
    table: bool = False  # A row for each token. Int4 costs too much quality there.
    precise: bool = False  # Never quantized as it is loaded.
    dtype: Dtype | None = None  # In place of the model's.
    make: Callable[[Tensor], Tensor] | None = None
    cuts: dict[str, Cut] = field(default_factory=dict)  # Of the parts that are not held whole.
    stage: int = 0
    ours: bool = True  # Or other ranks of that stage hold it.
    value: Any = None  # A device's matrix, or a float32 tensor.

    def held_shape(self, name: str) -> Shape:
        stored = self.parts[name]
        return self.cuts[name].shape(stored) if name in self.cuts else stored


class Derived(NamedTuple):
    """Matrices that are computed from one stored tensor."""

    name: str
    shape: Shape
    cut: Cut | None
    weights: list[Weight]
    make: Callable[[Tensor], Sequence[Tensor]]


class Tie(NamedTuple):
    """A head that config.json says is the embeddings. Both are prefixes of tensors' names."""

    embeddings: str
    head: str
    untie: Callable[[], None]  # Declares the head as a matrix of its own.


class Declared(NamedTuple):
    weights: list[Weight]
    caches: list[LayerCache]


@dataclass(eq=False)
class Blueprint:
    """Every rank declares the whole model, so that each can check and plan all of it."""

    ops: Ops
    dtype: Dtype
    share: Share = field(default_factory=Share)
    quantization: Quantization | None = None
    stored_as: StoredQuantization | None = None
    codings: dict[str, Coding] = field(default_factory=dict)  # Of the parts that came quantized.
    matrices: list[Weight] = field(default_factory=list)
    tensors: list[Weight] = field(default_factory=list)
    derived: list[Derived] = field(default_factory=list)
    caches: list[LayerCache] = field(default_factory=list)
    weight_map: WeightMap = field(default_factory=WeightMap)
    tie: Tie | None = None
    # What torch computed from the config alone. Its last bits depend on torch and the processor.
    tables: dict[str, Tensor] = field(default_factory=dict)
    # Whether a forward pass leaves a sum to torch, so that its bits may depend on those too.
    uses_torch_kernels: bool = False
    # The loader fills these in: of each tensor that it read, and of each that torch made of one.
    stored_digests: dict[tuple[str, Cut | None], bytes] = field(default_factory=dict)
    computed_digests: dict[str, bytes] = field(default_factory=dict)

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
        """In the fullest stage."""
        layouts = Counter((w.stage, self.layout(w)) for w in self.matrices if w.ours)
        stages = Counter[int]()
        for (stage, layout), count in layouts.items():
            stages[stage] += count * self.ops.matrix_bytes(layout)
        for weight in self.tensors:
            stages[weight.stage] += 4 * math.prod(weight.shape) * weight.ours
        return max(stages.values())

    def holds(self, weight: Weight) -> bool:
        return weight.ours and weight.stage == self.share.place.stage

    @contextmanager
    def collect(self) -> Iterator[Declared]:
        """What is declared meanwhile. It is filled in at the end."""
        found = Declared([], [])
        matrices, tensors, caches = len(self.matrices), len(self.tensors), len(self.caches)
        yield found
        found.weights.extend(self.matrices[matrices:] + self.tensors[tensors:])
        found.caches.extend(self.caches[caches:])

    def coding(self, weight: Weight, name: str) -> Coding | None:
        """How a part is held, if not as floats."""
        coding, cut = self.codings.get(name), weight.cuts.get(name)
        return cut_coding(coding, cut) if coding and cut else coding

    def layout(self, weight: Weight) -> Layout:
        dtype = weight.dtype or self.dtype
        kind: WeightFormat = dtype
        if self.quantization and not weight.precise:
            kind = "int4" if self.quantization == "w4a8" and not weight.table else "int8"
        return Layout(weight.shape[0], weight.shape[1], kind, self._pieces(weight), dtype)

    def _pieces(self, weight: Weight) -> tuple[tuple[int, Coding | None], ...]:
        pieces, end = list[tuple[int, Coding | None]](), 0
        # Float inputs make integer weights three times slower, so only float32 asks for them.
        wanted = weight.precise or (self.dtype == "float32" and not self.quantization)
        for name in weight.parts:
            if coding := self.coding(weight, name):
                exact = coding.exact and wanted
                coding = coding._replace(exact=exact, shared=coding.shared and not end % PANEL)
            if pieces and pieces[-1][1] == coding and not (coding and coding.ordered):
                pieces.pop()
            end += weight.held_shape(name)[0]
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

    @property
    def share(self) -> Share:
        return self.blueprint.share

    def matrix(
        self,
        outputs: dict[str, int],
        inputs: int,
        table: bool = False,
        *,
        precise: bool = False,
        dtype: Dtype | None = None,
        cuts: Sequence[Cut | None] = (),
    ) -> Weight:
        """A `precise` one is never quantized as it is loaded, nor is one with a `dtype`."""
        weight = self._joined({name: (n, inputs) for name, n in outputs.items()}, cuts)
        weight.table, weight.precise, weight.dtype = table, precise or bool(dtype), dtype
        self.blueprint.matrices.append(weight)
        return weight

    def vector(self, sizes: dict[str, int], cuts: Sequence[Cut | None] = ()) -> Weight:
        weight = self._joined({name: (size,) for name, size in sizes.items()}, cuts)
        self.blueprint.tensors.append(weight)
        return weight

    def tensor(
        self,
        name: str,
        stored_shape: Shape,
        make: Callable[[Tensor], Tensor] | None = None,
        cut: Cut | None = None,
    ) -> Weight:
        """A contiguous float32 tensor: the stored one, or what `make` makes of it."""
        weight = self._joined({name: stored_shape}, [cut])
        weight.make = make
        self.blueprint.tensors.append(weight)
        return weight

    def derived(
        self,
        name: str,
        stored_shape: Shape,
        shapes: Sequence[tuple[int, int]],
        make: Callable[[Tensor], Sequence[Tensor]],
        cut: Cut | None = None,
    ) -> list[Weight]:
        """Float matrices of these shapes, which `make` makes of the tensor in float32."""
        weights = [Weight({}, shape, precise=True) for shape in shapes]
        self.blueprint.matrices += weights
        self.blueprint.derived.append(Derived(self.prefix + name, stored_shape, cut, weights, make))
        return weights

    def cache(self, cache: LayerCache) -> LayerCache:
        self.blueprint.caches.append(cache)
        return cache

    def _joined(self, stored: dict[str, Shape], cuts: Sequence[Cut | None]) -> Weight:
        parts = {self.prefix + name: shape for name, shape in stored.items()}
        real = {
            name: cut
            for (name, shape), cut in zip(parts.items(), cuts, strict=False)
            if cut and cut.shape(shape) != shape
        }
        weight = Weight(parts, (), cuts=real)
        first, *others = map(weight.held_shape, parts)
        weight.shape = (sum(each[0] for each in (first, *others)), *first[1:]) if others else first
        return weight

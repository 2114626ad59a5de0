"""What the formats' readers share: a linear's tensors, and what a reader makes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, Stored
from stoker.config import Dtype, StoredQuantization
from stoker.errors import CheckpointError
from stoker.ops.interface.quantized import BLOCK, INPUT_MULTIPLE, Coded, Coding, Packing
from stoker.weights.cutting import cut_coded, read_levels
from stoker.weights.quantized.selection import Modules
from stoker.weights.reading import read_whole
from stoker.weights.share import Cut, Shape

SCALE_TYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def refuse(what: str) -> NoReturn:
    raise CheckpointError(
        f"The checkpoint is quantized with {what}, which Stoker cannot read.",
        "Use its 16-bit original with --quantization w8a8 or w4a8, or a format that "
        "docs/models.md lists.",
    )


def span_of(group: int | None, inputs: int) -> int:
    """With no group, it is the whole row."""
    if not group or not 0 < group < inputs:
        return -(-inputs // BLOCK) * BLOCK
    if group % BLOCK:
        refuse(f"groups of {group} inputs, and not a multiple of {BLOCK}")
    return group


@dataclass
class Module:
    """Tensors leave it as a reader takes them, so that any which are left can be refused."""

    prefix: str
    outputs: int
    inputs: int
    tensors: dict[str, Stored]

    def type_of(self, name: str) -> str | None:
        return self.tensors[name].dtype if name in self.tensors else None

    def take(self, name: str, *shapes: Shape, types: Collection[str] = FLOAT_BYTES) -> Stored:
        stored = self.tensors.pop(name, None)
        if stored is None:
            self.fail(f"{name} is missing")
        if stored.dtype not in types:
            self.fail(f"{name} is {stored.dtype}, not {' or '.join(types)}")
        if stored.shape not in shapes:
            self.fail(f"{name} is {list(stored.shape)}, not {list(shapes[0])}")
        return stored

    def skip(self, *names: str) -> None:
        for name in names:
            self.tensors.pop(name, None)

    def fail(self, problem: str) -> NoReturn:
        raise CheckpointError(
            f"The checkpoint does not match its stated quantization: {self.prefix}{problem}.",
            "Check that every file comes from the same model.",
        )


@dataclass
class Quantized:
    module: Module
    coding: Coding
    packing: Packing
    levels: Stored
    scales: Callable[[], Tensor]  # [outputs, spans]
    zeros: Callable[[], Tensor] | None = None  # Likewise, or anything that must be all 0.
    groups: Stored | None = None  # Each input's span.

    def __post_init__(self) -> None:
        if self.module.inputs % INPUT_MULTIPLE:
            refuse(f"{self.module.inputs} inputs to {self.module.prefix}weight")

    def read(self, cut: Cut | None = None) -> Coded:
        module, coding = self.module, self.coding
        scales = self.scales().float().contiguous()
        if not scales.isfinite().all():
            module.fail("weight has a scale that is not finite")
        zeros = self.zeros() if self.zeros else None
        if zeros is not None and not coding.zeros and zeros.float().any():
            module.fail("weight is said to be symmetric, but has zero points")
        zeros = zeros.to(torch.int8).contiguous() if zeros is not None and coding.zeros else None
        levels = self._levels(cut) if cut else read_whole(self.levels)
        coded = Coded(coding, self.packing, module.inputs, levels, scales, zeros, self._order())
        return cut_coded(coded, levels, cut) if cut else coded

    def _levels(self, cut: Cut) -> Tensor:
        stored = self.levels, self.packing, self.coding.bits
        return torch.cat([read_levels(*stored, cut.axis, run) for run in cut.runs]).contiguous()

    def _order(self) -> Tensor | None:
        if self.groups is None:
            return None
        groups, module = read_whole(self.groups), self.module
        order = groups.argsort(stable=True) if self.coding.ordered else torch.arange(module.inputs)
        if not torch.equal(groups[order].long(), torch.arange(module.inputs) // self.coding.span):
            module.fail("weight has a g_idx that does not fit its group size and order")
        return order.int() if self.coding.ordered else None


class Scheme(ABC):
    """A format, with the settings of one checkpoint."""

    name: StoredQuantization
    _only = _but = Modules(())

    def select(self, *, only: Iterable[str] = (), but: Iterable[str] = ()) -> None:
        """The modules that the settings say were quantized. With no `only`, all but some."""
        self._only, self._but = Modules(only), Modules(but)

    def quantizes(self, spellings: Sequence[str]) -> bool:
        """By the settings, for the module that has one of these names."""
        listed = not self._only or self._only.match(spellings)
        return listed and not self._but.match(spellings)

    @abstractmethod
    def guess(self, name: str, inputs: int) -> Coding | None:
        """For a memory plan that is made before the weights' files are there."""

    @abstractmethod
    def take(self, module: Module) -> Quantized | None:
        """None if it was left in floats. Tensors are trusted over any list of modules."""

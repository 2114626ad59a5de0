"""The base class of the quantization formats, and the types that their readers share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import NoReturn

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.config import CheckpointQuantization
from stoker.errors import CheckpointError
from stoker.intmath import ceil_div, round_up
from stoker.ops.interface.quantization import (
    IN_FEATURES_MULTIPLE,
    QUANT_BLOCK,
    Packing,
    QuantizedTensor,
    QuantSpec,
)
from stoker.ops.reference.quantization import unpack_qweight
from stoker.weights.reading import read_tensor
from stoker.weights.sharding import Shape, ShardSpec, pair_columns, shard_quantized

E4M3 = "F8_E4M3"
E8M0_DTYPES = ("F8_E8M0", "U8")  # Powers of two, which some tools store as plain bytes.
# These are not needed: Stoker scales activations dynamically, which is finer than any stored scale.
ACTIVATION_TENSORS = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "qscale_act",
)

_PLAIN_NAME = re.compile(r"[\w.]*")


def refuse_format(description: str) -> NoReturn:
    raise CheckpointError(
        f"The checkpoint is quantized with {description}, which Stoker cannot read.",
        "Use its 16-bit original with --quantization w8a8, w4a8 or fp8, or a format that "
        "docs/models.md lists.",
    )


def resolve_group_size(group_size: int | None, in_features: int) -> int:
    """The group size for the kernels. Without a usable one, a group covers the whole row."""
    if not group_size or not 0 < group_size < in_features:
        return round_up(in_features, QUANT_BLOCK)
    if group_size % QUANT_BLOCK:
        refuse_format(f"groups of {group_size} inputs, and not a multiple of {QUANT_BLOCK}")
    return group_size


def matrix_shape(stored: StoredTensor | None) -> tuple[int, int] | None:
    """The shape of a tensor, if it exists and is a matrix."""
    return (stored.shape[0], stored.shape[1]) if stored and len(stored.shape) == 2 else None


@dataclass
class StoredLinear:
    """The checkpoint's tensors for one linear layer, by the last part of their names.

    A format removes each tensor that it uses, so that any left over are reported as unexpected.
    """

    prefix: str
    out_features: int
    in_features: int
    tensors: dict[str, StoredTensor]

    def has(self, name: str) -> bool:
        return name in self.tensors

    def dtype_of(self, name: str) -> str | None:
        """The safetensors dtype of a tensor, or None if the layer does not have it."""
        return self.tensors[name].dtype if name in self.tensors else None

    def take(
        self, name: str, *shapes: Shape, dtypes: Collection[str] = FLOAT_BYTES
    ) -> StoredTensor:
        """Remove and return a tensor, which must have one of these shapes and dtypes."""
        stored = self.tensors.pop(name, None)
        if stored is None:
            self.fail(f"{name} is missing")
        if stored.dtype not in dtypes:
            self.fail(f"{name} is {stored.dtype}, not {' or '.join(dtypes)}")
        if stored.shape not in shapes:
            self.fail(f"{name} is {list(stored.shape)}, not {list(shapes[0])}")
        return stored

    def discard(self, *names: str) -> None:
        """Remove tensors that Stoker does not need, if the layer has them."""
        for name in names:
            self.tensors.pop(name, None)

    def fail(self, problem: str) -> NoReturn:
        """Raise a CheckpointError. `problem` begins with the name of one of the layer's tensors."""
        raise CheckpointError(
            f"The checkpoint does not match its stated quantization: {self.prefix}{problem}.",
            "Check that every file comes from the same model.",
        )


@dataclass
class QuantizedLinear:
    """Describes how to read one quantized linear layer, whatever its format."""

    linear: StoredLinear
    quant_spec: QuantSpec
    packing: Packing
    qweight: StoredTensor
    read_scales: Callable[[], Tensor]  # Returns [out_features, groups].
    # Returns the same shape. For a symmetric spec it may have any shape, but must be all 0.
    read_zeros: Callable[[], Tensor] | None = None
    g_idx: StoredTensor | None = None  # The quantization group of each input column.
    block_rows: int = 1  # The consecutive outputs that are known to share their scales.
    read_global_scale: Callable[[], Tensor] | None = None  # NVFP4's multiplier of every weight.

    def __post_init__(self) -> None:
        if self.linear.in_features % IN_FEATURES_MULTIPLE:
            refuse_format(f"{self.linear.in_features} inputs to {self.linear.prefix}weight")

    def read(self, shard: ShardSpec | None = None) -> QuantizedTensor:
        """Read and validate the matrix, or one rank's shard of it."""
        scales = self.read_scales().float().contiguous()
        global_scales = None
        if self.read_global_scale:
            global_scales = self.read_global_scale().reshape(1).repeat(len(scales))
        if not all(each.isfinite().all() for each in (scales, global_scales) if each is not None):
            self.linear.fail("weight has a scale that is not finite")
        full = QuantizedTensor(
            self.quant_spec,
            self.packing,
            self.linear.in_features,
            self._read_qweight(shard),
            scales,
            self._read_checked_zeros(),
            self._read_perm(),
            global_scales,
        )
        return shard_quantized(full, full.qweight, shard) if shard else full

    def _read_qweight(self, shard: ShardSpec | None) -> Tensor:
        """Read the whole qweight as it is stored, or a shard as `shard_quantized` takes it."""
        if shard is None:
            return read_tensor(self.qweight)
        if self.packing == "column_pairs":
            return read_tensor(self.qweight, pair_columns(shard))
        pieces = [self._read_unpacked(shard.axis, indices) for indices in shard.ranges]
        return torch.cat(pieces).contiguous()

    def _read_checked_zeros(self) -> Tensor | None:
        if self.read_zeros is None:
            return None
        zeros = self.read_zeros()
        if self.quant_spec.has_zeros:
            return zeros.to(torch.int8).contiguous()
        if zeros.float().any():
            self.linear.fail("weight is said to be symmetric, but has zero points")
        return None

    def _read_unpacked(self, axis: int, indices: range) -> Tensor:
        """Read a range of rows (axis 0) or columns (axis 1), as one signed byte for each value."""
        bits = self.quant_spec.bits
        per_word = 32 // bits
        # For rows and for columns: the stored axis, and the values in one element along it.
        stored_axis, per_element = {
            "bytes": ((0, 1), (1, 1)),
            "row_pairs": ((0, 2), (1, 1)),
            "row_words": ((0, 1), (1, per_word)),
            "column_words": ((1, 1), (0, per_word)),
            "interleaved_words": ((1, per_word), (0, 1)),
        }[self.packing][axis]
        elements = range(indices.start // per_element, ceil_div(indices.stop, per_element))
        packed = read_tensor(self.qweight, ShardSpec(stored_axis, (elements,)))
        unpacked = unpack_qweight(packed, self.packing, bits)
        return unpacked.narrow(axis, indices.start % per_element, len(indices))

    def _read_perm(self) -> Tensor | None:
        """Validate g_idx. With act_order, return the permutation that sorts columns by group."""
        if self.g_idx is None:
            return None
        g_idx = read_tensor(self.g_idx)
        columns = torch.arange(self.linear.in_features)
        perm = g_idx.argsort(stable=True) if self.quant_spec.act_order else columns
        if not torch.equal(g_idx[perm].long(), columns // self.quant_spec.group_size):
            self.linear.fail("weight has a g_idx that does not fit its group size and order")
        return perm.int() if self.quant_spec.act_order else None


class ModuleMatcher:
    """A list of modules from a quantization_config, such as `ignore` or `targets`.

    An entry is a regular expression after `re:`. Otherwise it is any consecutive dotted parts of
    a name, which may have wildcards or be a regular expression.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain_names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._add_pattern(entry.removeprefix("re:"))
            elif _PLAIN_NAME.fullmatch(entry):
                self._plain_names.add(entry.strip("."))
            else:
                wildcards = re.escape(entry).replace(r"\*", ".*")
                self._add_pattern(rf"{wildcards}(\.|$)")
                if "\\" in entry or ".*" in entry:
                    self._add_pattern(rf"(?:{entry})(\.|$)")

    def __bool__(self) -> bool:
        return bool(self._plain_names or self._patterns)

    def matches(self, aliases: Iterable[str]) -> bool:
        """Whether a module is listed under any of the names that a checkpoint may give it."""
        for name in aliases:
            parts = name.split(".")
            subpaths = (".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2))
            if self._plain_names and not self._plain_names.isdisjoint(subpaths):
                return True
            if any(pattern.match(name) for pattern in self._patterns):
                return True
        return False

    def _add_pattern(self, pattern: str) -> None:
        # An invalid pattern is skipped: the lists only guide an estimate, and the tensors decide.
        with suppress(re.error):
            self._patterns.append(re.compile(pattern))


class QuantConfig(ABC):
    """A quantization format, with the settings of one checkpoint."""

    name: CheckpointQuantization
    _included = ModuleMatcher(())
    _excluded = ModuleMatcher(())

    def select_modules(self, *, include: Iterable[str] = (), exclude: Iterable[str] = ()) -> None:
        """Record which modules the settings call quantized. An empty `include` means all."""
        self._included = ModuleMatcher(include)
        self._excluded = ModuleMatcher(exclude)

    def is_quantized(self, aliases: Sequence[str]) -> bool:
        """Whether the settings say that the module with these names is quantized."""
        is_included = not self._included or self._included.matches(aliases)
        return is_included and not self._excluded.matches(aliases)

    def is_listed(self, aliases: Sequence[str]) -> bool:
        """Whether the settings name this module, as they do to quantize an LM head or a gate."""
        return False

    @abstractmethod
    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec | None:
        """A module's quantization by the settings alone, to plan memory before the download."""

    @abstractmethod
    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        """The outputs and inputs that a module's tensors imply, if it has a quantized matrix."""

    @abstractmethod
    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        """Take a layer's quantized tensors out of `linear`. None if it was left in floats.

        The stored tensors decide this, and not the settings' lists of modules.
        """

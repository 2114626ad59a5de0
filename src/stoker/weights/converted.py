"""Matches a checkpoint to a model whose weight map has a converter.

A quantized layer enters the conversion as one matrix, whatever tensors its format has. If a
declared weight turns out to be some rows of such a matrix, it stays quantized.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from stoker.checkpoint.tensors import StoredTensor
from stoker.errors import CheckpointError
from stoker.ops.interface.quantization import QuantizedTensor, QuantSpec
from stoker.weights.mismatches import Mismatches
from stoker.weights.quantization.base import QuantConfig, QuantizedLinear, StoredLinear
from stoker.weights.reading import CHUNK_BYTES
from stoker.weights.sharding import ShardSpec, shard_quant_spec, shard_quantized
from stoker.weights.spec import ModelSpec
from stoker.weights.views import (
    WEIGHT_DTYPES,
    ConversionCache,
    QuantizedOrigin,
    StoredOrigin,
    StridedView,
    TensorView,
    view_whole,
)
from stoker.weights.weight_map import CheckpointConverter, ConvertedTensors


@dataclass
class QuantizedRows:
    """Consecutive rows of a quantized layer, such as the queries' in a fused QKV projection."""

    whole: QuantizedLinear
    rows: ShardSpec

    @property
    def qweight(self) -> StoredTensor:
        return self.whole.qweight

    @property
    def quant_spec(self) -> QuantSpec:
        quant_spec = shard_quant_spec(self.whole.quant_spec, self.rows)
        assert quant_spec
        return quant_spec

    def read(self, shard: ShardSpec | None = None) -> QuantizedTensor:
        rows = self.whole.read(self.rows)
        if shard is None:
            return rows
        pieces = [rows.qweight.narrow(shard.axis, each.start, len(each)) for each in shard.ranges]
        return shard_quantized(rows, torch.cat(pieces, shard.axis), shard)


class ConvertedCheckpoint:
    """The declared weights in a converted checkpoint, and what is wrong with it.

    The constructor also unties the spec's LM head, if the checkpoint has one of its own.
    """

    def __init__(
        self,
        headers: dict[str, StoredTensor],
        spec: ModelSpec,
        converter: CheckpointConverter,
        quant_config: QuantConfig | None,
        cache: ConversionCache,
    ) -> None:
        self.floats: dict[str, TensorView] = {}
        self.quantized: dict[str, QuantizedLinear | QuantizedRows] = {}
        self.files: dict[str, set[Path]] = {}
        self.mismatches = Mismatches()
        self._converter = converter

        stored = _view_checkpoint(headers, quant_config)
        converted = converter.convert(stored, spec.stored_shapes, cache)
        _resolve_tied_head(converted, spec)
        declared = spec.stored_shapes
        settled = set(declared)
        if spec.tied_head:
            settled.add(f"{spec.tied_head.head_prefix}weight")
        for name, shape in declared.items():
            if view := converted.require(name, shape, self.mismatches):
                self._add(name, view)
                self._check_ties(converted, name, view, settled)
        self.unexpected = {
            name: stored[name].origins[0].tensors[0] for name in converted.unexpected
        }
        cache.clear()

    def _add(self, name: str, view: TensorView) -> None:
        origins = view.origins
        self.files[name] = {tensor.path for origin in origins for tensor in origin.tensors}
        for origin in origins:
            if isinstance(origin, QuantizedOrigin):
                origin.get_linear()
        if quantized := _as_quantized(view):
            self.quantized[name] = quantized
        elif view.dtype in WEIGHT_DTYPES or self._converter.is_integer(name):
            self.floats[name] = view
        else:
            self.mismatches.unreadable.append(f"{origins[0].name} is {origins[0].tensors[0].dtype}")

    def _check_ties(
        self, converted: ConvertedTensors, name: str, view: TensorView, settled: Collection[str]
    ) -> None:
        """Refuse a tied parameter that is stored twice with two values: it is declared once.

        The `settled` names need no comparison: they have weights of their own, or were compared.
        """
        for tied_name in self._converter.tied_names(name):
            if tied_name in settled:
                continue
            other = converted.find(tied_name)
            if other and other != view and not _are_equal(view, other):
                raise CheckpointError(
                    f"The model ties {view.origins[0].name} to {other.origins[0].name}, "
                    "but the checkpoint has different values for them.",
                    "Check that every file comes from the same model.",
                )


def _view_checkpoint(
    headers: dict[str, StoredTensor], quant_config: QuantConfig | None
) -> dict[str, TensorView]:
    """A view of each stored tensor. A quantized layer's tensors become one, named `weight`."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in headers.items():
        last_part = name.rpartition(".")[2]
        modules[name.removesuffix(last_part)][last_part] = tensor
    views = {}
    for prefix, tensors in modules.items():
        matrix = _take_quantized(prefix, tensors, quant_config) if quant_config else None
        for last_part, tensor in tensors.items():
            name = prefix + last_part
            views[name] = view_whole(StoredOrigin(name, tensor), tensor.shape)
        if matrix:
            views[f"{prefix}weight"] = matrix
    return views


def _take_quantized(
    prefix: str, tensors: dict[str, StoredTensor], quant_config: QuantConfig
) -> TensorView | None:
    """A view of a module's matrix if that is quantized, whose tensors then leave `tensors`."""
    shape = quant_config.infer_shape(prefix, tensors)
    if shape is None:
        return None
    name, used = f"{prefix}weight", list(tensors.values())
    try:
        linear = quant_config.take_quantized(StoredLinear(prefix, *shape, tensors))
    except CheckpointError as error:
        tensors.clear()
        failure = error

        def fail() -> NoReturn:
            raise failure

        return view_whole(QuantizedOrigin(name, used, fail), shape)
    if linear is None:
        return None
    return view_whole(QuantizedOrigin(name, used, lambda: linear), shape)


def _as_quantized(view: TensorView) -> QuantizedLinear | QuantizedRows | None:
    """The quantized layer, or the whole rows of one, that a view consists of."""
    if not (isinstance(view, StridedView) and isinstance(view.origin, QuantizedOrigin)):
        return None
    whole = view.origin.get_linear()
    out_features, in_features = whole.linear.out_features, whole.linear.in_features
    if not (view.is_contiguous and view.shape[1:] == (in_features,)):
        return None
    if view.shape[0] == out_features:
        return whole
    first_row = view.offset // in_features
    return QuantizedRows(whole, ShardSpec(0, (range(first_row, first_row + view.shape[0]),)))


def _resolve_tied_head(converted: ConvertedTensors, spec: ModelSpec) -> None:
    """Untie an LM head that is stored with values of its own, as transformers does."""
    tied = spec.tied_head
    if tied is None:
        return
    embeddings = converted.find(f"{tied.embeddings_prefix}weight")
    head = converted.find(f"{tied.head_prefix}weight")
    if embeddings and head and not _are_equal(embeddings, head):
        tied.untie()
        spec.tied_head = None


def _are_equal(one: TensorView, other: TensorView) -> bool:
    """Compare two tensors a chunk at a time, and stop reading at the first difference."""
    if one.shape != other.shape:
        return False
    if any(isinstance(each, QuantizedOrigin) for each in one.origins + other.origins):
        return torch.equal(one.read().float(), other.read().float())
    if len(one.shape) != 2:
        return torch.equal(one.read(), other.read())
    num_rows, num_columns = one.shape
    step = max(1, CHUNK_BYTES // (4 * num_columns))
    chunks = (range(start, min(start + step, num_rows)) for start in range(0, num_rows, step))
    return all(
        torch.equal(one.narrow(0, rows).read(), other.narrow(0, rows).read()) for rows in chunks
    )

"""Matches a checkpoint to a model whose weight map has a converter."""

from collections.abc import Collection
from pathlib import Path

import torch

from stoker.checkpoint.tensors import StoredTensor
from stoker.errors import CheckpointError
from stoker.weights.mismatches import Mismatches
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.quantized_views import QuantizedMatrix, as_quantized, view_checkpoint
from stoker.weights.reading import CHUNK_BYTES
from stoker.weights.spec import ModelSpec
from stoker.weights.views import (
    WEIGHT_DTYPES,
    ConversionCache,
    QuantizedOrigin,
    TensorView,
)
from stoker.weights.weight_map import CheckpointConverter, ConvertedTensors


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
        self.quantized: dict[str, QuantizedMatrix] = {}
        self.files: dict[str, set[Path]] = {}
        self.mismatches = Mismatches()
        self._converter = converter

        stored = view_checkpoint(headers, quant_config)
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
        if quantized := as_quantized(view):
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

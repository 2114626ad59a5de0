"""Takes quantized layers into a conversion as views, and gets them out again still quantized.

A layer enters as one matrix, whatever tensors its format has. A weight that turns out to be some
rows of such a matrix stays quantized. Any other view of it is read as floats.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn, Protocol

import torch

from stoker.checkpoint.tensors import StoredTensor
from stoker.errors import CheckpointError
from stoker.ops.interface.quantization import IN_FEATURES_MULTIPLE, QuantizedTensor, QuantSpec
from stoker.weights.quantization.base import (
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    resolve_group_size,
)
from stoker.weights.reading import TORCH_DTYPES, tensor_bytes
from stoker.weights.sharding import ShardSpec, shard_quant_spec, shard_quantized
from stoker.weights.views import (
    QuantizedOrigin,
    StoredOrigin,
    StridedView,
    TensorView,
    concatenate,
    view_whole,
)


class QuantizedMatrix(Protocol):
    """A declared matrix that is read quantized."""

    @property
    def qweight(self) -> StoredTensor: ...

    @property
    def quant_spec(self) -> QuantSpec: ...

    def read(self, shard: ShardSpec | None = None) -> QuantizedTensor: ...


@dataclass
class _QuantizedRows:
    """Consecutive rows of a quantized matrix, such as the queries' in a fused QKV projection."""

    whole: QuantizedMatrix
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
        return _select_shard(self.whole.read(self.rows), shard)


@dataclass
class _QuantizedTranspose:
    """The transpose of an FP8 matrix that has a scale for each block."""

    stored: QuantizedLinear

    @property
    def qweight(self) -> StoredTensor:
        return self.stored.qweight

    @property
    def quant_spec(self) -> QuantSpec:
        group_size = resolve_group_size(self.stored.block_rows, self.stored.linear.out_features)
        return self.stored.quant_spec._replace(group_size=group_size)

    def read(self, shard: ShardSpec | None = None) -> QuantizedTensor:
        stored = self.stored.read()
        grid = stored.scales[:: self.stored.block_rows].T
        scales = grid.repeat_interleave(stored.spec.group_size, 0)[: stored.in_features]
        qweight = stored.qweight.T.contiguous()
        whole = QuantizedTensor(
            self.quant_spec, "bytes", qweight.shape[1], qweight, scales.contiguous(), None, None
        )
        return _select_shard(whole, shard)


def view_checkpoint(
    headers: dict[str, StoredTensor], quant_config: QuantConfig | None
) -> dict[str, TensorView]:
    """A view of each stored tensor. A quantized layer's tensors become one, named `weight`."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in headers.items():
        last_part = name.rpartition(".")[2]
        modules[name.removesuffix(last_part)][last_part] = tensor
    views = {}
    for prefix, tensors in modules.items():
        quantized = {}
        if quant_config:
            quantized = _take_stacks(prefix, tensors, quant_config)
            if matrix := _take_matrix(prefix, tensors, quant_config):
                quantized[f"{prefix}weight"] = matrix
        for last_part, tensor in tensors.items():
            name = prefix + last_part
            views[name] = view_whole(StoredOrigin(name, tensor), tensor.shape)
        views |= quantized
    return views


def as_quantized(view: TensorView) -> QuantizedMatrix | None:
    """The quantized matrix that a view consists of, if it is whole rows of one."""
    if not (isinstance(view, StridedView) and isinstance(view.origin, QuantizedOrigin)):
        return None
    stored = view.origin.get_linear()
    out_features, in_features = stored.linear.out_features, stored.linear.in_features
    whole: QuantizedMatrix
    if view.strides == (in_features, 1) and view.shape[1] == in_features:
        whole, num_rows, first_row = stored, out_features, view.offset // in_features
    elif view.strides == (1, in_features) and view.shape[1] == out_features:
        if not stored.quant_spec.panel_scales or out_features % IN_FEATURES_MULTIPLE:
            return None
        whole, num_rows, first_row = _QuantizedTranspose(stored), in_features, view.offset
    else:
        return None
    if view.shape[0] == num_rows:
        return whole
    return _QuantizedRows(whole, ShardSpec(0, (range(first_row, first_row + view.shape[0]),)))


def _take_matrix(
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


def _take_stacks(
    prefix: str, tensors: dict[str, StoredTensor], quant_config: QuantConfig
) -> dict[str, TensorView]:
    """Views of a module's stacks of FP8 experts, whose tensors then leave `tensors`."""
    stacks = {}
    for name, stack in list(tensors.items()):
        scales = tensors.get(f"{name}_scale_inv")
        if not (len(stack.shape) == 3 and stack.dtype == "F8_E4M3" and scales):
            continue
        if scales.shape[:1] != stack.shape[:1] or scales.dtype not in TORCH_DTYPES:
            continue
        experts = []
        for index in range(stack.shape[0]):
            parts = {"weight": _select(stack, index), "weight_scale_inv": _select(scales, index)}
            if expert := _take_matrix(f"{prefix}{name}.{index}.", parts, quant_config):
                experts.append(expert.unsqueeze(0))
        if experts:
            stacks[prefix + name] = concatenate(experts, 0)
            for suffix in ("", "_scale_inv", "_activation_scale"):
                tensors.pop(name + suffix, None)
    return stacks


def _select(stack: StoredTensor, index: int) -> StoredTensor:
    first = stack._replace(shape=stack.shape[1:])
    return first._replace(offset=stack.offset + index * tensor_bytes(first))


def _select_shard(matrix: QuantizedTensor, shard: ShardSpec | None) -> QuantizedTensor:
    """A shard of a matrix that has one byte for each value."""
    if shard is None:
        return matrix
    pieces = [matrix.qweight.narrow(shard.axis, each.start, len(each)) for each in shard.ranges]
    return shard_quantized(matrix, torch.cat(pieces, shard.axis), shard)

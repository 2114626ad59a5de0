"""Takes quantized layers into a conversion as views, and gets them out again still quantized.

A layer enters as one matrix, whatever tensors its format has. A weight that turns out to be some
rows of such a matrix stays quantized. Any other view of it is read as floats.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn, Protocol

from stoker.checkpoint.tensors import StoredTensor
from stoker.errors import CheckpointError
from stoker.ops.interface.quantization import IN_FEATURES_MULTIPLE, QuantizedTensor, QuantSpec
from stoker.weights.quantization.base import (
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    resolve_group_size,
)
from stoker.weights.quantization.stacks import find_stacks
from stoker.weights.reading import select_shard
from stoker.weights.sharding import ShardSpec, pair_columns, shard_quant_spec, shard_quantized
from stoker.weights.views import (
    QuantizedOrigin,
    StridedView,
    TensorView,
    concatenate,
    view_stored,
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
            quantized = take_stacks(prefix, tensors, quant_config)
            if matrix := _take_matrix(prefix, tensors, quant_config):
                quantized[f"{prefix}weight"] = matrix
        for last_part, tensor in tensors.items():
            name = prefix + last_part
            views[name] = view_stored(name, tensor)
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


def take_stacks(
    prefix: str, tensors: dict[str, StoredTensor], quant_config: QuantConfig
) -> dict[str, TensorView]:
    """Views of a module's stacks of quantized experts, whose tensors then leave `tensors`."""
    views = {}
    for stack in list(find_stacks(tensors)):
        matrices = [
            _take_matrix(f"{prefix}{stack.name}.{index}.", parts, quant_config)
            for index, parts in enumerate(stack.experts)
        ]
        if experts := [matrix.unsqueeze(0) for matrix in matrices if matrix]:
            view = concatenate(experts, 0)
            views[prefix + stack.name] = view.transpose(1, 2) if stack.is_transposed else view
            for name in stack.stored_names:
                del tensors[name]
    return views


def _select_shard(matrix: QuantizedTensor, shard: ShardSpec | None) -> QuantizedTensor:
    """A shard of a matrix that is packed as `shard_quantized` leaves it."""
    if shard is None:
        return matrix
    packed_shard = pair_columns(shard) if matrix.spec.is_fp4 else shard
    return shard_quantized(matrix, select_shard(matrix.qweight, packed_shard), shard)

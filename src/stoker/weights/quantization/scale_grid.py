"""The grid of scales that the FP8 and compressed-tensors formats store beside each weight."""

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, FLOAT_DTYPES
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import PANEL, QuantSpec
from stoker.weights.quantization.base import E8M0_DTYPES, StoredLinear, resolve_group_size
from stoker.weights.reading import read_tensor

BlockShape = tuple[int, int]  # The rows and columns that share a scale.


class ScaleGrid:
    """A layer's stored scales: one per tensor, per output channel, or per block of a given shape.

    The shape of the stored tensor tells which.
    """

    def __init__(
        self, linear: StoredLinear, name: str, block_shapes: list[BlockShape | None]
    ) -> None:
        out_features, in_features = linear.out_features, linear.in_features
        candidates = [(out_features, in_features), (1, in_features)]
        candidates += [shape for shape in block_shapes if shape and shape[1] > 0]
        block_by_grid_shape = {
            (ceil_div(out_features, rows), ceil_div(in_features, columns)): (rows, columns)
            for rows, columns in candidates
        }
        shapes = [*reversed(block_by_grid_shape), (), (1,), (out_features,)]
        shapes += [(rows, 1, columns, 1) for rows, columns in block_by_grid_shape]  # ModelOpt's.
        self.stored = linear.take(name, *shapes, dtypes=(*FLOAT_BYTES, *E8M0_DTYPES))
        shape = self.stored.shape
        self.shape = shape[::2] if len(shape) == 4 else (*shape, 1, 1)[:2]
        self._out_features = out_features
        self.block_rows, block_columns = block_by_grid_shape[self.shape[0], self.shape[1]]
        self._group_size = resolve_group_size(block_columns, in_features)

    def complete_spec(self, quant_spec: QuantSpec) -> QuantSpec:
        """Fill in the fields of a spec that depend on the scales."""
        panel_scales = self.block_rows % PANEL == 0 and quant_spec.qtype == "fp8"
        # bfloat16 holds every power of two that E8M0 does.
        scale_dtype = "float32" if panel_scales else FLOAT_DTYPES.get(self.stored.dtype, "bfloat16")
        return quant_spec._replace(
            group_size=self._group_size, scale_dtype=scale_dtype, panel_scales=panel_scales
        )

    def read_scales(self) -> Tensor:
        scales = read_tensor(self.stored)
        if self.stored.dtype in E8M0_DTYPES:
            scales = scales.view(torch.float8_e8m0fnu)
        return self.expand_rows(scales.float())

    def expand_rows(self, values: Tensor) -> Tensor:
        """Repeat a grid of scales or zero points, to give each output channel its own row."""
        expanded = values.reshape(self.shape).repeat_interleave(self.block_rows, 0)
        return expanded[: self._out_features]

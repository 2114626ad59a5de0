"""Allocating and loading weight matrices, embedding lookup and matmul in plain torch."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stoker.ops.interface.matmul import MatrixFormat, MatrixOps
from stoker.ops.interface.quantization import QuantizedTensor
from stoker.ops.reference import storage
from stoker.ops.reference.base import MAX_TEMP_FLOATS, TORCH_DTYPES, ReferenceBase
from stoker.ops.reference.quantization import quantize
from stoker.ops.reference.storage import PackedMatrices


class ReferenceMatrices(ReferenceBase, MatrixOps):
    """The weight matrix operations in plain torch."""

    def allocate_matrices(self, formats: Sequence[MatrixFormat]) -> list[PackedMatrices]:
        *offsets, total = accumulate(map(storage.matrix_bytes, formats), initial=0)
        memory = self.device.allocate_shared(total)
        return [
            storage.view_matrix(matrix_format, memory, offset)
            for matrix_format, offset in zip(formats, offsets, strict=True)
        ]

    def matrix_bytes(self, matrix_format: MatrixFormat) -> int:
        return storage.matrix_bytes(matrix_format)

    def load_rows(self, matrix: PackedMatrices, first_row: int, rows: Tensor) -> None:
        segment = matrix.segment_of(first_row)
        with self.device.copy_stream():
            if segment.spec:
                self._copy_all(
                    segment.pack(first_row, quantize(self._to_packing_device(rows), segment.spec))
                )
            else:
                self.device.upload(
                    rows, segment.qweight[0, first_row - segment.start :][: len(rows)]
                )

    def load_quantized(
        self, matrix: PackedMatrices, first_row: int, quantized: QuantizedTensor
    ) -> bool:
        with self.device.copy_stream():
            moved = [
                self._to_packing_device(each) if isinstance(each, Tensor) else each
                for each in quantized
            ]
            try:
                self._copy_all(
                    matrix.segment_of(first_row).pack(first_row, QuantizedTensor._make(moved))
                )
            except ValueError:
                return False
        return True

    def embed(self, table: PackedMatrices, input_ids: Tensor, vocab_start: int = 0) -> Tensor:
        (segment,) = table.segments
        is_remote = (input_ids < vocab_start) | (
            input_ids >= vocab_start + table.format.out_features
        )
        local_ids = (input_ids - vocab_start).masked_fill_(is_remote, 0)
        rows = segment.dequantize(local_ids, table.format.in_features)[0].contiguous()
        return rows.to(self.activation_dtype(table.format.dtype)).masked_fill(is_remote[:, None], 0)

    def linear(self, x: Tensor, weight: PackedMatrices, bias: Tensor | None = None) -> Tensor:
        out = self._batched_matmul(x[None], weight)[0]
        return out if bias is None else out + bias

    def _batched_matmul(
        self, x: Tensor, matrices: PackedMatrices, selection: Tensor | slice = slice(None)
    ) -> Tensor:
        """Multiply `x[i]` by the i-th selected matrix, dequantizing a few outputs at a time."""
        self._tick()
        # On the CPU this is the oracle, so it uses float32. An accelerator is fast only in 16 bits.
        dtype = torch.float32 if self.device.is_host else TORCH_DTYPES[matrices.format.dtype]
        x = x.to(dtype)
        in_features = matrices.format.in_features
        outs = []
        step = max(1, MAX_TEMP_FLOATS // (len(x) * in_features))
        for segment in (each.select(selection) for each in matrices.segments):
            for first in range(0, segment.stop - segment.start, step):
                outs.append(
                    x @ segment.dequantize(slice(first, first + step), in_features).to(dtype).mT
                )
        return torch.cat(outs, 2).float()

    def _to_packing_device(self, host: Tensor) -> Tensor:
        """Move a tensor to where weights are repacked, which here is the host."""
        return host

    def _copy_all(self, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        for source, target in copies:
            if source.device == target.device:
                target.copy_(source)
            else:
                self.device.upload(source, target)

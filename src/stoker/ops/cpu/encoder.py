"""A text encoder's layers, attention and pooling on the C++ kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import NO_VIEW, CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.encoder import (
    EncoderAttentionSpec,
    EncoderBatch,
    EncoderLayerWeights,
    EncoderOps,
    LinearWeights,
    NormWeights,
    Reduction,
)


class PackedEncoder(NamedTuple):
    """An encoder's layers as the kernels take them, and the sizes that a batch must fit."""

    native: _kernels.Encoder
    layers: Sequence[EncoderLayerWeights]  # Kept alive, since `native` has their addresses.
    hidden_size: int
    attention_width: int
    max_length: int | None  # Of the RoPE tables.


class CpuEncoder(CpuBase, EncoderOps):
    """The encoder operations on the C++ kernels, which run all layers in one call."""

    def encoder_attention(
        self, q: Tensor, k: Tensor, v: Tensor, spec: EncoderAttentionSpec, batch: EncoderBatch
    ) -> Tensor:
        shape = len(q), spec.num_heads * spec.head_dim
        require(q.shape == k.shape == v.shape == shape, "rows that do not fit the heads")
        if not q.stride() == k.stride() == v.stride():
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = self._buffers.new(*shape)
        self._dispatcher.encoder_attention(
            matrix_view(q),
            matrix_view(k),
            matrix_view(v),
            _native_attention(spec),
            _native_batch(batch, len(q)),
            matrix_view(out),
        )
        return out

    def reduce_rows(self, x: Tensor, starts: Tensor, stops: Tensor, reduction: Reduction) -> Tensor:
        require(starts.shape == stops.shape, "ranges without an end")
        out = self._buffers.new(starts.numel(), x.shape[1])
        self._dispatcher.reduce_rows(
            _kernels.Reduction[reduction],
            matrix_view(x),
            int_ptr(starts),
            int_ptr(stops),
            matrix_view(out),
        )
        return out

    def pack_encoder(self, layers: Sequence[EncoderLayerWeights]) -> PackedEncoder:
        hidden, width = layers[0].qkv.matrix.inputs, layers[0].output.matrix.inputs
        head_dim = layers[0].attention.head_dim
        native = _kernels.Encoder()
        for layer in layers:
            spec, cos_sin, channels = layer.attention, layer.cos_sin, layer.down.matrix.inputs
            require(
                spec.num_heads * spec.head_dim == width and spec.head_dim == head_dim,
                "rows that do not fit the heads",
            )
            require(
                cos_sin is None or cos_sin.shape[1] <= spec.head_dim,
                "a RoPE table that does not fit the heads",
            )
            native.add_layer(
                _native_attention(spec),
                _native_linear(layer.qkv, 3 * width, hidden),
                _native_linear(layer.output, hidden, width),
                _native_linear(layer.up, 2 * channels if layer.is_gated else channels, hidden),
                _native_linear(layer.down, hidden, channels),
                _native_norm(layer.attention_norm, hidden),
                _native_norm(layer.mlp_norm, hidden),
                _kernels.Activation[layer.activation],
                layer.is_pre_norm,
                layer.is_gated,
                NO_VIEW if cos_sin is None else matrix_view(cos_sin),
            )
        lengths = [len(layer.cos_sin) for layer in layers if layer.cos_sin is not None]
        return PackedEncoder(native, layers, hidden, width, min(lengths, default=None))

    def encoder_forward(self, x: Tensor, encoder: PackedEncoder, batch: EncoderBatch) -> Tensor:
        rows, hidden = x.shape
        require(hidden == encoder.hidden_size, "rows that do not fit the matrix")
        require(
            encoder.max_length is None or max(batch.lengths) <= encoder.max_length,
            "a sequence longer than the RoPE table",
        )
        qkv = self._buffers.new(rows, 3 * encoder.attention_width)
        attended = self._buffers.new(rows, encoder.attention_width)
        self._dispatcher.encoder_forward(
            encoder.native,
            _native_batch(batch, rows),
            matrix_view(x),
            matrix_view(qkv),
            matrix_view(attended),
        )
        return x


def _native_batch(batch: EncoderBatch, rows: int) -> tuple[int, int, int]:
    lengths = batch.lengths
    fits = sum(lengths) == rows == batch.positions.numel() and min(lengths) > 0
    require(
        fits and batch.query_start_loc.numel() == len(lengths) + 1,
        "sequences that do not fit the rows",
    )
    return len(lengths), int_ptr(batch.query_start_loc), int_ptr(batch.positions)


def _native_attention(spec: EncoderAttentionSpec) -> tuple[int, int, int, int, int]:
    bias = spec.relative_bias
    if bias is None:
        return spec.num_heads, spec.head_dim, spec.window, 0, 0
    reach = bias.shape[1] // 2
    require(bias.shape == (spec.num_heads, 2 * reach + 1), "a bias that does not fit the heads")
    return spec.num_heads, spec.head_dim, spec.window, float_ptr(bias), reach


def _native_linear(
    linear: LinearWeights, outputs: int, inputs: int
) -> tuple[_kernels.PackedMatrix, int]:
    matrix, bias = linear
    fits = (matrix.outputs, matrix.inputs) == (outputs, inputs)
    require(fits and (bias is None or len(bias) == outputs), "matrices that do not fit each other")
    return matrix, 0 if bias is None else float_ptr(bias)


def _native_norm(norm: NormWeights | None, width: int) -> tuple[int, int, float]:
    if norm is None:
        return 0, 0, 0.0
    require(len(norm.weight) == len(norm.bias) == width, "rows that do not fit the norm's weight")
    return float_ptr(norm.weight), float_ptr(norm.bias), norm.eps

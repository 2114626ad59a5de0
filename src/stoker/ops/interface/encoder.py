"""The operations of a text encoder: bidirectional layers over packed sequences, and pooling."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from stoker.ops.interface.matmul import MatrixHandle, MatrixOps
from stoker.ops.interface.rowwise import Activation, RowwiseOps

EncoderHandle = Any  # Opaque: a back end's own form of a stack of layers.
Reduction = Literal["mean", "max", "weighted_mean"]


class EncoderBatch(NamedTuple):
    """Whole sequences, end to end with no padding. Tensors are int32, and on the device."""

    input_ids: Tensor
    positions: Tensor  # Each token's index in its sequence.
    token_type_ids: Tensor
    query_start_loc: Tensor  # Each sequence's first row, and then the number of rows.
    lengths: Sequence[int]  # On the host. None is 0.


class LinearWeights(NamedTuple):
    """A projection's matrix and bias."""

    matrix: MatrixHandle
    bias: Tensor | None


class NormWeights(NamedTuple):
    """A LayerNorm's parameters."""

    weight: Tensor
    bias: Tensor
    eps: float


class EncoderAttentionSpec(NamedTuple):
    """Bidirectional attention within each sequence, with scores scaled by `head_dim ** -0.5`."""

    num_heads: int
    head_dim: int
    window: int = 0  # If set, a token attends to keys at most this many positions away.
    # [num_heads, 2 * reach + 1] in float32. Column `reach + key - query` is added to a scaled
    # score, and a greater distance takes the first or the last column.
    relative_bias: Tensor | None = None


class EncoderLayerWeights(NamedTuple):
    """One layer: attention and then an MLP, each added to the residual stream."""

    attention: EncoderAttentionSpec
    qkv: LinearWeights
    output: LinearWeights
    attention_norm: NormWeights | None
    up: LinearWeights
    down: LinearWeights
    mlp_norm: NormWeights
    activation: Activation
    # Whether a norm takes its sublayer's input, as in ModernBERT, or the sum, as in BERT.
    is_pre_norm: bool = False
    is_gated: bool = False  # If so, the first half of `up` is activated and multiplies the second.
    cos_sin: Tensor | None = None  # RoPE's table for every position. It pairs halves of a head.


class EncoderOps(MatrixOps, RowwiseOps):
    """Operations on an `EncoderBatch`. A sequence's bits do not depend on the others."""

    @abstractmethod
    def encoder_attention(
        self, q: Tensor, k: Tensor, v: Tensor, spec: EncoderAttentionSpec, batch: EncoderBatch
    ) -> Tensor:
        """Attention of every token over its own sequence, with no KV cache."""

    @abstractmethod
    def reduce_rows(self, x: Tensor, starts: Tensor, stops: Tensor, reduction: Reduction) -> Tensor:
        """Reduce each non-empty range of rows to one, in float32.

        `weighted_mean` gives the rows of a range the weights 1, 2, 3 and so on.
        """

    def pack_encoder(self, layers: Sequence[EncoderLayerWeights]) -> EncoderHandle:
        """Prepare loaded layers for `encoder_forward`. Keep the weights alive meanwhile."""
        return layers

    def encoder_forward(self, x: Tensor, encoder: EncoderHandle, batch: EncoderBatch) -> Tensor:
        """Run all layers on `x`, which may be overwritten.

        It is one operation so that a back end can fuse it. This form defines the result.
        """
        for layer in encoder:
            if layer.is_pre_norm:
                x = self.add(x, self._attend(self._norm(x, layer.attention_norm), layer, batch))
                x = self.add(x, self._run_mlp(self._norm(x, layer.mlp_norm), layer))
            else:
                x = self._norm(self.add(x, self._attend(x, layer, batch)), layer.attention_norm)
                x = self._norm(self.add(x, self._run_mlp(x, layer)), layer.mlp_norm)
        return x

    def _norm(self, x: Tensor, norm: NormWeights | None) -> Tensor:
        return self.layer_norm(x, *norm) if norm else x

    def _attend(self, x: Tensor, layer: EncoderLayerWeights, batch: EncoderBatch) -> Tensor:
        q, k, v = self.linear(x, *layer.qkv).chunk(3, dim=1)
        if layer.cos_sin is not None:
            cos_sin = self.index_select(layer.cos_sin, batch.positions)
            q = self.apply_rope(q, layer.attention.head_dim, 0, cos_sin, interleaved=False)
            k = self.apply_rope(k, layer.attention.head_dim, 0, cos_sin, interleaved=False)
        return self.linear(self.encoder_attention(q, k, v, layer.attention, batch), *layer.output)

    def _run_mlp(self, x: Tensor, layer: EncoderLayerWeights) -> Tensor:
        up = self.linear(x, *layer.up)
        if layer.is_gated:
            gate, multiplier = up.chunk(2, dim=1)
            return self.linear(self.activate(gate, layer.activation, multiplier), *layer.down)
        return self.linear(self.activate(up, layer.activation), *layer.down)

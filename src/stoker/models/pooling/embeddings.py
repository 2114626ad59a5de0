"""An encoder's input embeddings: of its tokens, and of their positions and token types."""

from functools import cached_property

import torch
from torch import Tensor

from stoker.ops.interface import EncoderBatch
from stoker.weights.spec import ParamScope


class WordEmbeddings:
    """The table of the tokens. It is only looked up, so quantizing it would gain no speed."""

    def __init__(self, scope: ParamScope, vocab_size: int, hidden_size: int) -> None:
        self._ops = scope.ops
        if self._ops.device.is_host:
            # Packed for a CPU's matmuls, each value of a row would be in another cache line.
            self._table = scope.declare_tensor("weight", (vocab_size, hidden_size))
        else:
            self._table = scope.declare_matrix(
                {"weight": vocab_size}, hidden_size, is_embedding=True, skip_quantization=True
            )

    def __call__(self, batch: EncoderBatch) -> Tensor:
        if self._ops.device.is_host:
            return self._ops.index_select(self._table.value, batch.input_ids)
        return self._ops.embed(self._table.value, batch.input_ids)


class PositionEmbeddings:
    """The embedding of each token's position, plus that of any token type, in one look-up.

    With a `pad_token_id`, positions are RoBERTa's: they count from that id plus 1, and a padding
    token, even within a text, has the position of that id and is not counted.
    """

    def __init__(
        self,
        scope: ParamScope,
        num_positions: int,
        num_token_types: int,
        hidden_size: int,
        pad_token_id: int | None,
    ) -> None:
        """`num_token_types` is 0 for a model without a table of them."""
        self._ops = scope.ops
        self._dtype = scope.ops.activation_dtype(scope.spec.dtype)
        self._num_positions = num_positions
        self._has_several_types = num_token_types > 1
        self._pad_token_id = pad_token_id
        self.max_len = num_positions if pad_token_id is None else num_positions - pad_token_id - 1
        self._positions = scope.declare_tensor(
            "position_embeddings.weight", (num_positions, hidden_size)
        )
        self._token_types = None
        if num_token_types:
            self._token_types = scope.declare_tensor(
                "token_type_embeddings.weight", (num_token_types, hidden_size)
            )

    def __call__(self, batch: EncoderBatch) -> Tensor:
        rows = batch.positions
        if self._pad_token_id is not None:
            rows = self._skip_padding(batch, self._pad_token_id)
        if self._has_several_types:
            rows = torch.add(rows, batch.token_type_ids, alpha=self._num_positions)
        return self._ops.index_select(self._table, rows)

    @cached_property
    def _table(self) -> Tensor:
        """The sums for each token type in turn, from the first position to that of padding."""
        table: Tensor = self._positions.value.roll(self.max_len, dims=0)
        if self._token_types:
            table = (self._token_types.value[:, None] + table).flatten(0, 1)
        return table.to(self._dtype)

    def _skip_padding(self, batch: EncoderBatch, pad_token_id: int) -> Tensor:
        # An accelerator would have to wait for this answer.
        if self._ops.device.is_host and pad_token_id not in batch.input_ids.numpy():
            return batch.positions
        is_pad = batch.input_ids == pad_token_id
        pads_before = is_pad.cumsum(0, dtype=torch.int32) - is_pad.int()
        first_rows = torch.arange(len(is_pad), device=is_pad.device) - batch.positions
        counted = batch.positions - (pads_before - pads_before[first_rows])
        return counted.masked_fill(is_pad, self._num_positions - 1)

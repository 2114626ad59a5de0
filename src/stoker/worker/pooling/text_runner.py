"""The model runner of a text encoder: from a step's texts to their pooled results."""

from array import array
from itertools import accumulate

import torch
from torch import Tensor

from stoker.ipc.engine_messages import Array
from stoker.models.pooling.interfaces import TextEncoder
from stoker.ops.interface import Device, EncoderBatch
from stoker.scheduler.text_scheduler import Text


class TextRunner:
    """Packs texts end to end, encodes them and pools them. It keeps nothing between steps."""

    def __init__(self, encoder: TextEncoder, device: Device, max_model_len: int) -> None:
        self.encoder = encoder
        self.device = device
        # Slices of these fill the inputs, with no Python for each token.
        self._positions = array("i", range(max_model_len))
        self._zeros = array("i", [0]) * max_model_len
        self._ones = array("i", [1]) * max_model_len

    def execute_model(self, texts: list[Text]) -> list[Array]:
        batch = self._pack(texts)
        hidden_states = self.encoder.encode(batch)
        return self.encoder.pooler(hidden_states, batch.lengths, [text.pooling for text in texts])

    def _pack(self, texts: list[Text]) -> EncoderBatch:
        input_ids, positions, token_type_ids = array("i"), array("i"), array("i")
        lengths = []
        for text in texts:
            length = len(text.token_ids)
            lengths.append(length)
            input_ids += text.token_ids
            positions += self._positions[:length]
            second_start = text.pooling.second_segment_start
            num_first = length if second_start is None else min(second_start, length)
            token_type_ids += self._zeros[:num_first]
            token_type_ids += self._ones[: length - num_first]
        return EncoderBatch(
            self._upload(input_ids),
            self._upload(positions),
            self._upload(token_type_ids),
            self._upload(array("i", accumulate(lengths, initial=0))),
            lengths,
        )

    def _upload(self, values: "array[int]") -> Tensor:
        return self.device.upload(torch.frombuffer(values, dtype=torch.int32))

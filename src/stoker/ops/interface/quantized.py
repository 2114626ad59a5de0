"""Weights that came quantized: each is scale * (level - zero), and stays at its stored size."""

from typing import Literal, NamedTuple

from torch import Tensor

from stoker.config import Dtype

BLOCK = 32  # A span is whole blocks of inputs.
PANEL = 16  # Outputs that may share a scale.
INPUT_MULTIPLE = 8

# For N outputs and K inputs. Bytes are signed; a word is an int32 of unsigned levels, lowest first.
Packing = Literal[
    "bytes",  # [N, K]
    "row_pairs",  # [N / 2, K]: row 2i in a byte's low half, and 2i + 1 in its high half.
    "row_words",  # [N, words]
    "column_words",  # [words, N]
    "interleaved_words",  # [K, N / 8]: outputs 0, 2, 4, 6, 1, 3, 5, 7.
]


class Coding(NamedTuple):
    levels: Literal["int8", "int4", "fp8"]
    span: int  # Inputs that share a scale.
    scales: Dtype = "float32"
    zeros: bool = False  # Or they are all 0.
    ordered: bool = False  # A span's inputs are not neighbours.
    exact: bool = True  # Or products round their inputs to int8.
    shared: bool = False  # Each panel of outputs has one scale for a span.

    @property
    def bits(self) -> int:
        return 4 if self.levels == "int4" else 8


class Coded(NamedTuple):
    """One stored matrix, in contiguous host tensors."""

    coding: Coding
    packing: Packing
    inputs: int
    levels: Tensor
    scales: Tensor  # Float32, [outputs, spans].
    zeros: Tensor | None = None  # Int8, likewise. The middle level is 0.
    order: Tensor | None = None  # Int32: the inputs, span by span.

"""Pre-quantized weights (GPTQ, AWQ, FP8 and the like), which stay at their stored size.

A weight is scale * (q - zero), where q is its entry in `qweight`.
"""

from typing import Literal, NamedTuple

from torch import Tensor

from stoker.config import Dtype

QUANT_BLOCK = 32  # A group size is a multiple of this.
PANEL = 16  # Consecutive outputs that share a scale under `panel_scales`.
IN_FEATURES_MULTIPLE = 8

# How a checkpoint packs a qweight of N outputs and K inputs. Bytes are signed. A word is an int32
# of unsigned values, lowest bits first.
Packing = Literal[
    "bytes",  # [N, K]
    "row_pairs",  # [N / 2, K]: row 2i in a byte's low half, and 2i + 1 in its high half.
    "row_words",  # [N, words]
    "column_words",  # [words, N]
    "interleaved_words",  # [K, N / 8]: outputs 0, 2, 4, 6, 1, 3, 5, 7.
]


class QuantSpec(NamedTuple):
    """How one matrix is quantized."""

    qtype: Literal["int8", "int4", "fp8"]
    group_size: int  # Inputs that share a scale.
    scale_dtype: Dtype = "float32"
    has_zeros: bool = False  # If not, every zero point is 0.
    act_order: bool = False  # GPTQ's desc_act: a group's inputs are not consecutive.
    weight_only: bool = True  # If not, matmuls quantize their activations to int8.
    panel_scales: bool = False  # Each panel of outputs shares its scales, as in block-wise FP8.

    @property
    def bits(self) -> int:
        return 4 if self.qtype == "int4" else 8


class QuantizedTensor(NamedTuple):
    """One quantized matrix as a checkpoint stores it, in contiguous host tensors."""

    spec: QuantSpec
    packing: Packing
    in_features: int
    qweight: Tensor
    scales: Tensor  # Float32, [outputs, groups].
    zeros: Tensor | None = None  # Int8, [outputs, groups], centred so that symmetric is 0.
    perm: Tensor | None = None  # Int32, for act_order: the inputs, sorted by group.

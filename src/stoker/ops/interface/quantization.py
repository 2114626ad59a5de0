"""Pre-quantized weights (GPTQ, AWQ, FP8, FP4 and the like), which stay at their stored size.

A weight is scale * (q - zero), where q is its entry in `qweight`. In NVFP4 and MXFP4, q is an E2M1
number and a scale takes one byte. An NVFP4 weight is also multiplied by a global scale.
"""

from typing import Literal, NamedTuple

from torch import Tensor

from stoker.config import Dtype

QUANT_BLOCK = 32  # A group size is a multiple of this, except NVFP4's.
PANEL = 16  # Consecutive outputs that share a scale under `panel_scales`.
IN_FEATURES_MULTIPLE = 8
# An E2M1 code is a sign bit above an index into these.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# How a checkpoint packs a qweight of N outputs and K inputs. Bytes are signed. A word is an int32
# of unsigned values, lowest bits first. An FP4 value is its E2M1 code, from 0 to 15.
Packing = Literal[
    "bytes",  # [N, K]
    "row_pairs",  # [N / 2, K]: row 2i in a byte's low half, and 2i + 1 in its high half.
    "column_pairs",  # [N, K / 2], FP4 only: input 2i in a byte's low half, and 2i + 1 in its high.
    "row_words",  # [N, words]
    "column_words",  # [words, N]
    "interleaved_words",  # [K, N / 8]: outputs 0, 2, 4, 6, 1, 3, 5, 7.
]


class QuantSpec(NamedTuple):
    """How one matrix is quantized."""

    qtype: Literal["int8", "int4", "fp8", "nvfp4", "mxfp4"]
    group_size: int  # Inputs that share a scale.
    scale_dtype: Dtype | Literal["e4m3", "e8m0"] = "float32"  # In memory.
    has_zeros: bool = False  # If not, every zero point is 0.
    act_order: bool = False  # GPTQ's desc_act: a group's inputs are not consecutive.
    weight_only: bool = True  # If not, matmuls quantize their activations to int8.
    panel_scales: bool = False  # Each panel of outputs shares its scales, as in block-wise FP8.

    @property
    def bits(self) -> int:
        return 8 if self.qtype in ("int8", "fp8") else 4

    @property
    def is_fp4(self) -> bool:
        return self.qtype in ("nvfp4", "mxfp4")


# The FP4 formats. Of their fields, only `weight_only` may be changed.
NVFP4 = QuantSpec("nvfp4", 16, "e4m3")
MXFP4 = QuantSpec("mxfp4", 32, "e8m0")


class QuantizedTensor(NamedTuple):
    """One quantized matrix as a checkpoint stores it, in contiguous host tensors."""

    spec: QuantSpec
    packing: Packing
    in_features: int
    qweight: Tensor
    scales: Tensor  # Float32, [outputs, groups]. FP4's must be exact in their `scale_dtype`.
    zeros: Tensor | None = None  # Int8, [outputs, groups], centred so that symmetric is 0.
    perm: Tensor | None = None  # Int32, for act_order: the inputs, sorted by group.
    # Float32, [outputs], for NVFP4. Each output has its own, so fused projections keep theirs.
    global_scales: Tensor | None = None

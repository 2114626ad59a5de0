"""The layers of Qwen's vision transformers. Quantized releases leave them all in floats."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from stoker.models.layers.layernorm import LayerNorm, RMSNorm
from stoker.models.layers.linear import Linear
from stoker.ops.interface.program import Instruction, Opcode, ProgramHandle, RowProgram, Strided
from stoker.weights.spec import ParamScope

NORM_EPS = 1e-6

VisionActivation = Literal["gelu", "gelu_pytorch_tanh", "quick_gelu", "silu"]


def _linear(scope: ParamScope, out_features: dict[str, int], in_features: int) -> Linear:
    return Linear(scope, out_features, in_features, bias=True, skip_quantization=True)


class VisionMLP:
    """`down(activation(up(x)))`. With three `names`, the first is a gate, as in SwiGLU.

    `sizes` are those of the input, the hidden layer and the output.
    """

    def __init__(
        self,
        scope: ParamScope,
        names: tuple[str, ...],
        sizes: tuple[int, int, int],
        activation: VisionActivation,
    ) -> None:
        self.in_features, self.intermediate_size, self.out_features = sizes
        self.ops = scope.ops
        self.activation = activation
        self.up = _linear(scope, dict.fromkeys(names[:-1], sizes[1]), self.in_features)
        self.down = _linear(scope, {names[-1]: self.out_features}, self.intermediate_size)
        self._dtype = scope.ops.activation_dtype(scope.spec.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x, *multiplier = self.up.split(x)
        return self.down(self._activate(x, *multiplier))

    def _activate(self, x: Tensor, multiplier: Tensor | None = None) -> Tensor:
        ops = self.ops
        match self.activation:
            case "silu":
                return ops.activate(x, "silu", multiplier)
            case "gelu_pytorch_tanh":
                return ops.activate(x, "gelu", multiplier)
            case "quick_gelu":
                x = ops.activate(ops.scale(x, 1.702), "sigmoid", x)
            case "gelu":
                (x,) = ops.run_program(self._exact_gelu, [x], len(x))
        return x if multiplier is None else x * multiplier

    @cached_property
    def _exact_gelu(self) -> ProgramHandle:
        """x * (1 + erf(x / sqrt(2))) / 2. The GELU of `ops.activate` is the tanh approximation."""
        size = self.intermediate_size
        x, a, b = Strided(0), Strided(size), Strided(2 * size)
        instructions = [
            Instruction(Opcode.LOAD, x.start, size, (Strided(0),)),
            Instruction(Opcode.MUL, a.start, size, (x, math.sqrt(0.5))),
            Instruction(Opcode.ERF, b.start, size, (a,)),
            Instruction(Opcode.ADD, a.start, size, (b, 1.0)),
            Instruction(Opcode.MUL, b.start, size, (a, x)),
            Instruction(Opcode.MUL, a.start, size, (b, 0.5)),
            Instruction(Opcode.STORE, 0, size, (a,)),
        ]
        return self.ops.compile_program(RowProgram(instructions, 3 * size, [(size, self._dtype)]))


class VisionBlock:
    """A pre-norm transformer layer with 2-D RoPE, in the two parts around its attention."""

    def __init__(
        self,
        scope: ParamScope,
        norm_class: type[LayerNorm] | type[RMSNorm],
        mlp: VisionMLP,
        *,
        is_windowed: bool = False,
    ) -> None:
        width = mlp.in_features
        self.ops = scope.ops
        self.is_windowed = is_windowed
        self.norm1 = norm_class(scope / "norm1", width, NORM_EPS)
        self.qkv = _linear(scope / "attn", {"qkv": 3 * width}, width)
        self.proj = _linear(scope / "attn", {"proj": width}, width)
        self.norm2 = norm_class(scope / "norm2", width, NORM_EPS)
        self.mlp = mlp

    def project(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values of these rows."""
        q, k, v = self.qkv(self.norm1(x)).chunk(3, dim=1)
        q, k = (self.ops.apply_rope(each, cos_sin.shape[1], 0, cos_sin, False) for each in (q, k))
        return q, k, v

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's output for these rows, given their attention's result."""
        x = self.ops.add(x, self.proj(attended))
        return self.ops.add(x, self.mlp(self.norm2(x)))


class PatchMerger:
    """Joins each square of neighboring patches, and projects it to one of the decoder's tokens."""

    def __init__(
        self, norm: Callable[[Tensor], Tensor], mlp: VisionMLP, *, norms_joined: bool = False
    ) -> None:
        self.norm = norm
        self.mlp = mlp
        self.norms_joined = norms_joined

    def __call__(self, x: Tensor) -> Tensor:
        joined = self.mlp.in_features
        if self.norms_joined:
            x = x.view(-1, joined)
        return self.mlp(self.norm(x).view(-1, joined))


class PositionEmbedding:
    """A square table of learned positions, which is interpolated bilinearly to an image's grid."""

    def __init__(self, scope: ParamScope, num_positions: int, width: int) -> None:
        self.side = math.isqrt(num_positions)
        self.table = scope.declare_tensor("weight", (num_positions, width))

    def __call__(self, coordinates: Tensor, grid: tuple[int, int]) -> Tensor:
        """The embeddings of the patches at these rows and columns. The corners are aligned."""
        table: Tensor = self.table.value
        embeddings = table.new_zeros(len(coordinates), table.shape[1])
        for row, row_weight in self._neighbors(coordinates[:, 0], grid[0]):
            for column, column_weight in self._neighbors(coordinates[:, 1], grid[1]):
                weight = row_weight * column_weight
                embeddings += table[row * self.side + column] * weight[:, None]
        return embeddings

    def _neighbors(self, indices: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        """Along one axis, the table's entries before and after each patch, with their weights."""
        exact = indices.to(torch.float32) * (self.side - 1) / max(size - 1, 1)
        before = exact.long()
        fraction = exact - before
        return [(before, 1 - fraction), ((before + 1).clamp(max=self.side - 1), fraction)]

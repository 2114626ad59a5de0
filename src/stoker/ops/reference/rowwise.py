"""Norms, activations, gathers and RoPE in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stoker.ops.interface.rowwise import Activation, RowwiseOps
from stoker.ops.reference.base import ReferenceBase

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "gelu_erf": torch.nn.functional.gelu,
    "relu": torch.relu,
    "tanh": torch.tanh,
}


class ReferenceRowwise(ReferenceBase, RowwiseOps):
    """The row-wise operations in plain torch."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        runs = x.reshape(len(x), -1, len(weight))
        normalized: Tensor = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        return (normalized * weight).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(
        self, x: Tensor, activation: Activation, multiplier: Tensor | None = None
    ) -> Tensor:
        out = _ACTIVATIONS[activation](x)
        return out if multiplier is None else out * multiplier

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def permute_columns(self, x: Tensor, perm: Tensor) -> Tensor:
        return x.index_select(1, perm)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def index_select(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        radians = positions[:, None].float() * inv_freq
        return torch.cat([radians.cos(), radians.sin()], dim=1) * scale

    def apply_rope(
        self, x: Tensor, head_dim: int, rope_offset: int, cos_sin: Tensor, interleaved: bool
    ) -> Tensor:
        heads = x.reshape(len(x), -1, head_dim).clone()
        rotary_dim = cos_sin.shape[1]
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        rotary = heads[..., rope_offset : rope_offset + rotary_dim]
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

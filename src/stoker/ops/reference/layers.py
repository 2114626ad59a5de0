"""Norms, activations, gathers and RoPE in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stoker.ops.interface.layers import Activation, LayerOps
from stoker.ops.reference.base import ReferenceBase

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class ReferenceLayers(ReferenceBase, LayerOps):
    """The row-wise operations in plain torch."""

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        runs = x.reshape(len(x), -1, len(gain))
        normalized: Tensor = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        return (normalized * gain).flatten(1)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, eps)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        out = _ACTIVATIONS[kind](x)
        return out if times is None else out * times

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        radians = positions[:, None].float() * frequencies
        return torch.cat([radians.cos(), radians.sin()], dim=1) * scale

    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        heads = x.reshape(len(x), -1, head_dim).clone()
        rotary_dim = angles.shape[1]
        cos, sin = angles[:, None].chunk(2, dim=-1)
        rotary = heads[..., skip : skip + rotary_dim]
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

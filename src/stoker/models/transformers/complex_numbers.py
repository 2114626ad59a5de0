"""Complex numbers as pairs of symbolic tensors, for the models that write RoPE with them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Complex:
    """The part of a complex tensor's interface that RoPE needs."""

    real: Tensor
    imag: Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    def to(self, device: torch.device) -> "Complex":
        return self

    def unsqueeze(self, dim: int) -> "Complex":
        return Complex(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))

    def __getitem__(self, index: Any) -> "Complex":
        return Complex(self.real[index], self.imag[index])

    def __mul__(self, other: "Complex | float") -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.view_as_real:
            return NotImplemented
        return torch.stack([args[0].real, args[0].imag], dim=-1)


def polar(magnitude: Tensor, angle: Tensor) -> Complex:
    return Complex(magnitude * angle.cos(), magnitude * angle.sin())


def view_as_complex(pairs: Tensor) -> Complex:
    return Complex(pairs[..., 0], pairs[..., 1])

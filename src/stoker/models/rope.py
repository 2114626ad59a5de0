"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

import math
from functools import cached_property
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from stoker.errors import CheckpointError
from stoker.ops.interface import Batch
from stoker.weights.blueprint import Scope

Positive = Annotated[float, msgspec.Meta(gt=0)]

_SCALED = ("factor", "original_max_position_embeddings", "mscale_all_dim")
# Each rope_type, and the keys that it reads beside rope_theta and partial_rotary_factor.
# Dynamic scaling starts only past the trained length, where Stoker stops.
KINDS: dict[str, tuple[str, ...]] = {
    "default": (),
    "dynamic": _SCALED,
    "linear": _SCALED,
    "llama3": (*_SCALED, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_SCALED, "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale"),
}


class Rope(msgspec.Struct, kw_only=True, frozen=True):
    """`rope_parameters`, under transformers' names."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)]
    factor: Positive = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __post_init__(self) -> None:
        if self.rope_type not in KINDS:
            raise CheckpointError(
                f"Stoker lacks the rope_type {self.rope_type!r}.", f"It has {', '.join(KINDS)}."
            )
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor is not above low_freq_factor")

    def unused_keys(self) -> list[str]:
        """Those that only other types of rope read."""
        used = KINDS[self.rope_type]
        return [key for keys in KINDS.values() for key in keys if key not in used]

    def reach(self, positions: int) -> int:
        """The longest context of a model whose config gives this many positions."""
        if self.rope_type == "yarn":
            return round(self.original_max_position_embeddings * self.factor)
        return int(positions * self.factor) if self.rope_type == "linear" else positions

    def frequencies(self, head_dim: int) -> Tensor:
        width = int(head_dim * self.partial_rotary_factor)
        # In float32 and in this order, so that long positions round as they did in training.
        plain: Tensor = 1.0 / self.rope_theta ** (torch.arange(0, width, 2).float() / width)
        match self.rope_type:
            case "linear":
                kept = torch.zeros_like(plain)
            case "llama3":
                turns = self.original_max_position_embeddings * plain / (2 * math.pi)
                band = self.high_freq_factor - self.low_freq_factor
                kept = ((turns - self.low_freq_factor) / band).clamp(0, 1)
            case "yarn":
                kept = 1 - self._yarn_ramp(width)
            case _:
                return plain
        return torch.lerp(plain / self.factor, plain, kept)

    @property
    def amplitude(self) -> float:
        """What multiplies the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1)

    @property
    def sharpening(self) -> float:
        """What latent attention multiplies its scores by."""
        stretched = self.rope_type != "default" and self.mscale_all_dim
        return self._gain(self.mscale_all_dim or 0) ** 2 if stretched else 1.0

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    def _yarn_ramp(self, width: int) -> Tensor:
        def pair_making(turns: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * turns)
            return width * math.log(period, self.rope_theta) / 2

        low, high = pair_making(self.beta_fast), pair_making(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        return ((torch.arange(width // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


class Rotary:
    """Turns the first values of each head by its token's position."""

    def __init__(self, scope: Scope, rope: Rope, head_dim: int, interleaved: bool = False) -> None:
        self.ops, self.head_dim, self.interleaved = scope.ops, head_dim, interleaved
        self._frequencies, self.amplitude = rope.frequencies(head_dim), rope.amplitude
        scope.blueprint.tables[f"{scope.prefix}frequencies"] = self._frequencies
        self.name = f"angles of {head_dim} by {rope}"  # Layers that agree compute them once.

    @cached_property
    def frequencies(self) -> Tensor:
        return self.ops.card.upload(self._frequencies)

    def __call__(self, x: Tensor, batch: Batch, head_dim: int = 0, skip: int = 0) -> Tensor:
        """The heads of `x` may be wider than the rotated part, which follows `skip` values."""
        if self.name not in batch.shared:
            angles = self.ops.angles(batch.positions, self.frequencies, self.amplitude)
            batch.shared[self.name] = angles
        angles = batch.shared[self.name]
        return self.ops.rotate(x, head_dim or self.head_dim, skip, angles, self.interleaved)

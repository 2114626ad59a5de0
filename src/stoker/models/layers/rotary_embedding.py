"""Rotary position embeddings (RoPE), and their scaling to longer contexts, such as YaRN."""

import math
from functools import cached_property
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from stoker.errors import CheckpointError
from stoker.intmath import ceil_div
from stoker.ops.interface import ForwardBatch
from stoker.weights.spec import ParamScope

PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]

_SCALING_KEYS = ("factor", "original_max_position_embeddings", "mscale_all_dim")
# Each rope_type, and the keys that it reads besides rope_theta and partial_rotary_factor.
# Dynamic scaling starts only past the trained length, which Stoker refuses to exceed.
ROPE_TYPE_KEYS: dict[str, tuple[str, ...]] = {
    "default": (),
    "dynamic": _SCALING_KEYS,
    "linear": _SCALING_KEYS,
    "llama3": (*_SCALING_KEYS, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_SCALING_KEYS, "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale"),
}


class RopeConfig(msgspec.Struct, kw_only=True, frozen=True):
    """The RoPE settings: `rope_parameters`, under transformers' names."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)]
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # M-RoPE: how many frequencies follow the time, the height and the width.
    mrope_section: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    mrope_interleaved: bool = False  # Whether the axes take turns, or each has one run.

    def __post_init__(self) -> None:
        if self.rope_type not in ROPE_TYPE_KEYS:
            raise CheckpointError(
                f"Stoker does not implement the rope_type {self.rope_type!r}.",
                f"It has {', '.join(ROPE_TYPE_KEYS)}.",
            )
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor is not above low_freq_factor")

    def unused_keys(self) -> list[str]:
        """The keys that only other rope types read."""
        used = ROPE_TYPE_KEYS[self.rope_type]
        return [key for keys in ROPE_TYPE_KEYS.values() for key in keys if key not in used]

    def max_context_len(self, max_position_embeddings: int) -> int:
        """The longest context that this scaling supports."""
        if self.rope_type == "yarn":
            return round(self.original_max_position_embeddings * self.factor)
        if self.rope_type == "linear":
            return int(max_position_embeddings * self.factor)
        return max_position_embeddings

    def frequencies(self, head_dim: int) -> Tensor:
        """The scaled inverse frequencies, one for each rotated pair of a head."""
        rotary_dim = int(head_dim * self.partial_rotary_factor)
        # In float32 and in this order, so that long positions round as they did in training.
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        inv_freq: Tensor = 1.0 / self.rope_theta**exponents
        # For each frequency: 1 leaves it as trained, and 0 divides it by the factor.
        match self.rope_type:
            case "linear":
                extrapolation = torch.zeros_like(inv_freq)
            case "llama3":
                rotations = self.original_max_position_embeddings * inv_freq / (2 * math.pi)
                band = self.high_freq_factor - self.low_freq_factor
                extrapolation = ((rotations - self.low_freq_factor) / band).clamp(0, 1)
            case "yarn":
                extrapolation = 1 - self._yarn_ramp(rotary_dim)
            case _:
                return inv_freq
        return torch.lerp(inv_freq / self.factor, inv_freq, extrapolation)

    def mrope_axes(self, head_dim: int) -> list[int]:
        """For each frequency, the axis of M-RoPE whose position it multiplies."""
        section = self.mrope_section
        num_pairs = ceil_div(int(head_dim * self.partial_rotary_factor), 2)
        if len(section) != 3 or not (self.mrope_interleaved or sum(section) == num_pairs):
            raise CheckpointError(
                f"The model's mrope_section is {list(section)}, and must be three numbers that add "
                f"up to a head's {num_pairs} frequencies.",
                "Give it in the rope_parameters or rope_scaling of config.json.",
            )
        if self.mrope_interleaved:  # Time takes the turns of an axis that has had its number.
            return [j % 3 if j // 3 < section[j % 3] else 0 for j in range(num_pairs)]
        return [axis for axis, count in enumerate(section) for _ in range(count)]

    @property
    def amplitude(self) -> float:
        """YaRN's attention factor, which multiplies the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._yarn_mscale(self.mscale) / self._yarn_mscale(self.mscale_all_dim)
        return self._yarn_mscale(1)

    @property
    def mla_softmax_scale(self) -> float:
        """The extra factor by which MLA scales its attention scores."""
        if self.rope_type == "default" or not self.mscale_all_dim:
            return 1.0
        return self._yarn_mscale(self.mscale_all_dim) ** 2

    def _yarn_mscale(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    def _yarn_ramp(self, rotary_dim: int) -> Tensor:
        """For each frequency, how much YaRN interpolates it: from 0 (not at all) to 1."""

        def correction_dim(rotations: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * rotations)
            return rotary_dim * math.log(period, self.rope_theta) / 2

        low, high = correction_dim(self.beta_fast), correction_dim(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rotary_dim - 1)
        ramp_width = high - low if high != low else 1e-3
        return ((torch.arange(rotary_dim // 2) - low) / ramp_width).clamp(0, 1)


class RotaryEmbedding:
    """Applies RoPE to queries or keys.

    With `interleaved`, adjacent values form the rotated pairs (GPT-J style). Otherwise the two
    halves do (NeoX style).
    """

    def __init__(
        self, scope: ParamScope, rope: RopeConfig, head_dim: int, interleaved: bool = False
    ) -> None:
        self.ops = scope.ops
        self.head_dim = head_dim
        self.interleaved = interleaved
        self.amplitude = rope.amplitude
        self._host_inv_freq = rope.frequencies(head_dim)
        scope.spec.computed_tables[f"{scope.prefix}frequencies"] = self._host_inv_freq
        self._mrope_axes = rope.mrope_axes(head_dim) if rope.mrope_section else []
        # Layers with the same settings share one cos/sin table in each step.
        self._cos_sin_key = f"cos_sin {head_dim} {rope}"

    @cached_property
    def inv_freq(self) -> Tensor:
        """The frequencies on the device, uploaded at first use by a worker."""
        return self.ops.device.upload(self._host_inv_freq)

    @cached_property
    def _mrope_columns(self) -> Tensor:
        """Where each column of M-RoPE's table is, among the three axes' tables side by side."""
        axes = torch.tensor(self._mrope_axes * 2, dtype=torch.int32)  # Cosines, and then sines.
        return self.ops.device.upload(axes * len(axes) + torch.arange(len(axes), dtype=torch.int32))

    def _cos_sin(self, batch: ForwardBatch) -> Tensor:
        positions = batch.rope_positions
        if positions is None:
            return self.ops.cos_sin(batch.positions, self.inv_freq, self.amplitude)
        by_axis = self.ops.cos_sin(positions.view(-1), self.inv_freq, self.amplitude)
        return self.ops.permute_columns(by_axis.view(len(positions), -1), self._mrope_columns)

    def __call__(
        self, x: Tensor, batch: ForwardBatch, head_dim: int | None = None, rope_offset: int = 0
    ) -> Tensor:
        """Rotate each head of `x`. In a wider `head_dim`, rotation begins at `rope_offset`."""
        cos_sin = batch.shared.get(self._cos_sin_key)
        if cos_sin is None:
            cos_sin = self._cos_sin(batch)
            batch.shared[self._cos_sin_key] = cos_sin
        return self.ops.apply_rope(
            x, head_dim or self.head_dim, rope_offset, cos_sin, self.interleaved
        )

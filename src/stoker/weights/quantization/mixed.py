"""A checkpoint whose modules differ in their format, or in its settings."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.checkpoint.tensors import StoredTensor
from stoker.config import CheckpointQuantization
from stoker.errors import CheckpointError
from stoker.ops.interface.quantization import QuantSpec
from stoker.weights.quantization.base import (
    ModuleMatcher,
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
)


class MixedConfig(QuantConfig):
    """Several formats, each with the modules that the settings list for it.

    The lists only guide the estimate, since tools and families name a module in different ways. A
    stored layer is read by the first of `formats` that its tensors fit.
    """

    def __init__(
        self,
        name: CheckpointQuantization,
        formats: Sequence[tuple[QuantConfig, Sequence[str]]],
        default: QuantConfig | None = None,
    ) -> None:
        self.name = name
        self._formats = [(config, ModuleMatcher(modules)) for config, modules in formats]
        self._default = default  # For the modules that no format lists.

    def is_listed(self, aliases: Sequence[str]) -> bool:
        return any(modules.matches(aliases) for _, modules in self._formats)

    def is_quantized(self, aliases: Sequence[str]) -> bool:
        return self.is_listed(aliases) or super().is_quantized(aliases)

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec | None:
        listed = (config for config, modules in self._formats if modules.matches(aliases))
        config = next(listed, self._default)
        return config.estimate_spec(aliases, in_features) if config else None

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        shapes = []
        for config, _ in self._formats:
            if shape := config.infer_shape(prefix, tensors):
                shapes.append(shape)
                if _fits(config, StoredLinear(prefix, *shape, tensors)):
                    return shape
        return shapes[0] if shapes else None

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        fitting = [config for config, _ in self._formats if _fits(config, linear)]
        # If none fits, the first that knows the tensors' names says what is wrong with them.
        for config in fitting or [config for config, _ in self._formats]:
            if quantized := config.take_quantized(linear):
                return quantized
        return None


def _fits(config: QuantConfig, linear: StoredLinear) -> bool:
    try:
        return config.take_quantized(replace(linear, tensors=dict(linear.tensors))) is not None
    except CheckpointError:
        return False

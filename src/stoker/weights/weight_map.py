"""The map between a model's tensor names and those that a checkpoint may use."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from stoker.weights.mismatches import Mismatches
    from stoker.weights.sharding import Shape
    from stoker.weights.views import ConversionCache, TensorView


class ConvertedTensors(Protocol):
    """One checkpoint's tensors, converted to the names and layouts that a model declares."""

    unexpected: Collection[str]  # The stored tensors for which the model has no place.

    def find(self, name: str) -> "TensorView | None":
        """The tensor that is stored for exactly this name, and not for one that it is tied to."""

    def require(self, name: str, shape: "Shape", mismatches: "Mismatches") -> "TensorView | None":
        """The tensor for a declared name. If there is none, `mismatches` is told why."""


class CheckpointConverter(Protocol):
    """Rules for checkpoints that differ from the declared weights in more than their prefixes."""

    def convert(
        self, stored: "dict[str, TensorView]", declared: Collection[str], cache: "ConversionCache"
    ) -> ConvertedTensors:
        """Convert the stored tensors, given by name. This reads none of them."""

    def stored_names(self, name: str) -> list[str]:
        """The names that checkpoints are known to have for a declared name."""

    def parameter_name(self, name: str) -> str:
        """The model's parameter that a declared weight is, or is a part of."""

    def tied_names(self, name: str) -> list[str]:
        """The other names of the same parameter."""

    def is_integer(self, name: str) -> bool:
        """Whether a declared tensor holds integers or booleans."""


class WeightMap:
    """A family's rules for matching a checkpoint's tensor names to the names that it declares.

    Tools save one model under different prefixes, and some save tensors that Stoker does not use.
    """

    def __init__(self) -> None:
        self.converter: CheckpointConverter | None = None  # Takes the place of any aliases.
        self._aliases: list[tuple[str, str]] = []
        self._leaf_names: dict[str, str] = {}
        self._ignored_patterns: set[str] = set()

    def add_aliases(self, prefix: str, *stored_prefixes: str) -> None:
        """Accept each of `stored_prefixes`, in this order, in place of the declared `prefix`."""
        self._aliases += [(prefix, stored_prefix) for stored_prefix in stored_prefixes]

    def add_leaf_aliases(self, **stored_names: str) -> None:
        """Accept each value in place of its keyword, as the last part of a tensor's name."""
        self._leaf_names |= {stored: name for name, stored in stored_names.items()}

    def leaf_name(self, stored_name: str) -> str:
        """The last part of a stored tensor's name, as the model declares it."""
        leaf = stored_name.rpartition(".")[2]
        return self._leaf_names.get(leaf, leaf)

    def ignore(self, pattern: str) -> None:
        """Let a checkpoint hold unused tensors whose whole name matches this regular expression."""
        self._ignored_patterns.add(pattern)

    def stored_names(self, name: str) -> list[str]:
        """The names that a checkpoint may have for a declared name or prefix, itself first."""
        if self.converter:
            return list(dict.fromkeys([name, *self.converter.stored_names(name)]))
        aliases = [
            stored_prefix + name.removeprefix(prefix)
            for prefix, stored_prefix in self._aliases
            if name.startswith(prefix)
        ]
        return [name, *aliases]

    def is_ignored(self, stored_name: str) -> bool:
        return any(re.fullmatch(pattern, stored_name) for pattern in self._ignored_patterns)

"""The map between a model's tensor names and those that a checkpoint may use."""

import re


class WeightMap:
    """A family's rules for matching a checkpoint's tensor names to the names that it declares.

    Tools save one model under different prefixes, and some save tensors that Stoker does not use.
    """

    def __init__(self) -> None:
        self._aliases: list[tuple[str, str]] = []
        self._ignored_patterns: list[str] = []

    def add_aliases(self, prefix: str, *stored_prefixes: str) -> None:
        """Accept each of `stored_prefixes`, in this order, in place of the declared `prefix`."""
        self._aliases += [(prefix, stored_prefix) for stored_prefix in stored_prefixes]

    def ignore(self, pattern: str) -> None:
        """Let a checkpoint hold unused tensors whose whole name matches this regular expression."""
        self._ignored_patterns.append(pattern)

    def stored_names(self, name: str) -> list[str]:
        """The names that a checkpoint may have for a declared name or prefix, itself first."""
        aliases = [
            stored_prefix + name.removeprefix(prefix)
            for prefix, stored_prefix in self._aliases
            if name.startswith(prefix)
        ]
        return [name, *aliases]

    def is_ignored(self, stored_name: str) -> bool:
        return any(re.fullmatch(pattern, stored_name) for pattern in self._ignored_patterns)

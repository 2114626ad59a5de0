"""The lists by which a quantization_config says which modules were quantized."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations

_PLAIN = re.compile(r"[\w.]*")


class Modules:
    """Names of modules, as quantizers write them.

    An entry is a regular expression after `re:`, or else any run of a name's dotted parts, which
    may have wildcards or be a regular expression.
    """

    def __init__(self, entries: Iterable[str] | None) -> None:
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries or ():
            if entry.startswith("re:"):
                self._add(entry.removeprefix("re:"))
            elif _PLAIN.fullmatch(entry):
                self._plain.add(entry.strip("."))
            else:
                wildcards = re.escape(entry).replace(r"\*", ".*")
                self._add(rf"{wildcards}(\.|$)")
                if "\\" in entry or ".*" in entry:
                    self._add(rf"(?:{entry})(\.|$)")

    def __bool__(self) -> bool:
        return bool(self._plain or self._patterns)

    def match(self, spellings: Iterable[str]) -> bool:
        """Whether a module is listed, under any of the names that a checkpoint may give it."""
        for name in spellings:
            parts = name.split(".")
            runs = (".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2))
            if self._plain and not self._plain.isdisjoint(runs):
                return True
            if any(pattern.match(name) for pattern in self._patterns):
                return True
        return False

    def _add(self, pattern: str) -> None:
        with suppress(re.error):  # The lists only guide an estimate; the tensors decide.
            self._patterns.append(re.compile(pattern))

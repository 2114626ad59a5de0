"""Checks on nested settings, from a JSON flag or a YAML file. No message repeats a value."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.errors import UsageError

KeyPath = tuple[str | int, ...]

_NEAR_MISS = 0.85
_KEY_NAME = re.compile(r"\W{0,8}(?:api[-_]?key|hf[-_]?token|[\w.-]{0,60})", re.I)
_BRACED_VARIABLE = r"\$\{\{? ?[A-Za-z_][^{}]{0,200}\}\}?|\$\([A-Za-z_][^()]{0,200}\)"
# In the middle of a word, as in a folder named `a$b`, only a name in capitals counts.
_VARIABLE = re.compile(rf"{_BRACED_VARIABLE}|(?<![A-Za-z0-9])\$[A-Za-z_]\w*|\$[A-Z_][A-Z0-9_]+\b")
# A generated key may hold a dollar sign, so there $NAME counts only as a word of its own, and only
# if it is written as people write names: not as a mix of small letters and digits.
_NAME = r"[A-Z][A-Z0-9]*|[A-Za-z]+[0-9]?|(?:[A-Za-z][A-Za-z0-9]*)?_\w*"
_VARIABLE_IN_SECRET = re.compile(
    rf"{_BRACED_VARIABLE}|(?:^|[-_:,\s])\$(?:{_NAME})(?:$|[-:,\s])|^%\w+%$|^\{{\{{.*\}}\}}$"
)


@dataclass(frozen=True)
class Origin:
    """Where settings were written: a flag, the lines of a file, or a flag in a file."""

    flag: str = ""
    places: Mapping[KeyPath, str] = field(default_factory=dict)  # Such as "a.yaml, line 3: ".
    root: KeyPath = ()

    def under(self, *path: str | int) -> "Origin":
        return Origin(self.flag, self.places, (*self.root, *path))

    def at(self, *path: str | int) -> str:
        """The start of a message about a key."""
        path = (*self.root, *path)
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        place = next((self.places[each] for each in prefixes if each in self.places), "")
        return f"{place}{self.flag}: " if self.flag else place


@dataclass(frozen=True)
class Schema:
    """The keys of a mapping, or of each mapping in a list."""

    used: Mapping[str, "Schema | None"]
    ignored: Collection[
        str
    ] = ()  # Real keys of vLLM, UCM or transformers that Stoker has no use for.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Wrong names, and what they mean.
    # What becomes of a key that is neither, and resembles none that is used.
    others: Literal["ignore", "refuse", "use"] = "ignore"

    def paths(self, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """Of all keys that are used, at any depth."""
        for key, inner in self.used.items():
            yield (*prefix, key)
            if inner:
                yield from inner.paths((*prefix, key))

    def knows(self, key: str) -> bool:
        names = map(fold, (*self.used, *self.ignored))
        return fold(key) in names or any(inner.knows(key) for inner in self.used.values() if inner)


def fold(key: str) -> str:
    """A key without its letter case and separators."""
    return re.sub(r"[\W_]", "", key.casefold())


def key_name(key: str) -> str:
    """A key as it may be shown: without a space after its colon, it holds its value too."""
    match = _KEY_NAME.match(key)
    name = match[0] if match else ""
    return name if name and name.isprintable() else ascii(name)


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, (*path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from walk(child, (*path, index))


def has_variable(text: str, *, secret: bool = False) -> bool:
    """Whether it holds ${NAME} or the like, which its writer expected something to expand."""
    return bool((_VARIABLE_IN_SECRET if secret else _VARIABLE).search(text))


def is_variable(text: str) -> bool:
    return bool(_VARIABLE.fullmatch(text.strip()))


def unexpanded_variable(origin: Origin, path: KeyPath) -> UsageError:
    key = next((part for part in reversed(path) if isinstance(part, str)), "the value")
    return UsageError(
        f"{origin.at(*path)}{key_name(key)} holds a variable that nothing has expanded.",
        "Write the value itself: no variable is expanded in a file, or inside single quotes.",
    )


def check_settings(value: Any, schema: Schema, origin: Origin) -> list[str]:
    """Refuses a misspelled or misplaced key, or an unexpanded variable. Returns lines to log."""
    ignored = list(_ignored_keys(value, schema, schema, origin, ()))
    return name_ignored(ignored, origin)


def name_ignored(paths: list[KeyPath], origin: Origin) -> list[str]:
    if not paths:
        return []
    names = ", ".join(dict.fromkeys(key_name(str(path[-1])) for path in paths[:100]))
    return [f"{origin.at()}ignoring keys that Stoker does not use: {names}."]


def _ignored_keys(
    value: Any, schema: Schema, whole: Schema, origin: Origin, path: KeyPath
) -> Iterator[KeyPath]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _ignored_keys(item, schema, whole, origin, (*path, index))
    if not isinstance(value, dict):
        return  # Whoever reads it says what type it should have.
    for key, child in value.items():
        here = (*path, key)
        if inner := schema.used.get(key):
            if isinstance(child, str) and has_variable(child):
                raise unexpanded_variable(origin, here)
            yield from _ignored_keys(child, inner, whole, origin, here)
        elif key in schema.used:
            for place, leaf in walk(child, here):
                if isinstance(leaf, str) and has_variable(leaf):
                    raise unexpanded_variable(origin, place)
        else:
            if key not in schema.ignored:
                _refuse_if_mistaken(key, schema, whole, origin.at(*here))
            if key in schema.ignored or schema.others == "ignore":
                _refuse_used_keys_inside(child, whole, origin, here)
                yield here


def _refuse_if_mistaken(key: str, schema: Schema, whole: Schema, place: str) -> None:
    name = key_name(key)
    if name != key and name in schema.used:
        raise UsageError(
            f"{place}{name} is joined to its value.", "Put a colon and a space between."
        )
    # The keys of this level come last, and so win over equal ones elsewhere.
    paths = {fold(path[-1]): path for path in sorted(whole.paths(), key=len, reverse=True)}
    paths |= {fold(used): (used,) for used in schema.used}
    wanted = fold(schema.aliases.get(name.lower(), name))
    # Where any key may be right, only another spelling of a known one is surely wrong.
    cutoff = 1.0 if schema.others == "use" else _NEAR_MISS
    if nearest := difflib.get_close_matches(wanted, paths, n=1, cutoff=cutoff):
        meant = paths[nearest[0]]
        if len(meant) == 1 and meant[0] in schema.used:
            raise UsageError(f"{place}the key {name} is not known.", f"Did you mean {meant[0]}?")
        raise _misplaced(name, meant, place)
    if schema.others == "refuse":
        raise UsageError(f"{place}the key {name} is not known.", f"Use {', '.join(schema.used)}.")


def _refuse_used_keys_inside(value: Any, whole: Schema, origin: Origin, path: KeyPath) -> None:
    # A key of one word, such as `type`, could be anybody's.
    paths = {fold(each[-1]): each for each in whole.paths() if "_" in each[-1]}
    for place, _ in walk(value, path):
        if place != path and (meant := paths.get(fold(str(place[-1])))):
            raise _misplaced(key_name(str(place[-1])), meant, origin.at(*place))


def _misplaced(name: str, meant: tuple[str, ...], place: str) -> UsageError:
    *parents, key = meant
    where = f"directly under {parents[-1]}" if parents else "at the top level"
    return UsageError(f"{place}{name} has no effect here.", f"Did you mean {key}, {where}?")

"""Validates the keys of nested settings, from a JSON flag or a YAML file.

No message repeats a value, which may be a secret.
"""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.errors import UsageError

KeyPath = tuple[str | int, ...]

_TYPO_SIMILARITY = 0.85
_KEY_NAME = re.compile(r"\W{0,8}(?:api[-_]?key|hf[-_]?token|[\w.-]{0,60})", re.I)
_BRACED_VARIABLE = r"\$\{\{? ?[A-Za-z_][^{}]{0,200}\}\}?|\$\([A-Za-z_][^()]{0,200}\)"
# In the middle of a word, as in a directory named `a$b`, only a name in capitals counts.
_VARIABLE = re.compile(rf"{_BRACED_VARIABLE}|(?<![A-Za-z0-9])\$[A-Za-z_]\w*|\$[A-Z_][A-Z0-9_]+\b")
# A generated key may hold a dollar sign, so there $NAME counts only as a word of its own, and only
# if it is written as people write names: not as a mix of small letters and digits.
_NAME = r"[A-Z][A-Z0-9]*|[A-Za-z]+[0-9]?|(?:[A-Za-z][A-Za-z0-9]*)?_\w*"
_VARIABLE_IN_SECRET = re.compile(
    rf"{_BRACED_VARIABLE}|(?:^|[-_:,\s])\$(?:{_NAME})(?:$|[-:,\s])|^%\w+%$|^\{{\{{.*\}}\}}$"
)


@dataclass(frozen=True)
class Origin:
    """Where settings were written, for error messages: a flag, a file, or a flag in a file."""

    flag: str = ""
    locations: Mapping[KeyPath, str] = field(default_factory=dict)  # Such as "a.yaml, line 3: ".
    root: KeyPath = ()

    def under(self, *path: str | int) -> "Origin":
        """Return the origin of the settings nested at `path`."""
        return Origin(self.flag, self.locations, (*self.root, *path))

    def prefix(self, *path: str | int) -> str:
        """Return the prefix of a message about the key at `path`: its file, line and flag."""
        path = (*self.root, *path)
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        location = next((self.locations[each] for each in prefixes if each in self.locations), "")
        return f"{location}{self.flag}: " if self.flag else location


@dataclass(frozen=True)
class KeySchema:
    """The known keys of a mapping, or of each mapping in a list."""

    used: Mapping[str, "KeySchema | None"]
    ignored: Collection[str] = ()  # Real keys of vLLM, UCM or transformers that are not used.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Wrong names, and what they mean.
    # What to do with an unknown key that resembles no used one.
    others: Literal["ignore", "refuse", "use"] = "ignore"

    def paths(self, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """Yield the path of every used key, at any depth."""
        for key, inner in self.used.items():
            yield (*prefix, key)
            if inner:
                yield from inner.paths((*prefix, key))

    def has_key(self, key: str) -> bool:
        """Whether the key is used or ignored at any depth, whatever its case and separators."""
        names = map(normalize_key, (*self.used, *self.ignored))
        return normalize_key(key) in names or any(
            inner.has_key(key) for inner in self.used.values() if inner
        )


def normalize_key(key: str) -> str:
    """Return a key in lower case and without separators, for comparing spellings."""
    return re.sub(r"[\W_]", "", key.casefold())


def safe_key_name(key: str) -> str:
    """Return the part of a key that is safe to show: a mistyped `key:value` includes its value."""
    match = _KEY_NAME.match(key)
    name = match[0] if match else ""
    return name if name and name.isprintable() else ascii(name)


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield a nested value and everything inside it, each with its path."""
    yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, (*path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from walk(child, (*path, index))


def has_variable(text: str, *, is_secret: bool = False) -> bool:
    """Whether the text holds ${NAME} or the like, which its author expected to be expanded."""
    return bool((_VARIABLE_IN_SECRET if is_secret else _VARIABLE).search(text))


def is_variable(text: str) -> bool:
    """Whether the text is one variable and nothing else."""
    return bool(_VARIABLE.fullmatch(text.strip()))


def unexpanded_variable(origin: Origin, path: KeyPath) -> UsageError:
    """Make the error for a variable in the value at `path`."""
    key = next((part for part in reversed(path) if isinstance(part, str)), "the value")
    return UsageError(
        f"{origin.prefix(*path)}{safe_key_name(key)} holds a variable that nothing has expanded.",
        "Write the value itself: no variable is expanded in a file, or inside single quotes.",
    )


def check_settings(value: Any, schema: KeySchema, origin: Origin) -> list[str]:
    """Refuse a misspelled or misplaced key or an unexpanded variable, and return the warnings."""
    ignored = list(_find_ignored_keys(value, schema, schema, origin, ()))
    return describe_ignored_keys(ignored, origin)


def describe_ignored_keys(paths: list[KeyPath], origin: Origin) -> list[str]:
    """Return one warning that lists the ignored keys, or none if there are none."""
    if not paths:
        return []
    names = ", ".join(dict.fromkeys(safe_key_name(str(path[-1])) for path in paths[:100]))
    return [f"{origin.prefix()}ignoring keys that Stoker does not use: {names}."]


def _find_ignored_keys(
    value: Any, schema: KeySchema, root_schema: KeySchema, origin: Origin, path: KeyPath
) -> Iterator[KeyPath]:
    """Validate `value` against `schema`, and yield the paths of the keys that are not used."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _find_ignored_keys(item, schema, root_schema, origin, (*path, index))
    if not isinstance(value, dict):
        return  # Its type is checked where it is used.
    for key, child in value.items():
        key_path = (*path, key)
        if inner := schema.used.get(key):
            if isinstance(child, str) and has_variable(child):
                raise unexpanded_variable(origin, key_path)
            yield from _find_ignored_keys(child, inner, root_schema, origin, key_path)
        elif key in schema.used:
            for leaf_path, leaf in walk(child, key_path):
                if isinstance(leaf, str) and has_variable(leaf):
                    raise unexpanded_variable(origin, leaf_path)
        else:
            if key not in schema.ignored:
                _refuse_if_mistaken(key, schema, root_schema, origin.prefix(*key_path))
            if key in schema.ignored or schema.others == "ignore":
                _refuse_used_keys_inside(child, root_schema, origin, key_path)
                yield key_path


def _refuse_if_mistaken(key: str, schema: KeySchema, root_schema: KeySchema, location: str) -> None:
    """Raise UsageError if an unknown key resembles a used one, or the schema allows no others."""
    name = safe_key_name(key)
    if name != key and name in schema.used:
        raise UsageError(
            f"{location}{name} is joined to its value.", "Put a colon and a space between."
        )
    # The keys of this level come last, and so win over equal ones elsewhere.
    paths = {
        normalize_key(path[-1]): path for path in sorted(root_schema.paths(), key=len, reverse=True)
    }
    paths |= {normalize_key(used): (used,) for used in schema.used}
    wanted = normalize_key(schema.aliases.get(name.lower(), name))
    # If any key is allowed, only another spelling of a known one is surely a mistake.
    cutoff = 1.0 if schema.others == "use" else _TYPO_SIMILARITY
    if nearest := difflib.get_close_matches(wanted, paths, n=1, cutoff=cutoff):
        intended = paths[nearest[0]]
        if len(intended) == 1 and intended[0] in schema.used:
            raise UsageError(
                f"{location}the key {name} is not known.", f"Did you mean {intended[0]}?"
            )
        raise _misplaced_key_error(name, intended, location)
    if schema.others == "refuse":
        raise UsageError(
            f"{location}the key {name} is not known.", f"Use {', '.join(schema.used)}."
        )


def _refuse_used_keys_inside(
    value: Any, root_schema: KeySchema, origin: Origin, path: KeyPath
) -> None:
    """Raise UsageError if a used key is nested under an ignored one, where it has no effect."""
    # A one-word key, such as `type`, is too common to count as misplaced.
    paths = {normalize_key(each[-1]): each for each in root_schema.paths() if "_" in each[-1]}
    for inner, _ in walk(value, path):
        if inner != path and (intended := paths.get(normalize_key(str(inner[-1])))):
            raise _misplaced_key_error(
                safe_key_name(str(inner[-1])), intended, origin.prefix(*inner)
            )


def _misplaced_key_error(name: str, intended: tuple[str, ...], location: str) -> UsageError:
    *parents, key = intended
    where = f"directly under {parents[-1]}" if parents else "at the top level"
    return UsageError(f"{location}{name} has no effect here.", f"Did you mean {key}, {where}?")

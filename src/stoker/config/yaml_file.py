"""Loads the YAML of `--config` and of UCM's file, keeping each scalar's text and line.

YAML 1.1 guesses types, and reads 0500 as 320, 12:30 as 750 and 1.10 as 1.1. No message repeats a
value, which may be an API key.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from stoker.config.validation import KeyPath, safe_key_name
from stoker.errors import UsageError

MAX_DEPTH = 34
MAX_EXPANDED_SIZE = 2 << 20

_PLAIN = "plain"
_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {_PLAIN, *(_TAG + name for name in ("int", "float", "bool", "null", "merge"))}
_TAGS = {*_TYPED_TAGS, *(_TAG + name for name in ("str", "seq", "map"))}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = r"[-+]?(?:0|[1-9](?:_?[0-9]){0,30})"
_DECIMAL = rf"(?:{_INTEGER}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class Scalar(str):
    """A key or a value as it was typed, with its location in the file."""

    location: str  # The prefix of a message, such as "a.yaml, line 3: ".
    is_plain: bool  # Written without quotes, so it may stand for a number, a boolean or null.
    line: int
    last_line: int

    @property
    def is_null(self) -> bool:
        return self.is_plain and self in ("", "~", "null", "Null", "NULL")

    @property
    def boolean(self) -> bool | None:
        """The boolean that YAML reads it as, or None."""
        return _BOOLEANS.get(self.lower()) if self.is_plain else None

    @property
    def is_yes_or_no(self) -> bool:
        """Whether it is yes, no, on or off: a boolean to YAML, but perhaps meant as text."""
        return self.boolean is not None and self.lower() not in ("true", "false")

    def check_number(self) -> None:
        """Refuse a number that YAML reads as octal or in base 60."""
        if self.is_plain and re.fullmatch(r"[-+]?0[0-9_]+(\.[0-9]*)?", self):
            raise UsageError(
                f"{self.location}YAML reads a number with a leading zero as octal.",
                "Take the zero out, or put quotes around text.",
            )
        if self.is_plain and re.fullmatch(r"[-+]?[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?", self):
            raise UsageError(
                f"{self.location}YAML reads digits with a colon as a number in base 60.",
                "Write a plain number, or put quotes around text.",
            )

    def value(self) -> Any:
        """Convert it to None, a boolean, a number or text. Octal and base 60 stay text."""
        if not self.is_plain:
            return str(self)
        if self.is_null or self.boolean is not None:
            return self.boolean
        if re.fullmatch(rf"{_INTEGER}|0x[0-9a-fA-F]{{1,16}}", self):
            return int(self, 0)
        if re.fullmatch(r"[-+]?\.(inf|nan)", self.lower()):
            return float(self.replace(".", ""))
        return float(self) if re.fullmatch(_DECIMAL, self) else str(self)

    def checked_value(self) -> Any:
        self.check_number()
        return self.value()


Node = Scalar | list["Node"] | dict[Scalar, "Node"]


def load(data: bytes, name: str) -> Node | None:
    """Parse a YAML document, or return None if it is empty. `name` is for error messages."""
    try:
        root: Node | None = yaml.load(data, type("Loader", (_Loader,), {"file_name": name}))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, name) from None
    except yaml.reader.ReaderError as error:
        line = data.decode(errors="replace").count("\n", 0, error.position) + 1
        problem = "a control character" if error.encoding == "unicode" else "not UTF-8 text"
        raise UsageError(f"{name}, line {line}: {problem}.", "Save the file as UTF-8.") from None
    except (RecursionError, ValueError, OverflowError):
        raise UsageError(f"{name}: nested too deeply, or has an impossible escape.") from None
    return None if isinstance(root, Scalar) and root.is_null else root


def to_json(node: Node, convert: Callable[[Scalar], Any] = Scalar.checked_value) -> Any:
    """Convert a loaded document to plain dicts and lists, with `convert` applied to each value."""
    if isinstance(node, dict):
        return {str(key): to_json(child, convert) for key, child in node.items()}
    return [to_json(child, convert) for child in node] if isinstance(node, list) else convert(node)


def key_locations(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and location of every key, for an Origin."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield (*path, str(key)), key.location
            yield from key_locations(child, (*path, str(key)))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from key_locations(child, (*path, index))


class _Loader(yaml.BaseLoader):
    """A loader that builds Scalars, limits size and depth, and refuses repeated keys."""

    file_name: str
    _budget = MAX_EXPANDED_SIZE
    _depth = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Node:
        """Build a node. Each use of an alias counts, since a few can expand to billions."""
        self._budget -= 16 + len(node.value)
        if self._budget < 0 or self._depth > MAX_DEPTH:
            raise UsageError(f"{self._location(node)}the value is too large or nested too deeply.")
        if node.tag not in _TAGS:
            raise UsageError(f"{self._location(node)}put quotes around a value that starts with !.")
        self._depth += 1
        try:
            if isinstance(node, yaml.MappingNode):
                return self._construct_mapping(node)
            if isinstance(node, yaml.SequenceNode):
                return [self.construct_object(child) for child in node.value]
            return self._construct_scalar(node)
        finally:
            self._depth -= 1

    def _construct_scalar(self, node: yaml.Node) -> Scalar:
        scalar = Scalar(node.value)
        scalar.location = self._location(node)
        scalar.is_plain = node.tag in _TYPED_TAGS
        scalar.line = node.start_mark.line + 1
        scalar.last_line = node.end_mark.line + 1
        if scalar.is_plain and re.search(rf"(^|:){_NO_BREAK_SPACE}|{_NO_BREAK_SPACE}($|#)", scalar):
            raise UsageError(f"{scalar.location}a no-break space.", "Retype it as a space.")
        return scalar

    def _construct_mapping(self, node: yaml.MappingNode) -> dict[Scalar, Node]:
        """Build a mapping, with the merge key `<<` applied."""
        entries: dict[Scalar, Node] = {}
        merged: dict[Scalar, Node] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, value = self.construct_object(key_node), self.construct_object(value_node)
            if not isinstance(key, Scalar):
                location = self._location(key_node)
                raise UsageError(f"{location}put quotes around a value that starts with {{ or [.")
            if key.is_plain and key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise UsageError(f"{key.location}<< takes a mapping, or a list of them.")
                    merged |= {name: each for name, each in source.items() if name not in merged}
            elif key in entries:
                raise repeated_key(key, lines[key])
            else:
                entries[key] = value
                lines[key] = key.line
        return {key: value for key, value in merged.items() if key not in entries} | entries

    def _location(self, node: yaml.Node) -> str:
        return f"{self.file_name}, line {node.start_mark.line + 1}: "


_Loader.add_implicit_resolver(_PLAIN, re.compile(""), None)


def repeated_key(key: Scalar, first_line: int) -> UsageError:
    """Make the error for a key that is given twice."""
    return UsageError(
        f"{key.location}{safe_key_name(key)} is given more than once, first on line {first_line}.",
        "Keep one, or make one list of several values.",
    )


def _syntax_error(error: yaml.MarkedYAMLError, name: str) -> UsageError:
    """Reword a PyYAML error, whose own text quotes the file and so could show a secret."""
    problem = error.problem or ""
    if r"'\t'" in problem:
        problem = "a tab, where YAML takes only spaces"
    elif "'`'" in problem:
        problem = "a backtick, perhaps from a Markdown fence"
    elif "another document" in problem:
        problem = "a second document begins"
    elif "mapping values are not allowed" in problem:
        problem = "a key that is indented too far, or a colon in a value that has no quotes"
    elif "expected <block end>" in problem:
        problem = "the last of these lines is not indented like its neighbours, or has stray text"
    else:
        problem = re.sub(r"""(found [a-z ]+) ['"].*['"]""", r"\1", problem.partition(", but")[0])
    marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
    lines = " to ".join(map(str, sorted({mark.line + 1 for mark in marks})))
    before, found, _ = (marks[0].buffer or "").partition(_NO_BREAK_SPACE)
    line = before.count("\n") + 1
    remedy = f"Line {line} has a no-break space: retype it." if found else ""
    return UsageError(f"{name}, line {lines}: not valid YAML: {problem}.", remedy)

"""Reading YAML, for `--config` and for UCM's file. Scalars stay the text that was typed.

YAML 1.1 guesses types, and reads 0500 as 320, 12:30 as 750 and 1.10 as 1.1. No message repeats a
value, which may be a key.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from stoker.errors import UsageError
from stoker.setting_checks import KeyPath, key_name

MAX_DEPTH = 34
MAX_EXPANDED_SIZE = 2 << 20

_PLAIN = "plain"
_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {_PLAIN, *(_TAG + name for name in ("int", "float", "bool", "null", "merge"))}
_TAGS = {*_TYPED_TAGS, *(_TAG + name for name in ("str", "seq", "map"))}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = r"[-+]?(?:0|[1-9](?:_?[0-9]){0,30})"
_DECIMAL = rf"(?:{_INTEGER}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class Scalar(str):
    """A key or a value, with its place in the file."""

    place: str  # The start of a message, such as "a.yaml, line 3: ".
    plain: bool  # Written without quotes, so it may stand for a number, a boolean or null.
    line: int
    last_line: int

    @property
    def is_null(self) -> bool:
        return self.plain and self in ("", "~", "null", "Null", "NULL")

    @property
    def truth(self) -> bool | None:
        return _TRUTH.get(self.lower()) if self.plain else None

    @property
    def is_yes_or_no(self) -> bool:
        """A boolean to YAML, which its writer may have meant as text."""
        return self.truth is not None and self.lower() not in ("true", "false")

    def check_number(self) -> None:
        if self.plain and re.fullmatch(r"[-+]?0[0-9_]+(\.[0-9]*)?", self):
            raise UsageError(
                f"{self.place}YAML reads a number with a leading zero as octal.",
                "Take the zero out, or put quotes around text.",
            )
        if self.plain and re.fullmatch(r"[-+]?[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?", self):
            raise UsageError(
                f"{self.place}YAML reads digits with a colon as a number in base 60.",
                "Write a plain number, or put quotes around text.",
            )

    def value(self) -> Any:
        """What it stands for. A number that YAML would misread stays text."""
        if not self.plain:
            return str(self)
        if self.is_null or self.truth is not None:
            return self.truth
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
    """None if the file holds nothing."""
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


def to_json(node: Node, read: Callable[[Scalar], Any] = Scalar.checked_value) -> Any:
    if isinstance(node, dict):
        return {str(key): to_json(child, read) for key, child in node.items()}
    return [to_json(child, read) for child in node] if isinstance(node, list) else read(node)


def places(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """The place of every key, for an Origin."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield (*path, str(key)), key.place
            yield from places(child, (*path, str(key)))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from places(child, (*path, index))


class _Loader(yaml.BaseLoader):
    file_name: str
    _budget = MAX_EXPANDED_SIZE
    _depth = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Node:
        """A few aliases can stand for billions of values, so each use of one is counted."""
        self._budget -= 16 + len(node.value)
        if self._budget < 0 or self._depth > MAX_DEPTH:
            raise UsageError(f"{self._place(node)}the value is too large or nested too deeply.")
        if node.tag not in _TAGS:
            raise UsageError(f"{self._place(node)}put quotes around a value that starts with !.")
        self._depth += 1
        try:
            if isinstance(node, yaml.MappingNode):
                return self._mapping(node)
            if isinstance(node, yaml.SequenceNode):
                return [self.construct_object(child) for child in node.value]
            return self._scalar(node)
        finally:
            self._depth -= 1

    def _scalar(self, node: yaml.Node) -> Scalar:
        scalar = Scalar(node.value)
        scalar.place, scalar.plain = self._place(node), node.tag in _TYPED_TAGS
        scalar.line, scalar.last_line = node.start_mark.line + 1, node.end_mark.line + 1
        if scalar.plain and re.search(rf"(^|:){_NO_BREAK_SPACE}|{_NO_BREAK_SPACE}($|#)", scalar):
            raise UsageError(f"{scalar.place}a no-break space.", "Retype it as a space.")
        return scalar

    def _mapping(self, node: yaml.MappingNode) -> dict[Scalar, Node]:
        own: dict[Scalar, Node] = {}
        merged: dict[Scalar, Node] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, value = self.construct_object(key_node), self.construct_object(value_node)
            if not isinstance(key, Scalar):
                place = self._place(key_node)
                raise UsageError(f"{place}put quotes around a value that starts with {{ or [.")
            if key.plain and key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise UsageError(f"{key.place}<< takes a mapping, or a list of them.")
                    merged |= {name: each for name, each in source.items() if name not in merged}
            elif key in own:
                raise repeated_key(key, lines[key])
            else:
                own[key], lines[key] = value, key.line
        return {key: value for key, value in merged.items() if key not in own} | own

    def _place(self, node: yaml.Node) -> str:
        return f"{self.file_name}, line {node.start_mark.line + 1}: "


_Loader.add_implicit_resolver(_PLAIN, re.compile(""), None)


def repeated_key(key: Scalar, first_line: int) -> UsageError:
    return UsageError(
        f"{key.place}{key_name(key)} is given more than once, first on line {first_line}.",
        "Keep one, or make one list of several values.",
    )


def _syntax_error(error: yaml.MarkedYAMLError, name: str) -> UsageError:
    """PyYAML's own text quotes the file. Only its fixed words are kept."""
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

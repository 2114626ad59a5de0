"""Reading `--config`. It works on YAML's nodes, so a value stays the text that was typed."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from stoker.cli.flags import CONFIG
from stoker.cli.json_values import MAX_DEPTH
from stoker.cli.kinds import COMMA_LIST, TRUTH, read_file
from stoker.cli.numbers import SUFFIXED, expand_suffix
from stoker.cli.rows import BadValue
from stoker.cli.spelling import Given, Spelling, look_up, switch_words
from stoker.cli.wording import excerpt
from stoker.errors import UsageError

MAX_EXPANDED_SIZE = 2 << 20
_TAG = "tag:yaml.org,2002:"
_PLAIN_TYPES = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value")
_PLAIN_TAGS = {_TAG + name for name in _PLAIN_TYPES}
# Not YAML's own rule, which reads 0123 as octal, 12:30 as base 60 and 1e6 as text.
_INTEGER = r"[-+]?(?:0|[1-9](?:_?\d){0,30})"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d*)?|[-+]?\.\d+)(?:[eE][-+]?\d+)?"


def read_config_file(name: str) -> list[Given]:
    try:
        if not name.lower().endswith((".yaml", ".yml")):
            raise BadValue("expected a .yaml or .yml file.")
        text = read_file(name)
    except BadValue as error:
        raise UsageError(f"{CONFIG.name} {excerpt(name)}: {error}") from None
    try:
        return _parse(text, name)
    except UsageError as error:
        if (position := text.find("\N{NO-BREAK SPACE}")) < 0:
            raise
        # Text pasted from a web page has these, and they look like spaces.
        line = text.count("\n", 0, position) + 1
        raise UsageError(str(error), f"Line {line} has a no-break space: retype it.") from None


def _parse(text: str, name: str) -> list[Given]:
    try:
        return list(_mentions(yaml.compose(text, yaml.SafeLoader), name))
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error(error, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{name}, line {line}: a control character.", "Save as UTF-8.") from None
    except (RecursionError, ValueError, OverflowError):
        raise UsageError(f"{name}: nested too deeply, or has an impossible escape.") from None


def _syntax_error(error: yaml.MarkedYAMLError, name: str) -> str:
    """PyYAML's own text quotes the file, where a key may be. Only its fixed words are kept."""
    problem = error.problem or ""
    if r"'\t'" in problem:
        problem = "a tab, where YAML takes only spaces"
    elif "'`'" in problem:
        problem = "a backtick, perhaps from a Markdown fence"
    elif "another document" in problem:
        problem = "a second document begins"
    else:
        problem = re.sub(r"""(found [a-z ]+) ['"].*['"]""", r"\1", problem.partition(", but")[0])
    lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
    return f"{name}, line {' to '.join(map(str, lines))}: not valid YAML: {problem}."


def _mentions(root: yaml.Node | None, name: str) -> Iterator[Given]:
    if root is None or _is(root, "null"):
        # A failed export leaves such a file, and the API key would be lost with the rest.
        raise UsageError(f"{name} holds no settings.", "Fill it, or leave --config out.")
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{_place(name, root)}expected lines such as `max-model-len: 8192`.")
    _check_expansion(root, name)
    for key, value in _pairs(root):
        place = _place(name, key)
        try:
            flag_name, dot, dotted = _text(key).removeprefix("--").partition(".")
            spelling = look_up(f"--{flag_name}", dotted if dot else None)
        except (UsageError, BadValue) as error:
            raise UsageError(f"{place}{error}") from None
        try:
            yield Given(spelling.flag, _words(spelling, value), spelling.key, place)
        except BadValue as error:
            raise UsageError(f"{place}{spelling.flag.name}: {error}") from None


def _check_expansion(root: yaml.Node, name: str) -> None:
    """A few aliases can stand for billions of values, or for themselves: walk with a budget."""
    budget = MAX_EXPANDED_SIZE
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        budget -= 16 + len(node.value)
        if budget < 0 or depth > MAX_DEPTH:
            raise UsageError(f"{_place(name, node)}the value is too large or nested too deeply.")
        if node.tag not in _PLAIN_TAGS:
            raise UsageError(f"{_place(name, node)}put quotes around a value that starts with !.")
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]


def _words(spelling: Spelling, node: yaml.Node) -> tuple[str, ...]:
    """What would have followed the flag on a command line. No words leave it unset."""
    kind = spelling.flag.kind
    if spelling.flag is CONFIG:
        raise BadValue("one config file cannot name another.")
    if spelling.key is not None and spelling.key.endswith("+"):
        return (",".join(map(_text, _items(node))),)
    if spelling.key is not None or (kind.json and not isinstance(node, yaml.ScalarNode)):
        return (json.dumps(_json(node)),)
    truth = node.value.lower() if _is(node, "bool") else None
    if _is(node, "null") or not _items(node) or (truth == "false" and kind.takes != "switch"):
        # A flag with no unset form is given the empty text, for its reader to reject.
        return () if kind.unset or kind.takes == "switch" else ("",)
    if kind.takes == "switch":
        return switch_words(spelling, _text(node))
    if truth == "true" and kind.takes != "optional":
        raise BadValue("expected a value, not true.")
    if kind.takes == "many":
        return tuple(map(_text, _items(node)))
    if kind is COMMA_LIST:
        return (",".join(map(_text, _items(node))),)
    return (_text(node),)


def _json(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {_text(key): _json(value) for key, value in _pairs(node)}
    if isinstance(node, yaml.SequenceNode):
        return [_json(item) for item in node.value]
    text = node.value
    if getattr(node, "style", None):  # In quotes, or a block of text.
        return text
    if _is(node, "null"):
        return None
    if _is(node, "bool") and text.lower() in TRUTH:
        return TRUTH[text.lower()]
    if re.fullmatch(SUFFIXED, text):
        return expand_suffix(text)
    if re.fullmatch(_INTEGER, text):
        return int(text)
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return float(text) if re.fullmatch(_DECIMAL, text) else text


def _pairs(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    SafeConstructor().flatten_mapping(node)  # Resolves `<<: *anchor`.
    return list(node.value)


def _items(node: yaml.Node) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise BadValue("expected one value. Put quotes around one that starts with { or [.")
    return "" if _is(node, "null") else str(node.value)


def _is(node: yaml.Node, type_name: str) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == _TAG + type_name


def _place(name: str, node: yaml.Node) -> str:
    return f"{name}, line {node.start_mark.line + 1}: "

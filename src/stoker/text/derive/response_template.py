"""Reads a tokenizer's `response_template`, as transformers defines it, into Stoker's formats.

The template's markers are then parsed by the same code as derived ones, with the same guarantees.
"""

import re
from typing import Any, TypeVar

import msgspec

from stoker.text.answer_markers import AnswerMarkers
from stoker.text.derive.patterns import MAX_MARKERS, list_markers
from stoker.text.derive.probes import MAX_MARKER_CHARACTERS, NoFormat, quote
from stoker.text.markers import SLOT, fill_slots, has_letters
from stoker.text.reasoning import ReasoningMarkers
from stoker.text.template import REASONING_KEYS
from stoker.text.tool_parsers.call_format import (
    ALL_TYPES,
    CallFormat,
    JsonObject,
    NameAndJson,
    NameAndPairs,
    ValueMarkers,
)
from stoker.text.tool_parsers.tool import to_json

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_VALUE = "\0"  # Stands for the value in the marker of an argument.
_NOT_STRING = ALL_TYPES - {"string"}


class _Field(msgspec.Struct, forbid_unknown_fields=True):
    """One region of an output."""

    open: str | list[str] | None = None
    open_pattern: str | None = None
    close: str | list[str] | None = None
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False

    def list_opens(self, **groups: str) -> list[str]:
        return _list_anchors(self.open, self.open_pattern, groups)

    def list_closes(self, **groups: str) -> list[str]:
        return _list_anchors(self.close, self.close_pattern, groups)


class _JsonArgs(msgspec.Struct):
    """The arguments of the content parser "json"."""

    unquoted_keys: bool = False
    string_delims: list[tuple[str, str]] = []


class _ValueParser(msgspec.Struct):
    name: str = "text"
    args: dict[str, Any] = {}


class _ValueParserBy(msgspec.Struct):
    """The parser of a value, by the text of a group in its tag."""

    group: str
    parsers: dict[str, _ValueParser | None]


class _PairArgs(msgspec.Struct):
    """The arguments of the content parsers "xml-inline" and "kv-lines"."""

    tag_pattern: str = ""
    value_parser: _ValueParser | None = None
    value_parser_by: _ValueParserBy | None = None
    line_sep: str = "\n"
    kv_sep: str = ":"
    strip: bool = True


class ResponseTemplate(msgspec.Struct, forbid_unknown_fields=True):
    """The regions of a model's output. Its methods raise NoFormat for what Stoker cannot follow."""

    fields: dict[str, _Field]
    version: int = 1
    defaults: dict[str, Any] = {}
    start_anchor: str | list[str] | None = None
    start_anchor_pattern: str | None = None

    def find_reasoning_markers(self) -> ReasoningMarkers | None:
        field = next(filter(None, map(self.fields.get, REASONING_KEYS)), None)
        if field is None:
            return None
        start, end = _find_fixed(field.list_opens()), _find_fixed(field.list_closes())
        return ReasoningMarkers(start.strip(), end.strip()) if start and end else None

    def find_answer_markers(self) -> AnswerMarkers | None:
        field = self.fields.get("content")
        if field is None or not (start := _find_fixed(field.list_opens())):
            return None
        # Each region may be a message of its own, which begins as the turn does.
        anchor = _find_fixed(_list_anchors(self.start_anchor, self.start_anchor_pattern, {}))
        return AnswerMarkers(tuple(filter(None, (anchor, start))), _find_fixed(field.list_closes()))

    def find_call_format(self) -> CallFormat | None:
        field = self.fields.get("tool_calls")
        if field is None:
            return None
        name_path, arguments_path = _find_call_paths(field)
        if field.content == "python-call-list":
            body = NameAndPairs(
                name_end="(", values=(ValueMarkers("=", ""),), separator=", ", has_raw_strings=False
            )
            form = _make_list_format(field, CallFormat(body=body, call_end=")"))
        elif name_path[0] == "content":
            form = _read_object_format(field, name_path[1:], arguments_path[1:])
        elif arguments_path == ["content"]:
            form = _read_named_format(field, name_path[0])
        else:
            raise NoFormat("the arguments of its calls are not their content")
        if max(map(len, form.list_markers())) > MAX_MARKER_CHARACTERS:
            raise NoFormat(f"it has a marker of over {MAX_MARKER_CHARACTERS} characters")
        return self._split_off_turn_end(form)

    def _split_off_turn_end(self, form: CallFormat) -> CallFormat:
        """Move a tag that ends the turn, as it ends plain content, out of the calls' markers."""
        content = self.fields.get("content")
        for end in filter(has_letters, content.list_closes() if content else ()):
            if form.call_end.endswith(end) and not form.section_end:
                call_end = form.call_end.removesuffix(end)
                return msgspec.structs.replace(
                    form, call_end=call_end, separator=None, turn_end=end
                )
        return form


def read_response_template(entry: object) -> ResponseTemplate:
    """Read the `response_template` entry of tokenizer_config.json. Raises NoFormat."""
    template = _convert(entry, ResponseTemplate)
    if template.version != 1:
        raise NoFormat(f"it has version {template.version}, and Stoker reads version 1")
    return template


def _convert(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise NoFormat(f"it is malformed: {quote(str(error))}") from None


def _list_anchors(
    literals: str | list[str] | None, pattern: str | None, groups: dict[str, str]
) -> list[str]:
    """The markers of an anchor, which is a pattern or any number of literals."""
    if pattern is not None:
        return list_markers(pattern, groups)
    markers = [literals] if isinstance(literals, str) else (literals or [""])[:MAX_MARKERS]
    if max(map(len, markers)) > MAX_MARKER_CHARACTERS:
        raise NoFormat(f"it has a marker of over {MAX_MARKER_CHARACTERS} characters")
    return markers


def _find_fixed(markers: list[str]) -> str:
    """The first marker that is fixed text, or "" if none is."""
    return next((each for each in markers if has_letters(each) and not SLOT.search(each)), "")


def _find_call_paths(field: _Field) -> tuple[list[str], list[str]]:
    """Where a call's name and arguments are: in a named group, or under keys of "content"."""

    def follow(transform: object, keys: list[str]) -> list[str]:
        while keys and isinstance(transform, dict):
            transform = transform.get(keys[0])
            keys = keys[1:]
        if not isinstance(transform, str) or not (found := _PLACEHOLDER.fullmatch(transform)):
            raise NoFormat("its transform does not give each call a name and arguments")
        path = found[1].split(".") + keys
        return ["content", *path] if field.transform_each else path

    if field.transform is None:
        return ["content", "name"], ["content", "arguments"]
    is_wrapped = isinstance(field.transform, dict) and "function" in field.transform
    keys = ["function"] if is_wrapped else []
    return follow(field.transform, [*keys, "name"]), follow(field.transform, [*keys, "arguments"])


def _make_list_format(field: _Field, call: CallFormat) -> CallFormat:
    """The format of a region that holds a list of such calls."""
    first, *others = (f"{start}[" for start in field.list_opens())
    anywhere = [] if has_letters(first) else [first]
    return msgspec.structs.replace(
        call,
        section_start=first,
        separator=", ",
        section_end="]" + field.list_closes()[0],
        other_starts=tuple(start + call.call_start for start in (*anywhere, *others)),
    )


def _read_object_format(
    field: _Field, name_keys: list[str], argument_keys: list[str]
) -> CallFormat:
    """The format of calls that are JSON objects, with the name and arguments under these keys."""
    if field.content != "json" or not name_keys or name_keys[:-1] != argument_keys[:-1]:
        raise NoFormat("the name and arguments of its calls are not in one JSON object")
    if not argument_keys:
        raise NoFormat("the name of its calls is among their arguments")
    name_key, arguments_key = name_keys[-1], argument_keys[-1]
    layout = f'{{{to_json(name_key)}: "{{name}}", {to_json(arguments_key)}: {{arguments}}}}'
    call = CallFormat(
        call_start="".join(f"{{{to_json(key)}: " for key in name_keys[:-1]),
        body=JsonObject(layout=layout, name_key=name_key, arguments_key=arguments_key),
        call_end="}" * len(name_keys[:-1]),
    )
    if field.transform_each or (field.transform is None and not field.repeats):
        return _make_list_format(field, call)
    first, *others = (start + call.call_start for start in field.list_opens())
    end, *other_ends = (call.call_end + end for end in field.list_closes())
    return msgspec.structs.replace(
        call,
        call_start=first,
        call_end=end,
        other_call_ends=tuple(other_ends),
        separator="" if field.repeats else None,
        other_starts=tuple(others),
    )


def _read_named_format(field: _Field, name_group: str) -> CallFormat:
    """The format of calls whose name is a group in the pattern that opens them."""
    opens = [marker.partition("{name}") for marker in field.list_opens(**{name_group: "{name}"})]
    if not all(slot for _, slot, _ in opens):
        raise NoFormat("the name of its calls is not in their open_pattern")
    starts = list(dict.fromkeys(start for start, _, _ in opens))
    name_ends = list(dict.fromkeys(end for _, _, end in opens))
    ends = field.list_closes(**{name_group: "{name}"})
    body: NameAndJson | NameAndPairs
    if field.content == "json":
        args = _convert(field.content_args, _JsonArgs)
        body = NameAndJson(name_end=name_ends[0], other_name_ends=tuple(name_ends[1:]))
        if args.unquoted_keys or args.string_delims:
            body = _read_json_dialect(args, name_ends[0])
            ends = ["}" + end for end in ends]
    elif field.content == "xml-inline":
        body = _read_tags(_convert(field.content_args, _PairArgs), name_ends[0])
        # transformers skips whatever is no argument, such as the closing tag of the name's element.
        element = re.search(r"<([^<>\s=]+)[^<>]*$", starts[0])
        if element and (closing_tag := f"</{element[1]}>") not in ends[0]:
            ends = [closing_tag + end for end in ends] + ends
    elif field.content == "kv-lines":
        lines = _convert(field.content_args, _PairArgs)
        body = NameAndPairs(
            name_end=name_ends[0],
            values=(ValueMarkers(lines.kv_sep + " " * lines.strip, ""),),
            separator=lines.line_sep,
            trims_strings=lines.strip,
        )
    else:
        raise NoFormat(f"the content of its calls is {quote(field.content)}")
    return CallFormat(
        call_start=starts[0],
        body=body,
        call_end=ends[0],
        other_call_ends=tuple(ends[1:]),
        separator="" if field.repeats else None,
        other_starts=tuple(starts[1:] if has_letters(starts[0]) else starts),
    )


def _read_json_dialect(args: _JsonArgs, name_end: str) -> NameAndPairs:
    """An object whose keys have no quotes, or whose strings have tags for quotes, as pairs."""
    key_quote = "" if args.unquoted_keys else '"'
    strings = (
        ValueMarkers(f"{key_quote}:{start}", end, frozenset({"string"}))
        for start, end in reversed(args.string_delims[:MAX_MARKERS])
    )
    return NameAndPairs(
        name_end=name_end + "{",
        key_start=key_quote,
        values=(*strings, ValueMarkers(f"{key_quote}:", "", _NOT_STRING)),
        separator=",",
        has_raw_strings=bool(args.string_delims),
        nested_quotes=args.string_delims[0] if args.string_delims else None,
    )


def _read_tags(args: _PairArgs, name_end: str) -> NameAndPairs:
    """The pairs that a `tag_pattern` matches."""
    variants: list[tuple[dict[str, str], frozenset[str]]] = [({}, ALL_TYPES)]
    if by := args.value_parser_by:
        variants = [
            ({by.group: text}, frozenset({"string"}) if _is_text(parser) else _NOT_STRING)
            for text, parser in list(by.parsers.items())[:MAX_MARKERS]
        ]
        # Any other text of the group selects `value_parser`.
        other_types = frozenset({"string"}) if _is_text(args.value_parser) else _NOT_STRING
        if all(types != other_types for _, types in variants):
            variants.append(({}, other_types))
    key_start = ""
    values: dict[tuple[str, str], frozenset[str]] = {}
    for groups, types in variants:
        markers = list_markers(args.tag_pattern, groups | {"key": "{key}", "value": _VALUE})
        for marker in markers:
            key_start, key, rest = marker.partition("{key}")
            start, value, end = rest.partition(_VALUE)
            if not (key and value):
                raise NoFormat("its tag_pattern does not have a key and then a value")
            if not any(start.split() == known.split() for known, _ in values):
                values[start, fill_slots(end, any="")] = types
    parser = args.value_parser
    keeps_space = parser is None or not parser.args.get("strip", True)
    return NameAndPairs(
        name_end=name_end,
        key_start=key_start,
        values=tuple(ValueMarkers(*markers, types) for markers, types in values.items()),
        trims_strings=r"\s*(?P<value>" in args.tag_pattern or not (keeps_space or by),
    )


def _is_text(parser: _ValueParser | None) -> bool:
    return parser is None or parser.name == "text"

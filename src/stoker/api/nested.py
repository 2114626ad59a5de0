"""Parses the nested objects of a Responses or Messages body into msgspec structs.

msgspec does the validation and picks the member of each tagged union. These protocols are looser
than it allows, so a pass over the JSON comes first:

- A field that is null counts as absent, and an absent object counts as an empty one.
- A `type` may be missing, carry a date or be unknown, so each tag is a pattern that it must match.
- Every struct records its location in the body, which an error names.
"""

import re
from collections.abc import Hashable
from functools import cache
from types import UnionType
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar, Union, cast, get_args, get_origin

import msgspec

from stoker import checks
from stoker.engine.client_input import ClientInput, check_is_client_input
from stoker.errors import RequestError

T = TypeVar("T")

# The keys that `parse_nested` adds to each object. A client's own values for them are dropped.
TAG_KEY = "$tag"
LOCATION_KEY = "$location"
RAW_KEY = "$raw"

ANY_TYPE = ".*"
"""The tag of the variant that takes every `type` that no other member of its union matches."""

_WRONG_TYPE = re.compile(r"Expected `(?P<expected>[^`]+)`, got `\w+`(?: - at `\$(?P<path>.*)`)?")
_TYPE_NAMES = {
    "str": "a string",
    "object": "an object",
    "array": "a list",
    "bool": "a boolean",
    "int": "an integer",
}


class Nested(ClientInput, kw_only=True):
    """An object in a request body, with its location there and the JSON that it was parsed from."""

    location: str = msgspec.field(default="", name=LOCATION_KEY)  # Such as "input[2].content[0]".
    raw: Any = msgspec.field(default=None, name=RAW_KEY)

    def refuse(self, problem: str, field: str = "", remedy: str = "") -> NoReturn:
        """Raise a 400 that names this object, or one of its fields."""
        raise _error(_join(self.location, field), problem, remedy)

    def refuse_if_set(self, remedies: dict[str, str]) -> None:
        """Refuse the first of these unsupported fields that the client has set."""
        for field, remedy in remedies.items():
            if self.raw.get(field):
                self.refuse("is not supported", field, remedy)


class Variant(Nested, tag_field=TAG_KEY, kw_only=True):
    """A member of a tagged union. Its tag is a regular expression for the `type` that selects it.

    A missing `type` is matched as the empty string. The first match in the union wins.
    """

    # A field whose presence selects this variant, whatever the object's `type` is.
    selecting_field: ClassVar[str | None] = None

    type: str = ""

    @property
    def unsupported_message(self) -> str:
        return f"is of type {checks.short_repr(self.type)}, which is not supported"

    def refuse_type(self, remedy: str = "") -> NoReturn:
        """Raise a 400 that says that this object's type is not supported."""
        self.refuse(self.unsupported_message, remedy=remedy)


class OtherObject(Variant, tag=ANY_TYPE):
    """An object of any other type."""


def parse_nested(value: object, annotation: type[T] | UnionType, location: str = "") -> T:
    """Convert the JSON at `location` to `annotation`, or raise a 400 that names the bad field."""
    key = cast(Hashable, annotation)
    check_is_client_input(key)
    if shape := _shape(key):
        value = _normalize(value, shape, location)
    try:
        return cast(T, msgspec.convert(value, annotation))
    except msgspec.ValidationError as error:
        found = _WRONG_TYPE.fullmatch(str(error))
        if found is None:
            raise _error(location or "The body", f"is not valid: {error}") from None
        expected = found["expected"].split(" | ")
        names = [name for kind, name in _TYPE_NAMES.items() if kind in expected]
        path = f"{location}{found['path'] or ''}".removeprefix(".")
        raise _error(path, f"must be {' or '.join(names)}") from None


class _Shape(NamedTuple):
    """Where an annotation holds `Nested` structs: in the items of a list, or as an object."""

    item: "_Shape | None"
    structs: list[type[Nested]]
    by_field: list[tuple[str, type[Nested]]]  # The variants that have a `selecting_field`.
    by_group: dict[str | None, type[Nested]]  # By the name of their group in `tags`.
    tags: re.Pattern[str]


class _Layout(NamedTuple):
    """A struct's tag and fields, as `_normalize` needs them."""

    defaults: dict[str, Any]  # The tag, and what stands for each required field that is absent.
    shapes: dict[str, _Shape | None]  # Of every field.
    objects: list[tuple[str, _Shape]]  # The required fields that take a struct.


def _normalize(value: Any, shape: _Shape, location: str) -> Any:
    """Copy `value` into the form that msgspec expects. A wrong type is left for it to report."""
    if isinstance(value, list) and shape.item:
        return [_normalize(item, shape.item, f"{location}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, dict) or not shape.structs:
        return value
    defaults, shapes, objects = _layout(_select(value, shape))
    result = {**defaults, LOCATION_KEY: location, RAW_KEY: value}
    for name, member in value.items():
        if member is not None and name in shapes:
            inner = shapes[name]
            if inner and not isinstance(member, str):
                member = _normalize(member, inner, _join(location, name))
            result[name] = member
    for name, inner in objects:
        if result[name] is None:
            result[name] = _normalize({}, inner, _join(location, name))
    return result


def _select(value: dict[str, Any], shape: _Shape) -> type[Nested]:
    """Pick the member of a union that `value` belongs to. The last one takes what none matches."""
    if len(shape.structs) > 1:
        for field, struct in shape.by_field:
            if value.get(field) is not None:
                return struct
        kind = value.get("type")
        if kind is None:
            kind = ""
        if isinstance(kind, str) and (found := shape.tags.fullmatch(kind)):
            return shape.by_group[found.lastgroup]
    return shape.structs[-1]


@cache
def _shape(annotation: Any) -> _Shape | None:
    """Analyse an annotation. Return None if it holds no `Nested` struct."""
    is_union = get_origin(annotation) in (Union, UnionType)
    item = None
    structs: list[type[Nested]] = []
    for member in get_args(annotation) if is_union else [annotation]:
        if get_origin(member) is list:
            item = _shape(get_args(member)[0])
        elif isinstance(member, type) and issubclass(member, Nested):
            structs.append(member)
    if item is None and not structs:
        return None
    by_field: list[tuple[str, type[Nested]]] = [
        (struct.selecting_field, struct)
        for struct in structs
        if issubclass(struct, Variant) and struct.selecting_field
    ]
    by_group: dict[str | None, type[Nested]] = {struct.__name__: struct for struct in structs}
    groups = [f"(?P<{struct.__name__}>{struct.__struct_config__.tag})" for struct in structs]
    return _Shape(item, structs, by_field, by_group, re.compile("|".join(groups)))


@cache
def _layout(struct: type[Nested]) -> _Layout:
    layout = _Layout({TAG_KEY: struct.__struct_config__.tag}, {}, [])
    for field in msgspec.structs.fields(struct):
        if field.name in Nested.__struct_fields__:
            continue
        shape = layout.shapes[field.name] = _shape(field.type)
        if field.required:
            # As a null, a missing field gets an error that names the type that it must have.
            layout.defaults[field.name] = None
            if shape and shape.structs:
                layout.objects.append((field.name, shape))
    return layout


def _join(location: str, field: str) -> str:
    return f"{location}.{field}" if location and field else location or field


def _error(path: str, problem: str, remedy: str = "") -> RequestError:
    top_level_field = re.split(r"[.\[]", path)[0]
    return RequestError(f"{path} {problem}.", remedy, param=top_level_field)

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

from stoker.api.body import check_is_client_input
from stoker.engine import checks
from stoker.engine.request import ClientInput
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
        return f"is of type {checks.shown(self.type)}, which is not supported"

    def refuse_type(self, remedy: str = "") -> NoReturn:
        """Raise a 400 that says that this object's type is not supported."""
        self.refuse(self.unsupported_message, remedy=remedy)


class OtherObject(Variant, tag=ANY_TYPE):
    """An object of any other type."""


def parse_nested(value: object, annotation: type[T] | UnionType, location: str = "") -> T:
    """Convert the JSON at `location` to `annotation`, or raise a 400 that names the bad field."""
    key = cast(Hashable, annotation)
    check_is_client_input(key)
    try:
        return cast(T, msgspec.convert(_normalize(value, _shape(key), location), annotation))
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
    by_field: dict[str, type[Nested]]  # The variants that have a `selecting_field`.
    tags: re.Pattern[str]  # Group "_N" matches the types of `structs[N]`.


class _Field(NamedTuple):
    """A struct's field, as `_normalize` needs it."""

    name: str
    shape: _Shape | None
    is_required: bool


def _normalize(value: Any, shape: _Shape | None, location: str) -> Any:
    """Copy `value` into the form that msgspec expects. A wrong type is left for it to report."""
    if shape is None:
        return value
    if isinstance(value, list) and shape.item:
        return [_normalize(item, shape.item, f"{location}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, dict) or not shape.structs:
        return value
    struct = _select(value, shape)
    result = {TAG_KEY: struct.__struct_config__.tag, LOCATION_KEY: location, RAW_KEY: value}
    for name, field_shape, is_required in _fields(struct):
        member = value.get(name)
        if member is None:
            if not is_required:
                continue
            # Any other required field stays null, so that the error names the type that it needs.
            if field_shape and field_shape.structs:
                member = {}
        if field_shape and not isinstance(member, str):
            member = _normalize(member, field_shape, _join(location, name))
        result[name] = member
    return result


def _select(value: dict[str, Any], shape: _Shape) -> type[Nested]:
    """Pick the member of a union that `value` belongs to. The last one takes what none matches."""
    for field, struct in shape.by_field.items():
        if value.get(field) is not None:
            return struct
    kind = value.get("type") or ""
    found = shape.tags.fullmatch(kind) if isinstance(kind, str) else None
    if found is None or found.lastgroup is None:
        return shape.structs[-1]
    return shape.structs[int(found.lastgroup[1:])]


@cache
def _shape(annotation: Any) -> _Shape | None:
    """Analyse an annotation. None if it holds no `Nested` struct."""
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
    by_field: dict[str, type[Nested]] = {
        struct.selecting_field: struct
        for struct in structs
        if issubclass(struct, Variant) and struct.selecting_field
    }
    groups = [f"(?P<_{i}>{struct.__struct_config__.tag})" for i, struct in enumerate(structs[:-1])]
    return _Shape(item, structs, by_field, re.compile("|".join(groups)))


@cache
def _fields(struct: type[Nested]) -> list[_Field]:
    return [
        _Field(field.name, _shape(field.type), field.required)
        for field in msgspec.structs.fields(struct)
        if field.name not in Nested.__struct_fields__
    ]


def _join(location: str, field: str) -> str:
    return f"{location}.{field}" if location and field else location or field


def _error(path: str, problem: str, remedy: str = "") -> RequestError:
    top_level_field = re.split(r"[.\[]", path)[0]
    return RequestError(f"{path} {problem}.", remedy, param=top_level_field)

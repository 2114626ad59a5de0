"""From a JSON schema of any draft to a formula, with references resolved as `jsonschema` does.

Only what the root leads to is read. No reference is ever fetched.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jsonschema_specifications import REGISTRY
from referencing.jsonschema import specification_with

from stoker.structured_output.protocol import Unusable
from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.leaves import FORMATS
from stoker.structured_output.schema.model import (
    FALSE,
    AllOf,
    Among,
    AnyOf,
    Array,
    Bound,
    Formula,
    Hint,
    Last,
    Members,
    Not,
    Number,
    Object,
    OneOf,
    Restriction,
    Shape,
    String,
    Unknown,
    Values,
)
from stoker.structured_output.schema.places import place
from stoker.structured_output.schema.shapes import as_decimal, is_number
from stoker.structured_output.schema.validation import draft_of

MAX_DEPTH = 64
# A grammar cannot ask for an item anywhere in a list, so it asks for it among the first few.
FIRST_ITEMS = 8

_TYPES: dict[str, Shape] = {
    "null": Values((None,)),
    "boolean": Values((True, False)),
    "integer": Number(integer=True),
    "number": Number(),
    "string": String(),
    "array": Array(),
    "object": Object(),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_SIZES: dict[str, type[String | Array | Object]] = {
    "Length": String,
    "Items": Array,
    "Properties": Object,
}


class _Malformed(Exception):
    """The message says what is wrong, and the path where, below the keyword's schema."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class _Site(NamedTuple):
    """A schema, with all that its meaning depends on."""

    schema: dict[str, Any]
    draft: Any  # A validator class.
    resolver: Any
    depth: int


def read(schema: dict[str, Any], lenient: bool) -> Formula:
    """With `lenient`, a keyword that is malformed is passed over."""
    return _Reader(schema, lenient).formula()


class _Reader:
    def __init__(self, root: dict[str, Any], lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self._formulas: dict[int, AllOf] = {}  # By the id of the schema.
        self._unread: list[tuple[AllOf, _Site]] = []
        self._targets: dict[tuple[int, str], tuple[Any, Any]] = {}

    def formula(self) -> Formula:
        draft = draft_of(self._root)
        try:
            resolver = REGISTRY.resolver_with_root(_resource(self._root, draft))
        except (AttributeError, TypeError, ValueError):
            raise Unusable("at #, the schema's id must be a URI") from None
        root = self._enqueue(_Site(self._root, draft, resolver, 1))
        for formula, site in self._unread:
            formula.parts = self._parts(site)
        return root

    def _enqueue(self, site: _Site) -> Formula:
        if id(site.schema) not in self._formulas:
            self._formulas[id(site.schema)] = formula = AllOf(source=site.schema)
            self._unread.append((formula, site))
        return self._formulas[id(site.schema)]

    def _child(self, site: _Site, *path: str | int) -> Formula:
        schema: Any = site.schema
        for step in path:
            schema = schema[step]
        if isinstance(schema, bool):
            return AllOf() if schema else FALSE
        if not isinstance(schema, dict):
            if self._lenient:
                return AllOf()
            raise _Malformed("a schema must be an object, true or false", *path)
        if site.depth >= MAX_DEPTH:
            raise _Malformed(f"the schema is nested more than {MAX_DEPTH} deep", *path)
        return self._enqueue(_inside(site, schema))

    def _children(self, site: _Site, keyword: str) -> list[Formula]:
        schemas = _given(site, keyword, list, "a list of schemas")
        return [self._child(site, keyword, index) for index in range(len(schemas))]

    def _parts(self, site: _Site) -> list[Formula]:
        """In the order of their keywords, which decides the order of an object's keys."""
        schema, known = site.schema, site.draft.VALIDATORS
        # Up to draft 7, a reference hides the keywords beside it.
        hidden = "$ref" in schema and "dependentRequired" not in known
        listing = next((keyword for keyword in _MEMBERS if keyword in schema), None)
        parts: list[Formula] = []
        for keyword in sorted(schema, key=lambda keyword: keyword != "type"):
            if keyword not in _KEYWORDS or (keyword in _MEMBERS and keyword != listing):
                continue
            try:
                part = _KEYWORDS[keyword](self, site, keyword)
            except _Malformed as error:
                if self._lenient:
                    continue
                where = place(self._root, schema, *(error.path or [keyword]))
                raise Unusable(f"at {where}, {error}") from None
            if part is not None:
                counts = keyword in known and not (hidden and keyword != "$ref")
                parts.append(part if counts else Hint(part))
        return sorted(parts, key=lambda part: isinstance(part, Hint) and hidden)

    def _target(self, site: _Site, keyword: str) -> _Site | bool:
        reference = _given(site, keyword, str, "a string")
        key = (id(site.resolver), reference)
        if key not in self._targets:
            try:
                self._targets[key] = site.resolver, site.resolver.lookup(reference)
            except Exception:  # A malformed schema makes it raise nearly anything.
                remote = not reference.startswith("#")
                reason = "is outside the schema, and is not fetched" if remote else "leads nowhere"
                raise _Malformed(f"the reference {_quoted(reference)} {reason}") from None
        found = self._targets[key][1]
        if isinstance(found.contents, bool):
            return found.contents
        if not isinstance(found.contents, dict):
            raise _Malformed(f"the reference {_quoted(reference)} does not lead to a schema")
        return _Site(found.contents, draft_of(found.contents, site.draft), found.resolver, 1)

    def reference(self, site: _Site, keyword: str) -> Formula | None:
        target = self._target(site, keyword)
        if isinstance(target, bool):
            return None if target else FALSE
        return self._enqueue(target)

    def types(self, site: _Site, keyword: str) -> Formula | None:
        given = site.schema[keyword]
        names = given if isinstance(given, list) else [given]
        if "extends" in site.draft.VALIDATORS and any(n == "any" or type(n) is dict for n in names):
            return Unknown()  # Draft 3.
        for name in names:
            if not isinstance(name, str) or name not in _TYPES:
                raise _Malformed(f"{_quoted(name)} is not one of {', '.join(_TYPES)}")
        return Among(tuple(_TYPES[name] for name in dict.fromkeys(names)))

    def values(self, site: _Site, keyword: str) -> Formula:
        given = site.schema[keyword]
        return _listed([given] if keyword == "const" else _given(site, keyword, list, "a list"))

    def all_of(self, site: _Site, keyword: str) -> Formula | None:
        if keyword == "extends" and keyword not in site.draft.VALIDATORS:
            return None
        if keyword == "extends" and not isinstance(site.schema[keyword], list):
            return self._child(site, keyword)
        return AllOf(self._children(site, keyword))

    def union(self, site: _Site, keyword: str) -> Formula:
        options = self._children(site, keyword)
        union = AnyOf(options) if keyword == "anyOf" else OneOf(options)
        # OpenAPI and pydantic need the tag to tell the options apart, even if it has a default.
        discriminator = site.schema.get("discriminator")
        if isinstance(discriminator, dict):
            tag = discriminator.get("propertyName")
            if isinstance(tag, str):
                return AllOf([union, Hint(Restriction(Object(required=(tag,))))])
        return union

    def negation(self, site: _Site, keyword: str) -> Formula:
        return Not(self._child(site, keyword))

    def condition(self, site: _Site, keyword: str) -> Formula | None:
        if not site.schema.keys() & {"then", "else"}:
            return None
        test = self._child(site, keyword)
        then, otherwise = (
            self._child(site, each) if each in site.schema else AllOf() for each in ("then", "else")
        )
        return Last(AnyOf([AllOf([test, then]), AllOf([Not(test), otherwise])]))

    def bound(self, site: _Site, keyword: str) -> Formula | None:
        value = site.schema[keyword]
        exclusive = keyword.startswith("exclusive")
        if exclusive and isinstance(value, bool):
            return None  # Draft 4 has it beside the bound itself.
        if not is_number(value) or value != value:
            raise _Malformed("the value must be a number")
        if value in (math.inf, -math.inf):
            return None
        bound = Bound(value, exclusive or site.schema.get(f"exclusive{keyword.title()}") is True)
        return Restriction(Number(low=bound) if "inimum" in keyword else Number(high=bound))

    def multiple(self, site: _Site, keyword: str) -> Formula:
        value = site.schema[keyword]
        if not is_number(value) or not 0 < value < math.inf:
            raise _Malformed("the value must be a number above 0")
        return Restriction(Number(step=as_decimal(value)))

    def size(self, site: _Site, keyword: str) -> Formula:
        shape, count = _SIZES[keyword[3:]], _count(site, keyword)
        return Restriction(shape(low=count) if keyword.startswith("min") else shape(high=count))

    def pattern(self, site: _Site, keyword: str) -> Formula:
        return Restriction(String(patterns=(_pattern(_given(site, keyword, str, "a string")),)))

    def format(self, site: _Site, keyword: str) -> Formula | None:
        name = site.schema[keyword]
        known = isinstance(name, str) and name in FORMATS
        return Hint(Restriction(String(formats=(name,)))) if known else None

    def items(self, site: _Site, keyword: str) -> Formula:
        schema = site.schema
        if keyword == "items" and not isinstance(schema[keyword], list):
            prefix = schema.get("prefixItems")
            skipped = len(prefix) if isinstance(prefix, list) else 0
            return Restriction(Array(prefix=((),) * skipped, items=(self._child(site, keyword),)))
        closed = keyword == "items" and "additionalItems" in schema
        rest = (self._child(site, "additionalItems"),) if closed else ()
        listed = tuple((each,) for each in self._children(site, keyword))
        return Restriction(Array(prefix=listed, items=rest))

    def unique(self, site: _Site, keyword: str) -> Formula | None:
        return Restriction(Array(unique=True)) if site.schema[keyword] else None

    def contains(self, site: _Site, keyword: str) -> Formula:
        item = self._child(site, keyword)
        least = _count(site, "minContains") if "minContains" in site.schema else 1
        if "maxContains" in site.schema:
            _count(site, "maxContains")
        if least == 0:
            return Unknown()
        places = [Array(low=at + 1, prefix=(*[()] * at, (item,))) for at in range(FIRST_ITEMS)]
        somewhere = Last(AnyOf([Restriction(each) for each in places]))
        if least == 1 and "maxContains" not in site.schema:
            return somewhere
        return AllOf([somewhere, Restriction(Array(low=least)), Unknown()])

    def members(self, site: _Site, _: str) -> Formula:
        schema = site.schema
        members = Members(declared=bool(schema.keys() & {"properties", "patternProperties"}))
        if "properties" in schema:
            for key in _given(site, "properties", dict, "an object"):
                members.properties[key] = self._child(site, "properties", key)
        if "patternProperties" in schema:
            for key in _given(site, "patternProperties", dict, "an object"):
                path = ("patternProperties", key)
                members.patterns[_pattern(key, *path)] = self._child(site, *path)
        if "additionalProperties" in schema:
            members.additional = self._child(site, "additionalProperties")
        listed = Restriction(Object(members=(members,)))
        # As in draft 3, a property may say that it is required.
        children = schema.get("properties", {}).items()
        required = [
            k for k, each in children if type(each) is dict and each.get("required") is True
        ]
        if not required:
            return listed
        present = Restriction(Object(required=tuple(required)))
        return AllOf([listed, present if "extends" in site.draft.VALIDATORS else Hint(present)])

    def required(self, site: _Site, keyword: str) -> Formula | None:
        given = site.schema[keyword]
        return None if isinstance(given, bool) else _present(given, keyword)

    def names(self, site: _Site, keyword: str) -> Formula:
        return Restriction(Object(names=(self._child(site, keyword),)))

    def dependencies(self, site: _Site, keyword: str) -> Formula:
        parts: list[Formula] = []
        for key, given in _given(site, keyword, dict, "an object").items():
            if isinstance(given, str) and keyword == "dependencies":
                given = [given]
            if isinstance(given, list) or keyword == "dependentRequired":
                consequence = _present(given, keyword, key)
            else:
                consequence = self._child(site, keyword, key)
            present = Among((Object(required=(key,)),))
            parts.append(Last(AnyOf([Not(present), AllOf([present, consequence])])))
        return AllOf(parts)

    def unevaluated_properties(self, site: _Site, keyword: str) -> Formula:
        """A key counts as evaluated if any subschema names it, whether or not that one applies."""
        members = Members(additional=self._child(site, keyword))
        for schema in self._in_place(site):
            if "additionalProperties" in schema or (
                keyword in schema and schema is not site.schema
            ):
                return Unknown()
            for name, found in zip(_MEMBERS, (members.properties, members.patterns), strict=False):
                if isinstance(schema.get(name), dict):
                    found |= dict.fromkeys(schema[name], AllOf())
        for pattern in members.patterns:
            _pattern(pattern)
        return AllOf([Last(Restriction(Object(members=(members,)))), Unknown()])

    def unevaluated_items(self, site: _Site, keyword: str) -> Formula:
        rest, length = self._child(site, keyword), 0
        for schema in self._in_place(site):
            if schema.keys() & {"items", "contains"} or (
                keyword in schema and schema is not site.schema
            ):
                return Unknown()
            if isinstance(schema.get("prefixItems"), list):
                length = max(length, len(schema["prefixItems"]))
        return AllOf([Restriction(Array(prefix=((),) * length, items=(rest,))), Unknown()])

    def _in_place(self, site: _Site) -> Iterator[dict[str, Any]]:
        """The schemas that may apply to the same value as this one."""
        queue, seen = [site], {id(site.schema)}
        for each in queue:
            schema = each.schema
            yield schema
            inner = [schema.get(keyword) for keyword in ("if", "then", "else")]
            for keyword in ("allOf", "anyOf", "oneOf", "dependentSchemas"):
                given = schema.get(keyword)
                if isinstance(given, dict | list):
                    inner += given.values() if isinstance(given, dict) else given
            found = [_inside(each, child) for child in inner if isinstance(child, dict)]
            targets = [self._target(each, keyword) for keyword in _REFERENCES if keyword in schema]
            for child in [*found, *targets]:
                if isinstance(child, _Site) and id(child.schema) not in seen:
                    seen.add(id(child.schema))
                    queue.append(child)


_KEYWORDS: dict[str, Callable[[_Reader, _Site, str], Formula | None]] = {
    keyword: method
    for method, keywords in (
        (_Reader.reference, _REFERENCES),
        (_Reader.types, ["type"]),
        (_Reader.values, ["const", "enum"]),
        (_Reader.all_of, ["allOf", "extends"]),
        (_Reader.union, ["anyOf", "oneOf"]),
        (_Reader.negation, ["not"]),
        (_Reader.condition, ["if"]),
        (_Reader.bound, ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        (_Reader.multiple, ["multipleOf", "divisibleBy"]),
        (_Reader.size, [end + what for end in ("min", "max") for what in _SIZES]),
        (_Reader.pattern, ["pattern"]),
        (_Reader.format, ["format"]),
        (_Reader.items, ["items", "prefixItems"]),
        (_Reader.unique, ["uniqueItems"]),
        (_Reader.contains, ["contains"]),
        (_Reader.members, _MEMBERS),
        (_Reader.required, ["required"]),
        (_Reader.names, ["propertyNames"]),
        (_Reader.dependencies, ["dependencies", "dependentRequired", "dependentSchemas"]),
        (_Reader.unevaluated_properties, ["unevaluatedProperties"]),
        (_Reader.unevaluated_items, ["unevaluatedItems"]),
    )
    for keyword in keywords
}


def _resource(schema: dict[str, Any], draft: Any) -> Any:
    return specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)


def _inside(site: _Site, schema: dict[str, Any]) -> _Site:
    resolver = site.resolver
    if "$id" in schema or "id" in schema:
        try:
            resolver = resolver.in_subresource(_resource(schema, site.draft))
        except (AttributeError, TypeError, ValueError):
            raise _Malformed("a schema's id must be a URI") from None
    return _Site(schema, draft_of(schema, site.draft), resolver, site.depth + 1)


def _given(site: _Site, keyword: str, kind: type, description: str) -> Any:
    if not isinstance(site.schema[keyword], kind):
        raise _Malformed(f"the value must be {description}", keyword)
    return site.schema[keyword]


def _count(site: _Site, keyword: str) -> int:
    value = site.schema[keyword]
    if not is_number(value) or not 0 <= value < math.inf or value != int(value):
        raise _Malformed("the value must be a whole number, 0 or more", keyword)
    return int(value)


def _pattern(pattern: str, *path: str) -> str:
    try:
        patterns.read(pattern)
    except re.error as error:
        message = f"the regex {_quoted(pattern)} cannot be read: {error.msg}"
        raise _Malformed(message, *path) from None
    return pattern


def _present(keys: object, *path: str) -> Formula:
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise _Malformed("the value must be a list of strings", *path)
    return Restriction(Object(required=tuple(dict.fromkeys(keys))))


def _listed(values: list[Any]) -> Formula:
    scalars = []
    shapes: list[Shape] = []
    for value in values:
        if isinstance(value, list):
            shapes.append(Array(len(value), len(value), tuple((_listed([v]),) for v in value)))
        elif isinstance(value, dict):
            members = Members({key: _listed([v]) for key, v in value.items()}, additional=FALSE)
            shapes.append(Object(members=(members,), required=tuple(value)))
        elif not isinstance(value, float) or math.isfinite(value):
            scalars.append(value)
    return Among((Values(tuple(scalars)), *shapes) if scalars else tuple(shapes))


def _quoted(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:100]}..."

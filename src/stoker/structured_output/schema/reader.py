"""Reads a JSON schema of any draft into a formula, keyword by keyword.

Only the subschemas that are reachable from the root are read.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.formula import (
    FALSE,
    AllOf,
    Annotation,
    AnyOf,
    Array,
    Bound,
    Deferred,
    EnumValues,
    Formula,
    Not,
    Number,
    Object,
    OneOf,
    PropertySchemas,
    Shape,
    ShapeUnion,
    String,
    TypeConstraint,
    Unenforced,
)
from stoker.structured_output.schema.json_pointer import pointer_to
from stoker.structured_output.schema.scalars import FORMATS
from stoker.structured_output.schema.shapes import as_decimal, is_number
from stoker.structured_output.schema.subschemas import (
    REFERENCE_KEYWORDS,
    MalformedSchema,
    ReferenceResolver,
    Subschema,
    enter_subschema,
    get_keyword,
    quote,
    root_subschema,
)

MAX_DEPTH = 64
# A grammar cannot require an item anywhere in an array, so `contains` requires it among this many.
FIRST_ITEMS = 8

_TYPES: dict[str, Shape] = {
    "null": EnumValues((None,)),
    "boolean": EnumValues((True, False)),
    "integer": Number(integer=True),
    "number": Number(),
    "string": String(),
    "array": Array(),
    "object": Object(),
}
_PROPERTY_KEYWORDS = ("properties", "patternProperties", "additionalProperties")
_SIZE_KEYWORDS: dict[str, type[String | Array | Object]] = {
    "minLength": String,
    "maxLength": String,
    "minItems": Array,
    "maxItems": Array,
    "minProperties": Object,
    "maxProperties": Object,
}


def read(schema: dict[str, Any], lenient: bool) -> Formula:
    """Return a schema's formula. With `lenient`, malformed keywords are ignored and not refused."""
    return _SchemaReader(schema, lenient).read()


class _SchemaReader:
    """Reads subschemas breadth first. Each `read_*` method returns one keyword's formula."""

    def __init__(self, root: dict[str, Any], lenient: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._formulas: dict[int, AllOf] = {}  # By the id of the schema.
        self._unread: list[tuple[AllOf, Subschema]] = []
        self._references = ReferenceResolver()

    def read(self) -> Formula:
        root = self._enqueue(root_subschema(self._root))
        for formula, subschema in self._unread:
            formula.parts = self._read_keywords(subschema)
        return root

    def _enqueue(self, subschema: Subschema) -> Formula:
        """Return a subschema's formula, whose parts are filled in later, so cycles can form."""
        if id(subschema.schema) not in self._formulas:
            formula = AllOf(source=subschema.schema)
            self._formulas[id(subschema.schema)] = formula
            self._unread.append((formula, subschema))
        return self._formulas[id(subschema.schema)]

    def _read_child(self, subschema: Subschema, *path: str | int) -> Formula:
        """Return the formula of the subschema at `path` below this one."""
        schema: Any = subschema.schema
        for segment in path:
            schema = schema[segment]
        if isinstance(schema, bool):
            return AllOf() if schema else FALSE
        if not isinstance(schema, dict):
            if self._lenient:
                return AllOf()
            raise MalformedSchema("a schema must be an object, true or false", *path)
        if subschema.depth >= MAX_DEPTH:
            raise MalformedSchema(f"the schema is nested more than {MAX_DEPTH} deep", *path)
        return self._enqueue(enter_subschema(subschema, schema))

    def _read_children(self, subschema: Subschema, keyword: str) -> list[Formula]:
        schemas = get_keyword(subschema, keyword, list, "a list of schemas")
        return [self._read_child(subschema, keyword, index) for index in range(len(schemas))]

    def _read_keywords(self, subschema: Subschema) -> list[Formula]:
        """Return a formula for each keyword. Their order decides the order of an object's keys."""
        schema = subschema.schema
        known = subschema.draft.VALIDATORS
        # Up to draft 7, a reference hides the keywords beside it.
        ref_hides_siblings = "$ref" in schema and "dependentRequired" not in known
        first_property_keyword = next(
            (keyword for keyword in _PROPERTY_KEYWORDS if keyword in schema), None
        )
        parts: list[Formula] = []
        for keyword in sorted(schema, key=lambda keyword: keyword != "type"):
            if keyword not in _KEYWORD_READERS or (
                keyword in _PROPERTY_KEYWORDS and keyword != first_property_keyword
            ):
                continue
            try:
                part = _KEYWORD_READERS[keyword](self, subschema, keyword)
            except MalformedSchema as error:
                if self._lenient:
                    continue
                where = pointer_to(self._root, schema, *(error.path or [keyword]))
                raise GrammarError(f"at {where}, {error}") from None
            if part is not None:
                is_validated = keyword in known and not (ref_hides_siblings and keyword != "$ref")
                parts.append(part if is_validated else Annotation(part))
        return sorted(parts, key=lambda part: isinstance(part, Annotation) and ref_hides_siblings)

    def read_reference(self, subschema: Subschema, keyword: str) -> Formula | None:
        target = self._references.resolve(subschema, keyword)
        if isinstance(target, bool):
            return None if target else FALSE
        return self._enqueue(target)

    def read_type(self, subschema: Subschema, keyword: str) -> Formula | None:
        given = subschema.schema[keyword]
        names = given if isinstance(given, list) else [given]
        if "extends" in subschema.draft.VALIDATORS and any(
            n == "any" or type(n) is dict for n in names
        ):
            return Unenforced()  # Draft 3.
        for name in names:
            if not isinstance(name, str) or name not in _TYPES:
                raise MalformedSchema(f"{quote(name)} is not one of {', '.join(_TYPES)}")
        return ShapeUnion(tuple(_TYPES[name] for name in dict.fromkeys(names)))

    def read_enum(self, subschema: Subschema, keyword: str) -> Formula:
        given = subschema.schema[keyword]
        return _enum_formula(
            [given] if keyword == "const" else get_keyword(subschema, keyword, list, "a list")
        )

    def read_all_of(self, subschema: Subschema, keyword: str) -> Formula | None:
        if keyword == "extends" and keyword not in subschema.draft.VALIDATORS:
            return None
        if keyword == "extends" and not isinstance(subschema.schema[keyword], list):
            return self._read_child(subschema, keyword)
        return AllOf(self._read_children(subschema, keyword))

    def read_union(self, subschema: Subschema, keyword: str) -> Formula:
        options = self._read_children(subschema, keyword)
        union = AnyOf(options) if keyword == "anyOf" else OneOf(options)
        # OpenAPI and pydantic need the discriminator to choose an option, even if it has a default.
        discriminator = subschema.schema.get("discriminator")
        if isinstance(discriminator, dict):
            property_name = discriminator.get("propertyName")
            if isinstance(property_name, str):
                return AllOf([union, Annotation(TypeConstraint(Object(required=(property_name,))))])
        return union

    def read_not(self, subschema: Subschema, keyword: str) -> Formula:
        return Not(self._read_child(subschema, keyword))

    def read_if(self, subschema: Subschema, keyword: str) -> Formula | None:
        if not subschema.schema.keys() & {"then", "else"}:
            return None
        test = self._read_child(subschema, keyword)
        then, otherwise = (
            self._read_child(subschema, each) if each in subschema.schema else AllOf()
            for each in ("then", "else")
        )
        return Deferred(AnyOf([AllOf([test, then]), AllOf([Not(test), otherwise])]))

    def read_bound(self, subschema: Subschema, keyword: str) -> Formula | None:
        value = subschema.schema[keyword]
        exclusive = keyword.startswith("exclusive")
        if exclusive and isinstance(value, bool):
            return None  # In draft 4 it is a flag on `minimum` or `maximum`.
        if not is_number(value) or (isinstance(value, float) and math.isnan(value)):
            raise MalformedSchema("the value must be a number")
        if value in (math.inf, -math.inf):
            return None
        has_exclusive_flag = subschema.schema.get(f"exclusive{keyword.title()}") is True
        bound = Bound(value, exclusive or has_exclusive_flag)
        is_lower = keyword in ("minimum", "exclusiveMinimum")
        return TypeConstraint(Number(low=bound) if is_lower else Number(high=bound))

    def read_multiple_of(self, subschema: Subschema, keyword: str) -> Formula:
        value = subschema.schema[keyword]
        if not is_number(value) or not 0 < value < math.inf:
            raise MalformedSchema("the value must be a number above 0")
        return TypeConstraint(Number(multiple_of=as_decimal(value)))

    def read_size(self, subschema: Subschema, keyword: str) -> Formula:
        shape = _SIZE_KEYWORDS[keyword]
        count = _get_count(subschema, keyword)
        return TypeConstraint(shape(low=count) if keyword.startswith("min") else shape(high=count))

    def read_pattern(self, subschema: Subschema, keyword: str) -> Formula:
        pattern = _check_pattern(get_keyword(subschema, keyword, str, "a string"))
        return TypeConstraint(String(patterns=(pattern,)))

    def read_format(self, subschema: Subschema, keyword: str) -> Formula | None:
        name = subschema.schema[keyword]
        is_known = isinstance(name, str) and name in FORMATS
        return Annotation(TypeConstraint(String(formats=(name,)))) if is_known else None

    def read_items(self, subschema: Subschema, keyword: str) -> Formula:
        schema = subschema.schema
        if keyword == "items" and not isinstance(schema[keyword], list):
            prefix = schema.get("prefixItems")
            skipped = len(prefix) if isinstance(prefix, list) else 0
            return TypeConstraint(
                Array(prefix=((),) * skipped, items=(self._read_child(subschema, keyword),))
            )
        has_additional_items = keyword == "items" and "additionalItems" in schema
        rest = (self._read_child(subschema, "additionalItems"),) if has_additional_items else ()
        listed = tuple((each,) for each in self._read_children(subschema, keyword))
        return TypeConstraint(Array(prefix=listed, items=rest))

    def read_unique_items(self, subschema: Subschema, keyword: str) -> Formula | None:
        return TypeConstraint(Array(unique=True)) if subschema.schema[keyword] else None

    def read_contains(self, subschema: Subschema, keyword: str) -> Formula:
        item = self._read_child(subschema, keyword)
        min_count = _get_count(subschema, "minContains") if "minContains" in subschema.schema else 1
        if "maxContains" in subschema.schema:
            _get_count(subschema, "maxContains")
        if min_count == 0:
            return Unenforced()
        places = [Array(low=i + 1, prefix=((),) * i + ((item,),)) for i in range(FIRST_ITEMS)]
        somewhere = Deferred(AnyOf([TypeConstraint(each) for each in places]))
        if min_count == 1 and "maxContains" not in subschema.schema:
            return somewhere
        return AllOf([somewhere, TypeConstraint(Array(low=min_count)), Unenforced()])

    def read_properties(self, subschema: Subschema, _: str) -> Formula:
        """Read `properties`, `patternProperties` and `additionalProperties` together."""
        schema = subschema.schema
        members = PropertySchemas(
            is_declared=bool(schema.keys() & {"properties", "patternProperties"})
        )
        if "properties" in schema:
            for key in get_keyword(subschema, "properties", dict, "an object"):
                members.properties[key] = self._read_child(subschema, "properties", key)
        if "patternProperties" in schema:
            for key in get_keyword(subschema, "patternProperties", dict, "an object"):
                path = ("patternProperties", key)
                members.patterns[_check_pattern(key, *path)] = self._read_child(subschema, *path)
        if "additionalProperties" in schema:
            members.additional = self._read_child(subschema, "additionalProperties")
        listed = TypeConstraint(Object(members=(members,)))
        # As in draft 3, a property may say that it is required.
        children = schema.get("properties", {}).items()
        required = [
            k for k, each in children if type(each) is dict and each.get("required") is True
        ]
        if not required:
            return listed
        present = TypeConstraint(Object(required=tuple(required)))
        return AllOf(
            [listed, present if "extends" in subschema.draft.VALIDATORS else Annotation(present)]
        )

    def read_required(self, subschema: Subschema, keyword: str) -> Formula | None:
        given = subschema.schema[keyword]
        return None if isinstance(given, bool) else _require_keys(given, keyword)

    def read_property_names(self, subschema: Subschema, keyword: str) -> Formula:
        return TypeConstraint(Object(property_names=(self._read_child(subschema, keyword),)))

    def read_dependencies(self, subschema: Subschema, keyword: str) -> Formula:
        parts: list[Formula] = []
        for key, given in get_keyword(subschema, keyword, dict, "an object").items():
            if isinstance(given, str) and keyword == "dependencies":
                given = [given]
            if isinstance(given, list) or keyword == "dependentRequired":
                consequence = _require_keys(given, keyword, key)
            else:
                consequence = self._read_child(subschema, keyword, key)
            present = ShapeUnion((Object(required=(key,)),))
            parts.append(Deferred(AnyOf([Not(present), AllOf([present, consequence])])))
        return AllOf(parts)

    def read_unevaluated_properties(self, subschema: Subschema, keyword: str) -> Formula:
        """Treat a key as evaluated if any subschema names it, whether or not that one applies."""
        members = PropertySchemas(additional=self._read_child(subschema, keyword))
        for schema in self._references.in_place_schemas(subschema):
            if "additionalProperties" in schema or (
                keyword in schema and schema is not subschema.schema
            ):
                return Unenforced()
            evaluated = {"properties": members.properties, "patternProperties": members.patterns}
            for name, found in evaluated.items():
                if isinstance(schema.get(name), dict):
                    found |= dict.fromkeys(schema[name], AllOf())
        for pattern in members.patterns:
            _check_pattern(pattern)
        return AllOf([Deferred(TypeConstraint(Object(members=(members,)))), Unenforced()])

    def read_unevaluated_items(self, subschema: Subschema, keyword: str) -> Formula:
        rest = self._read_child(subschema, keyword)
        length = 0
        for schema in self._references.in_place_schemas(subschema):
            if schema.keys() & {"items", "contains"} or (
                keyword in schema and schema is not subschema.schema
            ):
                return Unenforced()
            if isinstance(schema.get("prefixItems"), list):
                length = max(length, len(schema["prefixItems"]))
        return AllOf([TypeConstraint(Array(prefix=((),) * length, items=(rest,))), Unenforced()])


_KEYWORD_READERS: dict[str, Callable[[_SchemaReader, Subschema, str], Formula | None]] = {
    keyword: method
    for method, keywords in (
        (_SchemaReader.read_reference, REFERENCE_KEYWORDS),
        (_SchemaReader.read_type, ["type"]),
        (_SchemaReader.read_enum, ["const", "enum"]),
        (_SchemaReader.read_all_of, ["allOf", "extends"]),
        (_SchemaReader.read_union, ["anyOf", "oneOf"]),
        (_SchemaReader.read_not, ["not"]),
        (_SchemaReader.read_if, ["if"]),
        (_SchemaReader.read_bound, ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        (_SchemaReader.read_multiple_of, ["multipleOf", "divisibleBy"]),
        (_SchemaReader.read_size, list(_SIZE_KEYWORDS)),
        (_SchemaReader.read_pattern, ["pattern"]),
        (_SchemaReader.read_format, ["format"]),
        (_SchemaReader.read_items, ["items", "prefixItems"]),
        (_SchemaReader.read_unique_items, ["uniqueItems"]),
        (_SchemaReader.read_contains, ["contains"]),
        (_SchemaReader.read_properties, _PROPERTY_KEYWORDS),
        (_SchemaReader.read_required, ["required"]),
        (_SchemaReader.read_property_names, ["propertyNames"]),
        (
            _SchemaReader.read_dependencies,
            ["dependencies", "dependentRequired", "dependentSchemas"],
        ),
        (_SchemaReader.read_unevaluated_properties, ["unevaluatedProperties"]),
        (_SchemaReader.read_unevaluated_items, ["unevaluatedItems"]),
    )
    for keyword in keywords
}


def _get_count(subschema: Subschema, keyword: str) -> int:
    value = subschema.schema[keyword]
    if not is_number(value) or not 0 <= value < math.inf or value != int(value):
        raise MalformedSchema("the value must be a whole number, 0 or more", keyword)
    return int(value)


def _check_pattern(pattern: str, *path: str) -> str:
    try:
        patterns.read(pattern)
    except re.error as error:
        message = f"the regex {quote(pattern)} cannot be read: {error.msg}"
        raise MalformedSchema(message, *path) from None
    return pattern


def _require_keys(keys: object, *path: str) -> Formula:
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise MalformedSchema("the value must be a list of strings", *path)
    return TypeConstraint(Object(required=tuple(dict.fromkeys(keys))))


def _enum_formula(values: list[Any]) -> Formula:
    """Return the formula that exactly these JSON values satisfy."""
    scalars = []
    shapes: list[Shape] = []
    for value in values:
        if isinstance(value, list):
            shapes.append(
                Array(len(value), len(value), tuple((_enum_formula([v]),) for v in value))
            )
        elif isinstance(value, dict):
            members = PropertySchemas(
                {key: _enum_formula([v]) for key, v in value.items()}, additional=FALSE
            )
            shapes.append(Object(members=(members,), required=tuple(value)))
        elif not isinstance(value, float) or math.isfinite(value):
            scalars.append(value)
    return ShapeUnion((EnumValues(tuple(scalars)), *shapes) if scalars else tuple(shapes))

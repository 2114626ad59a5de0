"""Rewrites a schema into the subset that llguidance enforces, with no intersection or negation."""

import math
from collections import defaultdict
from itertools import permutations
from typing import Any

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import reader, scalars
from stoker.structured_output.schema.formula import (
    AllOf,
    Array,
    EnumValues,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Term,
    make_term,
)
from stoker.structured_output.schema.json_pointer import pointer_to
from stoker.structured_output.schema.object_keys import (
    KeyResolver,
    ObjectKeys,
    select_optional_keys,
)
from stoker.structured_output.schema.scalars import Schema
from stoker.structured_output.schema.solver import Solver, required_terms

# llguidance makes a rule for each item, so a larger limit is left to output validation.
MAX_ITEMS = 10_000
MAX_PERMUTATIONS = 326  # The number of arrays of unique items that five values make.
MAX_INLINED_VALUES = 4


def rewrite(
    schema: Schema, *, disable_additional_properties: bool = False, lenient: bool = False
) -> Schema:
    """Return a schema that llguidance can compile. Raises `GrammarError` for an invalid one.

    With `lenient`, whatever would be refused is ignored.
    """
    try:
        root = make_term([reader.read(schema, lenient)])
        writer = _SchemaWriter(root, disable_additional_properties)
        if root not in writer.satisfiable:
            where = pointer_to(schema, writer.find_contradiction())
            raise GrammarError(f"at {where}, nothing can match the schema")
    except (GrammarError, RecursionError):
        if not lenient:
            raise
        return {"type": "object"} if schema.get("type") == "object" else {}
    return writer.write_schema()


class _SchemaWriter:
    """Solves every term that is reachable from the root, and writes them as one schema."""

    def __init__(self, root: Term, disable_additional_properties: bool) -> None:
        self._root = root
        self._solver = Solver()
        self._shapes: dict[Term, list[Shape]] = {}
        self._keys: dict[Object, ObjectKeys] = {}
        self._find_terms(disable_additional_properties)
        self.satisfiable = self._find_satisfiable()
        self._written: dict[Term, Schema] = {(): {}}
        self._definitions: list[Term] = []

    def write_schema(self) -> Schema:
        top = self._write_term(self._root)
        definitions = {}
        for number, term in enumerate(self._definitions):
            definitions[f"d{number}"] = self._write_term(term)
        return top | {"$defs": definitions} if definitions else dict(top)

    def find_contradiction(self) -> object:
        """Return the innermost unsatisfiable subschema that the root requires."""
        path = [self._root]
        source = None
        for term in path:
            sources = (each.source for each in term if isinstance(each, AllOf))
            source = next(filter(None, sources), source)
            inner = (each for shape in self._shapes[term] for each in self._required_terms(shape))
            causes = [each for each in inner if each not in self.satisfiable and each not in path]
            if causes:
                path.append(causes[0])
        return source

    def _find_terms(self, disable_additional_properties: bool) -> None:
        """Solve the root, and each term that its items and properties lead to."""
        queue = [self._root]
        resolver = KeyResolver(self._solver, disable_additional_properties)
        for term in queue:
            if term in self._shapes:
                continue
            self._shapes[term] = self._solver.solve(term)
            for shape in self._shapes[term]:
                if isinstance(shape, Array):
                    queue += map(make_term, (*shape.prefix, shape.items))
                elif isinstance(shape, Object) and shape not in self._keys:
                    self._keys[shape] = resolver.resolve(shape)
                    queue += self._keys[shape].terms

    def _required_terms(self, shape: Shape) -> list[Term]:
        if isinstance(shape, Object):
            return [self._keys[shape].listed[key] for key in shape.required]
        return required_terms(shape)

    def _find_satisfiable(self) -> set[Term]:
        """Return the terms that have a value of finite size."""
        waiting = defaultdict[Term, list[tuple[Term, set[Term]]]](list)
        found = []
        for term, shapes in self._shapes.items():
            for shape in shapes:
                missing = set(self._required_terms(shape))
                for each in missing:
                    waiting[each].append((term, missing))
                if not missing:
                    found.append(term)
        for each in found:
            for term, missing in waiting.pop(each, ()):
                missing.remove(each)
                if not missing:
                    found.append(term)
        return set(found)

    def _write_subschema(self, term: Term) -> Schema | bool:
        """Return a term's schema for use inside another: inline if it is small, else a `$ref`."""
        if term not in self.satisfiable:
            return False
        if term not in self._written:
            if all(map(_is_small, self._shapes[term])):
                self._written[term] = self._write_term(term)
            else:
                self._written[term] = {"$ref": f"#/$defs/d{len(self._definitions)}"}
                self._definitions.append(term)
        return self._written[term]

    def _write_term(self, term: Term) -> Schema:
        if not term:
            return {}
        shapes = [
            s for s in self._shapes[term] if self.satisfiable.issuperset(self._required_terms(s))
        ]
        options = scalars.write_enum(_enum_values(shapes))
        for shape in shapes:
            if isinstance(shape, Number):
                options.append(scalars.write_number(shape))
            elif isinstance(shape, String):
                options.append(scalars.write_string(shape) or {})
            elif isinstance(shape, Array):
                options.append(self._write_array(shape))
            elif isinstance(shape, Object):
                options += self._write_objects(shape)
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _write_array(self, shape: Array) -> Schema:
        items = make_term(shape.items)
        low, high = shape.low, shape.high
        if shape.unique and not shape.prefix:
            values = _enum_values(self._shapes[items])
            is_enum = all(isinstance(each, EnumValues) for each in self._shapes[items])
            if is_enum and low <= len(values):
                high = len(values) if high is None else min(high, len(values))
                lengths = range(low, high + 1)
                if high < 8 and sum(math.perm(len(values), n) for n in lengths) <= MAX_PERMUTATIONS:
                    return {"enum": [each for n in lengths for each in permutations(values, n)]}
        schema: Schema = {"type": "array", "items": self._write_subschema(items)}
        if shape.prefix:
            schema["prefixItems"] = [
                self._write_subschema(make_term(each)) for each in shape.prefix
            ]
        if low:
            schema["minItems"] = low
        if high is not None and high <= MAX_ITEMS:
            schema["maxItems"] = high
        return schema

    def _write_objects(self, shape: Object) -> list[Schema]:
        """Return an object's schemas: one for each way to meet its limits on the key count."""
        keys = self._keys[shape]
        required = set(shape.required)
        properties = {key: self._write_subschema(value) for key, value in keys.listed.items()}
        by_pattern = {
            pattern: self._write_subschema(value) for pattern, value in keys.by_pattern.items()
        }
        additional = self._write_subschema(keys.additional)
        allows_unlisted = any(each is not False for each in (*by_pattern.values(), additional))
        optional = [k for k, each in properties.items() if k not in required and each is not False]
        low = shape.low - len(required)
        high = None if shape.high is None or shape.high > MAX_ITEMS else shape.high - len(required)
        found = []
        for selection in select_optional_keys(optional, allows_unlisted, low, high):
            present = [*shape.required, *selection.present]
            schema: dict[str, Any] = {
                "type": "object",
                "properties": properties | dict.fromkeys(selection.absent, False),
                "required": present,
                "additionalProperties": additional,
            }
            if by_pattern:
                schema["patternProperties"] = by_pattern
            if selection.low:
                schema["minProperties"] = len(present) + selection.low
            if selection.high is not None:
                schema["maxProperties"] = len(present) + selection.high
            found.append(schema)
        return found


def _enum_values(shapes: list[Shape]) -> list[Scalar]:
    listed = (value for shape in shapes if isinstance(shape, EnumValues) for value in shape.values)
    return list({(isinstance(value, bool), value): value for value in listed}.values())


def _is_small(shape: Shape) -> bool:
    if isinstance(shape, EnumValues):
        return len(shape.values) <= MAX_INLINED_VALUES
    return isinstance(shape, Number) or (isinstance(shape, String) and not shape.patterns)

"""Rewriting a schema into one with only what llguidance enforces: no intersection or negation."""

import math
from collections import defaultdict
from itertools import permutations
from typing import Any

from stoker.structured_output.protocol import Unusable
from stoker.structured_output.schema import leaves, reader
from stoker.structured_output.schema.keys import KeyFinder, Keys, selections
from stoker.structured_output.schema.leaves import Schema
from stoker.structured_output.schema.model import (
    AllOf,
    Array,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Term,
    Values,
    term,
)
from stoker.structured_output.schema.places import place
from stoker.structured_output.schema.solver import Solver, needs

MAX_ITEMS = 10_000  # llguidance makes a rule for each, so a larger limit is left to the check.
MAX_PERMUTATIONS = 326  # The lists without a repeat that five values make.
MAX_INLINED_VALUES = 4


def rewrite(schema: Schema, *, closed_objects: bool = False, lenient: bool = False) -> Schema:
    """With `lenient`, whatever would be refused is passed over."""
    try:
        root = term([reader.read(schema, lenient)])
        writer = _Writer(root, closed_objects)
        if root not in writer.inhabited:
            where = place(schema, writer.contradiction())
            raise Unusable(f"at {where}, nothing can match the schema")
    except (Unusable, RecursionError):
        if not lenient:
            raise
        return {"type": "object"} if schema.get("type") == "object" else {}
    return writer.schema()


class _Writer:
    def __init__(self, root: Term, closed_objects: bool) -> None:
        self._root, self._solver = root, Solver()
        self._shapes: dict[Term, list[Shape]] = {}
        self._keys: dict[Object, Keys] = {}
        self._find_terms(closed_objects)
        self.inhabited = self._find_inhabited()
        self._written: dict[Term, Schema] = {(): {}}
        self._undefined: list[Term] = []

    def schema(self) -> Schema:
        top, definitions = self._body(self._root), {}
        for number, wanted in enumerate(self._undefined):
            definitions[f"d{number}"] = self._body(wanted)
        return top | {"$defs": definitions} if definitions else dict(top)

    def contradiction(self) -> object:
        """The innermost schema that has no value, and that the root cannot do without."""
        path, source = [self._root], None
        for wanted in path:
            sources = (each.source for each in wanted if isinstance(each, AllOf))
            source = next(filter(None, sources), source)
            inner = (each for shape in self._shapes[wanted] for each in self._needs(shape))
            path += [each for each in inner if each not in self.inhabited and each not in path][:1]
        return source

    def _find_terms(self, closed_objects: bool) -> None:
        queue, finder = [self._root], KeyFinder(self._solver, closed_objects)
        for wanted in queue:
            if wanted in self._shapes:
                continue
            self._shapes[wanted] = self._solver.shapes(wanted)
            for shape in self._shapes[wanted]:
                if isinstance(shape, Array):
                    queue += map(term, (*shape.prefix, shape.items))
                elif isinstance(shape, Object) and shape not in self._keys:
                    self._keys[shape] = finder.keys(shape)
                    queue += self._keys[shape].terms

    def _needs(self, shape: Shape) -> list[Term]:
        if isinstance(shape, Object):
            return [self._keys[shape].named[key] for key in shape.required]
        return needs(shape)

    def _find_inhabited(self) -> set[Term]:
        """The terms that have a value of finite size."""
        waiting = defaultdict[Term, list[tuple[Term, set[Term]]]](list)
        found = []
        for wanted, shapes in self._shapes.items():
            for shape in shapes:
                missing = set(self._needs(shape))
                for each in missing:
                    waiting[each].append((wanted, missing))
                if not missing:
                    found.append(wanted)
        for each in found:
            for wanted, missing in waiting.pop(each, ()):
                missing.remove(each)
                if not missing:
                    found.append(wanted)
        return set(found)

    def _use(self, wanted: Term) -> Schema | bool:
        if wanted not in self.inhabited:
            return False
        if wanted not in self._written:
            if all(map(_is_small, self._shapes[wanted])):
                self._written[wanted] = self._body(wanted)
            else:
                self._written[wanted] = {"$ref": f"#/$defs/d{len(self._undefined)}"}
                self._undefined.append(wanted)
        return self._written[wanted]

    def _body(self, wanted: Term) -> Schema:
        if not wanted:
            return {}
        shapes = [s for s in self._shapes[wanted] if self.inhabited.issuperset(self._needs(s))]
        options = leaves.scalars(_values(shapes))
        for shape in shapes:
            if isinstance(shape, Number):
                options.append(leaves.number(shape))
            elif isinstance(shape, String):
                options.append(leaves.string(shape) or {})
            elif isinstance(shape, Array):
                options.append(self._array(shape))
            elif isinstance(shape, Object):
                options += self._objects(shape)
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _array(self, shape: Array) -> Schema:
        items, low, high = term(shape.items), shape.low, shape.high
        if shape.unique and not shape.prefix:
            values = _values(self._shapes[items])
            listed = all(isinstance(each, Values) for each in self._shapes[items])
            if listed and low <= len(values):
                high = len(values) if high is None else min(high, len(values))
                lengths = range(low, high + 1)
                if high < 8 and sum(math.perm(len(values), n) for n in lengths) <= MAX_PERMUTATIONS:
                    return {"enum": [each for n in lengths for each in permutations(values, n)]}
        schema: Schema = {"type": "array", "items": self._use(items)}
        if shape.prefix:
            schema["prefixItems"] = [self._use(term(each)) for each in shape.prefix]
        if low:
            schema["minItems"] = low
        if high is not None and high <= MAX_ITEMS:
            schema["maxItems"] = high
        return schema

    def _objects(self, shape: Object) -> list[Schema]:
        keys, required = self._keys[shape], set(shape.required)
        properties = {key: self._use(value) for key, value in keys.named.items()}
        patterned = {pattern: self._use(value) for pattern, value in keys.patterned.items()}
        additional = self._use(keys.additional)
        unlisted = any(each is not False for each in (*patterned.values(), additional))
        optional = [k for k, each in properties.items() if k not in required and each is not False]
        low = shape.low - len(required)
        high = None if shape.high is None or shape.high > MAX_ITEMS else shape.high - len(required)
        found = []
        for selection in selections(optional, unlisted, low, high):
            present = [*shape.required, *selection.present]
            schema: dict[str, Any] = {
                "type": "object",
                "properties": properties | dict.fromkeys(selection.absent, False),
                "required": present,
                "additionalProperties": additional,
            }
            if patterned:
                schema["patternProperties"] = patterned
            if selection.low:
                schema["minProperties"] = len(present) + selection.low
            if selection.high is not None:
                schema["maxProperties"] = len(present) + selection.high
            found.append(schema)
        return found


def _values(shapes: list[Shape]) -> list[Scalar]:
    listed = (value for shape in shapes if isinstance(shape, Values) for value in shape.values)
    return list({(isinstance(value, bool), value): value for value in listed}.values())


def _is_small(shape: Shape) -> bool:
    if isinstance(shape, Values):
        return len(shape.values) <= MAX_INLINED_VALUES
    return isinstance(shape, Number) or (isinstance(shape, String) and not shape.patterns)

"""Reduces a term to a union of shapes, by working out its intersections and negations.

A constraint that cannot be worked out, or would make too many shapes, is dropped. The shapes then
allow more values than the term, and output validation rejects the rest. All limits are counts, so
every process builds the same grammar.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from typing import NamedTuple

from stoker.structured_output.schema import scalars, shapes
from stoker.structured_output.schema.formula import (
    ALL_SHAPES,
    FALSE,
    AllOf,
    Annotation,
    AnyOf,
    Array,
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
    Term,
    TypeConstraint,
    Unenforced,
    make_term,
)

MAX_SHAPES = 32  # The most that one shape is split into, not counting a union's options.
MAX_KEYS = 1000  # The most keys in all of those parts together.
# A larger oneOf is treated as an anyOf. Nearly all such have a discriminator.
MAX_EXCLUSIVE_OPTIONS = 32
MAX_OVERLAPPING_OPTIONS = 6  # For a oneOf that is negated.
REFINING_STEPS = 20_000  # For all of a schema's negations and conditions.
FIRST_ITEMS = 4  # An item that must violate a subschema is placed among this many.


class _ExclusiveOption(NamedTuple):
    """A deferred constraint that no option of a `oneOf` holds except this one."""

    union: OneOf
    option: Formula


class _Branch(NamedTuple):
    """A shape, with the constraints to apply to it after all others."""

    shape: Shape
    deferred: tuple[Not | Deferred | _ExclusiveOption, ...] = ()


class Solver:
    """Solves the terms of one schema, with a cache and a shared budget of steps."""

    def __init__(self, steps: int = REFINING_STEPS) -> None:
        self._steps_left = steps
        self._shapes: dict[Term, list[Shape] | None] = {}  # None while it is being solved.
        self._negations: dict[Term, Not] = {}
        self._active: set[tuple[Formula, bool]] = set()  # Detects cycles of references.
        self._refine_depth = 0

    def solve(self, term: Term) -> list[Shape]:
        """Return the shapes of a term's values. One may still be empty, if an inner term is."""
        if term not in self._shapes:
            self._shapes[term] = None
            outer = self._active
            self._active = set()
            self._shapes[term] = self._satisfying(ALL_SHAPES, AllOf(list(term)))
            self._active = outer
        found = self._shapes[term]
        return list(ALL_SHAPES) if found is None else found

    def allows_key(self, names: Term, key: str) -> bool:
        """Whether a key satisfies the `propertyNames` term."""
        return not names or bool(self._satisfying([EnumValues((key,))], AllOf(list(names))))

    def _satisfying(self, given: Iterable[Shape], formula: Formula) -> list[Shape]:
        """Return the parts of the given shapes whose values satisfy the formula."""
        found: list[Shape] = []
        for shape, deferred in self._apply([_Branch(each) for each in given], formula):
            parts = [shape]
            for each in deferred:
                parts = self._refine(parts, partial(self._apply_deferred, deferred=each))
            found += parts
        return [shape for shape in dict.fromkeys(found) if _has_values(shape)]

    def _apply(self, branches: list[_Branch], formula: Formula) -> list[_Branch]:
        """Narrow each branch by a formula. Negations are recorded, to be applied last."""
        if self._refine_depth:
            self._steps_left -= 1
        if not branches or isinstance(formula, Unenforced):
            return branches
        if isinstance(formula, ShapeUnion):
            return [
                _Branch(shape, branch.deferred)
                for branch in branches
                for shape in shapes.intersect_each(branch.shape, list(formula.shapes))
            ]
        if isinstance(formula, TypeConstraint):
            return [
                _Branch(shape, branch.deferred)
                for branch in branches
                if (shape := _constrain(branch.shape, formula.shape))
            ]
        if isinstance(formula, Not | Deferred):
            return [_Branch(branch.shape, (*branch.deferred, formula)) for branch in branches]
        if isinstance(formula, Annotation):
            annotated = self._apply(branches, formula.formula)
            annotated = [
                branch for branch in annotated if not self._has_unsatisfiable_member(branch.shape)
            ]
            return annotated or branches  # An annotation that would leave no value is ignored.
        if isinstance(formula, AnyOf | OneOf):
            return self._apply_union(branches, formula)
        if (formula, True) in self._active:
            return []
        self._active.add((formula, True))
        for part in formula.parts:
            branches = self._apply(branches, part)
        self._active.remove((formula, True))
        return branches

    def _apply_union(self, branches: list[_Branch], union: AnyOf | OneOf) -> list[_Branch]:
        found: list[_Branch] = []
        for option in union.options:
            chosen = self._apply(branches, option)
            if isinstance(union, OneOf) and len(union.options) <= MAX_EXCLUSIVE_OPTIONS:
                chosen = [
                    _Branch(each.shape, (*each.deferred, _ExclusiveOption(union, option)))
                    for each in chosen
                ]
            found += chosen
        found = list(dict.fromkeys(found))
        # Intersecting two unions multiplies their options, so bound the result.
        for kind in (Object, Array, String, Number):
            before = [branch for branch in branches if isinstance(branch.shape, kind)]
            if len(before) > 1:
                after = [branch for branch in found if isinstance(branch.shape, kind)]
                after = [
                    branch for branch in after if not self._has_unsatisfiable_member(branch.shape)
                ]
                others = [branch for branch in found if not isinstance(branch.shape, kind)]
                limit = max(4 * MAX_SHAPES, len(before), len(union.options))
                found = others + (after if len(after) <= limit else before)
        return found

    def _refine(self, parts: list[Shape], split: Callable[[Shape], list[Shape]]) -> list[Shape]:
        """Split each part, unless the steps are used up or too many shapes would result."""
        if self._steps_left <= 0:
            return parts
        self._refine_depth += 1
        finer = list(dict.fromkeys(each for part in parts for each in split(part)))
        finer = [each for each in finer if not self._has_unsatisfiable_member(each)]
        self._refine_depth -= 1
        keys = sum(len(each.keys) for each in finer if isinstance(each, Object))
        fits = len(finer) <= len(parts) or (len(finer) <= MAX_SHAPES and keys <= MAX_KEYS)
        return finer if fits else parts

    def _apply_deferred(
        self, shape: Shape, deferred: Not | Deferred | _ExclusiveOption
    ) -> list[Shape]:
        if isinstance(deferred, Deferred):
            parts = self._satisfying([shape], deferred.formula)
            return [shape] if shape in parts else parts
        if isinstance(deferred, Not):
            return self._violating(shape, deferred.formula)
        others = list(deferred.union.options)
        others.remove(deferred.option)
        parts = [shape]
        for other in others:
            parts = self._refine(parts, partial(self._exclude_option, option=other))
        return parts

    def _exclude_option(self, shape: Shape, option: Formula) -> list[Shape]:
        """Return the parts of a shape that do not match another option of its `oneOf`.

        For an object, the preferred way is to forbid a key that only the other option has.
        """
        parts = self._violating(shape, option)
        if not (isinstance(shape, Object) and any(each.is_declared for each in shape.members)):
            return parts
        objects = [
            p for p in parts if isinstance(p, Object) and not self._has_unsatisfiable_member(p)
        ]
        own = [part for part in objects if all(key in shape.keys for key in part.required)]
        lacking = [part for part in own if len(part.keys) > len(shape.keys)]
        return [*(lacking[:1] or own or objects)]

    def _violating(self, shape: Shape, formula: Formula) -> list[Shape]:
        """Return the parts of a shape whose values violate the formula."""
        self._steps_left -= 1
        if isinstance(formula, Annotation):
            return []
        if (
            isinstance(formula, Unenforced)
            or (formula, False) in self._active
            or self._steps_left <= 0
        ):
            return [shape]
        if isinstance(formula, Deferred):
            return self._violating(shape, formula.formula)
        if isinstance(formula, Not):
            return self._satisfying([shape], formula.formula)
        if isinstance(formula, TypeConstraint):
            same_type = _values_of_type(shape, formula.shape)
            return self._without(same_type, formula.shape) if same_type else []
        parts = [shape]
        if isinstance(formula, ShapeUnion):
            for other in formula.shapes:
                parts = self._refine(parts, partial(self._without, other=other))
            return parts
        if isinstance(formula, AnyOf | OneOf):
            for option in formula.options:
                parts = self._refine(parts, partial(self._violating, formula=option))
            return parts + self._overlaps(shape, formula) if isinstance(formula, OneOf) else parts
        self._active.add((formula, False))
        parts = []
        for part in formula.parts:
            parts += self._violating(shape, part)
            if shape in parts:
                parts = [shape]
                break
        self._active.remove((formula, False))
        return parts

    def _overlaps(self, shape: Shape, union: OneOf) -> list[Shape]:
        """Return the parts of a shape that match two options, and so violate the `oneOf`."""
        if len(union.options) > MAX_OVERLAPPING_OPTIONS:
            return [shape]
        pairs = combinations(union.options, 2)
        return [part for pair in pairs for part in self._satisfying([shape], AllOf(list(pair)))]

    def _without(self, shape: Shape, other: Shape) -> list[Shape]:
        """Return the parts of `shape` that lie outside `other`, or a superset of them."""
        if isinstance(shape, EnumValues):
            values = tuple(value for value in shape.values if not shapes.contains(other, value))
            if len(values) == len(shape.values):
                return [shape]
            return [EnumValues(values)] if values else []
        if isinstance(other, EnumValues):
            return shapes.without_values(shape, other)
        both = shapes.intersection(shape, other)
        if both is None or not _has_values(both) or self._has_unsatisfiable_member(both):
            return [shape]
        if isinstance(shape, Number) and isinstance(other, Number):
            return shapes.number_without(shape, other)
        if isinstance(shape, String) and isinstance(other, String):
            return shapes.string_without(shape, other)
        if isinstance(shape, Array) and isinstance(other, Array):
            return self._array_without(shape, other)
        assert isinstance(shape, Object)
        assert isinstance(other, Object)
        return self._object_without(shape, other)

    def _array_without(self, shape: Array, other: Array) -> list[Shape]:
        violations = shapes.sizes_outside(other)
        if other.unique and not shape.unique:
            violations.append(Array(low=2))
        length = max(len(shape.prefix), len(other.prefix))
        for index in range(length + FIRST_ITEMS):
            own, term = shape.item(index), other.item(index)
            if not self._may_violate(own, term):
                continue
            if not self.solve(make_term(own + term)):
                violations.append(Array(low=index + 1))
                break
            unconstrained: tuple[Term, ...] = ((),) * index
            violations.append(Array(index + 1, prefix=(*unconstrained, (self._negation(term),))))
        return shapes.intersect_each(shape, violations)

    def _object_without(self, shape: Object, other: Object) -> list[Shape]:
        violations = shapes.sizes_outside(other)
        for key in other.required:
            if key not in shape.required:
                violations.append(Object(members=(PropertySchemas({key: FALSE}),)))
        keys = shape.keys | other.keys if other.members else {}
        for key in keys:
            self._steps_left -= 1
            own, term = shape.for_key(key), other.for_key(key)
            if self._may_violate(own, term):
                disjoint = not self.solve(make_term(own + term))
                broken = () if disjoint else (PropertySchemas({key: self._negation(term)}),)
                violations.append(Object(members=broken, required=(key,)))
        # A key that neither lists may violate `other` too, which a grammar cannot require.
        by_pattern = bool(shape.patterns or other.patterns) and bool(other.members)
        if (
            other.property_names
            or by_pattern
            or self._may_violate(shape.for_unlisted_key(), other.for_unlisted_key())
        ):
            violations.append(Object(low=len(shape.required) + 1))
        return shapes.intersect_each(shape, violations)

    def _may_violate(self, own: Term, term: Term) -> bool:
        """Whether some value may satisfy `own` and violate `term`."""
        if all(formula in own for formula in term):
            return False
        return bool(self.solve(make_term((*own, self._negation(term)))))

    def _negation(self, term: Term) -> Not:
        """Return a term's negation. It is cached, since formulas are compared by identity."""
        if term not in self._negations:
            self._negations[term] = Not(AllOf(list(term)))
        return self._negations[term]

    def _has_unsatisfiable_member(self, shape: Shape) -> bool:
        """Whether the shape requires an item or a property that can have no value."""
        return not all(self.solve(each) for each in required_terms(shape))


def required_terms(shape: Shape) -> list[Term]:
    """Return the terms of the items or properties that every value of the shape has."""
    if isinstance(shape, Object):
        return [shape.for_key(key) for key in shape.required]
    if isinstance(shape, Array):
        return [
            make_term(shape.item(index)) for index in range(min(shape.low, len(shape.prefix) + 1))
        ]
    return []


def _has_values(shape: Shape) -> bool:
    return not isinstance(shape, String) or scalars.write_string(shape) is not None


def _constrain(shape: Shape, constraint: Number | String | Array | Object) -> Shape | None:
    """Apply a `TypeConstraint` to a shape. Returns None if no value is left."""
    if isinstance(shape, EnumValues):
        whole = type(constraint)()
        values = tuple(
            value
            for value in shape.values
            if not shapes.contains(whole, value) or shapes.contains(constraint, value)
        )
        return EnumValues(values) if values else None
    return shapes.intersection(shape, constraint) if type(shape) is type(constraint) else shape


def _values_of_type(shape: Shape, constraint: Number | String | Array | Object) -> Shape | None:
    """Return the part of a shape that has the constraint's type."""
    if isinstance(shape, EnumValues):
        return shapes.intersection(shape, type(constraint)())
    return shape if type(shape) is type(constraint) else None

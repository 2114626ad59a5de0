"""From a term to the shapes of its values: intersections and negations are worked out here.

What cannot be worked out, or would make too many shapes, is left out. The shapes then hold more
values than the term, and the final check has the last word. All limits are counts, so every process
makes the same grammar.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from typing import NamedTuple

from stoker.structured_output.schema import leaves, shapes
from stoker.structured_output.schema.model import (
    ANYTHING,
    FALSE,
    AllOf,
    Among,
    AnyOf,
    Array,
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
    Term,
    Unknown,
    Values,
    term,
)

MAX_SHAPES = 32  # That one shape is split into, apart from the options of a union.
MAX_KEYS = 1000  # Likewise, over all of its parts.
MAX_EXCLUSIVE_OPTIONS = 32  # A larger oneOf is taken as an anyOf. Nearly all such have tags.
MAX_OVERLAPPING_OPTIONS = 6  # Of a oneOf that is negated.
REFINING_STEPS = 20_000  # For all of a schema's negations and conditions.
FIRST_ITEMS = 4  # Among which an item that breaks a schema is asked for.


class _Alone(NamedTuple):
    """No option of the union holds but this one."""

    union: OneOf
    option: Formula


class _Case(NamedTuple):
    """A shape, and what is applied to it once everything else has been."""

    shape: Shape
    deferred: tuple[Not | Last | _Alone, ...] = ()


class Solver:
    def __init__(self, steps: int = REFINING_STEPS) -> None:
        self._steps = steps
        self._shapes: dict[Term, list[Shape] | None] = {}  # None while it is worked out.
        self._negations: dict[Term, Not] = {}
        self._active: set[tuple[Formula, bool]] = set()  # References may go round in a circle.
        self._refining = 0

    def shapes(self, wanted: Term) -> list[Shape]:
        """A shape may yet have no values, since a term inside it has none."""
        if wanted not in self._shapes:
            self._shapes[wanted] = None
            outer, self._active = self._active, set()
            self._shapes[wanted] = self._satisfying(ANYTHING, AllOf(list(wanted)))
            self._active = outer
        found = self._shapes[wanted]
        return list(ANYTHING) if found is None else found

    def admits(self, names: Term, key: str) -> bool:
        return not names or bool(self._satisfying([Values((key,))], AllOf(list(names))))

    def _satisfying(self, given: Iterable[Shape], formula: Formula) -> list[Shape]:
        found: list[Shape] = []
        for shape, deferred in self._apply([_Case(each) for each in given], formula):
            parts = [shape]
            for each in deferred:
                parts = self._refine(parts, partial(self._settle, deferred=each))
            found += parts
        return [shape for shape in dict.fromkeys(found) if _has_values(shape)]

    def _apply(self, cases: list[_Case], formula: Formula) -> list[_Case]:
        self._steps -= bool(self._refining)
        if not cases or isinstance(formula, Unknown):
            return cases
        if isinstance(formula, Among):
            return [
                _Case(shape, case.deferred)
                for case in cases
                for shape in shapes.narrowed(case.shape, list(formula.shapes))
            ]
        if isinstance(formula, Restriction):
            return [
                _Case(shape, case.deferred)
                for case in cases
                if (shape := _restricted(case.shape, formula.shape))
            ]
        if isinstance(formula, Not | Last):
            return [_Case(case.shape, (*case.deferred, formula)) for case in cases]
        if isinstance(formula, Hint):
            hinted = self._apply(cases, formula.formula)
            return [case for case in hinted if not self._lacks_member(case.shape)] or cases
        if isinstance(formula, AnyOf | OneOf):
            return self._apply_union(cases, formula)
        if (formula, True) in self._active:
            return []
        self._active.add((formula, True))
        for part in formula.parts:
            cases = self._apply(cases, part)
        self._active.remove((formula, True))
        return cases

    def _apply_union(self, cases: list[_Case], union: AnyOf | OneOf) -> list[_Case]:
        found: list[_Case] = []
        for option in union.options:
            chosen = self._apply(cases, option)
            if isinstance(union, OneOf) and len(union.options) <= MAX_EXCLUSIVE_OPTIONS:
                chosen = [_Case(c.shape, (*c.deferred, _Alone(union, option))) for c in chosen]
            found += chosen
        found = list(dict.fromkeys(found))
        # Unions that meet multiply, which one union alone does not.
        for kind in (Object, Array, String, Number):
            before = [case for case in cases if isinstance(case.shape, kind)]
            if len(before) > 1:
                after = [case for case in found if isinstance(case.shape, kind)]
                after = [case for case in after if not self._lacks_member(case.shape)]
                others = [case for case in found if not isinstance(case.shape, kind)]
                limit = max(4 * MAX_SHAPES, len(before), len(union.options))
                found = others + (after if len(after) <= limit else before)
        return found

    def _refine(self, parts: list[Shape], split: Callable[[Shape], list[Shape]]) -> list[Shape]:
        """Each part's own parts, unless that is too much work or makes too many."""
        if self._steps <= 0:
            return parts
        self._refining += 1
        finer = list(dict.fromkeys(each for part in parts for each in split(part)))
        finer = [each for each in finer if not self._lacks_member(each)]
        self._refining -= 1
        keys = sum(len(each.keys) for each in finer if isinstance(each, Object))
        fits = len(finer) <= len(parts) or (len(finer) <= MAX_SHAPES and keys <= MAX_KEYS)
        return finer if fits else parts

    def _settle(self, shape: Shape, deferred: Not | Last | _Alone) -> list[Shape]:
        if isinstance(deferred, Last):
            parts = self._satisfying([shape], deferred.formula)
            return [shape] if shape in parts else parts
        if isinstance(deferred, Not):
            return self._violating(shape, deferred.formula)
        others = list(deferred.union.options)
        others.remove(deferred.option)
        parts = [shape]
        for other in others:
            parts = self._refine(parts, partial(self._apart_from, option=other))
        return parts

    def _apart_from(self, shape: Shape, option: Formula) -> list[Shape]:
        """An object is best told from another option by leaving out a key that only that has."""
        parts = self._violating(shape, option)
        if not (isinstance(shape, Object) and any(each.declared for each in shape.members)):
            return parts
        objects = [p for p in parts if isinstance(p, Object) and not self._lacks_member(p)]
        own = [part for part in objects if all(key in shape.keys for key in part.required)]
        lacking = [part for part in own if len(part.keys) > len(shape.keys)]
        return [*(lacking[:1] or own or objects)]

    def _violating(self, shape: Shape, formula: Formula) -> list[Shape]:
        """The parts of a shape whose values break the formula."""
        self._steps -= 1
        if isinstance(formula, Hint):
            return []
        if isinstance(formula, Unknown) or (formula, False) in self._active or self._steps <= 0:
            return [shape]
        if isinstance(formula, Last):
            return self._violating(shape, formula.formula)
        if isinstance(formula, Not):
            return self._satisfying([shape], formula.formula)
        if isinstance(formula, Restriction):
            free = _restricted_type(shape, formula.shape)
            return self._without(free, formula.shape) if free else []
        parts = [shape]
        if isinstance(formula, Among):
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
        if len(union.options) > MAX_OVERLAPPING_OPTIONS:
            return [shape]
        pairs = combinations(union.options, 2)
        return [part for pair in pairs for part in self._satisfying([shape], AllOf(list(pair)))]

    def _without(self, shape: Shape, other: Shape) -> list[Shape]:
        if isinstance(shape, Values):
            values = tuple(value for value in shape.values if not shapes.contains(other, value))
            if len(values) == len(shape.values):
                return [shape]
            return [Values(values)] if values else []
        if isinstance(other, Values):
            return shapes.without_values(shape, other)
        both = shapes.intersection(shape, other)
        if both is None or not _has_values(both) or self._lacks_member(both):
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
        ways = shapes.other_sizes(other)
        if other.unique and not shape.unique:
            ways.append(Array(low=2))
        length = max(len(shape.prefix), len(other.prefix))
        for index in range(length + FIRST_ITEMS):
            own, wanted = shape.item(index), other.item(index)
            if not self._may_break(own, wanted):
                continue
            if not self.shapes(term(own + wanted)):
                ways.append(Array(low=index + 1))
                break
            ways.append(Array(index + 1, prefix=(*[()] * index, (self._negation(wanted),))))
        return shapes.narrowed(shape, ways)

    def _object_without(self, shape: Object, other: Object) -> list[Shape]:
        ways = shapes.other_sizes(other)
        for key in other.required:
            if key not in shape.required:
                ways.append(Object(members=(Members({key: FALSE}),)))
        for key in shape.keys | other.keys if other.members else ():
            self._steps -= 1
            own, wanted = shape.named(key), other.named(key)
            if self._may_break(own, wanted):
                disjoint = not self.shapes(term(own + wanted))
                broken = () if disjoint else (Members({key: self._negation(wanted)}),)
                ways.append(Object(members=broken, required=(key,)))
        # A key that neither names may break it too, which a grammar cannot ask for.
        by_pattern = bool(shape.patterns or other.patterns) and bool(other.members)
        if other.names or by_pattern or self._may_break(shape.unnamed(), other.unnamed()):
            ways.append(Object(low=len(shape.required) + 1))
        return shapes.narrowed(shape, ways)

    def _may_break(self, own: Term, wanted: Term) -> bool:
        if all(formula in own for formula in wanted):
            return False
        return bool(self.shapes(term((*own, self._negation(wanted)))))

    def _negation(self, wanted: Term) -> Not:
        if wanted not in self._negations:
            self._negations[wanted] = Not(AllOf(list(wanted)))
        return self._negations[wanted]

    def _lacks_member(self, shape: Shape) -> bool:
        """Whether it needs a member that can have no value."""
        return not all(self.shapes(each) for each in needs(shape))


def needs(shape: Shape) -> list[Term]:
    """The terms of the members that every value of the shape has."""
    if isinstance(shape, Object):
        return [shape.named(key) for key in shape.required]
    if isinstance(shape, Array):
        return [term(shape.item(index)) for index in range(min(shape.low, len(shape.prefix) + 1))]
    return []


def _has_values(shape: Shape) -> bool:
    return not isinstance(shape, String) or leaves.string(shape) is not None


def _restricted(shape: Shape, restriction: Number | String | Array | Object) -> Shape | None:
    if isinstance(shape, Values):
        whole = type(restriction)()
        values = tuple(
            value
            for value in shape.values
            if not shapes.contains(whole, value) or shapes.contains(restriction, value)
        )
        return Values(values) if values else None
    return shapes.intersection(shape, restriction) if type(shape) is type(restriction) else shape


def _restricted_type(shape: Shape, restriction: Number | String | Array | Object) -> Shape | None:
    """The part of a shape that a restriction speaks of."""
    if isinstance(shape, Values):
        return shapes.intersection(shape, type(restriction)())
    return shape if type(shape) is type(restriction) else None

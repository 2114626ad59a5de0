"""A schema as a formula over shapes, whatever draft it was written in.

A shape is a set of values of one type, with no alternatives in it. What it asks of the values
inside it is a term: formulas that must all hold. Formulas are compared by identity, so a recursive
schema has a finite number of terms.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from stoker.structured_output.schema import dialect

Scalar = bool | int | float | str | None


@dataclass(eq=False)
class AllOf:
    parts: list["Formula"] = field(default_factory=list)
    source: object = None  # The schema that it was read from, to name in an error.


@dataclass(eq=False)
class AnyOf:
    options: list["Formula"]


@dataclass(eq=False)
class OneOf:
    options: list["Formula"]


@dataclass(eq=False)
class Not:
    formula: "Formula"


@dataclass(eq=False)
class Last:
    """Applied after its neighbours, so that it does not set the order of an object's keys."""

    formula: "Formula"


@dataclass(eq=False)
class Hint:
    """What the schema's author means, but a validator passes over. No value breaks it."""

    formula: "Formula"


@dataclass(eq=False)
class Among:
    """The value has one of these shapes."""

    shapes: tuple["Shape", ...]


@dataclass(eq=False)
class Restriction:
    """A value of this shape's type has the shape. Others are free."""

    shape: "Number | String | Array | Object"


@dataclass(eq=False)
class Unknown:
    """Something that only the final check decides."""


Formula = AllOf | AnyOf | OneOf | Not | Last | Hint | Among | Restriction | Unknown
Term = tuple[Formula, ...]
FALSE = Among(())


@dataclass(eq=False)
class Values:
    """Listed scalars."""

    values: tuple[Scalar, ...]

    @cached_property
    def _keys(self) -> set[tuple[bool, Scalar]]:
        return {(isinstance(value, bool), value) for value in self.values}

    def __contains__(self, value: Scalar) -> bool:
        return (isinstance(value, bool), value) in self._keys  # In Python, True == 1.


class Bound(NamedTuple):
    value: int | float
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    integer: bool = False
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # multipleOf


@dataclass(frozen=True)
class String:
    low: int = 0
    high: int | None = None
    patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()  # Patterns that it must not have.
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    low: int = 0
    high: int | None = None
    prefix: tuple[Term, ...] = ()
    items: Term = ()  # After the prefix.
    unique: bool = False

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.items


@dataclass(eq=False)
class Members:
    """The `properties`, `patternProperties` and `additionalProperties` of one schema."""

    properties: dict[str, Formula] = field(default_factory=dict)
    patterns: dict[str, Formula] = field(default_factory=dict)
    additional: Formula | None = None
    declared: bool = False  # Whether the schema's author listed these keys.

    def named(self, key: str) -> list[Formula]:
        found = [self.properties[key]] if key in self.properties else []
        found += [each for pattern, each in self.patterns.items() if dialect.search(pattern, key)]
        return found or self.unnamed(())

    def unnamed(self, matched: Container[str]) -> list[Formula]:
        """For a key that is not listed, and has just these patterns."""
        found = [each for pattern, each in self.patterns.items() if pattern in matched]
        return found or ([self.additional] if self.additional else [])


@dataclass(frozen=True)
class Object:
    low: int = 0
    high: int | None = None
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    names: Term = ()

    @cached_property
    def keys(self) -> dict[str, None]:
        """Those that it names, in the order in which they are written."""
        listed = (key for each in self.members for key in each.properties)
        return dict.fromkeys([*listed, *self.required])

    @cached_property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for each in self.members for pattern in each.patterns))

    def named(self, key: str) -> Term:
        return term(formula for each in self.members for formula in each.named(key))

    def unnamed(self, matched: Container[str] = ()) -> Term:
        return term(formula for each in self.members for formula in each.unnamed(matched))


Shape = Values | Number | String | Array | Object
ANYTHING: tuple[Shape, ...] = (Values((None, True, False)), Number(), String(), Array(), Object())


def term(formulas: Iterable[Formula]) -> Term:
    """References are followed, so that all uses of one definition are one term."""
    found: dict[Formula, None] = {}
    for formula in formulas:
        followed = set()
        while isinstance(formula, AllOf) and len(formula.parts) == 1 and formula not in followed:
            followed.add(formula)
            if not isinstance(formula.parts[0], AllOf):
                break
            formula = formula.parts[0]
        if formula is FALSE:
            return (FALSE,)
        if not (isinstance(formula, AllOf) and not formula.parts):
            found[formula] = None
    return tuple(found)

"""The intermediate form of a JSON schema of any draft: a boolean formula over shapes.

A shape is a set of values of one type, with no alternatives in it. A term is a tuple of formulas
that must all hold, and is how a shape constrains its items or properties. Formulas are compared by
identity, so a recursive schema has a finite number of terms.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from stoker.structured_output.schema import regex_dialect

Scalar = bool | int | float | str | None


@dataclass(eq=False)
class AllOf:
    """Holds if every part does. With no parts, it holds for any value."""

    parts: list["Formula"] = field(default_factory=list)
    source: object = None  # The subschema that it was read from, for error messages.


@dataclass(eq=False)
class AnyOf:
    """Holds if at least one option does."""

    options: list["Formula"]


@dataclass(eq=False)
class OneOf:
    """Holds if exactly one option does."""

    options: list["Formula"]


@dataclass(eq=False)
class Not:
    """Holds if the formula does not."""

    formula: "Formula"


@dataclass(eq=False)
class Deferred:
    """A formula applied after its siblings, so that it does not decide the order of keys."""

    formula: "Formula"


@dataclass(eq=False)
class Annotation:
    """A formula that guides generation but that validators ignore, so no value violates it."""

    formula: "Formula"


@dataclass(eq=False)
class ShapeUnion:
    """Holds if the value has one of these shapes."""

    shapes: tuple["Shape", ...]


@dataclass(eq=False)
class TypeConstraint:
    """Holds if the value has this shape, or is of another type."""

    shape: "Number | String | Array | Object"


@dataclass(eq=False)
class Unenforced:
    """A constraint that the grammar cannot express, and that is left to output validation."""


Formula = (
    AllOf | AnyOf | OneOf | Not | Deferred | Annotation | ShapeUnion | TypeConstraint | Unenforced
)
Term = tuple[Formula, ...]
FALSE = ShapeUnion(())


@dataclass(eq=False)
class EnumValues:
    """A finite set of scalars, as from `enum` or `const`."""

    values: tuple[Scalar, ...]

    @cached_property
    def _keys(self) -> set[tuple[bool, Scalar]]:
        return {(isinstance(value, bool), value) for value in self.values}

    def __contains__(self, value: Scalar) -> bool:
        return (isinstance(value, bool), value) in self._keys  # In Python, True == 1.


class Bound(NamedTuple):
    """One end of a numeric range."""

    value: int | float
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    """The numbers, or integers, between `low` and `high`."""

    integer: bool = False
    low: Bound | None = None
    high: Bound | None = None
    multiple_of: Fraction | None = None


@dataclass(frozen=True)
class String:
    """The strings of `low` to `high` characters that match all of the patterns and formats."""

    low: int = 0
    high: int | None = None
    patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()  # Patterns that it must not match.
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    """The arrays of `low` to `high` items."""

    low: int = 0
    high: int | None = None
    prefix: tuple[Term, ...] = ()
    items: Term = ()  # For the items after the prefix.
    unique: bool = False

    def item(self, index: int) -> Term:
        """Return the term that the item at `index` must satisfy."""
        return self.prefix[index] if index < len(self.prefix) else self.items


@dataclass(eq=False)
class PropertySchemas:
    """The `properties`, `patternProperties` and `additionalProperties` of one schema."""

    properties: dict[str, Formula] = field(default_factory=dict)
    patterns: dict[str, Formula] = field(default_factory=dict)
    additional: Formula | None = None
    is_declared: bool = False  # Whether the schema's author listed these keys.

    def for_key(self, key: str) -> list[Formula]:
        """Return the subschemas that apply to the value of this key."""
        found = [self.properties[key]] if key in self.properties else []
        found += [
            each for pattern, each in self.patterns.items() if regex_dialect.search(pattern, key)
        ]
        return found or self.for_unlisted_key(())

    def for_unlisted_key(self, matched: Container[str]) -> list[Formula]:
        """Return the subschemas for an unlisted key that matches exactly the `matched` patterns."""
        found = [each for pattern, each in self.patterns.items() if pattern in matched]
        return found or ([self.additional] if self.additional else [])


@dataclass(frozen=True)
class Object:
    """The objects of `low` to `high` properties."""

    low: int = 0
    high: int | None = None
    members: tuple[PropertySchemas, ...] = ()
    required: tuple[str, ...] = ()
    property_names: Term = ()

    @cached_property
    def keys(self) -> dict[str, None]:
        """The listed and required keys, as an ordered set, in the order of generation."""
        listed = (key for each in self.members for key in each.properties)
        return dict.fromkeys([*listed, *self.required])

    @cached_property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for each in self.members for pattern in each.patterns))

    def for_key(self, key: str) -> Term:
        return make_term(formula for each in self.members for formula in each.for_key(key))

    def for_unlisted_key(self, matched: Container[str] = ()) -> Term:
        return make_term(
            formula for each in self.members for formula in each.for_unlisted_key(matched)
        )


Shape = EnumValues | Number | String | Array | Object
ALL_SHAPES: tuple[Shape, ...] = (
    EnumValues((None, True, False)),
    Number(),
    String(),
    Array(),
    Object(),
)


def make_term(formulas: Iterable[Formula]) -> Term:
    """Build a term without duplicates.

    References are followed, so that all uses of one definition give the same term.
    """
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

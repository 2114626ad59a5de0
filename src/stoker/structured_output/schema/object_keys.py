"""Resolves an object's keys into what llguidance accepts: listed keys and disjoint patterns."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from stoker.structured_output.schema import patterns, regex_dialect, scalars
from stoker.structured_output.schema.automata import AutomatonTooLarge, Matched, build_automaton
from stoker.structured_output.schema.formula import (
    FALSE,
    AllOf,
    AnyOf,
    EnumValues,
    Object,
    String,
    Term,
)
from stoker.structured_output.schema.patterns import Regex
from stoker.structured_output.schema.solver import Solver

MAX_PARTITIONS = 12  # For one schema. Each takes an automaton, and makes long patterns.
MAX_SELECTIONS = 64
MAX_OPTIONAL_KEYS = 40  # For an object whose keys are counted.


@dataclass
class ObjectKeys:
    """The terms for an object's `properties`, `patternProperties` and `additionalProperties`."""

    listed: dict[str, Term]
    by_pattern: dict[str, Term] = field(default_factory=dict)
    additional: Term = (FALSE,)

    @property
    def terms(self) -> list[Term]:
        return [*self.listed.values(), *self.by_pattern.values(), self.additional]


class KeyResolver:
    """Combines the subschemas and `propertyNames` of a schema's objects into `ObjectKeys`.

    With `disable_additional_properties`, an object that lists keys and says nothing about others
    allows no others.
    """

    def __init__(self, solver: Solver, disable_additional_properties: bool) -> None:
        self._solver = solver
        self._disable_additional_properties = disable_additional_properties
        self._num_partitions = 0

    def resolve(self, shape: Object) -> ObjectKeys:
        names = self._solver.solve(shape.property_names)
        enumerated = [v for each in names if isinstance(each, EnumValues) for v in each.values]
        listed = [*shape.keys, *(value for value in enumerated if isinstance(value, str))]
        keys = ObjectKeys({})
        for key in listed:
            is_allowed = self._solver.allows_key(shape.property_names, key)
            keys.listed[key] = shape.for_key(key) if is_allowed else (FALSE,)
        free_names = [each for each in names if isinstance(each, String)]
        if not free_names:
            return keys
        is_declared = any(each.is_declared for each in shape.members)
        is_closed = (
            self._disable_additional_properties
            and is_declared
            and not any(each.additional for each in shape.members)
        )
        additional = (FALSE,) if is_closed else shape.for_unlisted_key()
        required, forbidden = _name_regexes(free_names)
        if not (required or forbidden or shape.patterns):
            keys.additional = additional
            return keys

        # llguidance would also apply a pattern's schema to a listed key that has the pattern.
        has_one_name_regex = not shape.patterns and len(required) == 1 and not forbidden
        has_plain_patterns = not (required or forbidden) and all(
            patterns.read(p).is_plain for p in shape.patterns
        )
        simple = (
            _keys_from_property_names(keys.listed, required[0], additional)
            if has_one_name_regex
            else _keys_from_patterns(keys, shape, additional)
        )
        if (has_one_name_regex or has_plain_patterns) and not _patterns_overlap(simple):
            return simple
        if self._num_partitions < MAX_PARTITIONS:
            self._num_partitions += 1
            with suppress(AutomatonTooLarge):
                return _partition_keys(keys.listed, shape, required, forbidden, additional)
        if required and not shape.patterns:
            simple = _keys_from_property_names(keys.listed, required[0], additional)
        return _merge_patterns(simple) if _patterns_overlap(simple) else simple


def _name_regexes(names: list[String]) -> tuple[list[Regex], list[Regex]]:
    """Return the regexes that a key must match, and must not, under `propertyNames`."""
    if len(names) > 1:
        each_required = [_name_regexes([each])[0] for each in names]
        firsts = (required[0] for required in each_required)
        if not all(each_required):
            return [], []
        return [patterns.alternation(firsts)], []
    (name,) = names
    required, forbidden = scalars.string_regexes(name)
    for each in filter(None, map(scalars.FORMAT_PATTERNS.get, name.formats)):
        required += patterns.read(each).required
    high = name.high if name.high is not None and name.high <= scalars.MAX_COUNT else None
    if name.low or high is not None:
        required.append(patterns.Repetition(patterns.ANY_CHARACTER, name.low, high))
    return required, forbidden


def _keys_from_property_names(listed: dict[str, Term], name: Regex, value: Term) -> ObjectKeys:
    return ObjectKeys(listed, {scalars.anchored(patterns.write(name)): value})


def _keys_from_patterns(keys: ObjectKeys, shape: Object, additional: Term) -> ObjectKeys:
    by_pattern = {}
    for pattern in shape.patterns:
        regex = patterns.write(patterns.read(pattern).required[0])
        by_pattern[scalars.anchored(regex)] = shape.for_unlisted_key([pattern])
    return ObjectKeys(keys.listed, by_pattern, additional)


def _patterns_overlap(keys: ObjectKeys) -> bool:
    """Whether a pattern constrains a listed key, or llguidance finds that patterns overlap."""
    constraining = [pattern for pattern, value in keys.by_pattern.items() if value]
    if any(regex_dialect.search(pattern, key) for pattern in constraining for key in keys.listed):
        return True
    probe = {"type": "object", "patternProperties": dict.fromkeys(keys.by_pattern, True)}
    return len(keys.by_pattern) > 1 and bool(scalars.llguidance_error(json.dumps(probe)))


def _partition_keys(
    listed: dict[str, Term],
    shape: Object,
    required: list[Regex],
    forbidden: list[Regex],
    additional: Term,
) -> ObjectKeys:
    """Build one pattern for each set of keys that have the same subschemas."""
    read = {pattern: patterns.read(pattern) for pattern in shape.patterns}
    regexes = [*required, *forbidden]
    for each in read.values():
        regexes += [*each.required, *each.forbidden]
    has_name_constraint = bool(required or forbidden)
    taken = [
        key
        for key in listed
        if has_name_constraint or any(regex_dialect.search(p, key) for p in read)
    ]
    listed_regex = patterns.alternation(map(patterns.literal, taken))
    regexes.append(listed_regex)
    if (classifier := build_automaton(tuple(regexes))) is None:
        raise AutomatonTooLarge
    outcomes: dict[Term, list[Matched]] = {}
    for outcome in classifier.outcomes:
        matching = {regexes[index] for index in outcome}
        if listed_regex in matching or not _matches(matching, required, forbidden):
            continue
        matched = [
            p for p, each in read.items() if _matches(matching, each.required, each.forbidden)
        ]
        if matched or has_name_constraint:
            value = shape.for_unlisted_key(matched) if matched else additional
            outcomes.setdefault(value, []).append(outcome)
    keys = ObjectKeys(listed, additional=(FALSE,) if has_name_constraint else additional)
    for value, group in outcomes.items():
        keys.by_pattern[scalars.anchored(classifier.to_regex(group) or "")] = value
    # They are disjoint, but llguidance cannot always prove it.
    if _patterns_overlap(ObjectKeys({}, keys.by_pattern)):
        raise AutomatonTooLarge
    return keys


def _matches(matching: set[Regex], required: Iterable[Regex], forbidden: Iterable[Regex]) -> bool:
    return matching.issuperset(required) and matching.isdisjoint(forbidden)


def _merge_patterns(keys: ObjectKeys) -> ObjectKeys:
    """Merge all patterns into one, which allows any of their values."""
    pattern = scalars.anchored("|".join(each[1:-1] for each in keys.by_pattern))
    if any(regex_dialect.search(pattern, key) for key in keys.listed):
        return ObjectKeys(keys.listed, {pattern: ()}, keys.additional)
    values = AnyOf([AllOf(list(value)) for value in keys.by_pattern.values()])
    return ObjectKeys(keys.listed, {pattern: (values,)}, keys.additional)


@dataclass
class KeySelection:
    """Which optional keys an object has or lacks, and how many unlisted keys it may then have."""

    present: list[str]
    absent: list[str]
    low: int
    high: int | None


def select_optional_keys(
    optional: list[str], allows_unlisted: bool, low: int, high: int | None
) -> list[KeySelection]:
    """Return the ways to have `low` to `high` keys beyond the required ones.

    This is needed because llguidance counts only unlisted keys. If there are too many ways, the
    keys are not counted.
    """
    if len(optional) <= MAX_OPTIONAL_KEYS:
        for limit in dict.fromkeys([high, None]):
            found = list(islice(_select(optional, allows_unlisted, low, limit), MAX_SELECTIONS + 1))
            if 0 < len(found) <= MAX_SELECTIONS:
                return found
    return [KeySelection([], [], 0, None)]


def _select(
    optional: list[str], allows_unlisted: bool, low: int, high: int | None
) -> Iterator[KeySelection]:
    if not allows_unlisted and low > len(optional):
        return
    if not allows_unlisted and high is not None and high >= len(optional):
        high = None
    if high == 0:
        yield KeySelection([], optional, 0, 0)
    elif not optional or (low <= 0 and high is None):
        yield KeySelection([], [], max(low, 0), high)
    else:
        key, *rest = optional
        for each in _select(rest, allows_unlisted, low - 1, None if high is None else high - 1):
            yield KeySelection([key, *each.present], each.absent, each.low, each.high)
        for each in _select(rest, allows_unlisted, low, high):
            yield KeySelection(each.present, [key, *each.absent], each.low, each.high)

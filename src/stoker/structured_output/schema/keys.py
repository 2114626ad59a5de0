"""An object's keys as llguidance takes them: listed, or by patterns that do not overlap."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from stoker.structured_output.schema import dialect, leaves, patterns
from stoker.structured_output.schema.automata import Matched, TooLarge, automaton
from stoker.structured_output.schema.model import FALSE, AllOf, AnyOf, Object, String, Term, Values
from stoker.structured_output.schema.patterns import Regex
from stoker.structured_output.schema.solver import Solver

MAX_PARTITIONS = 12  # For one schema. Each takes an automaton, and makes long patterns.
MAX_SELECTIONS = 64
MAX_OPTIONAL_KEYS = 40  # Of an object whose keys are counted.


@dataclass
class Keys:
    named: dict[str, Term]
    patterned: dict[str, Term] = field(default_factory=dict)
    additional: Term = (FALSE,)

    @property
    def terms(self) -> list[Term]:
        return [*self.named.values(), *self.patterned.values(), self.additional]


class KeyFinder:
    def __init__(self, solver: Solver, closed: bool) -> None:
        """With `closed`, a schema that lists keys and says nothing of others has no others."""
        self._solver, self._closed = solver, closed
        self._partitions = 0

    def keys(self, shape: Object) -> Keys:
        names = self._solver.shapes(shape.names)
        listed = [v for each in names if isinstance(each, Values) for v in each.values]
        named = [*shape.keys, *(value for value in listed if isinstance(value, str))]
        keys = Keys(
            {k: shape.named(k) if self._solver.admits(shape.names, k) else (FALSE,) for k in named}
        )
        free_names = [each for each in names if isinstance(each, String)]
        if not free_names:
            return keys
        declared = any(each.declared for each in shape.members)
        closed = self._closed and declared and not any(each.additional for each in shape.members)
        other = (FALSE,) if closed else shape.unnamed()
        required, forbidden = _name_regexes(free_names)
        if not (required or forbidden or shape.patterns):
            keys.additional = other
            return keys

        # llguidance would also apply a pattern's schema to a listed key that has the pattern.
        alone = not shape.patterns and len(required) == 1 and not forbidden
        plain = not (required or forbidden) and all(patterns.read(p).plain for p in shape.patterns)
        simple = (
            _by_name(keys.named, required[0], other) if alone else _by_pattern(keys, shape, other)
        )
        if (alone or plain) and not _overlap(simple):
            return simple
        if self._partitions < MAX_PARTITIONS:
            self._partitions += 1
            with suppress(TooLarge):
                return _partitioned(keys.named, shape, required, forbidden, other)
        if required and not shape.patterns:
            simple = _by_name(keys.named, required[0], other)
        return _merged(simple) if _overlap(simple) else simple


def _name_regexes(names: list[String]) -> tuple[list[Regex], list[Regex]]:
    if len(names) > 1:
        each_required = [_name_regexes([each])[0] for each in names]
        firsts = (required[0] for required in each_required)
        return [patterns.alternation(firsts)] if all(each_required) else [], []
    (name,) = names
    required, forbidden = leaves.regexes(name)
    for each in filter(None, map(leaves.FORMAT_PATTERNS.get, name.formats)):
        required += patterns.read(each).required
    high = name.high if name.high is not None and name.high <= leaves.MAX_COUNT else None
    if name.low or high is not None:
        required.append(patterns.Repetition(patterns.ANY_CHARACTER, name.low, high))
    return required, forbidden


def _by_name(named: dict[str, Term], name: Regex, value: Term) -> Keys:
    return Keys(named, {leaves.whole(patterns.write(name)): value})


def _by_pattern(keys: Keys, shape: Object, other: Term) -> Keys:
    patterned = {}
    for pattern in shape.patterns:
        regex = patterns.write(patterns.read(pattern).required[0])
        patterned[leaves.whole(regex)] = shape.unnamed([pattern])
    return Keys(keys.named, patterned, other)


def _overlap(keys: Keys) -> bool:
    constraining = [pattern for pattern, value in keys.patterned.items() if value]
    if any(dialect.search(pattern, key) for pattern in constraining for key in keys.named):
        return True
    probe = {"type": "object", "patternProperties": dict.fromkeys(keys.patterned, True)}
    return len(keys.patterned) > 1 and bool(leaves.refusal(json.dumps(probe)))


def _partitioned(
    named: dict[str, Term],
    shape: Object,
    required: list[Regex],
    forbidden: list[Regex],
    other: Term,
) -> Keys:
    """One pattern for each set of keys that have the same schemas."""
    read = {pattern: patterns.read(pattern) for pattern in shape.patterns}
    regexes = [*required, *forbidden]
    for each in read.values():
        regexes += [*each.required, *each.forbidden]
    by_name = bool(required or forbidden)
    taken = [key for key in named if by_name or any(dialect.search(p, key) for p in read)]
    listed = patterns.alternation(map(patterns.literal, taken))
    regexes.append(listed)
    if (classifier := automaton(tuple(regexes))) is None:
        raise TooLarge
    outcomes: dict[Term, list[Matched]] = {}
    for outcome in classifier.outcomes:
        hit = {regexes[index] for index in outcome}
        if listed in hit or not _holds(hit, required, forbidden):
            continue
        matched = [p for p, each in read.items() if _holds(hit, each.required, each.forbidden)]
        if matched or by_name:
            outcomes.setdefault(shape.unnamed(matched) if matched else other, []).append(outcome)
    keys = Keys(named, additional=(FALSE,) if by_name else other)
    for value, group in outcomes.items():
        keys.patterned[leaves.whole(classifier.regex(group) or "")] = value
    if _overlap(Keys({}, keys.patterned)):  # They do not, but llguidance cannot always tell.
        raise TooLarge
    return keys


def _holds(hit: set[Regex], required: Iterable[Regex], forbidden: Iterable[Regex]) -> bool:
    return hit.issuperset(required) and hit.isdisjoint(forbidden)


def _merged(keys: Keys) -> Keys:
    """One pattern for all, with any of their values."""
    pattern = leaves.whole("|".join(each[1:-1] for each in keys.patterned))
    if any(dialect.search(pattern, key) for key in keys.named):
        return Keys(keys.named, {pattern: ()}, keys.additional)
    values = AnyOf([AllOf(list(value)) for value in keys.patterned.values()])
    return Keys(keys.named, {pattern: (values,)}, keys.additional)


@dataclass
class Selection:
    """Which optional keys an object has or lacks, and how many unlisted ones it then may have."""

    present: list[str]
    absent: list[str]
    low: int
    high: int | None


def selections(optional: list[str], unlisted: bool, low: int, high: int | None) -> list[Selection]:
    """The ways to have that many keys beyond the required. llguidance counts only unlisted ones.

    With too many ways, the keys are not counted.
    """
    if len(optional) <= MAX_OPTIONAL_KEYS:
        for most in dict.fromkeys([high, None]):
            found = list(islice(_select(optional, unlisted, low, most), MAX_SELECTIONS + 1))
            if 0 < len(found) <= MAX_SELECTIONS:
                return found
    return [Selection([], [], 0, None)]


def _select(optional: list[str], unlisted: bool, low: int, high: int | None) -> Iterator[Selection]:
    if not unlisted and low > len(optional):
        return
    if not unlisted and high is not None and high >= len(optional):
        high = None
    if high == 0:
        yield Selection([], optional, 0, 0)
    elif not optional or (low <= 0 and high is None):
        yield Selection([], [], max(low, 0), high)
    else:
        key, *rest = optional
        for each in _select(rest, unlisted, low - 1, None if high is None else high - 1):
            yield Selection([key, *each.present], each.absent, each.low, each.high)
        for each in _select(rest, unlisted, low, high):
            yield Selection(each.present, [key, *each.absent], each.low, each.high)

"""Complements and intersections of regular expressions, through a deterministic automaton.

A schema for llguidance can negate no pattern, and the patterns of an object's keys may not overlap.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from heapq import heapify, heappop, heappush
from typing import TypeVar

from stoker.structured_output.code_points import ALL, Ranges, merged
from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.patterns import Alternation, Characters, Concatenation, Regex

MAX_NFA_STATES = 2000
MAX_DFA_STATES = 400
MAX_CHARACTERS = 20_000  # Of one expression that is written.
MAX_NESTING = 60  # Of its groups. Rust's parser has a limit.

Matched = frozenset[int]  # Which of the given expressions match a string.
Label = TypeVar("Label")


class TooLarge(Exception):
    pass


class Automaton:
    """The smallest one that says which of several expressions match a whole string."""

    def __init__(self, regexes: tuple[Regex, ...]) -> None:
        nfa = _Nfa(regexes)
        self._alphabet, symbols = _alphabet(ranges for ranges, _ in nfa.edges.values())
        subsets, rows = [nfa.closure(nfa.starts)], list[list[int]]()
        numbers = {subsets[0]: 0}
        for subset in subsets:
            targets: list[list[int]] = [[] for _ in self._alphabet]
            for state in subset & nfa.edges.keys():
                ranges, target = nfa.edges[state]
                for symbol in symbols[ranges]:
                    targets[symbol].append(target)
            rows.append([])
            for reached in targets:
                following = nfa.closure(tuple(reached))
                if following not in numbers:
                    numbers[following] = len(subsets)
                    subsets.append(following)
                rows[-1].append(numbers[following])
            if len(subsets) > MAX_DFA_STATES:
                raise TooLarge
        labels = [frozenset(i for i, end in enumerate(nfa.ends) if end in s) for s in subsets]
        self._rows, self._labels = _minimized(rows, labels)

    @property
    def outcomes(self) -> list[Matched]:
        return list(dict.fromkeys(self._labels))

    def regex(self, wanted: Iterable[Matched]) -> str | None:
        """For the strings with one of these outcomes. None if there are none."""
        wanted = set(wanted)
        rows, accepting = _minimized(self._rows, [label in wanted for label in self._labels])
        first, last = -1, -2
        edges: dict[int, dict[int, str]] = defaultdict(dict, {first: {0: ""}})
        for state, row in enumerate(rows):
            by_target = defaultdict[int, list[tuple[int, int]]](list)
            for ranges, target in zip(self._alphabet, row, strict=True):
                by_target[target] += ranges
            for target, joined in by_target.items():
                edges[state][target] = patterns.write_class(merged(joined))
            if accepting[state]:
                edges[state][last] = ""
        _eliminate(edges, len(rows))
        found = edges[first].get(last)
        if found and _nesting(found) > MAX_NESTING:
            raise TooLarge
        return found


@lru_cache(64)
def automaton(regexes: tuple[Regex, ...]) -> Automaton | None:
    try:
        return Automaton(regexes)
    except TooLarge:
        return None


class _Nfa:
    """Thompson's construction. A state has one edge on characters, or any number of empty ones."""

    def __init__(self, regexes: tuple[Regex, ...]) -> None:
        self.edges: dict[int, tuple[Ranges, int]] = {}
        self._empty: list[list[int]] = []
        self._closures: dict[tuple[int, ...], frozenset[int]] = {}
        self.ends = [self._state() for _ in regexes]
        self.starts = tuple(map(self._add, regexes, self.ends))

    def closure(self, states: tuple[int, ...]) -> frozenset[int]:
        if states not in self._closures:
            found, queue = set(states), list(states)
            for state in queue:
                queue += [each for each in self._empty[state] if each not in found]
                found.update(self._empty[state])
            self._closures[states] = frozenset(found)
        return self._closures[states]

    def _state(self, *following: int) -> int:
        if len(self._empty) > MAX_NFA_STATES:
            raise TooLarge
        self._empty.append(list(following))
        return len(self._empty) - 1

    def _add(self, regex: Regex, end: int) -> int:
        """The state from which `regex` leads to `end`."""
        if isinstance(regex, Characters):
            state = self._state()
            self.edges[state] = (regex.ranges, end)
            return state
        if isinstance(regex, Alternation):
            return self._state(*(self._add(option, end) for option in regex.options))
        state = end
        if isinstance(regex, Concatenation):
            for item in reversed(regex.items):
                state = self._add(item, state)
            return state
        if regex.high is None:
            state = self._state(end)
            self._empty[state].append(self._add(regex.item, state))
        else:
            for _ in range(regex.high - regex.low):
                state = self._state(self._add(regex.item, state), end)
        for _ in range(regex.low):
            state = self._state(self._add(regex.item, state))
        return state


def _alphabet(classes: Iterable[Ranges]) -> tuple[list[Ranges], dict[Ranges, list[int]]]:
    """The sets of characters that no class tells apart, and which of them make up each class."""
    distinct = list(dict.fromkeys([ALL, *classes]))
    cuts = sorted({cut for each in distinct for low, high in each for cut in (low, high + 1)})
    members: list[list[int]] = [[] for _ in cuts]
    for number, each in enumerate(distinct):
        for low, high in each:
            for at in range(bisect_left(cuts, low), bisect_left(cuts, high + 1)):
                members[at].append(number)
    groups = defaultdict[tuple[int, ...], list[tuple[int, int]]](list)
    for at, numbers in enumerate(members):
        if numbers:
            groups[tuple(numbers)].append((cuts[at], cuts[at + 1] - 1))
    symbols: dict[Ranges, list[int]] = {each: [] for each in distinct}
    for symbol, group in enumerate(groups):
        for number in group:
            symbols[distinct[number]].append(symbol)
    return [tuple(ranges) for ranges in groups.values()], symbols


def _minimized(rows: list[list[int]], labels: list[Label]) -> tuple[list[list[int]], list[Label]]:
    """Moore's algorithm. State 0 stays the start."""
    blocks = _numbered(labels)
    while True:
        signatures = [(blocks[s], *map(blocks.__getitem__, row)) for s, row in enumerate(rows)]
        if (refined := _numbered(signatures)) == blocks:
            break
        blocks = refined
    members = {block: state for state, block in enumerate(blocks)}.values()
    return [[blocks[t] for t in rows[s]] for s in members], [labels[s] for s in members]


def _numbered(values: Iterable[object]) -> list[int]:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _eliminate(edges: dict[int, dict[int, str]], count: int) -> None:
    """Replaces states 0 to `count` with expressions on the edges, those with few paths first."""
    sources = defaultdict[int, dict[int, None]](dict)
    for source, targets in edges.items():
        for target in targets:
            sources[target][source] = None

    def paths(state: int) -> int:
        looped = state in edges[state]
        return (len(sources[state]) - looped) * (len(edges[state]) - looped)

    queue = [(paths(state), -state) for state in range(count)]
    heapify(queue)
    while queue:
        estimate, negated = heappop(queue)
        state = -negated
        if paths(state) > estimate:
            heappush(queue, (paths(state), negated))
            continue
        loop = edges[state].pop(state, None)
        sources[state].pop(state, None)
        for target in edges[state]:
            del sources[target][state]
        for source in sources[state]:
            before = edges[source].pop(state) + (f"(?:{loop})*" if loop else "")
            for target, after in edges[state].items():
                other = edges[source].get(target)
                path = before + after if other is None else f"(?:{other}|{before}{after})"
                if len(path) > MAX_CHARACTERS:
                    raise TooLarge
                edges[source][target], sources[target][source] = path, None


def _nesting(regex: str) -> int:
    """A parenthesis that is text is written as an escape, so each one here is a group's."""
    depth = deepest = 0
    for character in regex:
        depth += (character == "(") - (character == ")")
        deepest = max(deepest, depth)
    return deepest

"""Complements and intersections of regular expressions, through a DFA.

They are needed because a schema for llguidance cannot negate a pattern, and the patterns of an
object's keys may not overlap.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from heapq import heapify, heappop, heappush
from typing import TypeVar

from stoker.structured_output.code_points import ALL_CODE_POINTS, Ranges, merge_ranges
from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.patterns import Alternation, Characters, Concatenation, Regex

MAX_NFA_STATES = 2000
MAX_DFA_STATES = 400
MAX_CHARACTERS = 20_000  # In one generated regex.
MAX_NESTING = 60  # Of a generated regex's groups. Rust's parser has a limit.

Matched = frozenset[int]  # Which of the given expressions match a string.
Label = TypeVar("Label")


class AutomatonTooLarge(Exception):
    """An automaton, or the regex written from it, exceeds a size limit."""


class Automaton:
    """The minimal DFA that tells which of several regexes match a whole string."""

    def __init__(self, regexes: tuple[Regex, ...]) -> None:
        nfa = _Nfa(regexes)
        self._alphabet, symbols = _alphabet(ranges for ranges, _ in nfa.edges.values())
        subsets = [nfa.closure(nfa.starts)]
        rows: list[list[int]] = []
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
                raise AutomatonTooLarge
        labels = [frozenset(i for i, end in enumerate(nfa.ends) if end in s) for s in subsets]
        self._rows, self._labels = _minimize(rows, labels)

    @property
    def outcomes(self) -> list[Matched]:
        """Each set of regexes that is exactly the set that some string matches."""
        return list(dict.fromkeys(self._labels))

    def to_regex(self, wanted: Iterable[Matched]) -> str | None:
        """Return a regex for the strings with one of these outcomes, or None if there are none."""
        wanted = set(wanted)
        rows, accepting = _minimize(self._rows, [label in wanted for label in self._labels])
        first, last = -1, -2
        edges: dict[int, dict[int, str]] = defaultdict(dict, {first: {0: ""}})
        for state, row in enumerate(rows):
            by_target = defaultdict[int, list[tuple[int, int]]](list)
            for ranges, target in zip(self._alphabet, row, strict=True):
                by_target[target] += ranges
            for target, joined in by_target.items():
                edges[state][target] = patterns.write_class(merge_ranges(joined))
            if accepting[state]:
                edges[state][last] = ""
        _eliminate_states(edges, len(rows))
        found = edges[first].get(last)
        if found and _nesting_depth(found) > MAX_NESTING:
            raise AutomatonTooLarge
        return found


@lru_cache(64)
def build_automaton(regexes: tuple[Regex, ...]) -> Automaton | None:
    """Return the DFA for these regexes, or None if it is too large."""
    try:
        return Automaton(regexes)
    except AutomatonTooLarge:
        return None


class _Nfa:
    """An NFA by Thompson's construction. A state has one character edge, or only epsilon edges."""

    def __init__(self, regexes: tuple[Regex, ...]) -> None:
        self.edges: dict[int, tuple[Ranges, int]] = {}
        self._epsilon_edges: list[list[int]] = []
        self._closures: dict[tuple[int, ...], frozenset[int]] = {}
        self.ends = [self._add_state() for _ in regexes]
        self.starts = tuple(map(self._add, regexes, self.ends))

    def closure(self, states: tuple[int, ...]) -> frozenset[int]:
        if states not in self._closures:
            found, queue = set(states), list(states)
            for state in queue:
                queue += [each for each in self._epsilon_edges[state] if each not in found]
                found.update(self._epsilon_edges[state])
            self._closures[states] = frozenset(found)
        return self._closures[states]

    def _add_state(self, *following: int) -> int:
        if len(self._epsilon_edges) > MAX_NFA_STATES:
            raise AutomatonTooLarge
        self._epsilon_edges.append(list(following))
        return len(self._epsilon_edges) - 1

    def _add(self, regex: Regex, end: int) -> int:
        """Add a regex's states, and return the one from which it leads to `end`."""
        if isinstance(regex, Characters):
            state = self._add_state()
            self.edges[state] = (regex.ranges, end)
            return state
        if isinstance(regex, Alternation):
            return self._add_state(*(self._add(option, end) for option in regex.options))
        state = end
        if isinstance(regex, Concatenation):
            for item in reversed(regex.items):
                state = self._add(item, state)
            return state
        if regex.high is None:
            state = self._add_state(end)
            self._epsilon_edges[state].append(self._add(regex.item, state))
        else:
            for _ in range(regex.high - regex.low):
                state = self._add_state(self._add(regex.item, state), end)
        for _ in range(regex.low):
            state = self._add_state(self._add(regex.item, state))
        return state


def _alphabet(classes: Iterable[Ranges]) -> tuple[list[Ranges], dict[Ranges, list[int]]]:
    """Return the sets of characters that no class tells apart, and each class's indices in them."""
    distinct = list(dict.fromkeys([ALL_CODE_POINTS, *classes]))
    cuts = sorted({cut for each in distinct for low, high in each for cut in (low, high + 1)})
    members: list[list[int]] = [[] for _ in cuts]
    for number, each in enumerate(distinct):
        for low, high in each:
            for index in range(bisect_left(cuts, low), bisect_left(cuts, high + 1)):
                members[index].append(number)
    groups = defaultdict[tuple[int, ...], list[tuple[int, int]]](list)
    for index, numbers in enumerate(members):
        if numbers:
            groups[tuple(numbers)].append((cuts[index], cuts[index + 1] - 1))
    symbols: dict[Ranges, list[int]] = {each: [] for each in distinct}
    for symbol, group in enumerate(groups):
        for number in group:
            symbols[distinct[number]].append(symbol)
    return [tuple(ranges) for ranges in groups.values()], symbols


def _minimize(rows: list[list[int]], labels: list[Label]) -> tuple[list[list[int]], list[Label]]:
    """Minimize a DFA with Moore's algorithm. State 0 stays the start."""
    blocks = _number_distinct(labels)
    while True:
        signatures = [(blocks[s], *map(blocks.__getitem__, row)) for s, row in enumerate(rows)]
        if (refined := _number_distinct(signatures)) == blocks:
            break
        blocks = refined
    members = {block: state for state, block in enumerate(blocks)}.values()
    return [[blocks[t] for t in rows[s]] for s in members], [labels[s] for s in members]


def _number_distinct(values: Iterable[object]) -> list[int]:
    """Replace each value with a number, counting distinct values in order of appearance."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _eliminate_states(edges: dict[int, dict[int, str]], count: int) -> None:
    """Replace states 0 to `count` with regexes on the edges, those with the fewest paths first."""
    sources = defaultdict[int, dict[int, None]](dict)
    for source, targets in edges.items():
        for target in targets:
            sources[target][source] = None

    def count_paths(state: int) -> int:
        num_loops = 1 if state in edges[state] else 0
        return (len(sources[state]) - num_loops) * (len(edges[state]) - num_loops)

    queue = [(count_paths(state), -state) for state in range(count)]
    heapify(queue)
    while queue:
        estimate, negated = heappop(queue)
        state = -negated
        if count_paths(state) > estimate:
            heappush(queue, (count_paths(state), negated))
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
                    raise AutomatonTooLarge
                edges[source][target] = path
                sources[target][source] = None


def _nesting_depth(regex: str) -> int:
    """Return the depth of a regex's groups. Literal parentheses are written as hex escapes."""
    depth = deepest = 0
    for character in regex:
        if character == "(":
            depth += 1
            deepest = max(deepest, depth)
        elif character == ")":
            depth -= 1
    return deepest

"""Chooses the lexemes of a recursive grammar, so that a greedy lexer loses none of its texts.

The lexer ends a lexeme only when the next character continues no lexeme. That is wrong wherever,
after some text, one character can both continue a lexeme and begin the next. Such conflicts are
found with an NFA that accepts a superset of the grammar's texts: it does not count repetitions, and
returns from a rule to any of its callers. The lexeme is split at each conflict.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from stoker.structured_output.code_points import Ranges
from stoker.structured_output.gbnf.nodes import (
    ROOT,
    Alternation,
    CharClass,
    Compound,
    Concatenation,
    Lexeme,
    Literal,
    Node,
    Reference,
    Repetition,
    Rules,
    alternate,
    concatenate,
    with_items,
)

# The limit counts steps, not time, so that every process decides alike. It is about half a second.
MAX_STEPS = 600_000
_STEPS_PER_LEAF = 8  # The cost of building one leaf's states.


def mark_lexemes(rules: Rules) -> Rules:
    """Wrap in `Lexeme` the parts of each rule that the lexer can safely match.

    Unmarked parts are matched one character at a time, which is always correct but slow.
    """
    if rules[ROOT].is_regular:
        return {ROOT: Lexeme(rules[ROOT])}
    try:
        automaton = _Automaton(rules)
        while automaton.split_at_conflicts():
            pass
    except _StepLimitExceeded:
        return rules
    return {name: part.with_lexemes() for name, part in automaton.bodies.items()}


class _StepLimitExceeded(Exception):
    """The search for conflicts took more than MAX_STEPS steps."""


@dataclass(eq=False, slots=True)
class _State:
    """An NFA state. It consumes one of `characters`, if it has any, and goes to any successor."""

    successors: list["_State"] = field(default_factory=list)
    characters: int = 0  # A bit for each interval of the alphabet.
    # Set for a gap: a state between two items, or two iterations, of this part.
    owner: "_Part | None" = None
    is_boundary: bool = False  # Lexemes end here.


@dataclass(eq=False, slots=True)
class _Part:
    """One occurrence of a node. The same node may be split in one place and whole in another."""

    node: Node
    parent: "_Part | None"
    depth: int
    index: int  # Its position among its parent's children.
    children: list["_Part"] = field(default_factory=list)
    # The states between its children, or between its iterations.
    gaps: list[_State] = field(default_factory=list)
    is_whole: bool = True  # It lies within one lexeme.

    def split(self) -> None:
        """Leave this part, and every part that contains it, to the parser and not the lexer."""
        part = self
        while part.is_whole:
            part.is_whole = False
            if part.parent is None:
                return
            for gap in part.parent.gaps[max(part.index - 1, 0) : part.index + 1]:
                gap.is_boundary = True
            part = part.parent

    def with_lexemes(self) -> Node:
        """Return this part's node, with each run of unsplit parts wrapped in a `Lexeme`."""
        if self.is_whole:
            return Lexeme(self.node)
        if isinstance(self.node, Alternation):
            is_whole = [child.node for child in self.children if child.is_whole]
            others = [child.with_lexemes() for child in self.children if not child.is_whole]
            return alternate([Lexeme(alternate(is_whole)), *others] if is_whole else others)
        if isinstance(self.node, Repetition):
            return with_items(self.node, [self.children[0].with_lexemes()])
        if not self.children:
            return self.node
        runs = [[self.children[0]]]
        for gap, child in zip(self.gaps, self.children[1:], strict=True):
            if gap.is_boundary:
                runs.append([])
            runs[-1].append(child)
        return concatenate(
            Lexeme(_join_run(run)) if len(run) > 1 else run[0].with_lexemes() for run in runs
        )


class _Automaton:
    """An NFA for a superset of the grammar's language, with lexeme boundaries marked."""

    def __init__(self, rules: Rules) -> None:
        self._steps = 0
        self._count_steps(_STEPS_PER_LEAF * sum(body.size for body in rules.values()))
        self._entries = {name: _State(is_boundary=True) for name in rules}
        self._exits = {name: _State(is_boundary=True) for name in rules}
        self._consuming_states: list[tuple[_State, Ranges]] = []
        self._after_tokens: list[_State] = []
        self.bodies = {name: _Part(body, None, 0, 0) for name, body in rules.items()}
        for name, part in self.bodies.items():
            self._entries[name].successors.append(self._build(part, self._exits[name]))
        self._assign_characters()

    def split_at_conflicts(self) -> bool:
        """Visit every reachable set of states, and return whether any lexeme was split."""
        pending = [(self._entries[ROOT],), tuple(self._after_tokens)]
        seen = set(map(frozenset, pending))
        changed = False
        while pending:
            states = pending.pop()
            inside, beyond = self._closure(states)
            while gaps := _find_conflicts(inside, beyond):
                for gap in gaps:
                    assert gap.owner
                    gap.is_boundary = True
                    changed = True
                    gap.owner.split()
                inside, beyond = self._closure(states)
            for following in self._successors([*inside, *beyond]):
                if (key := frozenset(following)) not in seen:
                    seen.add(key)
                    pending.append(following)
        return changed

    def _build(self, part: _Part, after: _State) -> _State:
        """Add the states of a part that `after` follows, and return its first state."""
        node = part.node
        if isinstance(node, CharClass) or (isinstance(node, Literal) and len(node.text) == 1):
            if isinstance(node, CharClass):
                ranges = node.ranges
            else:
                ranges = ((ord(node.text), ord(node.text)),)
            reader = _State([after])
            self._consuming_states.append((reader, ranges))
            return reader
        if isinstance(node, Reference):
            part.split()
            self._exits[node.name].successors.append(after)
            return self._entries[node.name]
        if not isinstance(node, Compound | Literal):  # A token.
            part.split()
            self._after_tokens.append(_State([after], is_boundary=True))
            return _State()

        items = node.items if isinstance(node, Alternation | Repetition) else self._flatten(node)
        part.children = [_Part(item, part, part.depth + 1, i) for i, item in enumerate(items)]
        if isinstance(node, Alternation):
            return _State([self._build(child, after) for child in part.children])
        if isinstance(node, Repetition):
            part.gaps = [] if node.max_count == 1 else [_State(owner=part)]
            first = self._build(part.children[0], _State([after, *part.gaps]))
            for gap in part.gaps:
                gap.successors.append(first)
            return first if node.min_count else _State([first, after])
        part.gaps = [_State(owner=part) for _ in part.children[1:]]
        for child in reversed(part.children):
            after = self._build(child, after)
            if child.index:
                part.gaps[child.index - 1].successors.append(after)
                after = part.gaps[child.index - 1]
        return after

    def _flatten(self, node: Node) -> list[Node]:
        """Return the items of a concatenation, with one for each character of a literal."""
        items: list[Node] = []
        pending = [node]
        while pending:
            node = pending.pop()
            if isinstance(node, Concatenation):
                pending += reversed(node.items)
            else:
                items += map(Literal, node.text) if isinstance(node, Literal) else [node]
        return items

    def _assign_characters(self) -> None:
        """Cut the alphabet into intervals that no class tells apart, and give each a bit."""
        classes = {ranges for _, ranges in self._consuming_states}
        edges = sorted({e for ranges in classes for low, high in ranges for e in (low, high + 1)})

        @cache
        def bits(ranges: Ranges) -> int:
            return sum(
                (1 << bisect_left(edges, high + 1)) - (1 << bisect_left(edges, low))
                for low, high in ranges
            )

        for reader, ranges in self._consuming_states:
            reader.characters = bits(ranges)

    def _closure(
        self, states: tuple[_State, ...]
    ) -> tuple[dict[_State, _State | None], list[_State]]:
        """Return the states that can consume the next character: in this lexeme, and after it.

        Each of the former maps to the outermost gap on the way to it, which is where to split.
        """
        inside: dict[_State, _State | None] = {}
        crossed = []
        pending: list[tuple[_State, _State | None]] = [(state, None) for state in states]
        while pending:
            state, gap = pending.pop()
            if state.is_boundary:
                crossed.append(state)
            elif state not in inside:
                if state.owner and not (gap and gap.owner and gap.owner.depth <= state.owner.depth):
                    gap = state
                inside[state] = gap
                if not state.characters:
                    pending += [(each, gap) for each in state.successors]
        beyond: dict[_State, None] = {}
        while crossed:
            state = crossed.pop()
            if state not in beyond:
                beyond[state] = None
                if not state.characters:
                    crossed += state.successors
        self._count_steps(len(inside) + len(beyond))
        readers = {state: gap for state, gap in inside.items() if state.characters}
        return readers, [state for state in beyond if state.characters]

    def _successors(self, readers: list[_State]) -> Iterator[tuple[_State, ...]]:
        """Yield the following states for each class of characters that `readers` can consume."""
        by_class: dict[int, list[_State]] = {}
        for reader in readers:
            by_class.setdefault(reader.characters, []).extend(reader.successors)
        blocks: dict[int, list[_State]] = {}  # By disjoint sets of characters.
        covered = 0
        for characters, following in by_class.items():
            if characters & covered:
                self._count_steps(len(blocks))
                for block in [block for block in blocks if block & characters]:
                    before = blocks.pop(block)
                    self._count_steps(len(before) // 8)
                    blocks[block & characters] = before + following
                    if block & ~characters:
                        blocks[block & ~characters] = before
            if characters & ~covered:
                blocks[characters & ~covered] = following
            covered |= characters
        for following in blocks.values():
            yield tuple(dict.fromkeys(following))

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _StepLimitExceeded


def _find_conflicts(inside: dict[_State, _State | None], beyond: list[_State]) -> list[_State]:
    """Return the gaps at which a lexeme would continue with a character that may begin another."""
    beginnings = 0
    for reader in beyond:
        beginnings |= reader.characters
    return [gap for reader, gap in inside.items() if gap and reader.characters & beginnings]


def _join_run(run: list[_Part]) -> Node:
    """Concatenate a run of parts, and join adjacent literals."""
    items: list[Node] = []
    for literal, nodes in groupby((part.node for part in run), lambda n: isinstance(n, Literal)):
        if literal:
            items.append(Literal("".join(n.text for n in nodes if isinstance(n, Literal))))
        else:
            items += nodes
    return concatenate(items)

"""Chooses the lexemes of a recursive grammar, so that a greedy lexer loses none of its texts.

The lexer ends a lexeme only when the next character continues none. That is wrong wherever, after
some text, one character can both continue a lexeme and begin the next. Such conflicts are looked
for in an automaton that accepts at least the grammar's texts: it does not count repetitions, and
returns from a rule to any of its callers. At each conflict the lexeme is split.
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

# Steps, and not time, so that every process makes the same choice. About half a second.
MAX_STEPS = 600_000
_STEPS_PER_LEAF = 8  # To build its states.


def mark_lexemes(rules: Rules) -> Rules:
    """What is not marked is matched one character at a time, which is always right, but slow."""
    if rules[ROOT].regular:
        return {ROOT: Lexeme(rules[ROOT])}
    try:
        automaton = _Automaton(rules)
        while automaton.split_at_conflicts():
            pass
    except _OutOfSteps:
        return rules
    return {name: part.marked() for name, part in automaton.bodies.items()}


class _OutOfSteps(Exception):
    pass


@dataclass(eq=False, slots=True)
class _State:
    """It reads one of `characters`, or nothing if there are none, and goes to any of `onward`."""

    onward: list["_State"] = field(default_factory=list)
    characters: int = 0  # A bit for each interval of the alphabet.
    owner: "_Part | None" = None  # If it lies between two items of a part, or two turns.
    boundary: bool = False  # Lexemes end here.


@dataclass(eq=False, slots=True)
class _Part:
    """One use of a node. The same node may be split in one place, and whole in another."""

    node: Node
    parent: "_Part | None"
    depth: int
    place: int  # Among its parent's children.
    children: list["_Part"] = field(default_factory=list)
    gaps: list[_State] = field(default_factory=list)  # After each child, or each turn.
    whole: bool = True  # It lies within one lexeme.

    def split(self) -> None:
        """The parser then matches this part, and so also all that hold it."""
        part = self
        while part.whole:
            part.whole = False
            if part.parent is None:
                return
            for gap in part.parent.gaps[max(part.place - 1, 0) : part.place + 1]:
                gap.boundary = True
            part = part.parent

    def marked(self) -> Node:
        if self.whole:
            return Lexeme(self.node)
        if isinstance(self.node, Alternation):
            whole = [child.node for child in self.children if child.whole]
            others = [child.marked() for child in self.children if not child.whole]
            return alternate([Lexeme(alternate(whole)), *others] if whole else others)
        if isinstance(self.node, Repetition):
            return with_items(self.node, [self.children[0].marked()])
        if not self.children:
            return self.node
        runs = [[self.children[0]]]
        for gap, child in zip(self.gaps, self.children[1:], strict=True):
            if gap.boundary:
                runs.append([])
            runs[-1].append(child)
        return concatenate(Lexeme(_joined(run)) if run[1:] else run[0].marked() for run in runs)


class _Automaton:
    def __init__(self, rules: Rules) -> None:
        self._steps = 0
        self._spend(_STEPS_PER_LEAF * sum(body.size for body in rules.values()))
        self._entries = {name: _State(boundary=True) for name in rules}
        self._exits = {name: _State(boundary=True) for name in rules}
        self._readers: list[tuple[_State, Ranges]] = []
        self._after_tokens: list[_State] = []
        self.bodies = {name: _Part(body, None, 0, 0) for name, body in rules.items()}
        for name, part in self.bodies.items():
            self._entries[name].onward.append(self._build(part, self._exits[name]))
        self._assign_characters()

    def split_at_conflicts(self) -> bool:
        """Visits every set of states that a text can lead to. Returns whether it split a lexeme."""
        pending = [(self._entries[ROOT],), tuple(self._after_tokens)]
        seen, changed = set(map(frozenset, pending)), False
        while pending:
            states = pending.pop()
            inside, beyond = self._closure(states)
            while gaps := _conflicts(inside, beyond):
                for gap in gaps:
                    assert gap.owner
                    gap.boundary = changed = True
                    gap.owner.split()
                inside, beyond = self._closure(states)
            for following in self._successors([*inside, *beyond]):
                if (key := frozenset(following)) not in seen:
                    seen.add(key)
                    pending.append(following)
        return changed

    def _build(self, part: _Part, after: _State) -> _State:
        """Adds the states of a part, which `after` follows, and gives the first of them."""
        node = part.node
        if isinstance(node, CharClass) or (isinstance(node, Literal) and len(node.text) == 1):
            ranges = node.ranges if isinstance(node, CharClass) else ((ord(node.text),) * 2,)
            self._readers.append((reader := _State([after]), ranges))
            return reader
        if isinstance(node, Reference):
            part.split()
            self._exits[node.name].onward.append(after)
            return self._entries[node.name]
        if not isinstance(node, Compound | Literal):  # A token.
            part.split()
            self._after_tokens.append(_State([after], boundary=True))
            return _State()

        items = node.items if isinstance(node, Alternation | Repetition) else self._flat(node)
        part.children = [_Part(item, part, part.depth + 1, i) for i, item in enumerate(items)]
        if isinstance(node, Alternation):
            return _State([self._build(child, after) for child in part.children])
        if isinstance(node, Repetition):
            part.gaps = [] if node.most == 1 else [_State(owner=part)]
            first = self._build(part.children[0], _State([after, *part.gaps]))
            for gap in part.gaps:
                gap.onward.append(first)
            return first if node.least else _State([first, after])
        part.gaps = [_State(owner=part) for _ in part.children[1:]]
        for child in reversed(part.children):
            after = self._build(child, after)
            if child.place:
                part.gaps[child.place - 1].onward.append(after)
                after = part.gaps[child.place - 1]
        return after

    def _flat(self, node: Node) -> list[Node]:
        """The items of a concatenation, with each character of a literal as one."""
        items, pending = list[Node](), [node]
        while pending:
            node = pending.pop()
            if isinstance(node, Concatenation):
                pending += reversed(node.items)
            else:
                items += map(Literal, node.text) if isinstance(node, Literal) else [node]
        return items

    def _assign_characters(self) -> None:
        """Cuts the alphabet into intervals that no class tells apart."""
        classes = {ranges for _, ranges in self._readers}
        edges = sorted({e for ranges in classes for low, high in ranges for e in (low, high + 1)})

        @cache
        def bits(ranges: Ranges) -> int:
            return sum(
                (1 << bisect_left(edges, high + 1)) - (1 << bisect_left(edges, low))
                for low, high in ranges
            )

        for reader, ranges in self._readers:
            reader.characters = bits(ranges)

    def _closure(
        self, states: tuple[_State, ...]
    ) -> tuple[dict[_State, _State | None], list[_State]]:
        """The states that may read the next character: within a lexeme, and past a boundary.

        Each of the former comes with the outermost gap on the way there, which is where to split.
        """
        inside: dict[_State, _State | None] = {}
        crossed = []
        pending: list[tuple[_State, _State | None]] = [(state, None) for state in states]
        while pending:
            state, gap = pending.pop()
            if state.boundary:
                crossed.append(state)
            elif state not in inside:
                if state.owner and not (gap and gap.owner and gap.owner.depth <= state.owner.depth):
                    gap = state
                inside[state] = gap
                if not state.characters:
                    pending += [(each, gap) for each in state.onward]
        beyond: dict[_State, None] = {}
        while crossed:
            state = crossed.pop()
            if state not in beyond:
                beyond[state] = None
                if not state.characters:
                    crossed += state.onward
        self._spend(len(inside) + len(beyond))
        readers = {state: gap for state, gap in inside.items() if state.characters}
        return readers, [state for state in beyond if state.characters]

    def _successors(self, readers: list[_State]) -> Iterator[tuple[_State, ...]]:
        """For each character that they can read, the states that follow."""
        by_class: dict[int, list[_State]] = {}
        for reader in readers:
            by_class.setdefault(reader.characters, []).extend(reader.onward)
        blocks: dict[int, list[_State]] = {}  # By disjoint sets of characters.
        covered = 0
        for characters, following in by_class.items():
            if characters & covered:
                self._spend(len(blocks))
                for block in [block for block in blocks if block & characters]:
                    before = blocks.pop(block)
                    self._spend(len(before) // 8)
                    blocks[block & characters] = before + following
                    if block & ~characters:
                        blocks[block & ~characters] = before
            if characters & ~covered:
                blocks[characters & ~covered] = following
            covered |= characters
        for following in blocks.values():
            yield tuple(dict.fromkeys(following))

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _OutOfSteps


def _conflicts(inside: dict[_State, _State | None], beyond: list[_State]) -> list[_State]:
    """The gaps at which a lexeme would go on with a character that may begin another."""
    beginnings = 0
    for reader in beyond:
        beginnings |= reader.characters
    return [gap for reader, gap in inside.items() if gap and reader.characters & beginnings]


def _joined(run: list[_Part]) -> Node:
    items: list[Node] = []
    for literal, nodes in groupby((part.node for part in run), lambda n: isinstance(n, Literal)):
        if literal:
            items.append(Literal("".join(n.text for n in nodes if isinstance(n, Literal))))
        else:
            items += nodes
    return concatenate(items)

"""The syntax tree of a GBNF grammar. Nodes may be shared, and compare by identity."""

from collections.abc import Iterable
from dataclasses import dataclass

from stoker.structured_output.code_points import Ranges

ROOT = "root"


class Node:
    """An expression in a rule's body."""

    depth = 0
    size = 1  # The number of characters and other leaves. Shared nodes count at each use.
    is_regular = True  # It contains no rule reference and no token, so it can be a lexeme.


Rules = dict[str, Node]


@dataclass(eq=False)
class Literal(Node):
    """A fixed, non-empty text."""

    text: str

    def __post_init__(self) -> None:
        self.size = len(self.text)


@dataclass(eq=False)
class CharClass(Node):
    """Any one character of a set."""

    ranges: Ranges


@dataclass(eq=False)
class Reference(Node):
    """A use of another rule, by name."""

    name: str
    is_regular = False


@dataclass(eq=False)
class Token(Node):
    """One of these token ids or, if `negated`, any other token."""

    ids: tuple[int, ...]
    negated: bool
    is_regular = False


@dataclass(eq=False)
class Lexeme(Node):
    """A regular expression that the lexer matches as a whole."""

    body: Node


@dataclass(eq=False)
class Compound(Node):
    """An expression made of other expressions."""

    items: list[Node]

    def __post_init__(self) -> None:
        self.depth = 1 + max((item.depth for item in self.items), default=0)
        self.size = sum(item.size for item in self.items)
        self.is_regular = all(item.is_regular for item in self.items)


class Concatenation(Compound):
    """All of its items, in order."""


class Alternation(Compound):
    """Any one of its items."""


@dataclass(eq=False)
class Repetition(Compound):
    """Its only item, repeated. A `max_count` of None means no limit."""

    min_count: int
    max_count: int | None


EMPTY = Concatenation([])  # Matches the empty text.
NOTHING = Alternation([])  # Matches no text.


def concatenate(items: Iterable[Node]) -> Node:
    """Build a concatenation, simplified for EMPTY and NOTHING."""
    kept = [item for item in items if item is not EMPTY]
    if NOTHING in kept:
        return NOTHING
    if len(kept) > 1:
        return Concatenation(kept)
    return kept[0] if kept else EMPTY


def alternate(items: Iterable[Node]) -> Node:
    """Build an alternation without duplicates, simplified for EMPTY and NOTHING."""
    options = dict.fromkeys(items)
    kept = [item for item in options if item is not NOTHING and item is not EMPTY]
    if len(kept) > 1:
        kept = [Alternation(kept)]
    node = kept[0] if kept else NOTHING
    return repeat(node, 0, 1) if EMPTY in options else node


def repeat(item: Node, min_count: int, max_count: int | None) -> Node:
    """Build a repetition, simplified for EMPTY, NOTHING and trivial counts."""
    if item is EMPTY or max_count == 0:
        return EMPTY
    if item is NOTHING:
        return NOTHING if min_count else EMPTY
    return item if min_count == max_count == 1 else Repetition([item], min_count, max_count)


def with_items(node: Compound, items: list[Node]) -> Node:
    """Rebuild a compound node with other items."""
    if isinstance(node, Repetition):
        return repeat(items[0], node.min_count, node.max_count)
    return concatenate(items) if isinstance(node, Concatenation) else alternate(items)


def referenced_rules(node: Node) -> list[str]:
    """Return the names of the rules that a node uses, in the same order in every process."""
    names, seen, pending = [], set(), [node]
    while pending:
        node = pending.pop()
        if isinstance(node, Reference):
            names.append(node.name)
        elif isinstance(node, Compound) and not node.is_regular and node not in seen:
            seen.add(node)
            pending += node.items
    return list(dict.fromkeys(names))

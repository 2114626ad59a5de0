"""The syntax tree of a GBNF grammar. Nodes may be shared, and compare by identity."""

from collections.abc import Iterable
from dataclasses import dataclass

from stoker.structured_output.code_points import Ranges

ROOT = "root"


class Node:
    depth = 0
    size = 1  # Its characters and other leaves, with shared nodes counted at each use.
    regular = True  # It holds no rule and no token, so it can be a lexeme.


Rules = dict[str, Node]


@dataclass(eq=False)
class Literal(Node):
    text: str

    def __post_init__(self) -> None:
        self.size = len(self.text)


@dataclass(eq=False)
class CharClass(Node):
    ranges: Ranges


@dataclass(eq=False)
class Reference(Node):
    name: str
    regular = False


@dataclass(eq=False)
class Token(Node):
    """One of these token ids, or with `negated` any other."""

    ids: tuple[int, ...]
    negated: bool
    regular = False


@dataclass(eq=False)
class Lexeme(Node):
    """A regular expression that the lexer matches as a whole."""

    body: Node


@dataclass(eq=False)
class Compound(Node):
    items: list[Node]

    def __post_init__(self) -> None:
        self.depth = 1 + max((item.depth for item in self.items), default=0)
        self.size = sum(item.size for item in self.items)
        self.regular = all(item.regular for item in self.items)


class Concatenation(Compound):
    pass


class Alternation(Compound):
    pass


@dataclass(eq=False)
class Repetition(Compound):
    """Of its only item."""

    least: int
    most: int | None


EMPTY = Concatenation([])  # Matches the empty text.
NOTHING = Alternation([])  # Matches no text.


def concatenate(items: Iterable[Node]) -> Node:
    kept = [item for item in items if item is not EMPTY]
    if NOTHING in kept:
        return NOTHING
    if len(kept) > 1:
        return Concatenation(kept)
    return kept[0] if kept else EMPTY


def alternate(items: Iterable[Node]) -> Node:
    options = dict.fromkeys(items)
    kept = [item for item in options if item is not NOTHING and item is not EMPTY]
    if len(kept) > 1:
        kept = [Alternation(kept)]
    node = kept[0] if kept else NOTHING
    return repeat(node, 0, 1) if EMPTY in options else node


def repeat(item: Node, least: int, most: int | None) -> Node:
    if item is EMPTY or most == 0:
        return EMPTY
    if item is NOTHING:
        return NOTHING if least else EMPTY
    return item if least == most == 1 else Repetition([item], least, most)


def with_items(node: Compound, items: list[Node]) -> Node:
    if isinstance(node, Repetition):
        return repeat(items[0], node.least, node.most)
    return concatenate(items) if isinstance(node, Concatenation) else alternate(items)


def references(node: Node) -> list[str]:
    """The names of the rules that it refers to, in an order that is the same in every process."""
    names, seen, pending = [], set(), [node]
    while pending:
        node = pending.pop()
        if isinstance(node, Reference):
            names.append(node.name)
        elif isinstance(node, Compound) and not node.regular and node not in seen:
            seen.add(node)
            pending += node.items
    return list(dict.fromkeys(names))

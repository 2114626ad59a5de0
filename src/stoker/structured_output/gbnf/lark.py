"""Writes rules with marked lexemes as llguidance's Lark."""

from stoker.structured_output.gbnf.nodes import (
    ROOT,
    Alternation,
    CharClass,
    Concatenation,
    Lexeme,
    Literal,
    Node,
    Reference,
    Repetition,
    Rules,
    Token,
)
from stoker.text.literals import literal


def write_lark(rules: Rules) -> str:
    writer = _Writer({name: f"rule_{i}" for i, name in enumerate(rules)})
    lines = [f"{writer.names[name]}: {writer.body(node, False)}" for name, node in rules.items()]
    lines += [f"{name}: {body}" for (body, _), name in writer.definitions.items()]
    return "\n".join([f"start: {writer.names[ROOT]}", *lines])


class _Writer:
    """Names stand for parentheses: shared nodes are written once, and llguidance limits nesting."""

    def __init__(self, names: dict[str, str]) -> None:
        self.names = names
        self.definitions: dict[tuple[str, bool], str] = {}  # Names, by body and `in_lexeme`.
        self._atoms: dict[tuple[Node, bool], str] = {}

    def body(self, node: Node, in_lexeme: bool) -> str:
        options = node.items if isinstance(node, Alternation) else [node]
        return " | ".join([self._sequence(option, in_lexeme) for option in options])

    def _sequence(self, node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Repetition):
            return self._atom(node.items[0], in_lexeme) + _quantifier(node)
        if isinstance(node, Concatenation):
            return " ".join([self._atom(item, in_lexeme) for item in node.items]) or '""'
        if isinstance(node, Literal) and not in_lexeme:  # Each character is a lexeme.
            return " ".join(self._define(literal(each), in_lexeme) for each in node.text)
        return self._atom(node, in_lexeme)

    def _atom(self, node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Lexeme):
            return self._atom(node.body, True)
        if isinstance(node, Literal) and (in_lexeme or len(node.text) == 1):
            return literal(node.text)
        if isinstance(node, CharClass):
            ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{ranges}]/"
        if isinstance(node, Reference):
            return self.names[node.name]
        if isinstance(node, Token):
            return f"<[{'^' if node.negated else ''}{','.join(map(str, node.ids))}]>"
        if (node, in_lexeme) not in self._atoms:
            self._atoms[node, in_lexeme] = self._define(self.body(node, in_lexeme), in_lexeme)
        return self._atoms[node, in_lexeme]

    def _define(self, body: str, in_lexeme: bool) -> str:
        name = f"{'LEXEME' if in_lexeme else 'part'}_{len(self.definitions)}"
        return self.definitions.setdefault((body, in_lexeme), name)


def _quantifier(node: Repetition) -> str:
    signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return signs.get((node.least, node.most), f"{{{node.least},{node.most or ''}}}")

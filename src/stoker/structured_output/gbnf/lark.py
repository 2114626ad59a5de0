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
from stoker.text.lark_literals import literal


def write_lark(rules: Rules) -> str:
    """Return the Lark source of a grammar, with a terminal for each `Lexeme`."""
    writer = _LarkWriter({name: f"rule_{i}" for i, name in enumerate(rules)})
    lines = [
        f"{writer.names[name]}: {writer.write_body(node, in_lexeme=False)}"
        for name, node in rules.items()
    ]
    lines += [f"{name}: {body}" for (body, _), name in writer.definitions.items()]
    return "\n".join([f"start: {writer.names[ROOT]}", *lines])


class _LarkWriter:
    """Writes expressions, with a named definition wherever parentheses would be needed.

    A shared node is thus written once, and llguidance's nesting limit is not reached.
    """

    def __init__(self, names: dict[str, str]) -> None:
        self.names = names
        self.definitions: dict[tuple[str, bool], str] = {}  # Names, by body and `in_lexeme`.
        self._atoms: dict[tuple[Node, bool], str] = {}

    def write_body(self, node: Node, in_lexeme: bool) -> str:
        options = node.items if isinstance(node, Alternation) else [node]
        return " | ".join([self._write_sequence(option, in_lexeme) for option in options])

    def _write_sequence(self, node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Repetition):
            return self._write_atom(node.items[0], in_lexeme) + _write_quantifier(node)
        if isinstance(node, Concatenation):
            return " ".join([self._write_atom(item, in_lexeme) for item in node.items]) or '""'
        if isinstance(node, Literal) and not in_lexeme:  # Each character is a lexeme.
            return " ".join(self._define(literal(each), in_lexeme) for each in node.text)
        return self._write_atom(node, in_lexeme)

    def _write_atom(self, node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Lexeme):
            return self._write_atom(node.body, in_lexeme=True)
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
            self._atoms[node, in_lexeme] = self._define(self.write_body(node, in_lexeme), in_lexeme)
        return self._atoms[node, in_lexeme]

    def _define(self, body: str, in_lexeme: bool) -> str:
        """Return the name of the terminal or rule with this body, and define it if it is new."""
        name = f"{'LEXEME' if in_lexeme else 'part'}_{len(self.definitions)}"
        return self.definitions.setdefault((body, in_lexeme), name)


def _write_quantifier(node: Repetition) -> str:
    signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return signs.get(
        (node.min_count, node.max_count), f"{{{node.min_count},{node.max_count or ''}}}"
    )

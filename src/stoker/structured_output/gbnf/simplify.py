"""Rewrites a grammar so that as much of it as possible is regular. Its language stays the same.

Rules that match no text are removed, since a reply that entered one could never end. Recursion at
either end of a rule becomes repetition, and regular rules are inlined.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache

from stoker.structured_output.gbnf.nodes import (
    EMPTY,
    NOTHING,
    ROOT,
    Alternation,
    Compound,
    Concatenation,
    Node,
    Reference,
    Repetition,
    Rules,
    alternate,
    concatenate,
    references,
    repeat,
    with_items,
)
from stoker.structured_output.protocol import Unusable

MAX_INLINED_DEPTH = 120  # Later passes recurse over the tree, and so does llguidance.
MAX_INLINED_SIZE = 200  # In a recursive grammar, where each copy is searched for conflicts.
MAX_SOLVED_RULES = 24  # The work for a group of mutually recursive rules is cubic.

# An expression as alternatives: by a rule's name, what stands beside it; by None, all the others.
_Terms = dict[str | None, Node]


def simplify(rules: Rules) -> Rules:
    simple = _inline(rules, math.inf)
    if simple[ROOT].regular:
        return simple
    simple = _inline(rules, MAX_INLINED_SIZE)
    return {name: _with_runs(body, simple) for name, body in simple.items()}


def _inline(rules: Rules, max_size: float) -> Rules:
    inlined: Rules = {}
    kept: Rules = {}
    for names in _components(rules):
        group = _substitute({name: rules[name] for name in names}, inlined)
        if len(names) > 1 or names[0] in references(group[names[0]]):
            group = _without_recursion(_substitute(group, _unproductive(group)))
        for name, body in group.items():
            kept[name] = body
            if body.regular and body.depth <= MAX_INLINED_DEPTH and body.size <= max_size:
                inlined[name] = body
    if kept[ROOT] is NOTHING:
        raise Unusable("nothing can match it")
    return {name: kept[name] for names in _components(kept) for name in names}


def _with_runs(body: Node, rules: Rules) -> Node:
    """`(text | element)*` becomes `text* (element text*)*`, so that a run of text is one lexeme."""

    @cache
    def rewrite(node: Node) -> Node:
        if node.regular or not isinstance(node, Compound):
            return node
        if isinstance(node, Repetition) and node.least <= 1 and node.most is None:
            item = node.items[0]
            called = isinstance(item, Reference)
            options = _options(rules[item.name] if isinstance(item, Reference) else item)
            text = alternate(option for option in options if option.regular)
            others = alternate(option for option in options if not option.regular)
            if text is not NOTHING:
                turn = concatenate([others if called else rewrite(others), repeat(text, 0, None)])
                first = alternate([repeat(text, node.least, None), *[turn] * node.least])
                return concatenate([first, repeat(turn, 0, None)])
        return with_items(node, list(map(rewrite, node.items)))

    return rewrite(body)


def _options(node: Node) -> list[Node]:
    return node.items if isinstance(node, Alternation) else [node]


def _components(rules: Rules) -> Iterator[list[str]]:
    """The strongly connected components that the root leads to, each after those that it uses.

    This is Tarjan's algorithm without recursion, since a chain of rules may be thousands long.
    """
    stack, index, low = [ROOT], {ROOT: 0}, {ROOT: 0}  # An index is a place on the stack.
    path, done = [(ROOT, iter(references(rules[ROOT])))], set[str]()
    while path:
        name, callees = path[-1]
        callee = next(callees, None)
        if callee is None:
            path.pop()
            if low[name] == index[name]:
                component = stack[index[name] :]
                del stack[index[name] :]
                done.update(component)
                yield component
            else:
                caller = path[-1][0]
                low[caller] = min(low[caller], low[name])
        elif callee not in index:
            index[callee] = low[callee] = len(stack)
            stack.append(callee)
            path.append((callee, iter(references(rules[callee]))))
        elif callee not in done:
            low[name] = min(low[name], index[callee])


def _substitute(rules: Rules, bodies: Rules) -> Rules:
    @cache
    def rewrite(node: Node) -> Node:
        if isinstance(node, Reference):
            return bodies.get(node.name, node)
        if isinstance(node, Compound) and not node.regular:
            return with_items(node, list(map(rewrite, node.items)))
        return node

    return {name: rewrite(body) for name, body in rules.items()}


def _unproductive(group: Rules) -> Rules:
    """Those of the group's rules that match no text, each as NOTHING."""
    callers = defaultdict(list)
    for name, body in group.items():
        for callee in references(body):
            callers[callee].append(name)
    unproductive: Rules = dict.fromkeys(group, NOTHING)
    pending = dict.fromkeys(group)
    while pending:
        name, _ = pending.popitem()
        if _substitute({name: group[name]}, unproductive)[name] is not NOTHING:
            del unproductive[name]
            pending.update((caller, None) for caller in callers[name] if caller in unproductive)
    return unproductive


def _without_recursion(group: Rules) -> Rules:
    """As far as that can be done. Right recursion costs an Earley parser more with every turn."""
    if 1 < len(group) <= MAX_SOLVED_RULES:
        for right in (True, False):
            solved = _solve(group, right)
            if all(group.keys().isdisjoint(references(body)) for body in solved.values()):
                return solved
    return {
        name: _solve(_solve({name: body}, right=True), right=False)[name]
        for name, body in group.items()
    }


def _solve(group: Rules, right: bool) -> Rules:
    """Gaussian elimination with Arden's rule: `x ::= a x | b` is `a* b`, and likewise leftwards."""
    system = {name: _terms(body, group, right) for name, body in group.items()}
    for name, own in system.items():
        loop = repeat(own.pop(name, NOTHING), 0, None)
        own.update({key: _join(loop, term, right) for key, term in own.items()})
        for other in system.values():
            if name in other:
                factor = other.pop(name)
                for key, term in own.items():
                    other[key] = alternate([other.get(key, NOTHING), _join(factor, term, right)])
    return {name: terms.get(None, NOTHING) for name, terms in system.items()}


def _terms(node: Node, names: Collection[str], right: bool) -> _Terms:
    """Sorts its alternatives by which of these rules they end with, or else begin with."""
    if isinstance(node, Reference) and node.name in names:
        return {node.name: EMPTY}
    terms: _Terms = {}
    if isinstance(node, Concatenation) and not node.regular:
        rest, edge = (node.items[:-1], node.items[-1]) if right else (node.items[1:], node.items[0])
        factor = concatenate(rest)
        terms = {
            key: _join(factor, term, right) for key, term in _terms(edge, names, right).items()
        }
    elif isinstance(node, Alternation) and not node.regular:
        terms = _merged([_terms(item, names, right) for item in node.items])
    elif isinstance(node, Repetition) and node.most == 1:
        terms = _merged([_terms(node.items[0], names, right), {None: EMPTY}])
    return terms if terms.keys() - {None} else {None: node}


def _merged(options: list[_Terms]) -> _Terms:
    grouped = defaultdict(list)
    for terms in options:
        for key, term in terms.items():
            grouped[key].append(term)
    return {key: alternate(terms) for key, terms in grouped.items()}


def _join(factor: Node, term: Node, right: bool) -> Node:
    return concatenate([factor, term] if right else [term, factor])

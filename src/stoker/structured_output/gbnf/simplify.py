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
    referenced_rules,
    repeat,
    with_items,
)
from stoker.structured_output.protocol import GrammarError

MAX_INLINED_DEPTH = 120  # Later passes recurse over the tree, and so does llguidance.
MAX_INLINED_SIZE = 200  # For recursive grammars, where each copy is searched for conflicts.
MAX_SOLVED_RULES = 24  # The work for a group of mutually recursive rules is cubic.

# An expression as a sum of terms. A rule's name maps to the factor beside that rule, and None maps
# to the alternatives that have no such rule.
_Terms = dict[str | None, Node]


def simplify(rules: Rules) -> Rules:
    """Return equivalent rules. Raises `GrammarError` if the grammar matches no text."""
    simple = _inline(rules, math.inf)
    if simple[ROOT].is_regular:
        return simple
    simple = _inline(rules, MAX_INLINED_SIZE)
    return {name: _group_text_runs(body, simple) for name, body in simple.items()}


def _inline(rules: Rules, max_size: float) -> Rules:
    """Eliminate recursion where possible, and inline regular rules of up to `max_size` leaves."""
    inlined: Rules = {}
    kept: Rules = {}
    for names in _strongly_connected_components(rules):
        group = _substitute({name: rules[name] for name in names}, inlined)
        if len(names) > 1 or names[0] in referenced_rules(group[names[0]]):
            group = _eliminate_recursion(_substitute(group, _find_unproductive(group)))
        for name, body in group.items():
            kept[name] = body
            if body.is_regular and body.depth <= MAX_INLINED_DEPTH and body.size <= max_size:
                inlined[name] = body
    if kept[ROOT] is NOTHING:
        raise GrammarError("nothing can match it")
    return {name: kept[name] for names in _strongly_connected_components(kept) for name in names}


def _group_text_runs(body: Node, rules: Rules) -> Node:
    """Rewrite `(text | element)*` as `text* (element text*)*`, so a run of text is one lexeme."""

    @cache
    def rewrite(node: Node) -> Node:
        if node.is_regular or not isinstance(node, Compound):
            return node
        if isinstance(node, Repetition) and node.min_count <= 1 and node.max_count is None:
            item = node.items[0]
            is_reference = isinstance(item, Reference)
            options = _options(rules[item.name] if isinstance(item, Reference) else item)
            text = alternate(option for option in options if option.is_regular)
            others = alternate(option for option in options if not option.is_regular)
            if text is not NOTHING:
                iteration = concatenate(
                    [others if is_reference else rewrite(others), repeat(text, 0, None)]
                )
                first = repeat(text, node.min_count, None)
                if node.min_count:
                    first = alternate([first, iteration])
                return concatenate([first, repeat(iteration, 0, None)])
        return with_items(node, list(map(rewrite, node.items)))

    return rewrite(body)


def _options(node: Node) -> list[Node]:
    return node.items if isinstance(node, Alternation) else [node]


def _strongly_connected_components(rules: Rules) -> Iterator[list[str]]:
    """Yield the components reachable from the root, each after those that it uses.

    This is Tarjan's algorithm without recursion, since a chain of rules may be thousands long.
    """
    stack = [ROOT]
    index = {ROOT: 0}  # Each rule's position on the stack.
    low = {ROOT: 0}
    path = [(ROOT, iter(referenced_rules(rules[ROOT])))]
    done: set[str] = set()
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
            path.append((callee, iter(referenced_rules(rules[callee]))))
        elif callee not in done:
            low[name] = min(low[name], index[callee])


def _substitute(rules: Rules, bodies: Rules) -> Rules:
    """Replace each reference to a rule in `bodies` with that rule's body."""

    @cache
    def rewrite(node: Node) -> Node:
        if isinstance(node, Reference):
            return bodies.get(node.name, node)
        if isinstance(node, Compound) and not node.is_regular:
            return with_items(node, list(map(rewrite, node.items)))
        return node

    return {name: rewrite(body) for name, body in rules.items()}


def _find_unproductive(group: Rules) -> Rules:
    """Return the group's rules that match no text, each mapped to NOTHING."""
    callers = defaultdict(list)
    for name, body in group.items():
        for callee in referenced_rules(body):
            callers[callee].append(name)
    unproductive: Rules = dict.fromkeys(group, NOTHING)
    pending = dict.fromkeys(group)
    while pending:
        name, _ = pending.popitem()
        if _substitute({name: group[name]}, unproductive)[name] is not NOTHING:
            del unproductive[name]
            pending.update((caller, None) for caller in callers[name] if caller in unproductive)
    return unproductive


def _eliminate_recursion(group: Rules) -> Rules:
    """Turn left and right recursion into repetition, as far as possible.

    Right recursion costs an Earley parser more with every iteration.
    """
    if 1 < len(group) <= MAX_SOLVED_RULES:
        for is_right_recursive in (True, False):
            solved = _solve(group, is_right_recursive)
            if all(group.keys().isdisjoint(referenced_rules(body)) for body in solved.values()):
                return solved
    return {
        name: _solve(_solve({name: body}, is_right_recursive=True), is_right_recursive=False)[name]
        for name, body in group.items()
    }


def _solve(group: Rules, is_right_recursive: bool) -> Rules:
    """Solve a group of rules by Gaussian elimination with Arden's rule.

    `x ::= a x | b` becomes `a* b`, and `x ::= x a | b` becomes `b a*`.
    """
    system = {name: _split_terms(body, group, is_right_recursive) for name, body in group.items()}
    for name, own in system.items():
        loop = repeat(own.pop(name, NOTHING), 0, None)
        own.update({key: _join(loop, term, is_right_recursive) for key, term in own.items()})
        for other in system.values():
            if name in other:
                factor = other.pop(name)
                for key, term in own.items():
                    other[key] = alternate(
                        [other.get(key, NOTHING), _join(factor, term, is_right_recursive)]
                    )
    return {name: terms.get(None, NOTHING) for name, terms in system.items()}


def _split_terms(node: Node, names: Collection[str], is_right_recursive: bool) -> _Terms:
    """Group a node's alternatives by the rule in `names` that they end with (or begin with)."""
    if isinstance(node, Reference) and node.name in names:
        return {node.name: EMPTY}
    terms: _Terms = {}
    if isinstance(node, Concatenation) and not node.is_regular:
        if is_right_recursive:
            *rest, edge = node.items
        else:
            edge, *rest = node.items
        factor = concatenate(rest)
        terms = {
            key: _join(factor, term, is_right_recursive)
            for key, term in _split_terms(edge, names, is_right_recursive).items()
        }
    elif isinstance(node, Alternation) and not node.is_regular:
        terms = _merge_terms([_split_terms(item, names, is_right_recursive) for item in node.items])
    elif isinstance(node, Repetition) and node.max_count == 1:
        terms = _merge_terms(
            [_split_terms(node.items[0], names, is_right_recursive), {None: EMPTY}]
        )
    return terms if terms.keys() - {None} else {None: node}


def _merge_terms(options: list[_Terms]) -> _Terms:
    grouped = defaultdict(list)
    for terms in options:
        for key, term in terms.items():
            grouped[key].append(term)
    return {key: alternate(terms) for key, terms in grouped.items()}


def _join(factor: Node, term: Node, is_right_recursive: bool) -> Node:
    return concatenate([factor, term] if is_right_recursive else [term, factor])

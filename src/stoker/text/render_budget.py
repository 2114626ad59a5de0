"""Limits on the work and the text of one rendering of a chat template, by the size of its input.

Some published templates scan all messages for each message, and indented JSON can be hundreds of
times the size of what was sent. Work is counted in operations, so a busy machine refuses nothing
that an idle one serves.
"""

from collections.abc import Iterable, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes, pass_context, sandbox, visitor

MAX_CHARACTERS = 16_000_000
BASE_CHARACTERS = 300_000
CHARACTERS_PER_BYTE = 16

MAX_OPERATIONS = 30_000_000
# The limit for an input of up to BASE_BYTES. Beyond that it grows with the square of the input's
# size, as the work of those templates does.
BASE_OPERATIONS = 100_000
BASE_BYTES = 32_000
ITEMS_PER_OPERATION = 64  # Of a loop, whose body may look nothing up.


class RenderBudget:
    """The operations and characters that one rendering may use. Raises ValueError past either."""

    def __init__(self, input_bytes: int) -> None:
        self._input_bytes = input_bytes
        self._max_characters = min(
            MAX_CHARACTERS, BASE_CHARACTERS + CHARACTERS_PER_BYTE * input_bytes
        )
        growth = max(1, input_bytes / BASE_BYTES) ** 2
        self._operations_left = min(MAX_OPERATIONS, int(BASE_OPERATIONS * growth))

    def spend_operation(self, count: int = 1) -> None:
        self._operations_left -= count
        if self._operations_left < 0:
            raise ValueError(
                f"it takes too much work for a conversation of {self._input_bytes:,} bytes. "
                "Send fewer messages"
            )

    def join(self, pieces: Iterable[str]) -> str:
        """Join pieces of text, and stop as soon as they pass the limit."""
        kept = []
        length = 0
        for piece in pieces:
            kept.append(piece)
            length += len(piece)
            if length > self._max_characters:
                raise ValueError(f"its text is longer than {self._max_characters:,} characters")
        return "".join(kept)


current_budget: ContextVar[RenderBudget] = ContextVar("current_budget")


@pass_context  # This keeps Jinja from evaluating it for a constant as it compiles.
def _spend_on_loop(context: object, items: object) -> object:
    num_items = len(items) if isinstance(items, Sized) else 0
    current_budget.get().spend_operation(1 + num_items // ITEMS_PER_OPERATION)
    return items


class _TemplateList(list[object]):
    """A list that a template began as `[]`. No input is one, so the template may change it."""


@pass_context
def _make_template_list(context: object, items: list[object]) -> _TemplateList:
    return _TemplateList(items)


class _EmptyListRewriter(visitor.NodeTransformer):
    """Makes each `[]` in a template a new `_TemplateList`."""

    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return nodes.Filter(node, "make_template_list", [], [], None, None, lineno=node.lineno)


class BudgetedSandbox(sandbox.ImmutableSandboxedEnvironment):
    """A Jinja sandbox in which each lookup, call and loop spends from `current_budget`."""

    def compile_template(self, source: str) -> Template:
        """Compile a template whose loops are paid for as they begin."""
        self.filters["spend_on_loop"] = _spend_on_loop
        self.filters["make_template_list"] = _make_template_list
        tree = self.parse(source)
        _EmptyListRewriter().visit(tree)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(
                loop.iter, "spend_on_loop", [], [], None, None, lineno=loop.lineno
            )
        tree.set_environment(self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        current_budget.get().spend_operation()
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Allow `dict.get` at once: some templates do little else, and Jinja's check is slow.

        Templates that were written for llama.cpp also use a list of their own as a queue.
        """
        if type(obj) is _TemplateList and attr in ("append", "pop"):
            return True
        return (type(obj) is dict and attr == "get") or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        current_budget.get().spend_operation()
        return super().getitem(obj, argument)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        current_budget.get().spend_operation()
        return super().call(*args, **kwargs)

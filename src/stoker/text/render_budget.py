"""Limits on the work and the text of one rendering of a chat template, by the size of its input.

Some published templates scan all messages for each message, and indented JSON can be hundreds of
times the size of what was sent. Work is counted in operations, so a busy machine refuses nothing
that an idle one serves.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from jinja2 import sandbox

MAX_CHARACTERS = 16_000_000
BASE_CHARACTERS = 300_000
CHARACTERS_PER_BYTE = 16

MAX_OPERATIONS = 30_000_000
# For an input of up to BASE_BYTES. Beyond, it grows with the square, as those templates' work does.
BASE_OPERATIONS = 100_000
BASE_BYTES = 32_000


class RenderBudget:
    def __init__(self, input_bytes: int) -> None:
        self._input_bytes = input_bytes
        self._characters = min(MAX_CHARACTERS, BASE_CHARACTERS + CHARACTERS_PER_BYTE * input_bytes)
        growth = max(1, input_bytes / BASE_BYTES) ** 2
        self._operations = min(MAX_OPERATIONS, int(BASE_OPERATIONS * growth))

    def spend_operation(self) -> None:
        self._operations -= 1
        if self._operations < 0:
            raise ValueError(
                f"it takes too much work for a conversation of {self._input_bytes:,} bytes. "
                "Send fewer messages"
            )

    def join(self, pieces: Iterable[str]) -> str:
        kept, length = [], 0
        for piece in pieces:
            kept.append(piece)
            if (length := length + len(piece)) > self._characters:
                raise ValueError(f"its text is longer than {self._characters:,} characters")
        return "".join(kept)


current_budget: ContextVar[RenderBudget] = ContextVar("current_budget")


class BudgetedSandbox(sandbox.ImmutableSandboxedEnvironment):
    """Each look-up and call of a template spends one operation of the current budget."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        current_budget.get().spend_operation()
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """`message.get` is most of what some templates do, and the general check is slow."""
        return (type(obj) is dict and attr == "get") or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        current_budget.get().spend_operation()
        return super().getitem(obj, argument)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        current_budget.get().spend_operation()
        return super().call(*args, **kwargs)

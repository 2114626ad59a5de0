"""Maps the tools of the Responses and Messages protocols to chat-completions functions."""

from typing import Generic, NoReturn, TypeVar

from stoker import checks
from stoker.api.nested import Variant
from stoker.api.wire import Json

Origin = TypeVar("Origin")

# Coding agents send this hosted tool by default, so it is dropped where any other is refused.
WEB_SEARCH = "web_search"


class ToolMap(Generic[Origin]):
    """The functions that the model is offered, and the client's tool that each one stands for.

    A conversation may add and remove tools as it goes. A chat template takes one list of tools, so
    it is given the final state.
    """

    def __init__(self) -> None:
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        self._enabled: set[str] = set()

    @property
    def functions(self) -> list[Json]:
        """The enabled functions, as the `tools` of a chat completion request."""
        return [function for name, function in self._functions.items() if name in self._enabled]

    def _define(
        self,
        tool: Variant,
        name: str,
        origin: Origin,
        description: str,
        parameters: Json,
        *,
        strict: bool,
    ) -> None:
        """Define and enable a function. Only the same tool may redefine a name."""
        if self._origins.setdefault(name, origin) != origin:
            tool.refuse(f"and an earlier tool are both called {checks.short_repr(name)}")
        function: Json = {"name": name, "description": description, "parameters": parameters}
        if strict:
            function["strict"] = True
        self._functions[name] = {"type": "function", "function": function}
        self._enabled.add(name)


def refuse_hosted(tool: Variant) -> NoReturn:
    """Raise a 400 for a tool that runs on OpenAI's or Anthropic's servers."""
    tool.refuse(
        f"is of type {checks.short_repr(tool.type)}, a tool that Stoker cannot run",
        remedy="Leave it out, or offer it as a function that the client runs.",
    )

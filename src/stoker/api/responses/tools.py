"""Every kind of tool that a client runs, shown to the model as a plain function."""

from typing import NamedTuple

from stoker.api.nodes import Node
from stoker.api.transcript import function_tool
from stoker.api.wire import Json
from stoker.engine import checks

SEARCH = "tool_search"
INPUT = "input"  # The one argument of a custom tool, which takes free text.
_FREE_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class Origin(NamedTuple):
    kind: str
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        """The name that the model knows."""
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin("function", function)

    def add(self, tool: Node, namespace: Node | None = None) -> list[str]:
        """The functions that it makes: none for a tool that only OpenAI's servers can run."""
        kind, description = tool.kind("function"), tool.get("description", str) or ""
        parameters = tool.get("parameters", dict)
        if kind == "namespace" and not namespace:
            return [name for each in tool.children("tools") for name in self.add(each, tool)]
        if kind == SEARCH and tool.get("execution", str) == "client":
            origin = Origin(kind, SEARCH)
        elif kind in ("function", "custom"):
            group = namespace.need("name", str) if namespace else None
            origin = Origin(kind, tool.need("name", str), group)
        else:
            return []
        if self._origins.setdefault(name := origin.function, origin) != origin:
            tool.refuse(f"and an earlier tool are both called {checks.shown(name)}")
        if kind == "custom":
            parameters, form = _FREE_TEXT, tool.child("format")
            if definition := form.get("definition", str):
                syntax = form.need("syntax", str)
                description += f"\n\nThe {INPUT} must match this {syntax} grammar:\n{definition}"
        self.functions[name] = function_tool(
            name, description, parameters, tool.get("strict", bool)
        )
        return [name]


def read_choice(body: Node) -> str | Json | None:
    if isinstance(given := body.value.get("tool_choice"), str | None):
        return given
    choice = body.child("tool_choice")
    if choice.kind() != "allowed_tools":
        return {"function": {"name": _chosen(choice)}}
    tools = [{"function": {"name": _chosen(each)}} for each in choice.children("tools")]
    return {"allowed_tools": {"mode": choice.get("mode", str), "tools": tools}}


def _chosen(reference: Node) -> str:
    if reference.kind() not in ("function", "custom"):
        reference.unsupported()
    return called(reference)


def called(item: Node) -> str:
    return Origin("function", item.need("name", str), item.get("namespace", str)).function

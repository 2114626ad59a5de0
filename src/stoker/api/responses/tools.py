"""Every kind of tool that a client runs, shown to the model as a plain function."""

from typing import NamedTuple

from stoker.api.functions import WEB_SEARCH, function_tool, refuse_hosted
from stoker.api.nodes import Node
from stoker.api.responses.builtin import BUILTINS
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
    """The tools that are in effect. A template has one list, so it gets the last state."""

    def __init__(self, tools: list[Node]) -> None:
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        self._namespaces: dict[str, list[str]] = {}
        self._offered: set[str] = set()
        for tool in tools:
            if is_hosted(tool) and not is_web_search(tool):
                refuse_hosted(tool)
            self.add(tool)

    @property
    def functions(self) -> list[Json]:
        return [each for name, each in self._functions.items() if name in self._offered]

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin("function", function)

    def add(self, tool: Node) -> list[str]:
        """The functions that it makes: none for a hosted tool."""
        if is_hosted(tool):
            return []
        if tool.kind() != "namespace":
            return [self._add(tool)]
        namespace, names = tool.need("name", str), list[str]()
        for member in tool.children("tools"):
            if member.kind("function") not in ("function", "custom"):
                member.unsupported()
            # A namespace has no place of its own in a prompt, so its first tool describes it.
            about = "" if names else tool.get("description", str) or ""
            names.append(self._add(member, namespace, about))
        self._namespaces.setdefault(namespace, []).extend(names)
        return names

    def update(self, change: Node) -> None:
        """Applies the `tools` of a `configuration_update`."""
        if change.get("replace", list) is not None:
            self._offered.clear()
        for reference in change.children("remove"):
            self._offered.difference_update(self._named(reference))
        for entry in change.children("replace") + change.children("add"):
            if entry.get("reference", dict):
                self._offered.update(self._named(entry.child("reference")))
            else:
                self.add(entry)

    def read_choice(self, body: Node) -> str | Json | None:
        if isinstance(given := body.value.get("tool_choice"), str | None):
            return given
        choice = body.child("tool_choice")
        if choice.kind() != "allowed_tools":
            names = self._named(choice) or choice.unsupported()
            return _allowed(names, "required") if names[1:] else {"function": {"name": names[0]}}
        if (mode := choice.get("mode", str) or "auto") not in ("auto", "required"):
            choice.refuse('must be "auto" or "required"', "mode")
        choice.need("tools", list)
        allowed: dict[str, None] = {}
        # Each once, since a namespace stands for many names.
        for reference in {repr(each.value): each for each in choice.children("tools")}.values():
            if not is_web_search(reference):
                allowed |= dict.fromkeys(self._named(reference) or reference.unsupported())
        return _allowed(list(allowed), mode)

    def _named(self, reference: Node) -> list[str]:
        """The functions that a reference stands for: none for a hosted tool."""
        match reference.kind():
            case "function" | "custom":
                return [called(reference)]
            case "namespace":
                name = reference.need("name", str)
                return self._namespaces.get(name, [name])
            case "computer_use":
                return ["computer"]
            case kind if kind in BUILTINS:
                return [BUILTINS[kind].name]
            case kind:
                return [SEARCH] if kind == SEARCH else []

    def _add(self, tool: Node, namespace: str | None = None, about: str = "") -> str:
        kind, description = tool.kind("function"), tool.get("description", str) or ""
        parameters, strict = tool.get("parameters", dict), tool.get("strict", bool)
        if builtin := BUILTINS.get(kind):
            origin = Origin(kind, builtin.name)
            # Strict, since a call's item has no way to carry other arguments.
            description, parameters, strict = builtin.describe(tool), builtin.schema, True
        else:
            origin = Origin(kind, SEARCH if kind == SEARCH else tool.need("name", str), namespace)
        if self._origins.setdefault(name := origin.function, origin) != origin:
            tool.refuse(f"and an earlier tool are both called {checks.shown(name)}")
        if kind == "custom":
            parameters, form = _FREE_TEXT, tool.child("format")
            if definition := form.get("definition", str):
                syntax = form.need("syntax", str)
                description += f"\n\nThe {INPUT} must match this {syntax} grammar:\n{definition}"
        if about:
            description = f"{namespace}: {about}\n\n{description}"
        self._functions[name] = function_tool(name, description, parameters, strict)
        self._offered.add(name)
        return name


def is_hosted(tool: Node) -> bool:
    """Whether it is no tool that Stoker can offer and the client run."""
    kind = tool.kind("function")
    if kind == SEARCH:
        return tool.get("execution", str) != "client"
    if kind == "shell":
        return tool.child("environment").kind("local") != "local"
    return kind not in ("function", "custom", "namespace", *BUILTINS)


def is_web_search(tool: Node) -> bool:
    return tool.kind().startswith(WEB_SEARCH)


def called(item: Node) -> str:
    return Origin("function", item.need("name", str), item.get("namespace", str)).function


def _allowed(names: list[str], mode: str) -> Json:
    tools = [{"function": {"name": name}} for name in names]
    return {"allowed_tools": {"mode": mode, "tools": tools}}

"""Presents each kind of Responses tool that the client runs to the model as a plain function."""

from typing import NamedTuple

from stoker.api.nested import OtherObject, Variant
from stoker.api.responses import protocol
from stoker.api.responses.builtin import BUILTINS, describe_builtin
from stoker.api.tool_map import WEB_SEARCH, ToolMap, refuse_hosted
from stoker.api.wire import Json

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # The one argument of a custom tool, which takes free text.
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class ToolOrigin(NamedTuple):
    """A tool as the client names it. Its `type` decides the type of the items for its calls."""

    type: str
    name: str
    namespace: str | None = None


class ResponsesToolMap(ToolMap[ToolOrigin]):
    """The tools of a Responses request, with the changes that its items make."""

    def __init__(self, tools: list[protocol.Tool]) -> None:
        super().__init__()
        self._namespaces: dict[str, list[str]] = {}  # The function names in each.
        for tool in tools:
            if is_hosted(tool) and not is_web_search(tool):
                refuse_hosted(tool)
            self.add(tool)

    def origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name) or ToolOrigin("function", name)

    def add(self, tool: protocol.Tool) -> list[str]:
        """Add a tool, and return the names of its functions. A hosted tool has none."""
        if isinstance(tool, OtherObject) or is_hosted(tool):
            return []
        if isinstance(tool, protocol.NamespaceTool):
            return self._add_namespace(tool)
        if isinstance(tool, protocol.BuiltinTool):
            return [self._add_builtin(tool)]
        return [self._add_described(tool)]

    def update(self, change: protocol.ToolUpdate) -> None:
        """Apply the `tools` of a `configuration_update` item."""
        if change.replace is not None:
            self._enabled.clear()
        for reference in change.remove:
            self._enabled.difference_update(self._resolve(reference))
        for entry in (change.replace or []) + change.add:
            if isinstance(entry, protocol.EarlierTool):
                self._enabled.update(self._resolve(entry.reference))
            else:
                self.add(entry)

    def translate_tool_choice(
        self, choice: str | protocol.AllowedTools | protocol.ToolReference | None
    ) -> str | Json | None:
        """Return the `tool_choice` of the equivalent chat completion request."""
        if choice is None or isinstance(choice, str):
            return choice
        if not isinstance(choice, protocol.AllowedTools):
            names = self._resolve_or_refuse(choice)
            if len(names) > 1:
                return _allowed_tools(names, "required")
            return {"function": {"name": names[0]}}
        mode = choice.mode or "auto"
        if mode not in ("auto", "required"):
            choice.refuse('must be "auto" or "required"', "mode")
        allowed: dict[str, None] = {}
        # A repeated reference is resolved once, since a namespace stands for many names.
        for reference in {repr(tool.raw): tool for tool in choice.tools}.values():
            if not is_web_search(reference):
                allowed |= dict.fromkeys(self._resolve_or_refuse(reference))
        return _allowed_tools(list(allowed), mode)

    def _resolve(self, reference: protocol.ToolReference) -> list[str]:
        """Return the names of the functions that a reference stands for. A hosted tool has none."""
        if isinstance(reference, protocol.FunctionReference):
            return [function_name(reference.name, reference.namespace)]
        if isinstance(reference, protocol.NamespaceReference):
            return self._namespaces.get(reference.name, [reference.name])
        if reference.type in BUILTINS:
            return [BUILTINS[reference.type].name]
        if reference.type == "computer_use":
            return ["computer"]
        return [TOOL_SEARCH] if reference.type == TOOL_SEARCH else []

    def _resolve_or_refuse(self, reference: protocol.ToolReference) -> list[str]:
        names = self._resolve(reference)
        if not names:
            reference.refuse_type()
        return names

    def _add_namespace(self, namespace: protocol.NamespaceTool) -> list[str]:
        names: list[str] = []
        for member in namespace.tools:
            if isinstance(member, OtherObject):
                member.refuse_type()
            # A prompt has no place for a namespace, so its first tool carries its description.
            preamble = ""
            if namespace.description and not names:
                preamble = f"{namespace.name}: {namespace.description}\n\n"
            names.append(self._add_described(member, namespace.name, preamble))
        self._namespaces.setdefault(namespace.name, []).extend(names)
        return names

    def _add_builtin(self, tool: protocol.BuiltinTool) -> str:
        builtin = BUILTINS[tool.type]
        origin = ToolOrigin(tool.type, builtin.name)
        # It is strict because the item for its call has no way to carry other arguments.
        self._define(
            tool, builtin.name, origin, describe_builtin(tool), builtin.schema, strict=True
        )
        return builtin.name

    def _add_described(
        self,
        tool: protocol.FunctionTool | protocol.CustomTool | protocol.ToolSearchTool,
        namespace: str | None = None,
        preamble: str = "",
    ) -> str:
        own_name = TOOL_SEARCH if isinstance(tool, protocol.ToolSearchTool) else tool.name
        origin = ToolOrigin(tool.type or "function", own_name, namespace)
        description = preamble + tool.description
        parameters = tool.parameters
        if isinstance(tool, protocol.CustomTool):
            description += _describe_format(tool.format)
            parameters = _CUSTOM_SCHEMA
        name = function_name(own_name, namespace)
        self._define(tool, name, origin, description, parameters, strict=tool.strict)
        return name


def function_name(name: str, namespace: str | None) -> str:
    """Return the name under which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def is_hosted(tool: protocol.Tool) -> bool:
    """Whether a tool runs on OpenAI's servers, as any of an unknown type is taken to."""
    if isinstance(tool, protocol.ToolSearchTool):
        return tool.execution != "client"
    if isinstance(tool, protocol.ShellTool):
        return not isinstance(tool.environment, protocol.LocalEnvironment)
    return isinstance(tool, OtherObject)


def is_web_search(tool: Variant) -> bool:
    return tool.type.startswith(WEB_SEARCH)


def _describe_format(grammar: protocol.CustomToolFormat) -> str:
    if not grammar.definition:
        return ""
    if grammar.syntax is None:
        grammar.refuse("must be a string", "syntax")
    return f"\n\nThe {CUSTOM_INPUT} must match this {grammar.syntax} grammar:\n{grammar.definition}"


def _allowed_tools(names: list[str], mode: str) -> Json:
    tools = [{"function": {"name": name}} for name in names]
    return {"allowed_tools": {"mode": mode, "tools": tools}}

"""Presents each kind of Messages tool that the client runs to the model as a plain function."""

import re
from typing import NamedTuple

from stoker.api.anthropic import protocol
from stoker.api.anthropic.builtin import TOOLSETS, ToolDefinition, define_builtin
from stoker.api.nested import Variant, parse_nested
from stoker.api.tool_map import WEB_SEARCH, ToolMap, refuse_hosted
from stoker.api.wire import Json
from stoker.text.tool_parsers.tool import to_json

_DATE_SUFFIX = re.compile(f"{protocol.DATE_SUFFIX}$")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ToolOrigin(NamedTuple):
    """A tool as the client names it."""

    name: str
    toolset: str | None = None

    @property
    def function_name(self) -> str:
        """The name under which the model knows it."""
        return f"{self.toolset}__{self.name}" if self.toolset else self.name


class MessagesToolMap(ToolMap[ToolOrigin]):
    """The tools of a Messages request, with the changes that its messages make."""

    def __init__(self, tools: list[protocol.Tool]) -> None:
        super().__init__()
        for tool in tools:
            if not self._add(tool) and _undated_type(tool) != WEB_SEARCH:
                refuse_hosted(tool)

    def origin(self, function_name: str) -> ToolOrigin:
        return self._origins.get(function_name) or ToolOrigin(function_name)

    def apply(self, change: protocol.ToolChangeBlock) -> bool:
        """Apply a `tool_addition` or `tool_removal`. Return False if its tool cannot be added."""
        tool = change.tool
        if isinstance(tool, protocol.InlineTool):
            return self._add(tool.definition)
        name = tool.name if isinstance(tool, protocol.ToolByName) else ""
        if change.type == "tool_removal":
            self._enabled.discard(name)
            return True
        self._enabled.add(name)
        return name in self._functions

    def _add(self, tool: protocol.Tool) -> bool:
        """Add a tool's functions. Return False for one that only Anthropic's servers can run."""
        if isinstance(tool, protocol.SchemaTool):
            definition = ToolDefinition(tool.description, tool.input_schema)
            self._add_function(tool, ToolOrigin(tool.name), definition)
        elif isinstance(tool, protocol.BuiltinTool):
            self._add_function(tool, ToolOrigin(tool.name), define_builtin(tool))
        elif isinstance(tool, protocol.Toolset):
            self._add_toolset(tool)
        else:
            return False
        return True

    def _add_toolset(self, toolset: protocol.Toolset) -> None:
        kind = _undated_type(toolset)
        for name, member in TOOLSETS[kind].items():
            is_enabled = member.is_enabled_by_default
            if (given := toolset.configs.get(name)) is not None:
                location = f"{toolset.location}.configs.{name}"
                config = parse_nested(given, protocol.ToolsetMemberConfig, location)
                if config.enabled is not None:
                    is_enabled = config.enabled
            if is_enabled:
                self._add_function(toolset, ToolOrigin(name, kind.removesuffix("_toolset")), member)

    def _add_function(
        self, tool: protocol.ClientTool, origin: ToolOrigin, definition: ToolDefinition
    ) -> None:
        description = definition.description
        if tool.input_examples:
            examples = "\n".join(map(to_json, tool.input_examples))
            description += f"\n\nExamples of its input:\n{examples}"
        name = origin.function_name
        self._define(tool, name, origin, description, definition.schema, strict=tool.strict)


def translate_tool_choice(choice: protocol.ToolChoiceMode) -> str | Json:
    """Return the `tool_choice` of the equivalent chat completion request."""
    if isinstance(choice, protocol.NamedToolChoice):
        return {"function": {"name": choice.name}}
    mode = choice.type or "auto"
    if mode not in _TOOL_CHOICES:
        choice.refuse_type()
    return _TOOL_CHOICES[mode]


def _undated_type(tool: Variant) -> str:
    return _DATE_SUFFIX.sub("", tool.type)

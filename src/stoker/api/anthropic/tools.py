"""Every kind of tool that a client runs, shown to the model as a plain function."""

import re
from typing import NamedTuple

from stoker.api.anthropic.builtin import TOOLS, TOOLSETS, Definition
from stoker.api.functions import WEB_SEARCH, function_tool, refuse_hosted
from stoker.api.nodes import Node
from stoker.api.wire import Json
from stoker.engine import checks
from stoker.text.calls.tool import to_json

_DATE = re.compile(r"_\d{8}$")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Origin(NamedTuple):
    name: str
    toolset: str | None = None

    @property
    def function(self) -> str:
        """The name that the model knows."""
        return f"{self.toolset}__{self.name}" if self.toolset else self.name


class Toolbox:
    """The tools that are in effect. A template has one list, so it gets the last state."""

    def __init__(self, tools: list[Node]) -> None:
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        self._removed: set[str] = set()
        for tool in tools:
            if not self.add(tool) and _family(tool) != WEB_SEARCH:
                refuse_hosted(tool)

    @property
    def functions(self) -> list[Json]:
        return [each for name, each in self._functions.items() if name not in self._removed]

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin(function)

    def add(self, tool: Node) -> bool:
        """False for a tool that only Anthropic's servers can run."""
        family = _family(tool)
        if family == "custom" or tool.value.get("input_schema") is not None:
            description, schema = tool.get("description", str), tool.get("input_schema", dict)
            definition = Definition(description or "", schema or {})
            self._offer(tool, Origin(tool.need("name", str)), definition)
        elif family in TOOLS:
            self._offer(tool, Origin(tool.need("name", str)), TOOLS[family](tool))
        elif family in TOOLSETS:
            for name, member in TOOLSETS[family].items():
                enabled = tool.child("configs").child(name).get("enabled", bool)
                if member.enabled if enabled is None else enabled:
                    self._offer(tool, Origin(name, family.removesuffix("_toolset")), member)
        else:
            return False
        return True

    def change(self, block: Node) -> bool:
        """Applies a `tool_addition` or `tool_removal`. False if its tool cannot be added."""
        tool = block.child("tool")
        if tool.kind() == "tool_definition":
            return self.add(tool.child("definition"))
        name = tool.need("name", str) if tool.kind() == "tool_reference" else ""
        if block.kind() == "tool_removal":
            self._removed.add(name)
            return True
        self._removed.discard(name)
        return name in self._functions

    def _offer(self, tool: Node, origin: Origin, definition: Definition) -> None:
        if self._origins.setdefault(name := origin.function, origin) != origin:
            tool.refuse(f"and an earlier tool are both called {checks.shown(name)}")
        description = definition.description
        if examples := tool.get("input_examples", list):
            description += "\n\nExamples of its input:\n" + "\n".join(map(to_json, examples))
        strict = tool.get("strict", bool)
        self._functions[name] = function_tool(name, description, definition.schema, strict)
        self._removed.discard(name)


def read_choice(choice: Node) -> str | Json:
    kind = choice.kind("auto")
    if kind == "tool":
        return {"function": {"name": choice.need("name", str)}}
    return _CHOICES.get(kind) or choice.unsupported()


def called(block: Node) -> str:
    return Origin(block.need("name", str), block.get("toolset_name", str)).function


def _family(tool: Node) -> str:
    return _DATE.sub("", tool.kind("custom"))

"""Descriptions and schemas of the tools that Anthropic defines and the client runs.

A request names only their type, since Claude was trained on them. Any other model has to be told.
"""

from typing import NamedTuple

from stoker.api.anthropic import protocol
from stoker.api.tool_schemas import array, enum, integer, object_of, of_type, string
from stoker.api.wire import Json


class ToolDefinition(NamedTuple):
    """What the model is told of a tool: its description and the schema of its arguments."""

    description: str
    schema: Json
    is_enabled_by_default: bool = True  # For a member of a toolset.


_FILE_COMMANDS = (
    "view shows a file with line numbers, or lists a directory. create writes file_text to a file. "
    "str_replace replaces old_str, which must occur exactly once, with new_str."
)
_FILE_ARGUMENTS = {
    "file_text": string(),
    "old_str": string(),
    "new_str": string(),
    "insert_line": integer("0 is the start of the file."),
    "view_range": array(integer(), "First and last line, from 1. -1 is the end.", 2),
}


def _define_bash() -> ToolDefinition:
    arguments = {
        "command": string("Required, unless restart is true."),
        "restart": of_type("boolean", "Start a new shell, and run nothing."),
    }
    description = (
        "Run a command in a bash shell, and get its output. The working directory and variables "
        "persist between calls. Do not start interactive programs."
    )
    return ToolDefinition(description, object_of({}, arguments))


def _define_text_editor(tool: protocol.TextEditorTool) -> ToolDefinition:
    version = tool.type.rpartition("_")[2]
    inserted = "insert_text" if version >= "20250728" else "new_str"
    commands = ["view", "create", "str_replace", "insert"]
    description = (
        f"View, create and edit text files. {_FILE_COMMANDS} "
        f"insert adds {inserted} after the line insert_line."
    )
    if version < "20250429":
        commands.append("undo_edit")
        description += " undo_edit reverts the last edit of a file."
    if limit := tool.max_characters:
        description += f" A view is cut to {limit} characters."
    required = {"command": enum(*commands), "path": string()}
    return ToolDefinition(description, object_of(required, _FILE_ARGUMENTS | {inserted: string()}))


def _define_memory() -> ToolDefinition:
    description = (
        "Keep notes in files under /memories, which outlast this conversation. View that directory "
        f"before you start a task, and record your progress there. {_FILE_COMMANDS} insert adds "
        "insert_text after the line insert_line. delete removes path. rename moves old_path to "
        "new_path."
    )
    command = enum("view", "create", "str_replace", "insert", "delete", "rename")
    path = {"path": string("Under /memories. Required for every command but rename.")}
    more = {"insert_text": string(), "old_path": string(), "new_path": string()}
    return ToolDefinition(
        description, object_of({"command": command}, path | _FILE_ARGUMENTS | more)
    )


def _define_wait(tool: protocol.WaitTool) -> ToolDefinition:
    description = "Wait until a call that is still running has a result."
    if limit := tool.max_wait_seconds:
        description += f" One wait lasts at most {limit} seconds."
    return ToolDefinition(description, object_of({}, {"timeout_seconds": integer()}))


_CLICKS = {
    "left_click": "Click the left mouse button.",
    "right_click": "Click the right mouse button.",
    "middle_click": "Click the middle mouse button.",
    "double_click": "Double-click.",
    "triple_click": "Triple-click.",
}
_POINT = array(integer(), "[x, y], in pixels from the top left.", 2)
_REGION = array(integer(), "[left, top, right, bottom], in pixels.", 4)
_DIRECTION = enum("up", "down", "left", "right")
_KEYS = string('A key or a combination, such as "Return" or "ctrl+s".')
_HELD_KEYS = string('Keys to hold meanwhile, such as "shift".')
_SECONDS = integer("In seconds.")
_CLICK_ARGUMENTS = {"coordinate": _POINT, "text": _HELD_KEYS}

_COMPUTER = {
    "screenshot": ToolDefinition("Take a screenshot.", object_of({})),
    "zoom": ToolDefinition("See a region of the screen enlarged.", object_of({"region": _REGION})),
    "key": ToolDefinition(
        "Press the keys in text.", object_of({"text": _KEYS}, {"repeat": integer()})
    ),
    "hold_key": ToolDefinition("Hold keys down.", object_of({"text": _KEYS, "duration": _SECONDS})),
    "type": ToolDefinition("Type text.", object_of({"text": string()})),
    "cursor_position": ToolDefinition("Get the mouse's position.", object_of({})),
    "mouse_move": ToolDefinition("Move the mouse.", object_of({"coordinate": _POINT})),
    **{
        name: ToolDefinition(description, object_of({}, _CLICK_ARGUMENTS))
        for name, description in _CLICKS.items()
    },
    "left_click_drag": ToolDefinition(
        "Drag with the left button.",
        object_of({"start_coordinate": _POINT, "coordinate": _POINT}, {"text": _HELD_KEYS}),
    ),
    "left_mouse_down": ToolDefinition("Press the left button, and keep it down.", object_of({})),
    "left_mouse_up": ToolDefinition("Release the left button.", object_of({})),
    "scroll": ToolDefinition(
        "Turn the mouse wheel.",
        object_of(
            {"scroll_direction": _DIRECTION, "scroll_amount": integer("In clicks.")},
            _CLICK_ARGUMENTS,
        ),
    ),
    "wait": ToolDefinition("Wait.", object_of({"duration": _SECONDS})),
}
# In the first version a click or a drag starts where the mouse is.
_COMPUTER_20241022 = {
    **{name: _COMPUTER[name] for name in ("screenshot", "key", "type", "cursor_position")},
    **{
        name: ToolDefinition(text, object_of({}))
        for name, text in _CLICKS.items()
        if name != "triple_click"
    },
    "mouse_move": _COMPUTER["mouse_move"],
    "left_click_drag": ToolDefinition(
        "Drag with the left button.", object_of({"coordinate": _POINT})
    ),
}


def _define_computer(tool: protocol.ComputerUseTool) -> ToolDefinition:
    """Define one function whose `action` argument selects a member of the computer toolset."""
    width, height = tool.display_width_px, tool.display_height_px
    actions = dict(_COMPUTER_20241022 if tool.type == "computer_20241022" else _COMPUTER)
    if not tool.enable_zoom:
        actions.pop("zoom", None)
    lines = [f"Use the mouse, keyboard and screen of a computer, of {width}x{height} pixels."]
    arguments: Json = {}
    for name, action in actions.items():
        own = {key: value for key, value in action.schema["properties"].items() if key != "repeat"}
        keys = (key if key in action.schema["required"] else f"{key}?" for key in own)
        lines.append(f"{name}({', '.join(keys)}): {action.description}")
        arguments |= own
    arguments["text"] = string('The text to type, or keys such as "Return" or "ctrl+s".')
    return ToolDefinition("\n".join(lines), object_of({"action": enum(*actions)}, arguments))


_PIXEL = object_of({"type": enum("coordinate"), "x": integer(), "y": integer()})
_ELEMENT = object_of({"type": enum("ref"), "ref": string("From read_page or find.")})
_TARGET = {"target": {"anyOf": [_PIXEL, _ELEMENT]}}


def _tab_tool(
    description: str, required: Json, optional: Json | None = None, enabled: bool = True
) -> ToolDefinition:
    """Define a browser tool that also takes an optional `tab_id`."""
    tab = {"tab_id": string("By default, the active tab.")}
    return ToolDefinition(description, object_of(required, (optional or {}) | tab), enabled)


_BROWSER = {
    "navigate": _tab_tool("Open a URL.", {"url": string()}),
    "list_tabs": ToolDefinition("List the open tabs.", object_of({})),
    "new_tab": ToolDefinition("Open an empty tab.", object_of({})),
    "switch_tab": ToolDefinition("Make a tab the active one.", object_of({"tab_id": string()})),
    "close_tab": ToolDefinition("Close a tab.", object_of({"tab_id": string()})),
    "read_page": _tab_tool(
        "Get the page's tree of elements, each with a ref.",
        {},
        {
            "filter": enum("all", "interactive"),
            "depth": integer(),
            "ref": string("Read only what is under this element."),
        },
    ),
    "get_page_text": _tab_tool("Get the page's text.", {}),
    "find": _tab_tool("Find elements by a description, and get their refs.", {"query": string()}),
    "form_input": _tab_tool(
        "Set the value of a form's field.",
        {"target": _ELEMENT, "value": of_type(["string", "number", "boolean"])},
    ),
    "scroll_to": _tab_tool("Scroll an element into view.", {"target": _ELEMENT}),
    "screenshot": _tab_tool("Take a screenshot.", {}),
    "zoom": _tab_tool("See a region of the page enlarged.", {"region": _REGION}),
    **{name: _tab_tool(text, _TARGET, {"modifiers": _HELD_KEYS}) for name, text in _CLICKS.items()},
    "hover": _tab_tool("Rest the mouse on a target.", _TARGET),
    "left_click_drag": _tab_tool("Drag with the left button.", {"from": _PIXEL, "target": _PIXEL}),
    "left_mouse_down": _tab_tool("Press the left button, and keep it down.", {"target": _PIXEL}),
    "left_mouse_up": _tab_tool("Release the left button.", {"target": _PIXEL}),
    "mouse_move": _tab_tool("Move the mouse.", {"target": _PIXEL}),
    "scroll": _tab_tool(
        "Turn the mouse wheel.",
        {"target": _PIXEL, "scroll_direction": _DIRECTION},
        {"scroll_amount": integer("In clicks.")},
    ),
    "type": _tab_tool("Type text.", {"text": string()}),
    "key": _tab_tool("Press keys.", {"text": _KEYS}, {"repeat": integer()}),
    "hold_key": _tab_tool("Hold keys down.", {"text": _KEYS, "duration": _SECONDS}),
    "wait": _tab_tool("Wait.", {"duration": _SECONDS}),
    "read_console": _tab_tool("Get the console's messages.", {}, enabled=False),
    "read_network": _tab_tool("List the page's network requests.", {}, enabled=False),
    "javascript_exec": _tab_tool("Run JavaScript in the page.", {"text": string()}, enabled=False),
    "file_upload": _tab_tool(
        "Give files to a file input.",
        {"target": _ELEMENT},
        {"paths": array(string()), "document_ids": array(string())},
        enabled=False,
    ),
}

# The members of each toolset, by its type without the date.
TOOLSETS = {"computer_toolset": _COMPUTER, "browser_toolset": _BROWSER}


def define_builtin(tool: protocol.BuiltinTool) -> ToolDefinition:
    match tool:
        case protocol.BashTool():
            return _define_bash()
        case protocol.TextEditorTool():
            return _define_text_editor(tool)
        case protocol.MemoryTool():
            return _define_memory()
        case protocol.ComputerUseTool():
            return _define_computer(tool)
        case protocol.WaitTool():
            return _define_wait(tool)

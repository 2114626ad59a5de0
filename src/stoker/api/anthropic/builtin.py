"""Descriptions and schemas of the tools that Anthropic defines and the client runs.

A request names only their type, since Claude was trained on them. Any other model has to be told.
"""

from collections.abc import Callable
from typing import NamedTuple

from stoker.api.functions import array, enum, integer, obj, string, typed
from stoker.api.nodes import Node
from stoker.api.wire import Json


class Definition(NamedTuple):
    description: str
    schema: Json
    enabled: bool = True  # Whether a toolset offers this member unless it is configured.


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


def _bash(tool: Node) -> Definition:
    arguments = {
        "command": string("Required, unless restart is true."),
        "restart": typed("boolean", "Start a new shell, and run nothing."),
    }
    description = (
        "Run a command in a bash shell, and get its output. The working directory and variables "
        "persist between calls. Do not start interactive programs."
    )
    return Definition(description, obj({}, arguments))


def _text_editor(tool: Node) -> Definition:
    version = tool.kind().rpartition("_")[2]
    inserted = "insert_text" if version >= "20250728" else "new_str"
    commands = ["view", "create", "str_replace", "insert"]
    description = (
        f"View, create and edit text files. {_FILE_COMMANDS} "
        f"insert adds {inserted} after the line insert_line."
    )
    if version < "20250429":
        commands.append("undo_edit")
        description += " undo_edit reverts the last edit of a file."
    if limit := tool.get("max_characters", int):
        description += f" A view is cut to {limit} characters."
    required = {"command": enum(*commands), "path": string()}
    return Definition(description, obj(required, _FILE_ARGUMENTS | {inserted: string()}))


def _memory(tool: Node) -> Definition:
    description = (
        "Keep notes in files under /memories, which outlast this conversation. View that directory "
        f"before you start a task, and record your progress there. {_FILE_COMMANDS} insert adds "
        "insert_text after the line insert_line. delete removes path. rename moves old_path to "
        "new_path."
    )
    command = enum("view", "create", "str_replace", "insert", "delete", "rename")
    path = {"path": string("Under /memories. Required for every command but rename.")}
    more = {"insert_text": string(), "old_path": string(), "new_path": string()}
    return Definition(description, obj({"command": command}, path | _FILE_ARGUMENTS | more))


def _wait(tool: Node) -> Definition:
    description = "Wait until a call that is still running has a result."
    if limit := tool.get("max_wait_seconds", int):
        description += f" One wait lasts at most {limit} seconds."
    return Definition(description, obj({}, {"timeout_seconds": integer()}))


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
_HELD = string('Keys to hold meanwhile, such as "shift".')
_SECONDS = integer("In seconds.")
_AIM = {"coordinate": _POINT, "text": _HELD}

_COMPUTER = {
    "screenshot": Definition("Take a screenshot.", obj({})),
    "zoom": Definition("See a region of the screen enlarged.", obj({"region": _REGION})),
    "key": Definition("Press the keys in text.", obj({"text": _KEYS}, {"repeat": integer()})),
    "hold_key": Definition("Hold keys down.", obj({"text": _KEYS, "duration": _SECONDS})),
    "type": Definition("Type text.", obj({"text": string()})),
    "cursor_position": Definition("Get the mouse's position.", obj({})),
    "mouse_move": Definition("Move the mouse.", obj({"coordinate": _POINT})),
    **{name: Definition(description, obj({}, _AIM)) for name, description in _CLICKS.items()},
    "left_click_drag": Definition(
        "Drag with the left button.",
        obj({"start_coordinate": _POINT, "coordinate": _POINT}, {"text": _HELD}),
    ),
    "left_mouse_down": Definition("Press the left button, and keep it down.", obj({})),
    "left_mouse_up": Definition("Release the left button.", obj({})),
    "scroll": Definition(
        "Turn the mouse wheel.",
        obj({"scroll_direction": _DIRECTION, "scroll_amount": integer("In clicks.")}, _AIM),
    ),
    "wait": Definition("Wait.", obj({"duration": _SECONDS})),
}
# In the first version a click or a drag starts where the mouse is.
_FIRST_COMPUTER = {
    **{name: _COMPUTER[name] for name in ("screenshot", "key", "type", "cursor_position")},
    **{name: Definition(text, obj({})) for name, text in _CLICKS.items() if name != "triple_click"},
    "mouse_move": _COMPUTER["mouse_move"],
    "left_click_drag": Definition("Drag with the left button.", obj({"coordinate": _POINT})),
}


def _computer(tool: Node) -> Definition:
    """The computer toolset's members, as the actions of one function."""
    width, height = tool.need("display_width_px", int), tool.need("display_height_px", int)
    actions = dict(_FIRST_COMPUTER if tool.kind() == "computer_20241022" else _COMPUTER)
    if not tool.get("enable_zoom", bool):
        actions.pop("zoom", None)
    lines = [f"Use the mouse, keyboard and screen of a computer, of {width}x{height} pixels."]
    arguments: Json = {}
    for name, action in actions.items():
        own = {key: value for key, value in action.schema["properties"].items() if key != "repeat"}
        keys = (key if key in action.schema["required"] else f"{key}?" for key in own)
        lines.append(f"{name}({', '.join(keys)}): {action.description}")
        arguments |= own
    arguments["text"] = string('The text to type, or keys such as "Return" or "ctrl+s".')
    return Definition("\n".join(lines), obj({"action": enum(*actions)}, arguments))


_PIXEL = obj({"type": enum("coordinate"), "x": integer(), "y": integer()})
_ELEMENT = obj({"type": enum("ref"), "ref": string("From read_page or find.")})
_TARGET = {"target": {"anyOf": [_PIXEL, _ELEMENT]}}


def _in_tab(
    description: str, required: Json, optional: Json | None = None, enabled: bool = True
) -> Definition:
    tab = {"tab_id": string("By default, the active tab.")}
    return Definition(description, obj(required, (optional or {}) | tab), enabled)


_BROWSER = {
    "navigate": _in_tab("Open a URL.", {"url": string()}),
    "list_tabs": Definition("List the open tabs.", obj({})),
    "new_tab": Definition("Open an empty tab.", obj({})),
    "switch_tab": Definition("Make a tab the active one.", obj({"tab_id": string()})),
    "close_tab": Definition("Close a tab.", obj({"tab_id": string()})),
    "read_page": _in_tab(
        "Get the page's tree of elements, each with a ref.",
        {},
        {
            "filter": enum("all", "interactive"),
            "depth": integer(),
            "ref": string("Read only what is under this element."),
        },
    ),
    "get_page_text": _in_tab("Get the page's text.", {}),
    "find": _in_tab("Find elements by a description, and get their refs.", {"query": string()}),
    "form_input": _in_tab(
        "Set the value of a form's field.",
        {"target": _ELEMENT, "value": typed(["string", "number", "boolean"])},
    ),
    "scroll_to": _in_tab("Scroll an element into view.", {"target": _ELEMENT}),
    "screenshot": _in_tab("Take a screenshot.", {}),
    "zoom": _in_tab("See a region of the page enlarged.", {"region": _REGION}),
    **{name: _in_tab(text, _TARGET, {"modifiers": _HELD}) for name, text in _CLICKS.items()},
    "hover": _in_tab("Rest the mouse on a target.", _TARGET),
    "left_click_drag": _in_tab("Drag with the left button.", {"from": _PIXEL, "target": _PIXEL}),
    "left_mouse_down": _in_tab("Press the left button, and keep it down.", {"target": _PIXEL}),
    "left_mouse_up": _in_tab("Release the left button.", {"target": _PIXEL}),
    "mouse_move": _in_tab("Move the mouse.", {"target": _PIXEL}),
    "scroll": _in_tab(
        "Turn the mouse wheel.",
        {"target": _PIXEL, "scroll_direction": _DIRECTION},
        {"scroll_amount": integer("In clicks.")},
    ),
    "type": _in_tab("Type text.", {"text": string()}),
    "key": _in_tab("Press keys.", {"text": _KEYS}, {"repeat": integer()}),
    "hold_key": _in_tab("Hold keys down.", {"text": _KEYS, "duration": _SECONDS}),
    "wait": _in_tab("Wait.", {"duration": _SECONDS}),
    "read_console": _in_tab("Get the console's messages.", {}, enabled=False),
    "read_network": _in_tab("List the page's network requests.", {}, enabled=False),
    "javascript_exec": _in_tab("Run JavaScript in the page.", {"text": string()}, enabled=False),
    "file_upload": _in_tab(
        "Give files to a file input.",
        {"target": _ELEMENT},
        {"paths": array(string()), "document_ids": array(string())},
        enabled=False,
    ),
}

# Both by type, less its date.
TOOLS: dict[str, Callable[[Node], Definition]] = {
    "bash": _bash,
    "text_editor": _text_editor,
    "memory": _memory,
    "computer": _computer,
    "wait": _wait,
}
TOOLSETS = {"computer_toolset": _COMPUTER, "browser_toolset": _BROWSER}

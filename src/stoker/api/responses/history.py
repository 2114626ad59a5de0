"""Translates the input items of a Responses request to chat messages."""

from typing import Any

from stoker.api.message_builder import (
    COMPACTED_NOTE,
    MessageBuilder,
    Part,
    text_part,
    unavailable_tool_note,
    unknown_type_note,
)
from stoker.api.responses import builtin, protocol
from stoker.api.responses.tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    ResponsesToolMap,
    function_name,
    is_hosted,
    is_web_search,
)
from stoker.text.content_parts import IMAGE_NOTE
from stoker.text.tool_parsers.tool import to_json

_ROLES = ("user", "assistant", "system", "developer")


def add_item(item: protocol.InputItem, builder: MessageBuilder, tools: ResponsesToolMap) -> None:
    """Add one item to the messages, and apply any change of tools that it makes."""
    match item:
        case protocol.MessageItem():
            if item.role not in _ROLES:
                item.refuse(f"must be one of {', '.join(_ROLES)}", "role")
            builder.add_content(item.role, _content_parts(item.content, item.role, builder))
        case protocol.AgentMessage():
            heading = f"A message from {item.author or 'an agent'} to {item.recipient or 'you'}:"
            # As with a tool result, its sender cannot remove an attachment, so none is refused.
            parts = _content_parts(item.content, "tool", builder)
            builder.add_content("user", [text_part(heading), *parts])
        case protocol.ReasoningItem():
            for text in _reasoning_texts(item.content) or _reasoning_texts(item.summary):
                builder.add_reasoning(text)

        case protocol.FunctionCall():
            name = function_name(item.name, item.namespace)
            builder.add_tool_call(item.call_id, name, item.arguments)
        case protocol.CustomToolCall():
            name = function_name(item.name, item.namespace)
            builder.add_tool_call(item.call_id, name, {CUSTOM_INPUT: item.input})
        case protocol.ToolSearchCall():
            builder.add_tool_call(call_id(item.raw), TOOL_SEARCH, item.arguments)
        case _ if isinstance(item, protocol.BuiltinCall):
            name = item.type.removesuffix("_call")
            builder.add_tool_call(call_id(item.raw), name, builtin.call_arguments(item))
        case protocol.McpCall():
            output = f"Error: {to_json(item.error)}" if item.error else item.output
            builder.add_tool_call(call_id(item.raw), item.name, item.arguments)
            builder.add_tool_result(call_id(item.raw), [text_part(output)])

        case protocol.CallOutput():
            builder.add_tool_result(call_id(item.raw), _content_parts(item.output, "tool", builder))
        case protocol.ShellCallOutput():
            builder.add_tool_result(call_id(item.raw), [text_part(builtin.format_shell(item))])
        case protocol.ApplyPatchCallOutput():
            builder.add_tool_result(call_id(item.raw), [text_part(builtin.format_patch(item))])
        case protocol.ComputerCallOutput():
            builder.add_tool_result(call_id(item.raw), [_image_part(item.output, "tool", builder)])
        case protocol.ToolSearchOutput():
            found = [name for tool in item.tools for name in tools.add(tool)]
            result = f"These tools can now be called: {', '.join(found) or 'none'}."
            builder.add_tool_result(call_id(item.raw), [text_part(result)])

        case protocol.AdditionalTools():
            for tool in item.tools:
                tools.add(tool)
                if is_hosted(tool) and not is_web_search(tool):
                    builder.add_note(unavailable_tool_note(tool))
        case protocol.ConfigurationUpdate():
            tools.update(item.tools)
        case protocol.CurrentTimeReminder():
            builder.add_note(f"[The time is {item.current_time}.]")
        case protocol.CompactionItem():
            builder.add_note(COMPACTED_NOTE)
        case protocol.WebSearchCall():
            pass
        case _:
            builder.add_note(unknown_type_note(item))


def call_id(item: dict[str, Any]) -> str:
    """Get the id that pairs a call with its output. A `local_shell_call_output` has it as `id`."""
    return str(item.get("call_id") or item.get("id") or "")


def _reasoning_texts(parts: str | list[protocol.ReasoningText]) -> list[str]:
    return [parts] if isinstance(parts, str) else [part.text for part in parts]


def _content_parts(
    content: str | list[protocol.ContentPart], role: str, builder: MessageBuilder
) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_content_part(part, role, builder) for part in content]


def _content_part(part: protocol.ContentPart, role: str, builder: MessageBuilder) -> Part:
    match part:
        case protocol.TextPart():
            return text_part(part.text)
        case protocol.RefusalPart():
            return text_part(part.refusal)
        case protocol.ImagePart():
            return _image_part(part, role, builder)
        case protocol.AttachmentPart():
            return builder.unreadable_part(part, role, part.unsupported_message)
        case _:
            return text_part(unknown_type_note(part))


def _image_part(
    image: protocol.ImagePart | protocol.Screenshot, role: str, builder: MessageBuilder
) -> Part:
    if image.image_url:
        return builder.image_part(image, image.image_url, role)
    problem = "has no image_url, and Stoker stores no files"
    return builder.unreadable_part(image, role, problem, IMAGE_NOTE)

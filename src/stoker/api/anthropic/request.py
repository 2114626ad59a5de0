"""Translates a Messages request to a conversation in the form of chat completions."""

from collections.abc import Sequence

from stoker.api.anthropic import protocol
from stoker.api.anthropic.signatures import thinking_from_signature
from stoker.api.anthropic.tools import MessagesToolMap, ToolOrigin, translate_tool_choice
from stoker.api.message_builder import (
    COMPACTED_NOTE,
    MessageBuilder,
    Part,
    text_part,
    unavailable_tool_note,
    unknown_type_note,
)
from stoker.api.nested import OtherObject, Variant, parse_nested
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import convert
from stoker.text.content_parts import IMAGE_NOTE
from stoker.text.tool_parsers.tool import to_json

# Claude Code changes this line from one request to the next, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def translate_request(
    request: protocol.MessagesInput, supports_images: bool, text_only_reason: str = ""
) -> tuple[Conversation, MessagesToolMap]:
    """Return the conversation, and the map that turns the model's calls back into tool uses."""
    builder = MessageBuilder(supports_images, text_only_reason)
    tools = MessagesToolMap(request.tools)
    if system := _content_parts(request.system, "system", builder):
        builder.add_content("system", system)
    if not request.messages:
        request.refuse("is empty", "messages")
    last_user = max((i for i, m in enumerate(request.messages) if m.role == "user"), default=0)
    effort = request.output_config.effort
    for index, message in enumerate(request.messages):
        if message.output_config and message.output_config.effort:
            effort = message.output_config.effort
        is_cleared = index < last_user and message.clear_at == "next_user_message"
        _add_message(message, builder, tools, is_cleared)
    for edit in request.context_management.edits:
        if isinstance(edit, protocol.ClearThinkingEdit):
            _clear_thinking(edit, builder)
    messages = builder.build()
    last = messages[-1] if messages else {}
    template_kwargs = request.chat_template_kwargs
    if request.thinking.type:
        template_kwargs = {"enable_thinking": request.thinking.type != "disabled"} | template_kwargs
    fields = {
        "messages": messages,
        "tools": tools.functions,
        "tool_choice": translate_tool_choice(request.tool_choice),
        "parallel_tool_calls": not request.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": effort,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "chat_template_kwargs": template_kwargs,
    }
    return convert(fields, Conversation), tools


def _add_message(
    message: protocol.MessageParam,
    builder: MessageBuilder,
    tools: MessagesToolMap,
    is_cleared: bool,
) -> None:
    """Add one message. If it is cleared, its content is dropped but its tool changes apply."""
    role = message.role
    if role not in ("user", "assistant", "system"):
        message.refuse('must be "user", "assistant" or "system"', "role")
    pending: list[Variant] = []

    def flush() -> None:
        if parts := _content_parts(pending, role, builder):
            builder.add_content(role, parts)
        pending.clear()

    blocks = _as_blocks(message.content)
    if role == "user" and all(isinstance(block, protocol.ServerBlock) for block in blocks):
        pending += blocks  # They become notes, so that the user still has a turn.
    for block in blocks:
        match block:
            case protocol.ThinkingBlock():
                builder.add_reasoning(block.thinking or thinking_from_signature(block.signature))
            case protocol.ToolUseBlock():
                flush()
                name = ToolOrigin(block.name, block.toolset_name).function_name
                builder.add_tool_call(block.id, name, block.input)
            case protocol.ToolResultBlock():
                flush()
                builder.add_tool_result(block.tool_use_id, _result_parts(block, builder))
            case protocol.ToolChangeBlock():
                _change_tools(block, builder, tools)
            case protocol.CompactionBlock():
                flush()
                if block.content:
                    builder.replace_with_summary(block.content)
                elif block.encrypted_content:
                    builder.add_note(COMPACTED_NOTE)
                for change in block.tool_changes:
                    _change_tools(change, builder, tools)
            case protocol.ServerBlock():
                pass
            case _ if not is_cleared:
                pending.append(block)
    flush()


def _result_parts(result: protocol.ToolResultBlock, builder: MessageBuilder) -> list[Part]:
    parts = _content_parts(result.content, "tool", builder)
    if result.is_error or result.status == "failed":
        return [text_part("Error:"), *parts]
    if result.status == "running":
        return [text_part("Still running:"), *parts]
    return parts


def _change_tools(
    change: protocol.ToolChangeBlock, builder: MessageBuilder, tools: MessagesToolMap
) -> None:
    if not tools.apply(change):
        tool: Variant = change.tool
        if definition := tool.raw.get("definition"):
            tool = parse_nested(definition, OtherObject, f"{tool.location}.definition")
        builder.add_note(unavailable_tool_note(tool))


def _clear_thinking(edit: protocol.ClearThinkingEdit, builder: MessageBuilder) -> None:
    keep = edit.keep
    if isinstance(keep, str):
        if keep != "all":
            edit.refuse("must be an object", "keep")
    elif keep.type != "all":
        builder.clear_reasoning(1 if keep.value is None else keep.value)


def _as_blocks(content: str | Sequence[Variant]) -> Sequence[Variant]:
    """Expand the short form of content, in which a string stands for one text block."""
    return [protocol.TextBlock(content)] if isinstance(content, str) else content


def _content_parts(
    content: str | Sequence[Variant], role: str, builder: MessageBuilder
) -> list[Part]:
    """Translate content blocks to the content parts of a chat message."""
    parts = []
    for block in _as_blocks(content):
        match block:
            case protocol.TextBlock(text=text):
                if role == "system" and text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2]
                    if not text:
                        continue
                parts.append(text_part(text))
            case protocol.ImageBlock():
                parts.append(_image_part(block, role, builder))
            case protocol.DocumentBlock():
                parts += _document_parts(block, role, builder)
            case protocol.SearchResultBlock():
                parts += _heading_parts(block.title, block.source)
                parts += _content_parts(block.content, role, builder)
            case protocol.ToolReferenceBlock():
                parts.append(text_part(f"The tool {block.tool_name} can be called."))
            case protocol.BrowserStateBlock():
                state = {"tabs": block.tabs, "state_changes": block.state_changes}
                parts.append(text_part(f"The browser's state: {to_json(state)}"))
            case _:
                parts.append(text_part(unknown_type_note(block)))
    return parts


def _image_part(image: protocol.ImageBlock, role: str, builder: MessageBuilder) -> Part:
    match source := image.source:
        case protocol.Base64Source():
            return builder.image_part(image, f"data:{source.media_type};base64,{source.data}", role)
        case protocol.UrlSource():
            return builder.image_part(image, source.url, role)
        case _:
            return builder.unreadable_part(source, role, source.unsupported_message, IMAGE_NOTE)


def _document_parts(
    document: protocol.DocumentBlock, role: str, builder: MessageBuilder
) -> list[Part]:
    headings = _heading_parts(document.title, document.context)
    match source := document.source:
        case protocol.TextSource():
            return [*headings, text_part(source.data)]
        case protocol.ContentSource():
            return headings + _content_parts(source.content, role, builder)
        case _:
            return [builder.unreadable_part(source, role, source.unsupported_message)]


def _heading_parts(*headings: str) -> list[Part]:
    return [text_part(heading) for heading in headings if heading]

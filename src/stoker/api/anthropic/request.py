"""From a Messages request to a conversation."""

from typing import Any

from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.nodes import Node
from stoker.api.transcript import UNREAD, Part, Transcript, function_tool, text_part
from stoker.api.wire import Json

# Claude Code changes this line from one request to the next, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# What only Anthropic's servers can read, in a conversation that began there.
_OPAQUE = ("redacted_thinking", "server_tool_use", "web_search_tool_result")


def read_conversation(body: Node, sees: bool) -> Conversation:
    transcript = Transcript(sees)
    if system := _parts(body.parts("system"), "system", transcript):
        transcript.say("system", system)
    if not body.need("messages", list):
        body.refuse("is empty", "messages")
    for message in body.children("messages"):
        _add(message, transcript)
    messages, choice = transcript.messages(), body.child("tool_choice")
    last = messages[-1] if messages else {}
    variables: dict[str, Any] = {}
    if thinking := body.child("thinking").kind():
        variables["enable_thinking"] = thinking != "disabled"
    fields = {
        "messages": messages,
        "tools": _tools(body),
        "tool_choice": _choice(choice),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
        "reasoning_effort": body.child("output_config").get("effort", str),
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "chat_template_kwargs": variables | body.child("chat_template_kwargs").value,
    }
    return convert(fields, Conversation)


def _add(message: Node, transcript: Transcript) -> None:
    role, waiting = message.need("role", str), list[Node]()
    if role not in ("user", "assistant", "system"):
        message.refuse('must be "user", "assistant" or "system"', "role")

    def flush() -> None:
        if parts := _parts(waiting, role, transcript):
            transcript.say(role, parts)
        waiting.clear()

    for block in message.parts("content"):
        match block.kind():
            case "thinking":
                transcript.think(block.get("thinking", str) or "")
            case "tool_use":
                flush()
                name = block.need("name", str)
                transcript.call(block.need("id", str), name, block.value.get("input"))
            case "tool_result":
                flush()
                parts = [text_part("Error:")] if block.get("is_error", bool) else []
                parts += _parts(block.parts("content"), "tool", transcript)
                transcript.result(block.need("tool_use_id", str), parts)
            case kind if kind not in _OPAQUE:
                waiting.append(block)
    flush()


def _parts(blocks: list[Node], role: str, transcript: Transcript) -> list[Part]:
    parts = []
    for block in blocks:
        source = block.child("source") if block.kind() in ("image", "document") else block
        match block.kind(), source.kind():
            case "text", _:
                text = block.need("text", str)
                if role == "system" and text.startswith(_BILLING):
                    text = text.partition("\n")[2]
                    if not text:
                        continue
                parts.append(text_part(text))
            case "image", "base64":
                url = f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
                parts.append(transcript.image(block, url, role))
            case "image", "url":
                parts.append(transcript.image(block, source.need("url", str), role))
            case "document", "text":
                parts += [*_labels(block, "title", "context"), text_part(source.need("data", str))]
            case "document", "content":
                parts += _labels(block, "title", "context")
                parts += _parts(source.parts("content"), role, transcript)
            case "search_result", _:
                parts += _labels(block, "title", "source")
                parts += _parts(block.parts("content"), role, transcript)
            case "tool_reference", _:
                parts.append(text_part(f"The tool {block.need('tool_name', str)} can be called."))
            case "document", _ if role == "tool":
                parts.append(text_part(UNREAD))
            case _:
                source.unsupported()
    return parts


def _labels(block: Node, *keys: str) -> list[Part]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]


def _tools(body: Node) -> list[Json]:
    """Without those that Anthropic defines, which come with no schema."""
    return [
        function_tool(
            tool.need("name", str),
            tool.get("description", str),
            tool.get("input_schema", dict),
            tool.get("strict", bool),
        )
        for tool in body.children("tools")
        if tool.kind("custom") == "custom" or "input_schema" in tool.value
    ]


def _choice(choice: Node) -> str | Json:
    kind = choice.kind("auto")
    if kind == "tool":
        return {"function": {"name": choice.need("name", str)}}
    return _CHOICES.get(kind) or choice.unsupported()

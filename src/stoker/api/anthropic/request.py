"""From a Messages request to a conversation."""

from typing import Any, NamedTuple

from stoker.api.anthropic.signatures import omitted_thinking
from stoker.api.anthropic.tools import Toolbox, called, read_choice
from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.nodes import Node
from stoker.api.transcript import (
    COMPACTED,
    Part,
    Transcript,
    text_part,
    unavailable,
    unknown,
)
from stoker.text.calls.tool import to_json
from stoker.text.parts import UNSEEN

CLEAR_THINKING = "clear_thinking_"

# Claude Code changes this line from one request to the next, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header"
# The work of Anthropic's servers, in a conversation that began there.
_SKIPPED = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "tool_search_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "advisor_tool_result",
    "container_upload",
    "mcp_tool_listing",
    "fallback",
)


class Asked(NamedTuple):
    conversation: Conversation
    toolbox: Toolbox


def read_request(body: Node, sees: bool) -> Asked:
    transcript, toolbox = Transcript(sees), Toolbox(body.children("tools"))
    if system := _parts(body.parts("system"), "system", transcript):
        transcript.say("system", system)
    if not body.need("messages", list):
        body.refuse("is empty", "messages")
    given = body.children("messages")
    last_user = max((i for i, m in enumerate(given) if m.value.get("role") == "user"), default=0)
    effort = body.child("output_config").get("effort", str)
    for index, message in enumerate(given):
        effort = message.child("output_config").get("effort", str) or effort
        cleared = index < last_user and message.get("clear_at", str) == "next_user_message"
        _add(message, transcript, toolbox, cleared)
    for edit in body.child("context_management").children("edits"):
        if edit.kind().startswith(CLEAR_THINKING):
            _clear_thinking(edit, transcript)
    messages, choice = transcript.messages(), body.child("tool_choice")
    last = messages[-1] if messages else {}
    variables: dict[str, Any] = {}
    if thinking := body.child("thinking").kind():
        variables["enable_thinking"] = thinking != "disabled"
    fields = {
        "messages": messages,
        "tools": toolbox.functions,
        "tool_choice": read_choice(choice),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
        "reasoning_effort": effort,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "chat_template_kwargs": variables | body.child("chat_template_kwargs").value,
    }
    return Asked(convert(fields, Conversation), toolbox)


def _add(message: Node, transcript: Transcript, toolbox: Toolbox, cleared: bool) -> None:
    """A `cleared` message's text is no longer shown, but its changes of tools hold."""
    role, waiting = message.need("role", str), list[Node]()
    if role not in ("user", "assistant", "system"):
        message.refuse('must be "user", "assistant" or "system"', "role")

    def flush() -> None:
        if parts := _parts(waiting, role, transcript):
            transcript.say(role, parts)
        waiting.clear()

    blocks = message.parts("content")
    if role == "user" and all(block.kind() in _SKIPPED for block in blocks):
        waiting += blocks  # As notes, so that the user still has a turn.
    for block in blocks:
        match block.kind():
            case "thinking":
                signature = block.get("signature", str) or ""
                transcript.think(block.get("thinking", str) or omitted_thinking(signature))
            case "tool_use" | "mcp_tool_use":
                flush()
                transcript.call(block.need("id", str), called(block), block.value.get("input"))
            case "tool_result" | "mcp_tool_result":
                flush()
                transcript.result(block.need("tool_use_id", str), _result(block, transcript))
            case "tool_addition" | "tool_removal":
                _change_tools(block, transcript, toolbox)
            case "compaction":
                flush()
                if summary := block.get("content", str):
                    transcript.restart(summary)
                elif block.get("encrypted_content", str):
                    transcript.note(COMPACTED)
                for change in block.children("tool_changes"):
                    _change_tools(change, transcript, toolbox)
            case kind if kind not in _SKIPPED and not cleared:
                waiting.append(block)
    flush()


def _result(block: Node, transcript: Transcript) -> list[Part]:
    parts, status = _parts(block.parts("content"), "tool", transcript), block.get("status", str)
    if block.get("is_error", bool) or status == "failed":
        return [text_part("Error:"), *parts]
    return [text_part("Still running:"), *parts] if status == "running" else parts


def _change_tools(block: Node, transcript: Transcript, toolbox: Toolbox) -> None:
    if not toolbox.change(block):
        tool = block.child("tool")
        transcript.note(
            unavailable(tool.child("definition") if "definition" in tool.value else tool)
        )


def _clear_thinking(edit: Node, transcript: Transcript) -> None:
    if edit.value.get("keep") == "all" or edit.child("keep").kind() == "all":
        return
    turns = edit.child("keep").get("value", int)
    transcript.clear_reasoning(1 if turns is None else turns)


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
            case "image", _:
                parts.append(transcript.unreadable(source, role, source.not_supported(), UNSEEN))
            case "document", "text":
                parts += [*_labels(block, "title", "context"), text_part(source.need("data", str))]
            case "document", "content":
                parts += _labels(block, "title", "context")
                parts += _parts(source.parts("content"), role, transcript)
            case "document", _:
                parts.append(transcript.unreadable(source, role, source.not_supported()))
            case "search_result", _:
                parts += _labels(block, "title", "source")
                parts += _parts(block.parts("content"), role, transcript)
            case "tool_reference", _:
                parts.append(text_part(f"The tool {block.need('tool_name', str)} can be called."))
            case "browser_state", _:
                state = {key: block.get(key, list) or [] for key in ("tabs", "state_changes")}
                parts.append(text_part(f"The browser's state: {to_json(state)}"))
            case _:
                parts.append(text_part(unknown(block)))
    return parts


def _labels(block: Node, *keys: str) -> list[Part]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]

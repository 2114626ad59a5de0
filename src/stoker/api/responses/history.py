"""From the items of a conversation to chat messages."""

from stoker.api.nodes import Node
from stoker.api.responses import builtin
from stoker.api.responses.tools import INPUT, SEARCH, Toolbox, called, is_hosted, is_web_search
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

_ROLES = ("user", "assistant", "system", "developer")
_ATTACHMENTS = ("input_file", "input_audio", "input_video")


def add_items(items: list[Node], transcript: Transcript, toolbox: Toolbox) -> None:
    answered = {_call_id(item) for item in items if item.kind().endswith("_output")}
    for item in items:
        # A call that the token limit cut was never made, unless the client answered it.
        is_cut = item.kind().endswith("_call") and item.value.get("status") == "incomplete"
        if not is_cut or _call_id(item) in answered:
            _add(item, transcript, toolbox)


def _add(item: Node, transcript: Transcript, toolbox: Toolbox) -> None:
    match kind := item.kind("message"):
        case "message":
            if (role := item.need("role", str)) not in _ROLES:
                item.refuse(f"must be one of {', '.join(_ROLES)}", "role")
            transcript.say(role, _parts(item, "content", role, transcript))
        case "agent_message":
            author, recipient = item.get("author", str), item.get("recipient", str)
            heading = f"A message from {author or 'an agent'} to {recipient or 'you'}:"
            # Like a tool's result, it cannot be taken back.
            parts = _parts(item, "content", "tool", transcript)
            transcript.say("user", [text_part(heading), *parts])
        case "reasoning":
            for part in item.parts("content") or item.parts("summary"):
                transcript.think(part.get("text", str) or "")

        case "function_call":
            transcript.call(item.need("call_id", str), called(item), item.value.get("arguments"))
        case "custom_tool_call":
            transcript.call(item.need("call_id", str), called(item), {INPUT: item.need(INPUT, str)})
        case "tool_search_call":
            transcript.call(_call_id(item), SEARCH, item.value.get("arguments"))
        case "shell_call" | "local_shell_call" | "apply_patch_call" | "computer_call":
            transcript.call(_call_id(item), kind.removesuffix("_call"), builtin.arguments_of(item))
        case "mcp_call":
            name, error = item.need("name", str), item.value.get("error")
            transcript.call(_call_id(item), name, item.value.get("arguments"))
            output = f"Error: {to_json(error)}" if error else item.get("output", str) or ""
            transcript.result(_call_id(item), [text_part(output)])

        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            transcript.result(_call_id(item), _parts(item, "output", "tool", transcript))
        case "shell_call_output":
            transcript.result(_call_id(item), [text_part(builtin.shell_output(item))])
        case "apply_patch_call_output":
            transcript.result(_call_id(item), [text_part(builtin.patch_output(item))])
        case "computer_call_output":
            transcript.result(_call_id(item), [_image(item.child("output"), "tool", transcript)])
        case "tool_search_output":
            found = [name for tool in item.children("tools") for name in toolbox.add(tool)]
            told = f"These tools can now be called: {', '.join(found) or 'none'}."
            transcript.result(_call_id(item), [text_part(told)])

        case "additional_tools":
            for tool in item.children("tools"):
                toolbox.add(tool)
                if is_hosted(tool) and not is_web_search(tool):
                    transcript.note(unavailable(tool))
        case "configuration_update":
            toolbox.update(item.child("tools"))
        case "current_time_reminder":
            transcript.note(f"[The time is {item.need('current_time', str)}.]")
        case "compaction":
            transcript.note(COMPACTED)
        case "web_search_call":
            pass  # From a conversation that began at OpenAI. It holds no results.
        case _:
            transcript.note(unknown(item))


def _call_id(item: Node) -> str:
    """A `local_shell_call_output` has its call's id as its own."""
    return str(item.value.get("call_id") or item.value.get("id") or "")


def _parts(item: Node, key: str, role: str, transcript: Transcript) -> list[Part]:
    return [_part(part, role, transcript) for part in item.parts(key)]


def _part(part: Node, role: str, transcript: Transcript) -> Part:
    match part.kind():
        case "input_text" | "output_text" | "text" | "summary_text" | "reasoning_text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image" | "computer_screenshot":
            return _image(part, role, transcript)
        case kind if kind.startswith(_ATTACHMENTS):
            return transcript.unreadable(part, role, part.not_supported())
        case _:
            return text_part(unknown(part))


def _image(part: Node, role: str, transcript: Transcript) -> Part:
    if url := part.get("image_url", str):
        return transcript.image(part, url, role)
    return transcript.unreadable(part, role, "has no image_url, and Stoker stores no files", UNSEEN)

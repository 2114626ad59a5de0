"""From a Responses request, and the responses that it refers to, to a conversation."""

from typing import NamedTuple

import msgspec

from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.nodes import Node
from stoker.api.responses.recall import PREVIOUS, Recall
from stoker.api.responses.tools import INPUT, SEARCH, Toolbox, called, read_choice
from stoker.api.transcript import UNREAD, Part, Transcript, text_part
from stoker.api.wire import Json, encode

_ROLES = ("user", "assistant", "system", "developer")


class Asked(NamedTuple):
    conversation: Conversation
    toolbox: Toolbox
    tools: list[Json]  # As they were sent, less those that the model is not offered.
    inputs: bytes  # Every item, earlier responses' too, as lines of JSON for the store.


def read_request(body: Node, recall: Recall, sees: bool) -> Asked:
    transcript, toolbox = Transcript(sees), Toolbox()
    tools = [tool.value for tool in body.children("tools") if toolbox.add(tool)]
    items, inputs = _items(body, recall)
    if not items:
        body.refuse("is empty", "input")
    if instructions := body.get("instructions", str):
        transcript.say("system", [text_part(instructions)])
    for item in items:
        _add(item, transcript, toolbox)
    last = items[-1].value
    unfinished = last.get("role") == "assistant" and last.get("status") == "in_progress"
    fields = {
        "messages": transcript.messages(),
        "tools": list(toolbox.functions.values()),
        "tool_choice": read_choice(body),
        "parallel_tool_calls": body.get("parallel_tool_calls", bool) is not False,
        "reasoning_effort": body.child("reasoning").get("effort", str),
        "continue_final_message": unfinished,
        "chat_template_kwargs": body.child("chat_template_kwargs").value,
    }
    return Asked(convert(fields, Conversation), toolbox, tools, inputs)


def _items(body: Node, recall: Recall) -> tuple[list[Node], bytes]:
    """The conversation's items, the earlier responses' first, and the same as lines of JSON."""
    if isinstance(text := body.value.get("input"), str):
        new = [Node({"role": "user", "content": text}, "input")]
    else:
        new = [
            recall.item(item) if _is_reference(item) else item for item in body.children("input")
        ]
    lines: list[bytes] = []
    if previous := body.get(PREVIOUS, str):
        lines = recall.conversation(previous, truncate=body.value.get("truncation") == "auto")
    earlier = [Node(msgspec.json.decode(line), f"{PREVIOUS}[{i}]") for i, line in enumerate(lines)]
    return earlier + new, b"\n".join([*lines, *(encode(item.value) for item in new), b""])


def _is_reference(item: Node) -> bool:
    return item.kind("message" if "role" in item.value else "item_reference") == "item_reference"


def _add(item: Node, transcript: Transcript, toolbox: Toolbox) -> None:
    match item.kind("message"):
        case "message":
            if (role := item.need("role", str)) not in _ROLES:
                item.refuse(f"must be one of {', '.join(_ROLES)}", "role")
            transcript.say(role, [_part(each, role, transcript) for each in item.parts("content")])
        case "reasoning":
            for part in item.parts("content") or item.parts("summary"):
                transcript.think(part.need("text", str))
        case "function_call":
            transcript.call(item.need("call_id", str), called(item), item.value.get("arguments"))
        case "custom_tool_call":
            transcript.call(item.need("call_id", str), called(item), {INPUT: item.need(INPUT, str)})
        case "tool_search_call":
            transcript.call(item.get("call_id", str) or "", SEARCH, item.value.get("arguments"))
        case "function_call_output" | "custom_tool_call_output":
            parts = [_part(each, "tool", transcript) for each in item.parts("output")]
            transcript.result(item.get("call_id", str) or "", parts)
        case "tool_search_output":
            found = [name for tool in item.children("tools") for name in toolbox.add(tool)]
            told = f"These tools can now be called: {', '.join(found) or 'none'}."
            transcript.result(item.get("call_id", str) or "", [text_part(told)])
        case "additional_tools":
            for tool in item.children("tools"):
                toolbox.add(tool)
        case "web_search_call":
            pass  # From a conversation that began at OpenAI. It holds no results.
        case _:
            item.unsupported()


def _part(part: Node, role: str, transcript: Transcript) -> Part:
    if (kind := part.kind()) == "input_image":
        return transcript.image(part, part.need("image_url", str), role)
    if kind == "input_file" and role == "tool":
        return text_part(UNREAD)
    if kind not in ("input_text", "output_text", "text", "refusal"):
        part.unsupported()
    return text_part(part.need("refusal" if kind == "refusal" else "text", str))

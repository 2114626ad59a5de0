"""From a Responses request, and the responses that it refers to, to a conversation."""

from typing import NamedTuple

import msgspec

from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.nodes import Node
from stoker.api.responses.history import add_items
from stoker.api.responses.recall import PREVIOUS, Recall
from stoker.api.responses.tools import Toolbox, is_web_search
from stoker.api.transcript import Transcript, text_part
from stoker.api.wire import Json, encode

_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Answer in detail."}


class Asked(NamedTuple):
    conversation: Conversation
    toolbox: Toolbox
    tools: list[Json]  # As they were sent, less those that the model is not offered.
    text_format: Json
    inputs: bytes  # Every item, earlier responses' too, as lines of JSON for the store.


def read_request(body: Node, recall: Recall, sees: bool) -> Asked:
    transcript, toolbox = Transcript(sees), Toolbox(body.children("tools"))
    tools = [tool.value for tool in body.children("tools") if not is_web_search(tool)]
    items, inputs = _items(body, recall)
    if not items:
        body.refuse("is empty", "input")
    if items[-1].kind() == "compaction_trigger":
        items[-1].refuse(items[-1].not_supported(), remedy="Set truncation to auto.")
    if instructions := _instructions(body):
        transcript.say("system", list(map(text_part, instructions)))
    add_items(items, transcript, toolbox)
    if body.child("reasoning").get("context", str) == "current_turn":
        transcript.clear_earlier_reasoning()
    effort, text_format = None, None
    for settings in [body, *(item for item in items if item.kind() == "configuration_update")]:
        effort = settings.child("reasoning").get("effort", str) or effort
        text_format = settings.child("text").get("format", dict) or text_format
    last = items[-1].value
    unfinished = last.get("role") == "assistant" and last.get("status") == "in_progress"
    fields = {
        "messages": transcript.messages(),
        "tools": toolbox.functions,
        "tool_choice": toolbox.read_choice(body),
        "parallel_tool_calls": body.get("parallel_tool_calls", bool) is not False,
        "reasoning_effort": effort,
        "continue_final_message": unfinished,
        "chat_template_kwargs": body.child("chat_template_kwargs").value,
    }
    return Asked(convert(fields, Conversation), toolbox, tools, text_format or {}, inputs)


def _instructions(body: Node) -> list[str]:
    text = body.child("text")
    if (verbosity := text.get("verbosity", str) or "medium") not in _VERBOSITY:
        text.refuse(f"must be one of {', '.join(_VERBOSITY)}", "verbosity")
    return [each for each in (body.get("instructions", str), _VERBOSITY[verbosity]) if each]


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

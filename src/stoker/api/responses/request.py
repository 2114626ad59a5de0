"""From a Responses request, and the responses that it refers to, to a conversation."""

from functools import cache
from typing import NamedTuple

import msgspec

from stoker.api.body import MAX_BODY_BYTES, convert
from stoker.api.chat_prompt import Conversation
from stoker.api.nodes import Node
from stoker.api.responses.store import Store
from stoker.api.responses.tools import INPUT, SEARCH, Toolbox, called, read_choice
from stoker.api.transcript import UNREAD, Part, Transcript, text_part
from stoker.api.wire import Json, encode
from stoker.errors import TooLarge

PREVIOUS = "previous_response_id"
_ROLES = ("user", "assistant", "system", "developer")


class Asked(NamedTuple):
    conversation: Conversation
    toolbox: Toolbox
    tools: list[Json]  # As they were sent, less those that the model is not offered.
    inputs: bytes  # Every item, earlier responses' too, for the store.


def read_request(body: Node, store: Store, sees: bool) -> Asked:
    transcript, toolbox = Transcript(sees), Toolbox()
    tools = [tool.value for tool in body.children("tools") if toolbox.add(tool)]
    items = _items(body, store)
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
    inputs = encode([item.value for item in items])
    return Asked(convert(fields, Conversation), toolbox, tools, inputs)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _items(body: Node, store: Store) -> list[Node]:
    recalled = 0

    def recall(size: int, param: str) -> None:
        nonlocal recalled
        if (recalled := recalled + size) > MAX_BODY_BYTES:
            raise TooLarge(
                f"The stored part of the conversation is larger than {MAX_BODY_BYTES >> 20} MiB.",
                param=param,
            )

    @cache
    def output(name: str, param: str) -> dict[str, tuple[Json, int]]:
        made = msgspec.json.decode(store.get(name, param).response, type=_Output).output
        return {item["id"]: (item, len(encode(item))) for item in made}

    def resolved(item: Node) -> Node:
        if item.kind("message" if "role" in item.value else "item_reference") != "item_reference":
            return item
        name = item.need("id", str)
        response = f"resp_{name.partition('_')[2].rpartition('_')[0]}"
        value, size = output(response, "input").get(name) or item.refuse("names no item", "id")
        recall(size, "input")
        return Node(value, item.where)

    earlier: list[Json] = []
    if previous := body.get(PREVIOUS, str):
        inputs = store.get(previous, PREVIOUS).inputs
        recall(len(inputs), PREVIOUS)
        earlier = msgspec.json.decode(inputs)
        earlier += [item for item, _ in output(previous, PREVIOUS).values()]
    if isinstance(text := body.value.get("input"), str):
        new = [Node({"role": "user", "content": text}, "input")]
    else:
        new = [resolved(item) for item in body.children("input")]
    return [Node(item, f"{PREVIOUS}[{i}]") for i, item in enumerate(earlier)] + new


class _Output(msgspec.Struct):
    output: list[Json]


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

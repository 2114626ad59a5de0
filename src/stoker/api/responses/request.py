"""Translates a Responses request, with the stored items that it refers to, to a conversation."""

from typing import Any, NamedTuple, TypeVar

import msgspec

from stoker.api.message_builder import MessageBuilder, text_part
from stoker.api.nested import Nested, parse_nested
from stoker.api.responses import protocol
from stoker.api.responses.history import add_item, call_id
from stoker.api.responses.stored_items import PREVIOUS_ID, StoredItemReader
from stoker.api.responses.tools import ResponsesToolMap, is_web_search
from stoker.api.wire import Json, encode
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import convert

Input = TypeVar("Input", bound=protocol.ResponsesInput)

_VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers short.",
    "medium": "",
    "high": "Answer in detail.",
}
# Takes the place of a dropped item, so that the others keep their indexes in error messages.
_SKIPPED_ITEM = {"type": "web_search_call"}


class TranslatedRequest(NamedTuple):
    """A request's conversation, and what its response needs to know of the request."""

    conversation: Conversation
    tool_map: ResponsesToolMap
    echoed_tools: list[Json]  # As they were sent, less those that the model is not offered.
    text_format: Json
    input_lines: bytes  # Every item, earlier responses' too, as JSON lines for the store.


class _Items(Nested):
    """A conversation's items, under the names of the request fields that they come from."""

    previous_response_id: list[protocol.InputItem]
    input: list[protocol.InputItem]


def parse_input(fields: Json, kind: type[Input]) -> Input:
    """Parse all but the items of `input`, which `translate_request` parses with the stored ones."""
    request = parse_nested(fields | {"input": None}, kind)
    request.raw = fields
    return request


def translate_request(
    request: protocol.ResponsesInput,
    stored: StoredItemReader,
    supports_images: bool,
    text_only_reason: str = "",
) -> TranslatedRequest:
    builder = MessageBuilder(supports_images, text_only_reason)
    tools = ResponsesToolMap(request.tools)
    items, input_lines = _read_items(request, stored)
    if not items:
        request.refuse("is empty", "input")
    last = items[-1]
    if last.type == "compaction_trigger":
        last.refuse_type("Set truncation to auto.")
    if instructions := _instructions(request):
        builder.add_content("system", list(map(text_part, instructions)))
    effort = request.reasoning.effort or None
    text_format = request.text.format
    for item in items:
        add_item(item, builder, tools)
        if isinstance(item, protocol.ConfigurationUpdate):
            effort = item.reasoning.effort or effort
            text_format = item.text.format or text_format
    if request.reasoning.context == "current_turn":
        builder.clear_earlier_reasoning()
    is_unfinished = last.raw.get("role") == "assistant" and last.raw.get("status") == "in_progress"
    fields = {
        "messages": builder.build(),
        "tools": tools.functions,
        "tool_choice": tools.translate_tool_choice(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": effort,
        "continue_final_message": is_unfinished,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    echoed_tools = [tool.raw for tool in request.tools if not is_web_search(tool)]
    conversation = convert(fields, Conversation)
    return TranslatedRequest(conversation, tools, echoed_tools, text_format, input_lines)


def _instructions(request: protocol.ResponsesInput) -> list[str]:
    verbosity = request.text.verbosity or "medium"
    if verbosity not in _VERBOSITY_INSTRUCTIONS:
        request.text.refuse(f"must be one of {', '.join(_VERBOSITY_INSTRUCTIONS)}", "verbosity")
    return [text for text in (request.instructions, _VERBOSITY_INSTRUCTIONS[verbosity]) if text]


def _read_items(
    request: protocol.ResponsesInput, stored: StoredItemReader
) -> tuple[list[protocol.InputItem], bytes]:
    """Return the conversation's items, earlier responses' first, both parsed and as JSON lines."""
    new = _resolve_input(request, stored)
    lines: list[bytes] = []
    if request.previous_response_id:
        truncate = request.truncation == "auto"
        lines = stored.read_conversation(request.previous_response_id, truncate=truncate)
    earlier = [msgspec.json.decode(line) for line in lines]
    both = {PREVIOUS_ID: earlier, "input": new}
    if any(map(_is_cut_call, earlier + new)):
        answered = {call_id(item) for item in earlier + new if _has_type_suffix(item, "_output")}
        # A cut call that the client did not answer was never made, and it may lack some fields.
        for location, items in both.items():
            both[location] = [
                _SKIPPED_ITEM if _is_cut_call(item) and call_id(item) not in answered else item
                for item in items
            ]
    parsed = parse_nested(both, _Items)
    return parsed.previous_response_id + parsed.input, b"\n".join([*lines, *map(encode, new), b""])


def _resolve_input(request: protocol.ResponsesInput, stored: StoredItemReader) -> list[Any]:
    """Return `input` as a list of JSON items, with each reference replaced by its stored item."""
    given = request.raw.get("input", [])
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        request.refuse("must be a list", "input")
    items = []
    for index, item in enumerate(given):
        if _is_reference(item):
            reference = parse_nested(item, protocol.ItemReference, f"input[{index}]")
            items.append(stored.read_item(reference))
        else:
            items.append(item)
    return items


def _is_reference(item: object) -> bool:
    """Whether an item is an `item_reference`, as one with neither a type nor a role is."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind in (None, "") and "role" not in item)


def _is_cut_call(item: object) -> bool:
    """Whether an item is a tool call that the token limit cut."""
    is_incomplete = isinstance(item, dict) and item.get("status") == "incomplete"
    return is_incomplete and _has_type_suffix(item, "_call")


def _has_type_suffix(item: object, suffix: str) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and kind.endswith(suffix)

"""Rewrites a conversation's earlier calls for a template that needs them in another form."""

from itertools import count

from stoker.text.markers import fill_slots
from stoker.text.template import Message
from stoker.text.tool_parsers.call_format import NAMED_ID, TEXT_STYLES, CallFormat
from stoker.text.tool_parsers.tool import to_json


def adapt_history(messages: list[Message], form: CallFormat) -> list[Message]:
    """Copies of the messages, with the arguments and the ids that this format's template takes."""
    indices = count()
    new_ids: dict[str, str] = {}

    def adapt_call(call: Message) -> Message:
        if "function" not in call:
            return call
        function = call["function"]
        if form.call_ids == "named":
            new_id = fill_slots(NAMED_ID, name=str(function.get("name")), index=str(next(indices)))
            new_ids[call["id"]] = new_id
            call = call | {"id": new_id}
        if form.call_style in TEXT_STYLES:
            call = call | {"function": function | {"arguments": to_json(function["arguments"])}}
        return call

    adapted = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [adapt_call(call) for call in message["tool_calls"]]}
        if message["role"] == "tool" and message["tool_call_id"] in new_ids:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        adapted.append(message)
    return adapted

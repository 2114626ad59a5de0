"""Rewrites a conversation's earlier calls for a template that needs them in another form."""

import re
from itertools import count
from typing import NamedTuple

from stoker.text.template import Message
from stoker.text.tool_parsers.call_format import TEXT_STYLES, CallIds, CallStyle, make_named_id
from stoker.text.tool_parsers.tool import to_json


class HistoryFormat(NamedTuple):
    """The ids and the arguments with which a chat template takes earlier calls."""

    ids: CallIds = "any"
    style: CallStyle = "mapping"


def adapt_history(messages: list[Message], form: HistoryFormat) -> list[Message]:
    """Copies of the messages, with their calls in this format."""
    indices = count()
    new_ids: dict[str, str] = {}

    def adapt_call(call: Message) -> Message:
        if "function" not in call:
            return call
        function = call["function"]
        if form.ids == "named":
            own_index = re.search(r":([0-9]{1,9})\Z", call["id"])
            index = next(indices)
            new_id = make_named_id(
                str(function.get("name")), int(own_index[1]) if own_index else index
            )
            new_ids[call["id"]] = new_id
            call = call | {"id": new_id}
        if form.style in TEXT_STYLES:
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

"""Refuses the fields of a Messages request that ask for what only Anthropic's servers do."""

from stoker.api.anthropic.protocol import MessagesInput, TriggeredEdit
from stoker.errors import RequestError

_REMEDIES = {
    "container": "Stoker runs no code.",
    "mcp_servers": "Connect to them in the client, and offer their tools as functions.",
    "compaction": "Ask for a summary in a message.",
}
# The number of input tokens at which each edit applies, if it has no trigger.
_DEFAULT_TRIGGER_TOKENS = {"clear_tool_uses_20250919": 100_000, "compact_20260112": 150_000}


class ThreadUnsupported(RequestError):
    """Refuses `thread`, with the error code that Anthropic's tool runner understands.

    The runner uses threads by default, and on this code it sends the whole history instead.
    """

    details = {"error_code": "thread_unsupported_request"}


def check_fields(request: MessagesInput) -> None:
    """Refuse the first unsupported field that is set."""
    if request.raw.get("thread"):
        remedy = "Send the whole conversation as messages."
        raise ThreadUnsupported("thread is not supported.", remedy, param="thread")
    request.refuse_if_set(_REMEDIES)
    request.output_config.refuse_if_set({"task_budget": "Use max_tokens."})
    if request.resumption.type == "enabled":
        remedy = "Send the cut reply back as the last message."
        request.refuse("is not supported", "resumption", remedy)


def check_edits(request: MessagesInput, input_tokens: int, tool_uses: int) -> None:
    """Refuse a `context_management` edit whose trigger is reached. Until then it has no effect."""
    for edit in request.context_management.edits:
        if isinstance(edit, TriggeredEdit):
            limit = edit.trigger.value or _DEFAULT_TRIGGER_TOKENS.get(edit.type, 0)
            count = tool_uses if edit.trigger.type == "tool_uses" else input_tokens
            if count > limit:
                edit.refuse_type("Shorten the conversation in the client.")

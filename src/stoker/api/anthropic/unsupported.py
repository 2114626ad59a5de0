"""The fields of a Messages request that ask for what only Anthropic's servers do."""

from stoker.api.anthropic.request import CLEAR_THINKING
from stoker.api.nodes import Node
from stoker.errors import RequestError

_REMEDIES = {
    "container": "Stoker runs no code.",
    "mcp_servers": "Connect to them in the client, and offer their tools as functions.",
    "compaction": "Ask for a summary in a message.",
}
# The input tokens at which each edit applies, if it has no trigger.
_DEFAULT_TRIGGERS = {"clear_tool_uses_20250919": 100_000, "compact_20260112": 150_000}


class ThreadUnsupported(RequestError):
    """Its code makes Anthropic's tool runner, which uses threads unasked, go on without one."""

    details = {"error_code": "thread_unsupported_request"}


def check_fields(body: Node) -> None:
    if body.value.get("thread"):
        remedy = "Send the whole conversation as messages."
        raise ThreadUnsupported("thread is not supported.", remedy, param="thread")
    body.refuse_any(_REMEDIES)
    body.child("output_config").refuse_any({"task_budget": "Use max_tokens."})
    if body.child("resumption").kind() == "enabled":
        body.refuse(
            "is not supported", "resumption", "Send the cut reply back as the last message."
        )


def check_edits(body: Node, input_tokens: int, tool_uses: int) -> None:
    """Refuses an edit of `context_management` that is due. Until then it changes nothing."""
    for edit in body.child("context_management").children("edits"):
        if edit.kind().startswith(CLEAR_THINKING):
            continue
        trigger = edit.child("trigger")
        limit = trigger.get("value", int) or _DEFAULT_TRIGGERS.get(edit.kind(), 0)
        if (tool_uses if trigger.kind() == "tool_uses" else input_tokens) > limit:
            edit.refuse(edit.not_supported(), remedy="Shorten the conversation in the client.")

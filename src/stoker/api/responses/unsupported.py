"""The fields of a Responses request that ask for what only OpenAI's servers do."""

from stoker.api.nodes import Node

_REMEDIES = {
    "background": "Stream the response instead.",
    "conversation": "Use previous_response_id.",
    "prompt": "Stoker stores no prompts. Send instructions.",
    "personality": "Send instructions.",
    "moderation": "Stoker runs no moderation model.",
}


def check_fields(body: Node) -> None:
    body.refuse_any(_REMEDIES)
    body.child("multi_agent").refuse_any({"enabled": "Run the agents in the client."})
    body.child("prompt_cache_options").refuse_any({"prewarm": "Ask for one output token."})
    reasoning = body.child("reasoning")
    reasoning.refuse_any({"experimental": "Use reasoning.effort."})
    if reasoning.get("mode", str) not in (None, "standard"):
        reasoning.refuse('must be "standard"', "mode", "Use reasoning.effort.")


def check_compaction(body: Node, input_tokens: int) -> None:
    """Refuses an entry of `context_management` that is due. Until then it changes nothing."""
    for entry in body.children("context_management"):
        threshold = entry.get("compact_threshold", int)
        if entry.kind() != "compaction" or (threshold is not None and input_tokens > threshold):
            entry.refuse(entry.not_supported(), remedy="Set truncation to auto instead.")

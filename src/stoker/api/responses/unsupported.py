"""Refuses the fields of a Responses request that ask for what only OpenAI's servers do."""

from stoker.api.responses.protocol import CreateResponseInput, ResponsesInput

_REMEDIES = {
    "conversation": "Use previous_response_id.",
    "prompt": "Stoker stores no prompts. Send instructions.",
    "personality": "Send instructions.",
    "moderation": "Stoker runs no moderation model.",
}


def check_fields(request: ResponsesInput) -> None:
    """Refuse the first unsupported field that is set."""
    request.refuse_if_set(_REMEDIES)
    request.multi_agent.refuse_if_set({"enabled": "Run the agents in the client."})
    request.prompt_cache_options.refuse_if_set({"prewarm": "Ask for one output token."})
    request.reasoning.refuse_if_set({"experimental": "Use reasoning.effort."})
    if request.reasoning.mode != "standard":
        request.reasoning.refuse('must be "standard"', "mode", "Use reasoning.effort.")


def check_compaction(request: CreateResponseInput, input_tokens: int) -> None:
    """Refuse a `context_management` entry that is due. Until then it has no effect."""
    for entry in request.context_management:
        threshold = entry.compact_threshold
        if entry.type != "compaction" or (threshold is not None and input_tokens > threshold):
            entry.refuse_type("Set truncation to auto instead.")

"""The routes of vLLM that Stoker does not implement, each with the remedy that its 404 gives."""

_PATHS_BY_REMEDY = {
    "Use /v1/embeddings.": "/v2/embed",
    "Ask /v1/completions for the logprobs of the labels, with logprob_token_ids.": """
        /generative_scoring /v1/systemone
    """,
    "Stoker takes no audio: use another server for speech.": """
        /v1/audio/transcriptions /v1/audio/translations /v1/realtime
    """,
    "Use /v1/chat/completions.": "/cohere/v2/chat",
    "Use /v1/load_lora_adapter and /v1/unload_lora_adapter.": "/adapters",
    "/tokenize renders a conversation, /v1/completions takes ids, and /detokenize reads them.": """
        /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
        /v1/chat/completions/derender /v1/completions/derender /inference/v1/generate
    """,
    "Close a request's connection to abort it.": "/inference/v1/abort_requests",
    "A draft model's weights are fixed: restart the server to load others.": """
        /start_draft_weight_update
    """,
    "An update is all or nothing, and a reply's system_fingerprint covers the weights.": """
        /weight_checker
    """,
    "The parallel config is fixed while the server runs: restart it with another.": """
        /scale_elastic_ep /is_scaling_elastic_ep
    """,
    "A failed worker is replaced without being asked, and /ready tells whether one is serving.": """
        /fault_tolerance/apply /fault_tolerance/status /readyz
    """,
    "/metrics and /v1/models describe the server.": """
        /kv_event_sources /start_profile /stop_profile
    """,
    "/openapi.json describes the routes, as does docs/api.md in Stoker's manual.": """
        /docs /docs/oauth2-redirect /redoc
    """,
}

UNSUPPORTED = {path: remedy for remedy, paths in _PATHS_BY_REMEDY.items() for path in paths.split()}

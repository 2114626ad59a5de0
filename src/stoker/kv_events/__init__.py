"""KV cache events: tells routers, over ZeroMQ and in vLLM's format, which blocks are cached.

Each replica's driver reports its prefix cache to the publisher's process, which outlives workers.
"""

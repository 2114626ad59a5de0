"""The HTTP API. Each protocol translates its requests for the engine, and its outputs back."""

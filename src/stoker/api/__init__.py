"""HTTP. Each protocol is a translation to the engine's one request and one event type."""

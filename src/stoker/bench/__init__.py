"""The load generator: an HTTP client of any OpenAI-compatible server."""

"""The OpenAI-compatible routes: chat completions, completions and tokenization."""

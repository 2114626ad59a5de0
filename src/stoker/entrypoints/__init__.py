"""The Python API (`LLM`, `LLMEngine` and `AsyncLLM`), and vLLM's `python -m` server module."""

"""Module paths that vLLM's users run with `python -m`."""

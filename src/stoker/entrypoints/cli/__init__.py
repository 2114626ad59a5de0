"""The import path of vLLM's command line."""

"""In place of `vllm.v1.engine.async_llm`."""

from stoker.entrypoints.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]

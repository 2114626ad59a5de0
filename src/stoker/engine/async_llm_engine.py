"""In place of `vllm.engine.async_llm_engine`."""

from stoker.entrypoints.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]

"""The import path `vllm.engine.async_llm_engine`, for programs written for vLLM."""

from stoker.entrypoints.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]

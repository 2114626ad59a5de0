"""The import path `vllm.v1.engine.llm_engine`, for programs written for vLLM."""

from stoker.entrypoints.llm_engine import LLMEngine

__all__ = ["LLMEngine"]

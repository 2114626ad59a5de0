"""In place of `vllm.engine.llm_engine`."""

from stoker.entrypoints.llm_engine import LLMEngine

__all__ = ["LLMEngine"]

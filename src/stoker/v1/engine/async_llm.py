"""The import path `vllm.v1.engine.async_llm`, for programs written for vLLM."""

from stoker.engine.arg_utils import AsyncEngineArgs
from stoker.entrypoints.async_llm import AsyncLLM

__all__ = ["AsyncEngineArgs", "AsyncLLM"]

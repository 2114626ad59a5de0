"""The import path `vllm.transformers_utils.tokenizer`, for programs written for vLLM."""

from stoker.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]

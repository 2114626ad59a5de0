"""The import path `vllm.transformers_utils`, for programs written for vLLM."""

"""The import path `vllm.v1`, for programs written for vLLM."""

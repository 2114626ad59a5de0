"""The import path `vllm.v1.metrics`, for programs written for vLLM."""

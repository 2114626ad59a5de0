"""The import path `vllm.v1.engine`, for programs written for vLLM."""

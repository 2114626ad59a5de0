"""The import path `vllm.renderers`, for programs written for vLLM."""

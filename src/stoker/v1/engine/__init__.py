"""In place of `vllm.v1.engine`."""

"""In place of `vllm.v1`."""

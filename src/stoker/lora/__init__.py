"""The counterpart of `vllm.lora`."""

"""The counterpart of `vllm.lora`. LoRA adapters are not implemented."""

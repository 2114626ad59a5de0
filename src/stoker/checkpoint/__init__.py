"""Finds or downloads a model, and reads its config and safetensors headers, without torch."""

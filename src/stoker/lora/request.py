"""In place of `vllm.lora.request`."""

from stoker.offline.params import LoRARequest

__all__ = ["LoRARequest"]

"""`LoRARequest`, at vLLM's import path."""

from dataclasses import dataclass

__all__ = ["LoRARequest"]


@dataclass
class LoRARequest:
    """Names a LoRA adapter. Programs can import it, but passing one to an engine is refused."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""

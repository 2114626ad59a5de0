"""`LoRARequest`, at vLLM's import path."""

import operator
import os
from dataclasses import dataclass

from msgspec import Struct

from stoker.errors import InvalidArgument

__all__ = ["LoRARequest"]


# It is a dataclass too, because programs call `dataclasses.asdict` on outputs, which hold it.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class LoRARequest(Struct, omit_defaults=True, array_like=True):
    """Names a LoRA adapter for `LLM`, `LLMEngine` or `AsyncLLM`.

    As in vLLM, it is a msgspec struct, which programs subclass, and is compared by its name.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # A directory or a Hugging Face model id.
    base_model_name: str | None = None  # Has no effect.
    load_inplace: bool = False  # Read the adapter again, even if its files seem unchanged.
    is_3d_lora_weight: bool = False  # Has no effect, since adapters on experts are refused.

    def __post_init__(self) -> None:
        self.lora_name = str(self.lora_name)
        self.lora_int_id = operator.index(self.lora_int_id)
        if self.lora_int_id < 1:
            raise InvalidArgument(f"lora_int_id must be 1 or more, not {self.lora_int_id}.")
        if not self.lora_path:
            raise InvalidArgument("lora_path is empty.", "Name the adapter's directory.")
        self.lora_path = os.fsdecode(self.lora_path)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.lora_name)

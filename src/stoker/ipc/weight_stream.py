"""The TCP stream on which a trainer sends tensors to a server, where vLLM would use NCCL.

The trainer listens, and sends `GREETING` to the server that connects. Each tensor is then the
length of its header, the header in JSON, and its bytes. A length of zero ends an update's tensors.
The server sends nothing.
"""

import struct
from typing import Annotated, Any

from msgspec import Meta, Struct

from stoker.errors import InvalidArgument

GREETING = b"stoker weights 1\n"  # It ends with the format's version.
LENGTH = struct.Struct("<H")


class TensorHeader(Struct, frozen=True):
    """What a tensor's bytes mean."""

    name: str
    dtype: str  # As torch spells it, such as "bfloat16".
    shape: tuple[Annotated[int, Meta(ge=0)], ...]


def split_tensor(name: object, tensor: Any) -> tuple[TensorHeader, memoryview]:
    """Return a torch tensor's header and bytes. A contiguous tensor on the CPU is not copied."""
    import torch  # A caller that has a tensor has imported it.

    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(
            f"Expected a name and a torch tensor, not {type(name).__name__} and "
            f"{type(tensor).__name__}."
        )
    if hasattr(tensor, "full_tensor") or tensor.is_meta:
        raise InvalidArgument(
            f"This process does not hold all of {name}.", "Gather it first, as full_tensor() does."
        )
    header = TensorHeader(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    flat = tensor.detach().cpu().contiguous().view(-1)
    return header, flat.view(torch.uint8).numpy().data

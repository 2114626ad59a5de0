"""LoRA adapters between processes: what a model accepts, and an adapter's way into a slot.

The API server checks an adapter against `LoraSupport`, and keeps it in memory. A worker reads no
file: when a request needs an adapter that has no slot, it fetches the adapter from the request's
API server, one part at a time.
"""

from typing import Literal

from msgspec import Struct

from stoker.config import Dtype

MAX_ADAPTER_NAME_BYTES = 256  # In UTF-8.


class LoraTarget(Struct, frozen=True):
    """A module that an adapter may change.

    An adapter may add a low-rank update to any but a norm, and may replace the whole weight of any
    but a linear layer.
    """

    kind: Literal["linear", "embedding", "head", "norm"]
    shape: tuple[int, ...]  # Of the whole weight: outputs and inputs, or tokens and hidden size.
    aliases: tuple[str, ...] = ()  # Other names that checkpoints have for the module.


class LoraSupport(Struct, frozen=True, kw_only=True):
    """What adapters a model accepts."""

    targets: dict[str, LoraTarget]  # By the module's name, such as "model.layers.0.mlp.up_proj".
    dtype: Dtype  # To which adapters are rounded in their slots.
    is_head_tied: bool  # Whether the embeddings and the LM head are one matrix.
    numerics_version: int  # Raised when the same adapter gives other bits.


class AdapterRef(Struct, frozen=True):
    """The adapter that a request runs with."""

    digest: bytes  # Of all in it that affects a result. Slots and block hashes go by this alone.
    name: str  # Only for reports.
    replaces_matrices: bool = False  # Whether it has its own embeddings or LM head.


class AdapterTensor(Struct, frozen=True, array_like=True):
    """One whole tensor of an adapter, as PEFT stores it. Every value is finite in a slot's dtype.

    For a weight of shape (m, n), A is (rank, n) and B is (m, rank). For the embeddings, A is
    (rank, m) and B is (n, rank).
    """

    dtype: Dtype
    shape: tuple[int, ...]
    data: bytes


class LowRankUpdate(Struct, frozen=True, tag=True):
    """Adds `scaling * B(A(x))` to a module's output."""

    module: str  # A key of `LoraSupport.targets`.
    a: AdapterTensor
    b: AdapterTensor
    scaling: float


class ReplacedRows(Struct, frozen=True, tag=True):
    """Some rows of the weight that replaces a module's. A norm's weight comes whole."""

    module: str
    first_row: int
    rows: AdapterTensor


class FetchAdapterPart(Struct, tag=True):
    """Asks an API server for a part of a request's adapter. If the request is gone, none comes."""

    request_id: int
    index: int


class AdapterPart(Struct, tag=True):
    """The answer to FetchAdapterPart. Parts are a few MiB, so that none delays a step for long.

    An adapter is divided into the same parts by every API server.
    """

    digest: bytes
    index: int
    is_last: bool
    changes: list[LowRankUpdate | ReplacedRows]

"""The server's list of LoRA adapters, which the supervisor keeps for all API servers.

An adapter's bytes are in one anonymous file, whose fd comes with these messages.
"""

from msgspec import Struct

from stoker.config import LoraModule


class PackedAdapter(Struct, frozen=True):
    """Describes an adapter's anonymous file, which holds the `changes` of each AdapterPart."""

    digest: bytes
    part_ends: tuple[int, ...]  # Offsets in the file.
    replaces_matrices: bool

    @property
    def num_bytes(self) -> int:
        return self.part_ends[-1]


class RegisteredAdapter(Struct, frozen=True):
    """An adapter that clients can name as the model. It is announced under that name."""

    module: LoraModule
    packed: PackedAdapter


class LoadAdapter(Struct):
    """A call that registers an adapter."""

    adapter: RegisteredAdapter
    may_replace: bool  # Whether it may take the name of another.


class UnloadAdapter(Struct):
    """A call that removes an adapter's name. Requests that have the adapter keep it."""

    name: str

"""A loaded adapter, which stays in memory for as long as a name or a request refers to it."""

import os
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from stoker import system
from stoker.config import LoraModule
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.lora_messages import AdapterPart, AdapterRef


class AdapterContent:
    """An adapter's anonymous file, mapped. Every process that maps it shares its memory."""

    def __init__(self, packed: PackedAdapter, fd: int) -> None:
        """This closes `fd`, so that adapters take none of the open files that clients need."""
        self.packed = packed
        try:
            self._memory = system.map_read_only(fd, packed.num_bytes)
        finally:
            os.close(fd)

    def get_part(self, index: int) -> AdapterPart:
        """The part's message. Its changes are already encoded, so sending it is only a copy."""
        ends = self.packed.part_ends
        changes = msgspec.Raw(self._memory[ends[index - 1] if index else 0 : ends[index]])
        return AdapterPart(self.packed.digest, index, index == len(ends) - 1, cast(Any, changes))


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's content, under one name."""

    module: LoraModule
    content: AdapterContent

    @property
    def name(self) -> str:
        return self.module.name

    @property
    def digest(self) -> bytes:
        return self.content.packed.digest

    @property
    def ref(self) -> AdapterRef:
        return AdapterRef(self.digest, self.name, self.content.packed.replaces_matrices)

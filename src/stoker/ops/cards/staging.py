"""Copies to a device that never wait for it, through a ring of pinned memory."""

from typing import Any

import torch
from torch import Tensor

SECTORS, SECTOR_BYTES = 4, 4 << 20
_LINE = 256


class Staging:
    """For one stream. A sector is written again only when the copies out of it are done."""

    def __init__(self, pinned: Tensor, events: list[Any]) -> None:
        self._sectors, self._events = pinned.chunk(len(events)), events
        self._sector = self._used = 0

    def send(self, host: Tensor, into: Tensor) -> None:
        """Both are contiguous, and of one size and type."""
        source, target = (
            each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in (host, into)
        )
        size = len(self._sectors[0])
        for first in range(0, len(source), size):
            part = source[first : first + size]
            if self._used + len(part) > size:
                self._events[self._sector].record()
                self._sector, self._used = (self._sector + 1) % len(self._sectors), 0
                self._events[self._sector].synchronize()
            staged = self._sectors[self._sector][self._used : self._used + len(part)]
            self._used += -(-len(part) // _LINE) * _LINE
            target[first : first + size].copy_(staged.copy_(part), non_blocking=True)

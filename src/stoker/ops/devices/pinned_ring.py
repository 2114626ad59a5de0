"""Asynchronous host-to-device copies, staged through a ring buffer of pinned memory."""

from typing import Any

import torch
from torch import Tensor

from stoker.intmath import round_up

NUM_SLOTS = 4
SLOT_BYTES = 4 << 20
_ALIGNMENT = 256


class PinnedRing:
    """A ring of pinned slots for one stream.

    Each slot has an event, so that it is written again only after the copies out of it are done.
    """

    def __init__(self, pinned: Tensor, events: list[Any]) -> None:
        self._slots = pinned.chunk(len(events))
        self._events = events
        self._slot = 0
        self._used_bytes = 0

    def upload(self, host: Tensor, into: Tensor) -> None:
        """Queues a copy of `host` to `into`. Both are contiguous, and of one size and dtype."""
        source, target = _as_bytes(host), _as_bytes(into)
        slot_bytes = len(self._slots[0])
        for start in range(0, len(source), slot_bytes):
            chunk = source[start : start + slot_bytes]
            if self._used_bytes + len(chunk) > slot_bytes:
                self._advance()
            staged = self._slots[self._slot][self._used_bytes : self._used_bytes + len(chunk)]
            self._used_bytes += round_up(len(chunk), _ALIGNMENT)
            staged.copy_(chunk)
            target[start : start + slot_bytes].copy_(staged, non_blocking=True)

    def _advance(self) -> None:
        """Moves to the next slot, waiting for the copies that still read it."""
        self._events[self._slot].record()
        self._slot = (self._slot + 1) % len(self._slots)
        self._used_bytes = 0
        self._events[self._slot].synchronize()


def _as_bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)

"""What all of torch's accelerators have in common."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.errors import WillNotFit
from stoker.logs import size
from stoker.ops.cards.staging import SECTOR_BYTES, SECTORS, Staging
from stoker.ops.interface import Card, Copy

RELEASE_SECONDS = 30  # For the driver to take back the memory of a process that has died.


class Facts(NamedTuple):
    name: str
    total: int
    free: int
    cores: int = 1
    capability: int = 0


class Unshared(Exception):
    """Memory cannot pass between processes here."""


class Accelerator(Card):
    is_host = False
    # The holder's and the worker's contexts, the libraries' workspaces, graphs and collectives.
    runtime_bytes = 2560 << 20
    context_bytes = 768 << 20  # What merely looking at it takes, at most.
    title: str  # Of its kind, in a sentence.
    visible: str  # The variable that chooses among several.
    monitor: str  # The command that lists their users.

    def __init__(self, device: torch.device, facts: Facts) -> None:
        self.device, self.facts = device, facts
        self.name, self.cores, self.capability = facts.name, facts.cores, facts.capability
        self._torch: Any = torch.get_device_module(device.type)
        self._opened = False
        self._threads = threading.local()
        self._lent: list[bytes] | None = None
        self._borrowed: list[bytes] = []

    @classmethod
    def survey(cls, index: int, needed: int) -> Facts:
        """Opens the device, or raises with the remedy."""
        raise NotImplementedError

    def open(self) -> None:
        if not self._opened:
            self._torch.set_device(self.device)
            self._torch.synchronize()
            self._opened = True

    def allocate(self, count: int) -> Tensor:
        self.open()
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def weights(self, count: int) -> Tensor:
        self.open()
        if self._borrowed:
            return self._import(self._borrowed.pop(0), count)
        if self._lent is None:
            return self.allocate(count)
        memory, handle = self._export(count)
        self._lent.append(handle)
        return memory

    @contextmanager
    def lending(self) -> Iterator[list[bytes]]:
        """Gathers a handle for each call of `weights`."""
        self._lent = []
        try:
            yield self._lent
        finally:
            self._lent = None

    @contextmanager
    def borrowing(self, handles: list[bytes]) -> Iterator[None]:
        """The same calls of `weights` now give the lender's memory."""
        self._borrowed = list(handles)
        try:
            yield
        finally:
            self._borrowed = []

    def await_memory(self, count: int, tick: Callable[[], None]) -> None:
        deadline = time.monotonic() + RELEASE_SECONDS
        while (free := self._free()) < count:
            if time.monotonic() > deadline:
                raise self.occupied(free, count)
            tick()
            time.sleep(0.05)

    def occupied(self, free: int, needed: int) -> WillNotFit:
        total = self.facts.total
        share = int((free - self.context_bytes) / total * 100) / 100
        return WillNotFit(
            f"{self.title} {self.device.index} ({self.name}) has {size(free)} free of "
            f"{size(total)}, and Stoker needs {size(needed)}.",
            f"End what else uses it ({self.monitor} lists that), or choose another with "
            f"{self.visible}" + f", or pass --gpu-memory-utilization {share}" * (share > 0.1) + ".",
        )

    def upload(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        if into is not None and (into.dtype != host.dtype or not into.is_contiguous()):
            return into.copy_(self.upload(host))
        if into is None:
            into = torch.empty(host.shape, dtype=host.dtype, device=self.device)
        lane = "side_ring" if getattr(self._threads, "aside", False) else "ring"
        if not hasattr(self._threads, lane):
            pinned = self._pinned((SECTORS * SECTOR_BYTES,), torch.uint8)
            setattr(self._threads, lane, Staging(pinned, [self._event() for _ in range(SECTORS)]))
        getattr(self._threads, lane).send(host.contiguous(), into)
        return into

    def download(self, x: Tensor) -> Copy[Tensor]:
        host, done = self._pinned(x.shape, x.dtype), self._event()
        host.copy_(x, non_blocking=True)
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return host

        return Copy(done.query, wait)

    @contextmanager
    def aside(self) -> Iterator[None]:
        if not hasattr(self._threads, "stream"):
            self._torch.set_device(self.device)  # Each thread has a current device of its own.
            self._threads.stream = self._torch.Stream()
        self._threads.aside = True
        try:
            with self._torch.stream(self._threads.stream):
                yield
        finally:
            self._threads.aside = False

    def upload_aside(self, host: Tensor) -> Tensor:
        with self.aside():
            x = self.upload(host)
        self._hand(x, self._threads.stream, self._torch.current_stream())
        return x

    def download_aside(self, x: Tensor) -> Copy[Tensor]:
        steps = self._torch.current_stream()
        with self.aside():
            self._hand(x, steps, self._threads.stream)
            return self.download(x)

    def settle(self) -> None:
        self._torch.synchronize()
        self._torch.empty_cache()

    def _free(self) -> int:
        self.settle()
        return int(self._torch.mem_get_info(self.device.index)[0])

    def _event(self) -> Any:
        return self._torch.Event()

    def _pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def _hand(self, x: Tensor, maker: Any, user: Any) -> None:
        user.wait_stream(maker)
        x.record_stream(user)  # Or the allocator would reuse it as soon as the maker is done.

    def _export(self, count: int) -> tuple[Tensor, bytes]:
        raise Unshared(f"Stoker has no way to share an {self.title}'s memory")

    def _import(self, handle: bytes, count: int) -> Tensor:
        raise Unshared(f"Stoker has no way to share an {self.title}'s memory")

"""The base class of GPUs and NPUs: device memory, host copies, and sharing weights over IPC."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.errors import WillNotFit
from stoker.logs import size
from stoker.ops.cards.staging import NUM_SLOTS, SLOT_BYTES, Staging
from stoker.ops.interface import Card, Copy

RELEASE_SECONDS = 30  # How long the driver may take to free the memory of a dead process.


class Facts(NamedTuple):
    """A device's properties, and its free memory when it was probed."""

    name: str
    total: int
    free: int
    cores: int = 1
    capability: int = 0


class Unshared(Exception):
    """Device memory cannot be shared between processes on this machine."""


class _ThreadState(threading.local):
    """A thread's copy stream, and its pinned rings: one for that stream and one for the other."""

    def __init__(self) -> None:
        self.stream: Any = None
        self.on_copy_stream = False
        self.rings: dict[bool, Staging] = {}


class Accelerator(Card):
    """A device with its own memory and streams, driven through torch's module for its type."""

    is_host = False
    # Reserved for two processes' contexts, library workspaces, CUDA graphs and collectives.
    runtime_bytes = 2560 << 20
    context_bytes = 768 << 20  # The most that one context takes, such as the probe's.
    title: str  # "GPU" or "NPU", for messages.
    visible: str  # The environment variable that selects devices.
    monitor: str  # The command that lists the processes on a device.

    def __init__(self, device: torch.device, facts: Facts) -> None:
        self.device, self.facts = device, facts
        self.name, self.cores, self.capability = facts.name, facts.cores, facts.capability
        self._torch: Any = torch.get_device_module(device.type)
        self._opened = False
        self._thread_state = _ThreadState()
        self._exported_handles: list[bytes] | None = None
        self._imported_handles: list[bytes] = []

    @classmethod
    def survey(cls, index: int, needed: int) -> Facts:
        """Opens device `index` and describes it, or raises UsageError with the remedy.

        `needed` is how many devices this machine's ranks require.
        """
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
        if self._imported_handles:
            return self._import(self._imported_handles.pop(0), count)
        if self._exported_handles is None:
            return self.allocate(count)
        memory, handle = self._export(count)
        self._exported_handles.append(handle)
        return memory

    @contextmanager
    def lending(self) -> Iterator[list[bytes]]:
        """Within the block, each allocation of weights appends its IPC handle to the list."""
        self._exported_handles = []
        try:
            yield self._exported_handles
        finally:
            self._exported_handles = None

    @contextmanager
    def borrowing(self, handles: list[bytes]) -> Iterator[None]:
        """Within the block, allocations of weights map the exported memory, in the same order."""
        self._imported_handles = list(handles)
        try:
            yield
        finally:
            self._imported_handles = []

    def await_memory(self, count: int, tick: Callable[[], None]) -> None:
        """Waits for enough free memory, since the driver frees a dead worker's memory slowly."""
        deadline = time.monotonic() + RELEASE_SECONDS
        while (free := self._free()) < count:
            if time.monotonic() > deadline:
                raise self.occupied(free, count)
            tick()
            time.sleep(0.05)

    def occupied(self, free: int, needed: int) -> WillNotFit:
        """The error for a device that other processes occupy, with a utilization that would fit."""
        total = self.facts.total
        utilization = int((free - self.context_bytes) / total * 100) / 100
        lower_it = f", or pass --gpu-memory-utilization {utilization}" if utilization > 0.1 else ""
        return WillNotFit(
            f"{self.title} {self.device.index} ({self.name}) has {size(free)} free of "
            f"{size(total)}, and Stoker needs {size(needed)}.",
            f"End what else uses it ({self.monitor} lists that), or choose another with "
            f"{self.visible}{lower_it}.",
        )

    def upload(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        if into is not None and (into.dtype != host.dtype or not into.is_contiguous()):
            return into.copy_(self.upload(host))
        if into is None:
            into = torch.empty(host.shape, dtype=host.dtype, device=self.device)
        state = self._thread_state
        if state.on_copy_stream not in state.rings:
            pinned = self._pinned((NUM_SLOTS * SLOT_BYTES,), torch.uint8)
            events = [self._event() for _ in range(NUM_SLOTS)]
            state.rings[state.on_copy_stream] = Staging(pinned, events)
        state.rings[state.on_copy_stream].send(host.contiguous(), into)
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
        state = self._thread_state
        if state.stream is None:
            self._torch.set_device(self.device)  # Each thread has a current device of its own.
            state.stream = self._torch.Stream()
        state.on_copy_stream = True
        try:
            with self._torch.stream(state.stream):
                yield
        finally:
            state.on_copy_stream = False

    def upload_aside(self, host: Tensor) -> Tensor:
        with self.aside():
            x = self.upload(host)
        self._hand(x, self._thread_state.stream, self._torch.current_stream())
        return x

    def download_aside(self, x: Tensor) -> Copy[Tensor]:
        compute_stream = self._torch.current_stream()
        with self.aside():
            self._hand(x, compute_stream, self._thread_state.stream)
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

    def _hand(self, x: Tensor, producer: Any, consumer: Any) -> None:
        consumer.wait_stream(producer)
        # Stops the caching allocator from reusing `x` as soon as the producer has finished.
        x.record_stream(consumer)

    def _export(self, count: int) -> tuple[Tensor, bytes]:
        """Allocates memory that other processes can map, and returns it with its IPC handle."""
        raise Unshared(f"Stoker has no way to share an {self.title}'s memory")

    def _import(self, handle: bytes, count: int) -> Tensor:
        raise Unshared(f"Stoker has no way to share an {self.title}'s memory")

"""The base class of GPUs and NPUs: device memory, host copies, and sharing memory over IPC."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.errors import WillNotFit
from stoker.logs import format_bytes
from stoker.ops.devices.pinned_ring import NUM_SLOTS, SLOT_BYTES, PinnedRing
from stoker.ops.interface import Device, PendingCopy

MEMORY_RELEASE_SECONDS = 30  # How long the driver may take to free the memory of a dead process.


class DeviceInfo(NamedTuple):
    """A device's properties, and its free memory when it was probed."""

    name: str
    total_bytes: int
    free_bytes: int
    num_compute_units: int = 1
    compute_capability: int = 0


class IpcUnavailable(Exception):
    """Device memory cannot be shared between processes on this machine."""


class _ThreadState(threading.local):
    """A thread's copy stream, and its pinned rings: one for that stream and one for the other."""

    def __init__(self) -> None:
        self.stream: Any = None
        self.on_copy_stream = False
        self.rings: dict[bool, PinnedRing] = {}


class Accelerator(Device):
    """A device with its own memory and streams, driven through torch's module for its type."""

    is_host = False
    # Reserved for two processes' contexts, library workspaces, CUDA graphs and collectives.
    runtime_bytes = 2560 << 20
    context_bytes = 768 << 20  # The most that one context takes, such as the probe's.
    display_name: str  # "GPU" or "NPU", for messages.
    visible_devices_variable: str  # The environment variable that selects devices.
    smi_command: str  # The command that lists the processes on a device.

    def __init__(self, device: torch.device, info: DeviceInfo) -> None:
        self.torch_device, self.info = device, info
        self.name, self.num_compute_units, self.compute_capability = (
            info.name,
            info.num_compute_units,
            info.compute_capability,
        )
        self._torch: Any = torch.get_device_module(device.type)
        self._opened = False
        self._thread_state = _ThreadState()
        self._exported_handles: list[bytes] | None = None
        self._imported_handles: list[bytes] = []

    @classmethod
    def probe(cls, index: int, num_needed: int) -> DeviceInfo:
        """Opens device `index` and describes it, or raises UsageError with the remedy.

        `num_needed` is how many devices this machine's ranks require.
        """
        raise NotImplementedError

    def open(self) -> None:
        if not self._opened:
            self._torch.set_device(self.torch_device)
            self._torch.synchronize()
            self._opened = True

    def allocate(self, num_bytes: int) -> Tensor:
        self.open()
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.torch_device)

    def allocate_shared(self, num_bytes: int) -> Tensor:
        self.open()
        if self._imported_handles:
            return self._map_imported(self._imported_handles.pop(0), num_bytes)
        if self._exported_handles is None:
            return self.allocate(num_bytes)
        memory, handle = self._allocate_exported(num_bytes)
        self._exported_handles.append(handle)
        return memory

    @contextmanager
    def export_ipc(self) -> Iterator[list[bytes]]:
        """Within the block, each `allocate_shared` appends its IPC handle to the list."""
        self._exported_handles = []
        try:
            yield self._exported_handles
        finally:
            self._exported_handles = None

    @contextmanager
    def import_ipc(self, handles: list[bytes]) -> Iterator[None]:
        """Within the block, calls of `allocate_shared` map the exported memory, in order."""
        self._imported_handles = list(handles)
        try:
            yield
        finally:
            self._imported_handles = []

    def wait_for_free_memory(self, num_bytes: int, tick: Callable[[], None]) -> None:
        """Waits for enough free memory, since the driver frees a dead worker's memory slowly."""
        deadline = time.monotonic() + MEMORY_RELEASE_SECONDS
        while (free := self._free_bytes()) < num_bytes:
            if time.monotonic() > deadline:
                raise self.not_enough_memory(free, num_bytes)
            tick()
            time.sleep(0.05)

    def not_enough_memory(self, free: int, needed: int) -> WillNotFit:
        """The error for a device that other processes occupy, with a utilization that would fit."""
        total = self.info.total_bytes
        utilization = int((free - self.context_bytes) / total * 100) / 100
        lower_it = f", or pass --gpu-memory-utilization {utilization}" if utilization > 0.1 else ""
        return WillNotFit(
            f"{self.display_name} {self.torch_device.index} ({self.name}) has {format_bytes(free)} "
            "free of "
            f"{format_bytes(total)}, and Stoker needs {format_bytes(needed)}.",
            f"End what else uses it ({self.smi_command} lists that), or choose another with "
            f"{self.visible_devices_variable}{lower_it}.",
        )

    def upload(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        if into is not None and (into.dtype != host.dtype or not into.is_contiguous()):
            return into.copy_(self.upload(host))
        if into is None:
            into = torch.empty(host.shape, dtype=host.dtype, device=self.torch_device)
        state = self._thread_state
        if state.on_copy_stream not in state.rings:
            pinned = self._allocate_pinned((NUM_SLOTS * SLOT_BYTES,), torch.uint8)
            events = [self._new_event() for _ in range(NUM_SLOTS)]
            state.rings[state.on_copy_stream] = PinnedRing(pinned, events)
        state.rings[state.on_copy_stream].upload(host.contiguous(), into)
        return into

    def download(self, x: Tensor) -> PendingCopy[Tensor]:
        host, done = self._allocate_pinned(x.shape, x.dtype), self._new_event()
        host.copy_(x, non_blocking=True)
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return host

        return PendingCopy(done.query, wait)

    @contextmanager
    def copy_stream(self) -> Iterator[None]:
        state = self._thread_state
        if state.stream is None:
            self._torch.set_device(
                self.torch_device
            )  # Each thread has a current device of its own.
            state.stream = self._torch.Stream()
        state.on_copy_stream = True
        try:
            with self._torch.stream(state.stream):
                yield
        finally:
            state.on_copy_stream = False

    def upload_on_copy_stream(self, host: Tensor) -> Tensor:
        with self.copy_stream():
            x = self.upload(host)
        self._pass_between_streams(x, self._thread_state.stream, self._torch.current_stream())
        return x

    def download_on_copy_stream(self, x: Tensor) -> PendingCopy[Tensor]:
        compute_stream = self._torch.current_stream()
        with self.copy_stream():
            self._pass_between_streams(x, compute_stream, self._thread_state.stream)
            return self.download(x)

    def record_event(self) -> Callable[[], None]:
        event = self._new_event()
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def synchronize(self) -> None:
        self._torch.synchronize()
        self._torch.empty_cache()

    def _free_bytes(self) -> int:
        self.synchronize()
        return int(self._torch.mem_get_info(self.torch_device.index)[0])

    def _new_event(self) -> Any:
        return self._torch.Event()

    def _allocate_pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def _pass_between_streams(self, x: Tensor, producer: Any, consumer: Any) -> None:
        consumer.wait_stream(producer)
        # Stops the caching allocator from reusing `x` as soon as the producer has finished.
        x.record_stream(consumer)

    def _allocate_exported(self, num_bytes: int) -> tuple[Tensor, bytes]:
        """Allocates memory that other processes can map, and returns it with its IPC handle."""
        raise IpcUnavailable(f"Stoker has no way to share an {self.display_name}'s memory")

    def _map_imported(self, handle: bytes, num_bytes: int) -> Tensor:
        raise IpcUnavailable(f"Stoker has no way to share an {self.display_name}'s memory")

"""The device weight holder: the process that keeps an accelerator's weights and KV cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

import psutil
from msgspec import Struct

from stoker import system
from stoker.checkpoint import checksums
from stoker.errors import StokerError
from stoker.ipc import child
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import Checksums, FatalError
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.devices.accelerator import MEMORY_RELEASE_SECONDS, Accelerator, IpcUnavailable
from stoker.ops.reference.base import INIT_TIMEOUT_SECONDS
from stoker.weights import loader
from stoker.weights.sources import WeightSource
from stoker.worker.identity import Identity
from stoker.worker.kv_cache_memory import KVCacheMemory
from stoker.worker.setup import WorkerSetup

log = logging.getLogger(__name__)


class _WeightsExported(Struct, tag=True):
    """The device weight holder's report that it has loaded the weights."""

    ipc_handles: list[bytes]  # Empty if the device cannot share memory between processes.
    identity: Identity
    tensor_checksums: Checksums


class DeviceWeightHolder:
    """A child process that keeps the weights and the KV cache, and shares them by CUDA IPC.

    The weight holder cannot do that itself: once it had opened the device, its forks could not.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        device: Accelerator,
        sources: list[WeightSource],
        reading: Callable[[], AbstractContextManager[None]],
        link: child.SupervisorLink,
        *,
        waits_for_memory: bool,
    ) -> None:
        """Fork the process, and wait until it has loaded the weights, within `reading()`.

        After a sleep or an update, it first waits for the device's memory to become free.
        """
        self.is_running = True
        self._setup = setup
        self._device = device
        self._sources = sources
        parent_end, child_end = socket.socketpair()
        parent_pid = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            parent_end.close()
            link.control.close()
            hold = partial(self._load_and_hold, reading, waits_for_memory)
            child.run(hold, child_end.detach(), link.heartbeat.fd, parent_pid)
        child_end.close()
        self._channel = Channel[_WeightsExported | FatalError](
            parent_end, _WeightsExported | FatalError
        )
        try:
            report = self._channel.receive()
        except ChannelClosed:
            _, wait_status = os.waitpid(self.pid, 0)
            raise _holder_lost(os.waitstatus_to_exitcode(wait_status)) from None
        if isinstance(report, FatalError):
            link.control.send(report)
            raise ChannelClosed
        self._ipc_handles = report.ipc_handles
        self.identity = report.identity
        self.tensor_checksums = report.tensor_checksums

    def check_exit(self) -> None:
        """Note whether the process has ended, and raise if it failed.

        That ends the weight holder, and with it the workers, whose weights are gone.
        """
        if not self.is_running:
            return
        exited_pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
        if exited_pid:
            self.is_running = False
            self._ipc_handles = []
            if exit_code := os.waitstatus_to_exitcode(wait_status):
                raise _holder_lost(exit_code)

    def close(self) -> None:
        self._channel.close()

    def attach(self, heartbeat: Heartbeat, earlier_workers: set[int]) -> KVCacheMemory | None:
        """In a worker: map the shared memory, check what is free, and return the KV cache.

        If the memory cannot be shared, it loads weights of its own, and returns None.
        """
        setup = self._setup
        plan = setup.plan
        with heartbeat.keep_alive(INIT_TIMEOUT_SECONDS):
            self._device.open()
        kv_memory = self._import_memory()
        _wait_for_exit(earlier_workers, heartbeat)
        own_bytes = 0 if kv_memory else plan.weight_bytes + plan.kv_cache_bytes
        self._device.wait_for_free_memory(own_bytes + plan.activation_bytes, heartbeat.tick)
        if not kv_memory:
            with checksums.report_errors_as_changes():
                setup.load_matrices(self._sources, heartbeat.tick)
            checksums.compare(self.tensor_checksums, setup.tensor_checksums(self._sources))
        return kv_memory

    def _import_memory(self) -> KVCacheMemory | None:
        """Map the shared weights and KV cache into this process, if that is possible."""
        if not self._ipc_handles:
            return None
        try:
            with self._device.import_ipc(self._ipc_handles):
                for declared in self._setup.local_models:
                    loader.allocate_matrices(declared.spec)
                return self._setup.allocate_kv_memory()
        except IpcUnavailable as error:
            _warn_not_shared(error)
            self._channel.shutdown()  # The device weight holder then exits, and frees its memory.
            return None

    def _load_and_hold(
        self,
        reading: Callable[[], AbstractContextManager[None]],
        waits_for_memory: bool,
        link: child.SupervisorLink,
    ) -> None:
        """The main function of the process."""
        system.set_process_name("stoker-device")
        setup = self._setup
        sources = self._sources
        with link.heartbeat.keep_alive(INIT_TIMEOUT_SECONDS):
            self._device.open()
        if waits_for_memory:
            num_bytes = setup.plan.weight_bytes + setup.plan.kv_cache_bytes
            self._device.wait_for_free_memory(num_bytes, link.heartbeat.tick)
        try:
            with self._device.export_ipc() as ipc_handles:
                with reading():
                    identity = setup.load_matrices(sources, link.heartbeat.tick)
                self._kv_memory = setup.allocate_kv_memory()
                report = _WeightsExported(ipc_handles, identity, setup.tensor_checksums(sources))
                link.control.send(report)
        except IpcUnavailable as error:
            _warn_not_shared(error)
            # Each worker will load its own weights, and compare them with these checksums.
            with reading():
                identity = setup.digest_matrices(sources, link.heartbeat.tick)
            link.control.send(_WeightsExported([], identity, setup.tensor_checksums(sources)))
        else:
            with suppress(ChannelClosed):
                link.control.receive()


def _wait_for_exit(pids: set[int], heartbeat: Heartbeat) -> None:
    """Wait for killed workers to be gone. Until then their kernels may write to the KV cache."""
    deadline = time.monotonic() + MEMORY_RELEASE_SECONDS
    while alive := [pid for pid in pids if psutil.pid_exists(pid)]:
        if time.monotonic() > deadline:
            raise StokerError(
                f"An earlier worker, pid {alive[0]}, was killed and still has the device open.",
                "See the kernel's log for errors of the device's driver.",
            )
        heartbeat.tick()
        time.sleep(0.005)


def _warn_not_shared(error: IpcUnavailable) -> None:
    log.warning(
        "Each new worker will load the weights again, and start with an empty KV cache: %s.", error
    )


def _holder_lost(exit_code: int) -> StokerError:
    if exit_code < 0:
        how = f"was killed by signal {-exit_code}"
    else:
        how = f"exited with status {exit_code}"
    return StokerError(f"The process that kept the weights on the device {how}.")

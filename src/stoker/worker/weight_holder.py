"""The weight holder: the process that loads a rank's weights, and then only forks its workers.

A fork has the imports done and the weights in place, read-only and on huge pages. So a new worker
is ready in milliseconds, whatever the model's size, and never touches the checkpoint. Weights on an
accelerator are kept by one more child process, the device weight holder.
"""

import gc
import logging
import os
import select
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct

from stoker import system
from stoker.checkpoint import checksums
from stoker.checkpoint.tensors import has_shards
from stoker.errors import StokerError
from stoker.ipc import child
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import (
    Checksums,
    ChildExited,
    FatalError,
    ForkWorker,
    LoadWeights,
    MemoryPlanned,
    StartupInfo,
    WeightsLoaded,
    WorkerForked,
)
from stoker.ipc.heartbeat import Heartbeat, Phase
from stoker.ops.devices.accelerator import Accelerator, IpcUnavailable
from stoker.ops.reference.base import INIT_TIMEOUT_SECONDS
from stoker.weights import loader
from stoker.weights.sources import WeightSource
from stoker.worker.checkpoint_verifier import CheckpointVerifier
from stoker.worker.identity import Identity
from stoker.worker.main import run_worker
from stoker.worker.self_check import SelfCheckProcess
from stoker.worker.setup import WorkerSetup, set_up_worker

log = logging.getLogger(__name__)


class _WeightsExported(Struct, tag=True):
    """The device weight holder's report that it has loaded the weights."""

    ipc_handles: list[bytes]  # Empty if the device cannot share memory between processes.
    identity: Identity
    tensor_checksums: Checksums


class DeviceWeightHolder:
    """A child process that keeps the weights on the device, and shares them by CUDA IPC.

    The weight holder cannot do that itself: once it had opened the device, its forks could not.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        device: Accelerator,
        sources: list[WeightSource],
        verifier: CheckpointVerifier,
        link: child.SupervisorLink,
    ) -> None:
        """Fork the process, and wait until it has loaded the weights."""
        self._setup = setup
        self._device = device
        self._sources = sources
        parent_end, child_end = socket.socketpair()
        parent_pid = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            parent_end.close()
            link.control.close()
            hold = partial(self._load_and_hold, verifier)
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

    def on_exit(self, exit_code: int) -> None:
        """Note that the process has ended, and raise if it failed.

        That ends the weight holder, and with it the workers, whose weights are gone.
        """
        self._ipc_handles = []
        if exit_code:
            raise _holder_lost(exit_code)

    def attach_weights(self, heartbeat: Heartbeat) -> None:
        """In a worker: map the shared weights or else load its own, and check the free memory."""
        setup = self._setup
        plan = setup.plan
        with heartbeat.keep_alive(INIT_TIMEOUT_SECONDS):
            self._device.open()
        is_shared = self._import_weights()
        num_bytes = (
            plan.kv_cache_bytes + plan.activation_bytes + (0 if is_shared else plan.weight_bytes)
        )
        self._device.wait_for_free_memory(num_bytes, heartbeat.tick)
        if not is_shared:
            with checksums.report_errors_as_changes():
                setup.load_matrices(self._sources, heartbeat.tick)
            checksums.compare(self.tensor_checksums, setup.tensor_checksums(self._sources))

    def _import_weights(self) -> bool:
        """Map the shared weights into this process, and return whether that was possible."""
        try:
            with self._device.import_ipc(self._ipc_handles):
                if self._ipc_handles:
                    for declared in self._setup.local_models:
                        loader.allocate_matrices(declared.spec)
        except IpcUnavailable as error:
            _warn_not_shared(error)
            self._channel.shutdown()  # The device weight holder then exits, and frees its memory.
            return False
        return bool(self._ipc_handles)

    def _load_and_hold(self, verifier: CheckpointVerifier, link: child.SupervisorLink) -> None:
        """The main function of the process."""
        system.set_process_name("stoker-device")
        setup = self._setup
        sources = self._sources
        with link.heartbeat.keep_alive(INIT_TIMEOUT_SECONDS):
            self._device.open()
        try:
            with self._device.export_ipc() as ipc_handles:
                with verifier.reading():
                    identity = setup.load_matrices(sources, link.heartbeat.tick)
                report = _WeightsExported(ipc_handles, identity, setup.tensor_checksums(sources))
                link.control.send(report)
        except IpcUnavailable as error:
            _warn_not_shared(error)
            # Each worker will load its own weights, and compare them with these checksums.
            with verifier.reading():
                identity = setup.digest_matrices(sources, link.heartbeat.tick)
            link.control.send(_WeightsExported([], identity, setup.tensor_checksums(sources)))
        else:
            with suppress(ChannelClosed):
                link.control.receive()


def main(start: StartupInfo, link: child.SupervisorLink) -> None:
    """Plan memory, load the weights when the supervisor says so, and then fork workers."""
    system.set_process_name("stoker-holder")
    torch.set_num_threads(1)  # The kernels have their own thread pool, and two would compete.
    verifier = CheckpointVerifier(start)
    with verifier.reading():
        setup = set_up_worker(
            start.config, start.model_dirs, start.placement, wait_for_memory=start.is_restart
        )
    self_check = _start_self_check(start, setup, link)
    if self_check and not all(has_shards(Path(each)) for each in start.model_dirs):
        self_check.wait()  # Or a refusal would come after the whole download.
    link.control.send(MemoryPlanned(setup.model_info, setup.plan))
    load = link.expect(LoadWeights)
    if load.plan:
        setup = setup.with_plan(load.plan)
    verifier.check_download(load.model_dirs)
    with verifier.reading():
        if load.check_only:
            _check_headers(setup, load)
            loaded, device_holder = WeightsLoaded(), None
        else:
            loaded, device_holder = _load(
                setup, setup.open_weights(load.model_dirs), verifier, link
            )
    if self_check:
        self_check.wait()
    gc.freeze()  # Otherwise each collection would walk all of torch, and copy the pages it touched.
    link.heartbeat.set_phase(Phase.WAITING)
    link.control.send(loaded)
    _fork_workers(setup, device_holder, link)


def _start_self_check(
    start: StartupInfo, setup: WorkerSetup, link: child.SupervisorLink
) -> SelfCheckProcess | None:
    """Start to check the models on the Transformers backend, once for the whole server.

    The server serves only after the first load of every rank, and so after this check.
    """
    if start.placement.rank > 0 or start.is_restart:
        return None
    hf_configs = [
        declared.hf_config
        for declared, model in zip(setup.declared_models, start.config.models, strict=True)
        if declared.uses_transformers(model)
    ]
    return SelfCheckProcess(hf_configs, link) if hf_configs else None


def _check_headers(setup: WorkerSetup, load: LoadWeights) -> None:
    """Check the headers of the checkpoints that are present, and load nothing."""
    present = [
        index for index in range(len(load.model_dirs)) if index not in load.models_without_weights
    ]
    declared = [setup.declared_models[index] for index in present]
    replace(setup, declared_models=declared).open_weights(
        [load.model_dirs[index] for index in present]
    )


def _load(
    setup: WorkerSetup,
    sources: list[WeightSource],
    verifier: CheckpointVerifier,
    link: child.SupervisorLink,
) -> tuple[WeightsLoaded, DeviceWeightHolder | None]:
    link.heartbeat.set_phase(Phase.LOADING)
    tick = link.heartbeat.tick
    device = setup.model.ops.device
    device_holder = None
    setup.read_tensors(sources, tick)
    if isinstance(device, Accelerator):
        device_holder = DeviceWeightHolder(setup, device, sources, verifier, link)
        identity = device_holder.identity
        tensor_checksums = device_holder.tensor_checksums
    else:
        identity = setup.load_matrices(sources, tick)
        tensor_checksums = setup.tensor_checksums(sources)
    confirmed = verifier.confirm(setup, sources, tensor_checksums, tick)
    return WeightsLoaded(
        identity.store, identity.fingerprint, confirmed, identity.model
    ), device_holder


def _fork_workers(
    setup: WorkerSetup, device_holder: DeviceWeightHolder | None, link: child.SupervisorLink
) -> None:
    """Fork a worker whenever the supervisor asks, and tell it when one exits."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children = {device_holder.pid} if device_holder else set()
    worker_main = partial(
        run_worker, setup, device_holder.attach_weights if device_holder else None
    )
    holder_pid = os.getpid()
    while True:
        for message in link.control.receive_pending():
            assert isinstance(message, ForkWorker), message
            control_fd = link.control.take_fd()
            heartbeat_fd = link.control.take_fd()
            if (pid := os.fork()) == 0:
                link.control.close()
                child.run(worker_main, control_fd, heartbeat_fd, parent=holder_pid)
            children.add(pid)
            os.close(control_fd)
            os.close(heartbeat_fd)
            link.control.send(WorkerForked(message.generation, pid))
        for pid in list(children):
            # This does not block: a worker that will not die must not hold up its successor.
            exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                children.remove(pid)
                exit_code = os.waitstatus_to_exitcode(wait_status)
                if device_holder and pid == device_holder.pid:
                    device_holder.on_exit(exit_code)
                else:
                    link.control.send(ChildExited(pid, exit_code))
        readable, _, _ = select.select([wakeup_reader, link.control.fileno()], [], [])
        if wakeup_reader in readable:
            os.read(wakeup_reader, 4096)


def _warn_not_shared(error: IpcUnavailable) -> None:
    log.warning("Each new worker will load the weights again: %s.", error)


def _holder_lost(exit_code: int) -> StokerError:
    if exit_code < 0:
        how = f"was killed by signal {-exit_code}"
    else:
        how = f"exited with status {exit_code}"
    return StokerError(f"The process that kept the weights on the device {how}.")

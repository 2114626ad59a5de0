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

import torch
from msgspec import Struct

from stoker import child, system
from stoker.channel import Channel, Closed
from stoker.checkpoint import checksums
from stoker.control import Checksums, Exited, Failed, Fork, Forked, Load, Loaded, Planned, Start
from stoker.errors import StokerError
from stoker.ops.cards.accelerator import Accelerator, Unshared
from stoker.ops.reference.base import OPENING_SECONDS
from stoker.pulse import Phase, Pulse
from stoker.replica.identity import Identity
from stoker.replica.main import run_worker
from stoker.replica.startup import Prepared, prepare
from stoker.replica.verifier import Verifier
from stoker.weights import loader
from stoker.weights.sources import Source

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
        setup: Prepared,
        device: Accelerator,
        sources: list[Source],
        verifier: Verifier,
        link: child.Link,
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
            child.run(hold, child_end.detach(), link.pulse.descriptor, parent_pid)
        child_end.close()
        self._channel = Channel[_WeightsExported | Failed](parent_end, _WeightsExported | Failed)
        try:
            report = self._channel.receive()
        except Closed:
            _, wait_status = os.waitpid(self.pid, 0)
            raise _holder_lost(os.waitstatus_to_exitcode(wait_status)) from None
        if isinstance(report, Failed):
            link.control.send(report)
            raise Closed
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

    def attach_weights(self, heartbeat: Pulse) -> None:
        """In a worker: map the shared weights or else load its own, and check the free memory."""
        setup = self._setup
        plan = setup.plan
        with heartbeat.vouching(OPENING_SECONDS):
            self._device.open()
        is_shared = self._import_weights()
        num_bytes = plan.cache + plan.activations + (0 if is_shared else plan.weights)
        self._device.await_memory(num_bytes, heartbeat.tick)
        if not is_shared:
            with checksums.read_before():
                setup.load_matrices(self._sources, heartbeat.tick)
            checksums.compare(self.tensor_checksums, setup.tensor_checksums(self._sources))

    def _import_weights(self) -> bool:
        """Map the shared weights into this process, and return whether that was possible."""
        try:
            with self._device.borrowing(self._ipc_handles):
                if self._ipc_handles:
                    for declared in self._setup.local_models:
                        loader.place_matrices(declared.blueprint)
        except Unshared as error:
            _warn_not_shared(error)
            self._channel.hang_up()  # The device weight holder then exits, and frees its memory.
            return False
        return bool(self._ipc_handles)

    def _load_and_hold(self, verifier: Verifier, link: child.Link) -> None:
        """The main function of the process."""
        system.name_process("stoker-device")
        setup = self._setup
        sources = self._sources
        with link.pulse.vouching(OPENING_SECONDS):
            self._device.open()
        try:
            with self._device.lending() as ipc_handles:
                with verifier.reading():
                    identity = setup.load_matrices(sources, link.pulse.tick)
                report = _WeightsExported(ipc_handles, identity, setup.tensor_checksums(sources))
                link.control.send(report)
        except Unshared as error:
            _warn_not_shared(error)
            # Each worker will load its own weights, and compare them with these checksums.
            with verifier.reading():
                identity = setup.digest_matrices(sources, link.pulse.tick)
            link.control.send(_WeightsExported([], identity, setup.tensor_checksums(sources)))
        else:
            with suppress(Closed):
                link.control.receive()


def main(start: Start, link: child.Link) -> None:
    """Plan memory, load the weights when the supervisor says so, and then fork workers."""
    system.name_process("stoker-holder")
    torch.set_num_threads(1)  # The kernels have their own thread pool, and two would compete.
    verifier = Verifier(start)
    with verifier.reading():
        setup = prepare(start.config, start.folders, start.post, patient=start.again)
    link.control.send(Planned(setup.facts, setup.plan))
    load = link.expect(Load)
    if load.plan:
        setup = setup.with_plan(load.plan)
    verifier.downloaded(load.folders)
    with verifier.reading():
        if load.only_check:
            _check_headers(setup, load)
            loaded, device_holder = Loaded(), None
        else:
            loaded, device_holder = _load(setup, setup.open_weights(load.folders), verifier, link)
    gc.freeze()  # Otherwise each collection would walk all of torch, and copy the pages it touched.
    link.pulse.enter(Phase.WAITING)
    link.control.send(loaded)
    _fork_workers(setup, device_holder, link)


def _check_headers(setup: Prepared, load: Load) -> None:
    """Check the headers of the checkpoints that are present, and load nothing."""
    present = [index for index in range(len(load.folders)) if index not in load.absent]
    declared = [setup.parts[index] for index in present]
    replace(setup, parts=declared).open_weights([load.folders[index] for index in present])


def _load(
    setup: Prepared, sources: list[Source], verifier: Verifier, link: child.Link
) -> tuple[Loaded, DeviceWeightHolder | None]:
    link.pulse.enter(Phase.LOADING)
    tick = link.pulse.tick
    device = setup.model.ops.card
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
    return Loaded(identity.store, identity.fingerprint, confirmed, identity.model), device_holder


def _fork_workers(
    setup: Prepared, device_holder: DeviceWeightHolder | None, link: child.Link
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
        for message in link.control.pending():
            assert isinstance(message, Fork), message
            control_fd = link.control.descriptor()
            heartbeat_fd = link.control.descriptor()
            if (pid := os.fork()) == 0:
                link.control.close()
                child.run(worker_main, control_fd, heartbeat_fd, parent=holder_pid)
            children.add(pid)
            os.close(control_fd)
            os.close(heartbeat_fd)
            link.control.send(Forked(message.serial, pid))
        for pid in list(children):
            # This does not block: a worker that will not die must not hold up its successor.
            exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                children.remove(pid)
                exit_code = os.waitstatus_to_exitcode(wait_status)
                if device_holder and pid == device_holder.pid:
                    device_holder.on_exit(exit_code)
                else:
                    link.control.send(Exited(pid, exit_code))
        readable, _, _ = select.select([wakeup_reader, link.control.fileno()], [], [])
        if wakeup_reader in readable:
            os.read(wakeup_reader, 4096)


def _warn_not_shared(error: Unshared) -> None:
    log.warning("Each new worker will load the weights again: %s.", error)


def _holder_lost(exit_code: int) -> StokerError:
    if exit_code < 0:
        how = f"was killed by signal {-exit_code}"
    else:
        how = f"exited with status {exit_code}"
    return StokerError(f"The process that kept the weights on the device {how}.")

"""The weight holder: the process that loads a rank's weights, and then only forks its workers.

A fork has the imports done and the weights in place, read-only and on huge pages. So a new worker
is ready in milliseconds, whatever the model's size, and never touches the checkpoint. The KV cache
is shared with the forks, so it outlives them too. On an accelerator, both are kept by one more
child process, the device weight holder.

Updated weights are loaded by a successor: a fork that becomes the supervisor's child. The old
weight holder serves meanwhile, and whichever of the two is not needed afterwards is killed.
"""

import gc
import mmap
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch

from stoker import system
from stoker.checkpoint.checksums import FilesChanged
from stoker.checkpoint.tensors import has_shards
from stoker.errors import StokerError
from stoker.ipc import child
from stoker.ipc.control_messages import (
    ChildExited,
    ForkSuccessor,
    ForkWorker,
    LoadWeights,
    MeasureMemory,
    MemoryMeasured,
    MemoryPlanned,
    ReleaseMemory,
    ShardChecksums,
    StartupInfo,
    SuccessorForked,
    UpdatedWeights,
    WeightsLoaded,
    WorkerForked,
)
from stoker.ipc.heartbeat import Heartbeat, Phase
from stoker.ops.devices.accelerator import MEMORY_RELEASE_SECONDS, Accelerator
from stoker.scheduler.block_record import BlockRecord
from stoker.weights.sources import WeightSource
from stoker.worker.checkpoint_verifier import CheckpointVerifier
from stoker.worker.device_holder import DeviceWeightHolder
from stoker.worker.identity import Identity
from stoker.worker.main import KeptCache, run_worker
from stoker.worker.self_check import SelfCheckProcess
from stoker.worker.setup import WorkerSetup, set_up_worker
from stoker.worker.updated_weights import WeightUpdate, adopt_config

_POLL_SECONDS = 0.001


def main(start: StartupInfo, link: child.SupervisorLink) -> child.Entry:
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
    link.control.send(MemoryPlanned(setup.model_info, setup.plan, setup.model.ops.device.is_host))
    return WeightHolder(setup, link, start.shard_checksums, verifier, self_check).serve()


class WeightHolder:
    """Carries out the supervisor's commands for one rank."""

    def __init__(
        self,
        setup: WorkerSetup,
        link: child.SupervisorLink,
        first_load: ShardChecksums | None,
        verifier: CheckpointVerifier,
        self_check: SelfCheckProcess | None = None,
    ) -> None:
        self._setup = setup
        self._link = link
        self._first_load = first_load
        self._verifier = verifier
        self._self_check = self_check
        self._workers: set[int] = set()
        self._kept: KeptCache | None = None
        self._staged_mappings: list[mmap.mmap] = []
        self._identity: Identity | None = None
        self._device_holder: DeviceWeightHolder | None = None
        self._start_device_holder: Callable[[], DeviceWeightHolder] | None = None

    def serve(self) -> child.Entry:
        """Handle commands, and report the exits of workers. This returns only in a successor."""
        control = self._link.control
        wakeup_reader, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            for message in control.receive_pending():
                match message:
                    case LoadWeights():
                        self._load(message)
                    case ForkWorker():
                        self._fork_worker(message)
                    case MeasureMemory():
                        control.send(self._measure_memory())
                    case ReleaseMemory(discards_weights):
                        self._release_memory(discards_weights)
                        control.send(self._measure_memory())
                    case ForkSuccessor():
                        if entry := self._fork_successor():
                            signal.set_wakeup_fd(-1)
                            os.close(wakeup_reader)
                            os.close(wakeup_writer)
                            return entry
            self._reap_children()
            readable, _, _ = select.select([wakeup_reader, control.fileno()], [], [])
            if wakeup_reader in readable:
                os.read(wakeup_reader, 4096)

    def _load(self, load: LoadWeights) -> None:
        if load.plan:
            self._setup = self._setup.with_plan(load.plan)
        heartbeat = self._link.heartbeat
        heartbeat.set_phase(Phase.LOADING)
        if load.updated:
            with system.preferring_oom_kill():  # So that it is not the weights in use that die.
                loaded = self._load_update(load, load.updated)
        else:
            loaded = self._load_checkpoint(load)
        if self._self_check:
            self._self_check.wait()
        self._first_load = loaded.shard_checksums
        loaded.model_info = self._setup.model_info
        gc.freeze()  # Otherwise each collection would walk all of torch, and copy its pages.
        system.trim_heap()
        heartbeat.set_phase(Phase.WAITING)
        self._link.control.send(loaded)

    def _load_checkpoint(self, load: LoadWeights) -> WeightsLoaded:
        setup, verifier = self._setup, self._verifier
        verifier.check_download(load.model_dirs)
        with verifier.reading():
            if load.check_only:
                _check_headers(setup, load)
                return WeightsLoaded()
            sources = setup.open_weights(load.model_dirs)
            identity = self._read(sources, verifier.reading, load.defers_device)
            if self._device_holder:
                read = self._device_holder.tensor_checksums
            else:
                read = setup.tensor_checksums(sources)
            confirmed = verifier.confirm(setup, sources, read, self._link.heartbeat.tick)
        return WeightsLoaded(identity.store, identity.fingerprint, confirmed, identity.model)

    def _load_update(self, load: LoadWeights, weights: UpdatedWeights) -> WeightsLoaded:
        assert self._first_load is not None
        heartbeat = self._link.heartbeat
        if weights.config_path:
            adopt_config(self._setup, Path(weights.config_path), self._link)
        update = WeightUpdate(self._setup, weights, load.model_dirs)
        identity = self._read(update.sources, nullcontext, load.defers_device)
        update.verify_checkpoint(self._first_load.tensors, heartbeat.tick)
        if self._setup.placement.rank == 0:
            with heartbeat.keep_alive(MEMORY_RELEASE_SECONDS):
                self._staged_mappings = update.map_staged_files()
        return WeightsLoaded(
            identity.store,
            identity.fingerprint,
            self._first_load,
            identity.model,
            update.used_paths,
            update.uses_checkpoint,
        )

    def _read(
        self,
        sources: list[WeightSource],
        reading: Callable[[], AbstractContextManager[None]],
        defers_device: bool,
    ) -> Identity:
        """Load the weights. If an accelerator is deferred, its matrices are only checked."""
        setup, link = self._setup, self._link
        device = setup.model.ops.device
        setup.read_tensors(sources, link.heartbeat.tick)
        if not isinstance(device, Accelerator):
            return setup.load_matrices(sources, link.heartbeat.tick)
        start = partial(DeviceWeightHolder, setup, device, sources, reading, link)
        self._start_device_holder = partial(start, waits_for_memory=True)
        if defers_device:
            self._identity = setup.digest_matrices(sources, link.heartbeat.tick)
        else:
            self._device_holder = start(waits_for_memory=False)
            self._identity = self._device_holder.identity
        return self._identity

    def _fork_worker(self, message: ForkWorker) -> None:
        setup, control = self._setup, self._link.control
        # Two workers must never share the KV cache, and the supervisor may not know every pid.
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)
        if self._start_device_holder and not self._device_holder:
            self._device_holder = self._start_device_holder()
            if self._device_holder.identity != self._identity:
                raise FilesChanged("the weights have other content.")
        if not (self._kept and message.adopts_cache):
            record = BlockRecord(setup.plan, setup.config.scheduler.max_num_seqs)
            memory = None if self._device_holder else setup.allocate_kv_memory()
            self._kept = KeptCache(record, memory)
        control_fd = control.take_fd()
        heartbeat_fd = control.take_fd()
        holder_pid = os.getpid()
        if (pid := os.fork()) == 0:
            control.close()
            attach = partial(
                _attach_cache, self._kept, self._device_holder, self._workers, message.adopts_cache
            )
            child.run(partial(run_worker, setup, attach), control_fd, heartbeat_fd, holder_pid)
        self._workers.add(pid)
        os.close(control_fd)
        os.close(heartbeat_fd)
        control.send(WorkerForked(message.generation, pid))

    def _fork_successor(self) -> child.Entry | None:
        """Fork twice, so that the supervisor adopts the successor. Returns None in this process."""
        link, ops = self._link, self._setup.model.ops
        control_fd = link.control.take_fd()
        heartbeat_fd = link.control.take_fd()
        supervisor_pid = os.getppid()
        if ops.device.is_host:
            ops.finalize_weights()  # A weight holder that has loaded nothing still has threads.
        if pid := os.fork():
            os.close(control_fd)
            os.close(heartbeat_fd)
            os.waitpid(pid, 0)
            return None
        first_fork_pid = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == first_fork_pid:
            time.sleep(_POLL_SECONDS)
        link.control.close()
        link.heartbeat.close()
        if self._device_holder:
            self._device_holder.close()
        self._kept = None
        self._unload()
        run = partial(_run_successor, self._setup, self._first_load, self._verifier)
        return child.Entry(run, control_fd, heartbeat_fd, supervisor_pid)

    def _unload(self) -> None:
        self._staged_mappings = []
        self._start_device_holder = None
        self._setup.unload_weights()

    def _release_memory(self, discards_weights: bool) -> None:
        """End the workers, and free the KV cache and all of an accelerator's memory."""
        if device_holder := self._device_holder:
            self._device_holder = None
            device_holder.close()
            if device_holder.is_running:
                self._workers.add(device_holder.pid)
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + MEMORY_RELEASE_SECONDS
        while self._workers and time.monotonic() < deadline:
            self._workers = {pid for pid in self._workers if not os.waitpid(pid, os.WNOHANG)[0]}
            self._link.heartbeat.tick()
            time.sleep(_POLL_SECONDS)
        self._kept = None
        if discards_weights:
            self._unload()
        system.trim_heap()

    def _measure_memory(self) -> MemoryMeasured:
        host_bytes = 0
        holder = psutil.Process()
        for process in (holder, *holder.children(recursive=True)):
            with suppress(psutil.Error):
                host_bytes += process.memory_full_info().pss
        plan = self._setup.plan
        device_bytes = plan.used_bytes - plan.runtime_bytes
        return MemoryMeasured(host_bytes, device_bytes if self._device_holder else 0)

    def _reap_children(self) -> None:
        """This does not block: a worker that will not die must not hold up the next one."""
        for pid in list(self._workers):
            exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                self._workers.discard(pid)
                self._link.control.send(ChildExited(pid, os.waitstatus_to_exitcode(wait_status)))
        if self._device_holder:
            self._device_holder.check_exit()


def _run_successor(
    setup: WorkerSetup,
    first_load: ShardChecksums | None,
    verifier: CheckpointVerifier,
    link: child.SupervisorLink,
) -> child.Entry:
    link.control.send(SuccessorForked(os.getpid()))
    return WeightHolder(setup, link, first_load, verifier).serve()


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


def _attach_cache(
    kept: KeptCache,
    device_holder: DeviceWeightHolder | None,
    earlier_workers: set[int],
    adopts_cache: bool,
    heartbeat: Heartbeat,
) -> KeptCache:
    """In a new worker: get the KV cache, and on an accelerator the weights too."""
    if device_holder is None:
        return kept
    memory = device_holder.attach(heartbeat, earlier_workers)
    if adopts_cache and memory is None:
        raise StokerError(
            "The previous worker's KV cache cannot be mapped.",
            "The next worker starts with an empty one.",
        )
    return kept._replace(memory=memory)

"""The weight holder: the process that loads a rank's weights, and then only forks its workers.

A fork has the imports done and the weights in place, read-only and on huge pages. So a new worker
is ready in milliseconds, whatever the model's size, and never touches the checkpoint. The KV cache
is shared with the forks, so it outlives them too. On an accelerator, both are kept by one more
child process, the device weight holder.
"""

import gc
import os
import select
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stoker import system
from stoker.checkpoint.tensors import has_shards
from stoker.errors import StokerError
from stoker.ipc import child
from stoker.ipc.control_messages import (
    ChildExited,
    ForkWorker,
    LoadWeights,
    MemoryPlanned,
    StartupInfo,
    WeightsLoaded,
    WorkerForked,
)
from stoker.ipc.heartbeat import Heartbeat, Phase
from stoker.ops.devices.accelerator import Accelerator
from stoker.scheduler.block_record import BlockRecord
from stoker.weights.sources import WeightSource
from stoker.worker.checkpoint_verifier import CheckpointVerifier
from stoker.worker.device_holder import DeviceWeightHolder
from stoker.worker.main import KeptCache, run_worker
from stoker.worker.self_check import SelfCheckProcess
from stoker.worker.setup import WorkerSetup, set_up_worker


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
    workers: set[int] = set()
    other_children = {device_holder.pid} if device_holder else set()
    kept: KeptCache | None = None
    holder_pid = os.getpid()
    while True:
        for message in link.control.receive_pending():
            assert isinstance(message, ForkWorker), message
            control_fd = link.control.take_fd()
            heartbeat_fd = link.control.take_fd()
            # Two workers must never share the KV cache, and the supervisor may not know every pid.
            for pid in workers:
                os.kill(pid, signal.SIGKILL)
            if not (kept and message.adopts_cache):
                record = BlockRecord(setup.plan, setup.config.scheduler.max_num_seqs)
                kept = KeptCache(record, None if device_holder else setup.allocate_kv_memory())
            if (pid := os.fork()) == 0:
                link.control.close()
                attach = partial(_attach_cache, kept, device_holder, workers, message.adopts_cache)
                child.run(partial(run_worker, setup, attach), control_fd, heartbeat_fd, holder_pid)
            workers.add(pid)
            os.close(control_fd)
            os.close(heartbeat_fd)
            link.control.send(WorkerForked(message.generation, pid))
        for pid in workers | other_children:
            # This does not block: a worker that will not die must not hold up its successor.
            exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                workers.discard(pid)
                other_children.discard(pid)
                exit_code = os.waitstatus_to_exitcode(wait_status)
                if device_holder and pid == device_holder.pid:
                    device_holder.on_exit(exit_code)
                else:
                    link.control.send(ChildExited(pid, exit_code))
        readable, _, _ = select.select([wakeup_reader, link.control.fileno()], [], [])
        if wakeup_reader in readable:
            os.read(wakeup_reader, 4096)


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

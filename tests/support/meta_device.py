"""Steps on the meta device: every shape and launch is real, and no value exists."""

from array import array
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton

import stoker.ops
from stoker.config import CacheConfig, Config, DeviceConfig, ModelConfig, SchedulerConfig
from stoker.intmath import ceil_div
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface import Device, PendingCopy
from stoker.scheduler.output import BlockTables, TokenBatch
from stoker.weights import loader
from stoker.worker.setup import set_up_worker

BLOCKS = 1024


class MetaDevice(Device):
    is_host, supports_graphs, torch_device, num_compute_units = (
        False,
        True,
        torch.device("meta"),
        132,
    )

    def __init__(self, capability):
        self.compute_capability = capability

    def allocate(self, num_bytes):
        return torch.empty(num_bytes, dtype=torch.uint8, device="meta")

    def upload(self, host, into=None):
        assert host.device.type == "cpu"
        return torch.empty(host.shape, dtype=host.dtype, device="meta") if into is None else into

    def download(self, x):
        return PendingCopy(lambda: False, lambda: x.cpu())


def prepare_on_meta(
    directory, *, kind="cuda", capability=90, invariant=False, cache=None, lora=None, **model
):
    config = Config(
        model=ModelConfig(
            name=str(directory), dummy_weights=True, **{"max_model_len": 8192} | model
        ),
        device=DeviceConfig(device_type=kind, batch_invariant=invariant, memory_bytes=1 << 42),
        cache=CacheConfig(num_gpu_blocks_override=BLOCKS, cache_dtype=cache),
        scheduler=SchedulerConfig(max_num_seqs=256),
        lora=lora,
    )
    with (
        patch.object(stoker.ops, "_make_accelerator", lambda *_: MetaDevice(capability)),
        patch.object(stoker.ops, "import_torch_npu"),
        patch.object(stoker.ops, "_make_cpu_ops"),
    ):
        setup = set_up_worker(config, [directory])
    (source,), spec = setup.open_weights([directory]), setup.declared_models[0].spec
    loader.read_tensors(spec, source, lambda: None)
    return setup


def allocate(setup):
    loader.allocate_matrices(setup.declared_models[0].spec)
    setup.initialize_cache(Heartbeat())


def open_runner(setup):
    allocate(setup)
    return setup.make_forward_runner()


def make_batch(setup, *ranges):
    """A batch with a row for each pair of a start and a stop."""
    starts = [start for start, _ in ranges]
    stops = [stop for _, stop in ranges]
    batch = TokenBatch(starts, stops, array("i", [1] * (sum(stops) - sum(starts))), {})
    if setup.config.lora:
        batch.lora_slots = [0] * len(ranges)
    for group_id, group in enumerate(setup.plan.kv_cache_groups):
        if group.is_recurrent:
            batch.state_sources = [0] * len(ranges)
            batch.state_writes = [{stop: 0} for stop in stops]
        else:  # All rows share one block table.
            block_ids = array("i", range(ceil_div(max(stops), setup.plan.block_size)))
            batch.block_tables[group_id] = BlockTables(block_ids, [0] * len(ranges))
    return batch


@contextmanager
def targeting(capability):
    """Makes Triton compile for this compute capability, with no driver."""
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return capability  # Its caches are by device.

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    with patch.object(triton.runtime.driver, "_active", Driver()):
        yield

"""Steps on the meta device: every shape and launch is real, and no value exists."""

from array import array
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton

import stoker.ops
from stoker.config import CacheConfig, Config, DeviceConfig, ModelConfig, SchedulerConfig
from stoker.intmath import ceil_div
from stoker.ops.interface import Card, Copy
from stoker.pulse import Pulse
from stoker.replica.startup import prepare
from stoker.scheduler.output import BlockTables, TokenBatch
from stoker.weights import loader

BLOCKS = 1024


class MetaCard(Card):
    is_host, captures, device, cores = False, True, torch.device("meta"), 132

    def __init__(self, capability):
        self.capability = capability

    def allocate(self, count):
        return torch.empty(count, dtype=torch.uint8, device="meta")

    def upload(self, host, into=None):
        assert host.device.type == "cpu"
        return torch.empty(host.shape, dtype=host.dtype, device="meta") if into is None else into

    def download(self, x):
        return Copy(lambda: False, lambda: x.cpu())


def prepare_dry(folder, *, kind="cuda", capability=90, invariant=False, cache=None, **model):
    config = Config(
        model=ModelConfig(name=str(folder), dummy_weights=True, **{"max_len": 8192} | model),
        device=DeviceConfig(kind=kind, invariant=invariant, memory=1 << 42),
        cache=CacheConfig(blocks=BLOCKS, dtype=cache),
        scheduler=SchedulerConfig(max_seqs=256),
    )
    with (
        patch.object(stoker.ops, "_card", lambda *_: MetaCard(capability)),
        patch.object(stoker.ops, "import_torch_npu"),
        patch.object(stoker.ops, "_native"),
    ):
        prepared = prepare(config, [folder])
    (source,), blueprint = prepared.open_weights([folder]), prepared.parts[0].blueprint
    loader.read_tensors(blueprint, source, lambda: None)
    return prepared


def open_dry(prepared):
    loader.place_matrices(prepared.parts[0].blueprint)
    prepared.open_caches(Pulse())
    return prepared.runner()


def make_batch(prepared, *ranges):
    """A batch with a row for each pair of a start and a stop."""
    starts = [start for start, _ in ranges]
    stops = [stop for _, stop in ranges]
    batch = TokenBatch(starts, stops, array("i", [1] * (sum(stops) - sum(starts))), {})
    for group_id, group in enumerate(prepared.plan.pools):
        if group.recurrent:
            batch.state_sources = [0] * len(ranges)
            batch.state_writes = [{stop: 0} for stop in stops]
        else:  # All rows share one block table.
            block_ids = array("i", range(ceil_div(max(stops), prepared.plan.block_size)))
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

"""Steps on the meta device: every shape and launch is real, and no value exists."""

from array import array
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton

import stoker.ops
from stoker.config import CacheConfig, Config, DeviceConfig, ModelConfig, SchedulerConfig
from stoker.ops.interface import Card, Copy
from stoker.pulse import Pulse
from stoker.replica.startup import prepare
from stoker.scheduler.sequence import Sequence, Slots, Span, Table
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


def spans(prepared, *runs):
    """Each run is a start and a stop."""
    made = []
    for start, stop in runs:
        sequence = Sequence(0, [1] * stop)
        for number, pool in enumerate(prepared.plan.pools):
            if pool.recurrent:
                sequence.slots = Slots(0, 0, {stop: 0})
            else:
                sequence.tables[number] = Table(array("i", range(-(-stop // 16))))
        made.append(Span(sequence, start, stop))
    return made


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

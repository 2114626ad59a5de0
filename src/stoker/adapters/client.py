"""Starts the helper processes that read adapters, and waits for their answers."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle

from msgspec import structs

from stoker import system
from stoker.adapters.limits import BadAdapter, check_module, describe_lack_of_room
from stoker.adapters.protocol import AdapterRead, AdapterRefused, FromReader, ReadAdapters
from stoker.config import Config, LoraModule
from stoker.intmath import ceil_div
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.lora_messages import LoraSupport

MIN_STALL_SECONDS = 30  # The helper's imports report no progress, and may include torch.
EXIT_SECONDS = 1
ADAPTERS_PER_HELPER = 32  # Starting another helper takes about as long as reading this many.
MAX_HELPERS = 8

_STDERR = 2


def read_adapters(
    modules: Sequence[LoraModule], config: Config, support: LoraSupport, max_bytes: int
) -> Iterator[tuple[LoraModule, PackedAdapter, int]]:
    """Yield each adapter in order, with the fd of its anonymous file, which the caller must close.

    This blocks. It raises `BadAdapter` at the first that is refused or that makes no progress, or
    that takes them past `max_bytes` together.
    """
    for module in modules:
        check_module(module)
    count = min(ceil_div(len(modules), ADAPTERS_PER_HELPER), system.usable_cores(), MAX_HELPERS)
    digests: set[bytes] = set()  # Equal adapters are kept once.
    with ExitStack() as stack:
        channels = [stack.enter_context(_start_helper()) for _ in range(count)]
        for index, channel in enumerate(channels):
            _send_job(channel, modules[index::count], config, support, max_bytes)
        stall_seconds = max(config.stall_timeout_seconds, MIN_STALL_SECONDS)
        for module, channel in zip(modules, cycle(channels)):
            packed = _receive_adapter(channel, module.name, stall_seconds)
            if packed.digest not in digests:
                if packed.num_bytes > max_bytes:
                    raise BadAdapter(
                        module.name, describe_lack_of_room(packed.num_bytes, max_bytes)
                    )
                digests.add(packed.digest)
                max_bytes -= packed.num_bytes
            yield module, packed, channel.take_fd()


def _send_job(
    channel: Channel[FromReader],
    modules: Sequence[LoraModule],
    config: Config,
    support: LoraSupport,
    max_bytes: int,
) -> None:
    assert config.lora
    paths = [module.path for module in modules]
    lora_config = structs.replace(config.lora, modules=())
    with suppress(ChannelClosed):  # Receiving reports that.
        channel.send(ReadAdapters(paths, support, lora_config, config.model.hub, max_bytes))


def _receive_adapter(
    channel: Channel[FromReader], name: str, stall_seconds: float
) -> PackedAdapter:
    is_downloading = False
    while True:
        try:
            message = channel.receive() if is_downloading else channel.receive_within(stall_seconds)
        except ChannelClosed:
            raise BadAdapter(name, "The process that read it has died. See the log.") from None
        if message is None:
            raise BadAdapter(
                name,
                f"Reading it made no progress for {stall_seconds:g} s. Its disk has stalled, or a "
                "pattern in its config is too slow to match.",
            )
        if isinstance(message, AdapterRefused):
            raise BadAdapter(name, message.reason)
        if isinstance(message, AdapterRead):
            if not channel.has_fd:
                raise BadAdapter(name, "This process has too many open files.")
            return message.packed
        is_downloading = message.is_downloading


@contextmanager
def _start_helper() -> Iterator[Channel[FromReader]]:
    own_end, child_end = socket.socketpair()
    with closing(Channel[FromReader](own_end, FromReader)) as channel:
        with child_end:
            fd = child_end.fileno()
            helper = subprocess.Popen(
                [sys.executable, "-P", "-m", "stoker.adapters.reader", str(fd), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[fd],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        try:
            yield channel
        finally:
            helper.kill()
            with suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
                helper.wait(EXIT_SECONDS)

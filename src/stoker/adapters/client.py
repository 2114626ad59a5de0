"""Starts the helper process that reads adapters, and waits for its answers."""

import os
import socket
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from msgspec import structs

from stoker.adapters.limits import BadAdapter, check_module
from stoker.adapters.protocol import AdapterRead, AdapterRefused, FromReader, ReadAdapters
from stoker.config import Config, LoraModule
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.lora_messages import LoraSupport

MIN_STALL_SECONDS = 30  # The helper's imports report no progress, and may include torch.
EXIT_SECONDS = 1

_STDERR = 2


def read_adapters(
    modules: Sequence[LoraModule], config: Config, support: LoraSupport, max_bytes: int
) -> Generator[tuple[LoraModule, PackedAdapter, int], None, None]:
    """Yield each adapter with the fd of its anonymous file, which the caller must close.

    This blocks. It raises `BadAdapter` at the first that is refused or that makes no progress.
    """
    assert config.lora
    if not modules:
        return
    for module in modules:
        check_module(module)
    stall_seconds = max(config.stall_timeout_seconds, MIN_STALL_SECONDS)
    paths = [module.path for module in modules]
    lora_config = structs.replace(config.lora, modules=())
    with _start_helper() as channel:
        with suppress(ChannelClosed):  # Receiving reports that.
            channel.send(ReadAdapters(paths, support, lora_config, config.model.hub, max_bytes))
        for module in modules:
            yield module, _receive_adapter(channel, module.name, stall_seconds), channel.take_fd()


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

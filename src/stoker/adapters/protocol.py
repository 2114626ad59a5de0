"""The messages between the helper process that reads adapters and the process that starts it."""

from msgspec import Struct

from stoker.config import HubConfig, LoraConfig
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.lora_messages import LoraSupport


class ReadAdapters(Struct):
    """The helper's one job. It answers for each path in turn, and stops at the first failure."""

    paths: list[str]
    support: LoraSupport
    lora_config: LoraConfig
    hub: HubConfig
    max_bytes: int  # A larger adapter is refused before it is read.


class Progress(Struct, tag=True):
    """The helper is not stuck."""

    is_downloading: bool = False  # If so, the hub's own timeouts apply until the next message.


class AdapterRead(Struct, tag=True):
    """Carries the fd of an anonymous file with the adapter's parts."""

    packed: PackedAdapter


class AdapterRefused(Struct, tag=True):
    """The adapter cannot be used."""

    reason: str


FromReader = Progress | AdapterRead | AdapterRefused

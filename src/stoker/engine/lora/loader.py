"""Reads adapters for an engine, off its event loop and its thread pools, within a memory limit."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from stoker.adapters.client import read_adapters
from stoker.adapters.limits import max_adapter_bytes
from stoker.config import Config, LoraModule
from stoker.engine.lora.adapter import AdapterContent
from stoker.errors import RequestError, Unavailable
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.control_messages import AttachReplica
from stoker.multimodal.fetch.detached_threads import DetachedThreads

T = TypeVar("T")

MAX_READERS = 16  # Each is a process of about 50 MB.


class AdapterLoader:
    """Starts the helper processes, and knows every adapter that this process has mapped."""

    def __init__(self, config: Config) -> None:
        self.threads = DetachedThreads("adapter")
        self.max_bytes = 0
        self._config = config
        self._replica: AttachReplica | None = None
        self._readers = asyncio.Semaphore(MAX_READERS)
        self._contents = WeakValueDictionary[bytes, AdapterContent]()  # By digest.

    @property
    def free_bytes(self) -> int:
        """What is left of the limit. An unloaded adapter counts while a request has it."""
        contents = filter(None, (reference() for reference in self._contents.valuerefs()))
        return self.max_bytes - sum(content.packed.num_bytes for content in contents)

    def set_model(self, replica: AttachReplica) -> None:
        self._replica = replica
        self.max_bytes = max_adapter_bytes(self._config, replica.plan)

    def require_enabled(self) -> None:
        if self._config.lora is None:
            raise RequestError("LoRA is not enabled.", "Start with --enable-lora.")

    def map(self, packed: PackedAdapter, fd: int) -> AdapterContent:
        """Map an adapter's file, unless an equal one is mapped already. This closes `fd`."""
        return self._contents.setdefault(packed.digest, AdapterContent(packed, fd))

    async def read(
        self, modules: Sequence[LoraModule], max_bytes: int, take: Callable[[PackedAdapter, int], T]
    ) -> list[T]:
        """Read adapters. `take` is called in a thread, and owns each one's fd."""
        support = self._replica.model_info.lora if self._replica else None
        if support is None:
            raise Unavailable("The model is still loading.")

        def read_all() -> Iterator[T]:
            for _, packed, fd in read_adapters(modules, self._config, support, max_bytes):
                yield take(packed, fd)

        async with self._readers:
            return await self.threads.call(lambda: list(read_all()))

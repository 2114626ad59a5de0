"""The LoRA adapters that the server has loaded. They outlive its other processes, and the files."""

import logging
import os
import time

from stoker.adapters.client import read_adapters
from stoker.adapters.limits import (
    BadAdapter,
    check_name_is_free,
    describe_lack_of_room,
    max_adapter_bytes,
    max_adapters,
    unknown_adapter_error,
)
from stoker.config import Config
from stoker.ipc.adapter_messages import LoadAdapter, RegisteredAdapter, UnloadAdapter
from stoker.ipc.control_messages import MemoryPlanned
from stoker.logs import format_bytes
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.calls import CallServer, Steps

log = logging.getLogger(__name__)


class AdapterRegistry:
    """Decides what each name means, and announces that to the API servers with the adapter's file.

    Adapters with equal content share a file.
    """

    def __init__(self, config: Config, calls: CallServer, announcer: Announcer) -> None:
        self._config = config
        self._announcer = announcer
        self._adapters: dict[str, RegisteredAdapter] = {}  # By name.
        self._fds: dict[bytes, dict[str, int]] = {}  # By digest and name. The announcer owns them.
        self._free_bytes = 0
        calls.register(LoadAdapter, self._load)
        calls.register(UnloadAdapter, self._unload)

    def load_modules(self, planned: MemoryPlanned) -> None:
        """Read the adapters of --lora-modules. This blocks, and raises if one is refused."""
        config, support = self._config, planned.model_info.lora
        if not (config.lora and support):
            return
        started_at = time.monotonic()
        max_bytes = self._free_bytes = max_adapter_bytes(config, planned.plan)
        modules = config.lora.modules
        for module, packed, fd in read_adapters(modules, config, support, max_bytes):
            try:
                self._add(RegisteredAdapter(module, packed), fd, may_replace=False)
            finally:
                os.close(fd)
        if modules:
            log.info(
                "Loaded %s of --lora-modules in %.1f s; adapters take %s, and may take %s",
                "the adapter" if len(modules) == 1 else f"{len(modules):,} adapters",
                time.monotonic() - started_at,
                format_bytes(max_bytes - self._free_bytes),
                format_bytes(max_bytes),
            )

    def _load(self, request: LoadAdapter, fd: int | None) -> Steps[None]:
        assert fd is not None
        module = request.adapter.module
        self._add(request.adapter, fd, may_replace=request.may_replace)
        log.info("Loaded the adapter %s from %s", module.name, module.path)
        yield from self._announcer.wait_until_applied(RegisteredAdapter, module.name)

    def _unload(self, request: UnloadAdapter, fd: int | None) -> Steps[None]:
        name = request.name
        if name not in self._adapters:
            raise unknown_adapter_error(name)
        self._remove(name)
        log.info("Unloaded the adapter %s", name)
        yield from self._announcer.wait_until_applied(RegisteredAdapter, name)

    def _add(self, adapter: RegisteredAdapter, fd: int, *, may_replace: bool) -> None:
        name, packed = adapter.module.name, adapter.packed
        check_name_is_free(name, self._config, () if may_replace else self._adapters)
        if name not in self._adapters and len(self._adapters) >= (limit := max_adapters()):
            raise BadAdapter(name, f"The server has its limit of {limit:,} adapters.")
        equal_fds = self._fds.get(packed.digest, {})
        if not equal_fds and packed.num_bytes > self._free_bytes:
            raise BadAdapter(name, describe_lack_of_room(packed.num_bytes, self._free_bytes))
        own_fd = os.dup(next(iter(equal_fds.values()), fd))
        if name in self._adapters:
            self._remove(name)
        if packed.digest not in self._fds:
            self._free_bytes -= packed.num_bytes
        self._fds.setdefault(packed.digest, {})[name] = own_fd
        self._adapters[name] = adapter
        self._announcer.announce(adapter, name, own_fd)

    def _remove(self, name: str) -> None:
        packed = self._adapters.pop(name).packed
        del self._fds[packed.digest][name]
        if not self._fds[packed.digest]:
            del self._fds[packed.digest]
            self._free_bytes += packed.num_bytes
        self._announcer.remove(RegisteredAdapter, name)

"""The adapters that clients name as the model: an API server's copy of the supervisor's list."""

from types import NoneType

from stoker.adapters.limits import check_name_is_free, unknown_adapter_error
from stoker.config import Config, LoraModule
from stoker.engine.lora.adapter import Adapter
from stoker.engine.lora.loader import AdapterLoader
from stoker.engine.supervisor_client import SupervisorClient
from stoker.ipc.adapter_messages import LoadAdapter, RegisteredAdapter, UnloadAdapter


class ServedAdapters:
    """Loads and unloads through the supervisor, which answers once every API server agrees."""

    def __init__(self, config: Config, supervisor: SupervisorClient) -> None:
        self.loader = AdapterLoader(config)
        self.by_name: dict[str, Adapter] = {}  # Any thread may look a name up.
        self._config = config
        self._supervisor = supervisor
        supervisor.subscribe(RegisteredAdapter, self._apply)

    async def load(self, module: LoraModule, *, may_replace: bool) -> None:
        """Read an adapter and register it. If that fails, the name keeps what it had."""
        check_name_is_free(module.name, self._config, () if may_replace else self.by_name)
        ((packed, file),) = await self.loader.read(
            [module],
            self.loader.free_bytes,
            lambda packed, fd: (packed, open(fd, "rb", 0)),  # noqa: SIM115
        )
        with file:
            request = LoadAdapter(RegisteredAdapter(module, packed), may_replace)
            await self._supervisor.call(request, NoneType, file.fileno())

    async def unload(self, name: str) -> None:
        if name not in self.by_name:  # It may be of any length, which a call must not be.
            raise unknown_adapter_error(name)
        await self._supervisor.call(UnloadAdapter(name), NoneType)

    def _apply(self, name: str, adapter: RegisteredAdapter | None, fd: int | None) -> None:
        if adapter is None:
            self.by_name.pop(name, None)
        else:
            assert fd is not None
            self.by_name[name] = Adapter(adapter.module, self.loader.map(adapter.packed, fd))

"""The limits on an adapter's name, and on the memory that all adapters may take."""

from collections.abc import Container

from stoker import system
from stoker.checks import short_repr
from stoker.config import Config, LoraModule
from stoker.errors import NotFound, RequestError
from stoker.ipc.lora_messages import MAX_ADAPTER_NAME_BYTES
from stoker.ipc.model_info import MemoryPlan
from stoker.logs import format_bytes

MAX_PATH_BYTES = 4096
MAX_ADAPTERS = 16384  # Each is a memory mapping, of which Linux gives a process 65,530.


class BadAdapter(RequestError):
    """An adapter cannot be loaded."""

    def __init__(self, name: str, reason: str, param: str = "lora_path") -> None:
        super().__init__(f"The adapter {short_repr(name)} cannot be loaded.", reason, param=param)


def unknown_adapter_error(name: str) -> NotFound:
    return NotFound(f"The adapter {short_repr(name)} cannot be found.", param="lora_name")


def check_module(module: LoraModule) -> None:
    """Refuse a name or a path that could not be sent to another process, or be logged."""
    name, path = module.name, module.path
    if not (name.isprintable() and 0 < len(name.encode()) <= MAX_ADAPTER_NAME_BYTES):
        reason = f"Its name must be printable, and 1 to {MAX_ADAPTER_NAME_BYTES} bytes."
        raise BadAdapter(name, reason, "lora_name")
    if not (path.isprintable() and 0 < len(path.encode()) <= MAX_PATH_BYTES):
        raise BadAdapter(name, f"Its path must be printable, and 1 to {MAX_PATH_BYTES:,} bytes.")


def check_name_is_free(name: str, config: Config, taken: Container[str] = ()) -> None:
    """Refuse the name of the base model, or one that is `taken` by another adapter."""
    if name in config.served_model_names:
        raise BadAdapter(name, "That is a name of the base model. Choose another.", "lora_name")
    if name in taken:
        reason = "One of that name has already been loaded. To replace it, set load_inplace."
        raise BadAdapter(name, reason, "lora_name")


def max_adapters() -> int:
    """How many adapters the supervisor may hold. It has an open file for each."""
    return min(MAX_ADAPTERS, system.open_file_limit() // 2)


def max_adapter_bytes(config: Config, plan: MemoryPlan) -> int:
    """A quarter of the host's memory, or half of what the model leaves if that is less."""
    limit = system.memory_limit()
    free = limit
    if config.device.device_type == "cpu" or system.accelerator() is None:
        free = (plan.memory_bytes - plan.used_bytes) * config.parallel.world_size_across_dp
    if config.kv_store:  # It never takes more than four fifths.
        free = max(free - config.kv_store.memory_bytes, free // 5)
    return max(0, min(limit // 4, free // 2))


def describe_lack_of_room(num_bytes: int, free_bytes: int) -> str:
    return (
        f"It takes {format_bytes(num_bytes)}, and {format_bytes(max(free_bytes, 0))} of the memory "
        "for adapters is left. Unload others, or give the server more memory."
    )

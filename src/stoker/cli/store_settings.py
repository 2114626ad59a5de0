"""The many ways to ask for a KV store, as one StoreConfig."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import structs

from stoker.cli.wording import excerpt, suggestion
from stoker.config import StoreConfig
from stoker.errors import UsageError
from stoker.store import ucm
from stoker.store.permissions import default_directory
from stoker.store.settings import GIB, check_capacity, directories, shaped

DEFAULT_CAPACITY = 32 * GIB

_FLAG = "--kv-transfer-config"
_EXTRA = f"{_FLAG}: kv_connector_extra_config"
# These matter only between engines that hand requests to each other.
_IGNORED = (
    *("kv_connector_module_path", "engine_id", "kv_buffer_device", "kv_buffer_size", "kv_ip"),
    *("kv_port", "kv_rank", "kv_parallel_size", "enable_permute_local_kv"),
)


class _Transfer(msgspec.Struct, forbid_unknown_fields=True):
    kv_connector: str | None = None
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_connector_extra_config: dict[str, Any] | None = None
    kv_load_failure_policy: Literal["fail", "recompute"] = "recompute"


class _Ucm(msgspec.Struct):
    UCM_CONFIG_FILE: str | None = None


class _Tier(msgspec.Struct):
    type: Literal["fs"]
    root_dir: Annotated[str, msgspec.Meta(min_length=1)]


class _Offloading(msgspec.Struct):
    cpu_bytes_to_use: Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None = None
    secondary_tiers: list[_Tier] = []


class _Shared(msgspec.Struct):
    shared_storage_path: str | None = None


def read_store(flags: dict[str, Any], notices: list[str]) -> StoreConfig | None:
    """A plain flag overrules the connector's setting for the same tier."""
    store = _from_connector(flags.get("transfer") or {}, notices)
    if store.unread and (flags.get("memory") or flags.get("directories")):
        store = StoreConfig()
        notices.append("UCM_CONFIG_FILE does not answer, so the other flags alone set the store.")
    elif store.unread:
        notices.append(
            f"{store.unread} has not answered in {ucm.READ_SECONDS} s. "
            "Serving without the KV store until it does."
        )
    if memory := flags.get("memory"):
        store = structs.replace(store, memory=int(min(memory, 1e9) * GIB))
    if named := flags.get("directories"):
        paths, capacity = directories(named), flags.get("capacity", DEFAULT_CAPACITY)
        if not paths:
            raise UsageError("--kv-store names no directory.")
        check_capacity(capacity, paths, "--kv-store-size")
        store = structs.replace(store, directories=paths, capacity=capacity)
    if store.memory or store.directories or store.unread:
        return store
    if (flags.get("transfer") or {}).get("kv_connector") == "OffloadingConnector":
        raise UsageError(f"{_EXTRA}: cpu_bytes_to_use is missing.", "Or pass --kv-offloading-size.")
    return None


def _from_connector(content: dict[str, Any], notices: list[str]) -> StoreConfig:
    given = shaped({k: v for k, v in content.items() if k not in _IGNORED}, _Transfer, _FLAG)
    if (name := given.kv_connector) is None:
        if given.kv_connector_extra_config:
            raise UsageError(f"{_FLAG}: kv_connector is missing.")
        return StoreConfig()
    if name not in _CONNECTORS:
        raise UsageError(
            f"{_FLAG}: the kv_connector {excerpt(name)} is not supported."
            + suggestion(name, _CONNECTORS),
            "To keep blocks, use --kv-store DIR and --kv-offloading-size GIB. "
            "Prefill and decode cannot run on separate servers.",
        )
    if given.kv_load_failure_policy == "fail":
        notices.append(f"{_FLAG}: a block that cannot be loaded is computed, and fails no request.")
    store = _CONNECTORS[name](given.kv_connector_extra_config or {})
    if _CONNECTORS[name] is _from_ucm:  # It never reads the role.
        return store
    role = given.kv_role
    return structs.replace(store, loads=role != "kv_producer", saves=role != "kv_consumer")


def _from_ucm(extra: dict[str, Any]) -> StoreConfig:
    name = shaped(extra, _Ucm, _EXTRA).UCM_CONFIG_FILE
    return ucm.read(os.path.expanduser(name)) if name else ucm.settings(extra, _EXTRA)


def _from_offloading(extra: dict[str, Any]) -> StoreConfig:
    given = shaped(extra, _Offloading, _EXTRA)
    paths = directories([tier.root_dir for tier in given.secondary_tiers])
    memory = int(given.cpu_bytes_to_use or 0)
    return StoreConfig(memory=memory, directories=paths, capacity=DEFAULT_CAPACITY)


def _from_shared_storage(extra: dict[str, Any]) -> StoreConfig:
    path = shaped(extra, _Shared, _EXTRA).shared_storage_path or default_directory()
    return StoreConfig(directories=directories([path]), capacity=DEFAULT_CAPACITY)


_CONNECTORS: dict[str, Callable[[dict[str, Any]], StoreConfig]] = {
    "UCMConnector": _from_ucm,
    "UnifiedCacheConnectorV1": _from_ucm,
    "OffloadingConnector": _from_offloading,
    "SharedStorageConnector": _from_shared_storage,
    "ExampleConnector": _from_shared_storage,
}

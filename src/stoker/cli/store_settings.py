"""The many ways to ask for a KV store, as one StoreConfig."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import structs

from stoker.cli.wording import excerpt, suggestion
from stoker.config import StoreConfig
from stoker.errors import UsageError
from stoker.setting_checks import Origin, Schema, check_settings, fold, key_name
from stoker.store import ucm
from stoker.store.permissions import default_directory
from stoker.store.settings import GIB, check_capacity, directories, shaped

DEFAULT_CAPACITY = 32 * GIB

_FLAG = "--kv-transfer-config"
_EXTRA = "kv_connector_extra_config"
# These matter only between engines that hand requests to each other.
_IGNORED = (
    *("kv_connector_module_path", "engine_id", "kv_buffer_device", "kv_buffer_size", "kv_ip"),
    *("kv_port", "kv_rank", "kv_parallel_size", "enable_permute_local_kv"),
)


class _Transfer(msgspec.Struct):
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


_TRANSFER_KEYS = Schema(dict.fromkeys(_Transfer.__struct_fields__), _IGNORED, others="refuse")
_OFFLOADING_KEYS = Schema(
    {"cpu_bytes_to_use": None, "secondary_tiers": Schema(dict.fromkeys(_Tier.__struct_fields__))}
)
_SHARED_KEYS = Schema(
    {"shared_storage_path": None}, aliases={"storage_path": "shared_storage_path"}
)
_UCM_KEYS = Schema({"UCM_CONFIG_FILE": None})


def read_store(flags: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig | None:
    """A plain flag overrules the connector's setting for the same tier."""
    store = _from_connector(flags.get("transfer") or {}, origin, notices)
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
        raise UsageError(
            f"{origin.at(_EXTRA)}cpu_bytes_to_use is missing.", "Or pass --kv-offloading-size."
        )
    return None


def _from_connector(content: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig:
    extra_keys = (_UCM_KEYS, _OFFLOADING_KEYS, _SHARED_KEYS, ucm.FILE_KEYS)
    for key in content:
        if any(schema.knows(key) for schema in extra_keys):
            raise UsageError(
                f"{origin.at(key)}{key_name(key)} has no effect here.", f"Put it under {_EXTRA}."
            )
    # The connector checks its own keys, and the values of those alone that it uses.
    notices += check_settings(content | {_EXTRA: None}, _TRANSFER_KEYS, origin)
    given = shaped(content, _Transfer, origin)
    extra = given.kv_connector_extra_config or {}
    for key in extra:
        if fold(key) in map(fold, _TRANSFER_KEYS.used):
            raise UsageError(
                f"{origin.at(_EXTRA, key)}{key_name(key)} has no effect here.",
                f"Move it out of {_EXTRA}.",
            )
    if (name := given.kv_connector) is None:
        if extra:
            raise UsageError(f"{origin.at()}kv_connector is missing.")
        if given.kv_role:
            notices.append(f"{origin.at('kv_role')}kv_role has no effect without a kv_connector.")
        return StoreConfig()
    if name not in _CONNECTORS:
        raise UsageError(
            f"{origin.at('kv_connector')}the kv_connector {excerpt(name)} is not supported."
            + suggestion(name, _CONNECTORS),
            "To keep blocks, use --kv-store DIR and --kv-offloading-size GIB. "
            "Prefill and decode cannot run on separate servers.",
        )
    if given.kv_load_failure_policy == "fail":
        notices.append(f"{_FLAG}: a block that cannot be loaded is computed, and fails no request.")
    store = _CONNECTORS[name](extra, origin.under(_EXTRA), notices)
    if _CONNECTORS[name] is _from_ucm:  # It never reads the role.
        return store
    role = given.kv_role
    return structs.replace(store, loads=role != "kv_producer", saves=role != "kv_consumer")


def _from_ucm(extra: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig:
    if not any(map(_UCM_KEYS.knows, extra)):
        return ucm.settings(extra, origin, notices)
    ignored = check_settings(extra, _UCM_KEYS, origin)
    if not (name := shaped(extra, _Ucm, origin).UCM_CONFIG_FILE):
        return ucm.settings(extra, origin, notices)
    if key := next(filter(ucm.STORE_KEYS.knows, extra), None):
        raise UsageError(
            f"{origin.at(key)}{key_name(key)} has no effect beside UCM_CONFIG_FILE.",
            "Put it in that file, under ucm_connector_config.",
        )
    notices += ignored
    return ucm.read(os.path.expanduser(name), notices)


def _from_offloading(extra: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig:
    notices += check_settings(extra, _OFFLOADING_KEYS, origin)
    given = shaped(extra, _Offloading, origin)
    paths = directories([tier.root_dir for tier in given.secondary_tiers])
    memory = int(given.cpu_bytes_to_use or 0)
    return StoreConfig(memory=memory, directories=paths, capacity=DEFAULT_CAPACITY)


def _from_shared_storage(extra: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig:
    notices += check_settings(extra, _SHARED_KEYS, origin)
    path = shaped(extra, _Shared, origin).shared_storage_path or default_directory()
    return StoreConfig(directories=directories([path]), capacity=DEFAULT_CAPACITY)


_CONNECTORS: dict[str, Callable[[dict[str, Any], Origin, list[str]], StoreConfig]] = {
    "UCMConnector": _from_ucm,
    "UnifiedCacheConnectorV1": _from_ucm,
    "OffloadingConnector": _from_offloading,
    "SharedStorageConnector": _from_shared_storage,
    "ExampleConnector": _from_shared_storage,
}

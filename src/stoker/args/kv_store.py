"""Builds the KVStoreConfig from --kv-store, --kv-offloading-size and --kv-transfer-config."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import structs

from stoker.args.error_text import did_you_mean, excerpt
from stoker.args.kv_transfer import NIXL_CONNECTOR, add_transfer, describe_unused_variables
from stoker.config import KVStoreConfig
from stoker.config.validation import KeySchema, Origin, check_settings, normalize_key, safe_key_name
from stoker.errors import UsageError
from stoker.kv_store.permissions import default_directory
from stoker.kv_store.settings import (
    GIB,
    UCM_FILE_KEYS,
    UCM_READ_SECONDS,
    UCM_STORE_KEYS,
    check_capacity,
    convert_settings,
    parse_directories,
    parse_ucm_settings,
    read_ucm_file,
)

DEFAULT_CAPACITY_BYTES = 32 * GIB

_FLAG = "--kv-transfer-config"
_EXTRA = "kv_connector_extra_config"
# These tune the transports of vLLM's connectors.
_IGNORED_KEYS = (
    *("kv_connector_module_path", "engine_id", "kv_buffer_device", "kv_buffer_size", "kv_ip"),
    *("kv_port", "kv_rank", "kv_parallel_size", "enable_permute_local_kv"),
)


class _KVTransferConfig(msgspec.Struct):
    """The keys of --kv-transfer-config that Stoker reads."""

    kv_connector: str | None = None
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_connector_extra_config: dict[str, Any] | None = None
    kv_load_failure_policy: Literal["fail", "recompute"] = "recompute"


class _UcmExtraConfig(msgspec.Struct):
    """The extra config of UCMConnector, when its settings are in a file."""

    UCM_CONFIG_FILE: str | None = None


class _SecondaryTier(msgspec.Struct):
    """One of OffloadingConnector's secondary tiers."""

    type: Literal["fs"]
    root_dir: Annotated[str, msgspec.Meta(min_length=1)]


class _OffloadingExtraConfig(msgspec.Struct):
    """The extra config of OffloadingConnector."""

    cpu_bytes_to_use: Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None = None
    secondary_tiers: list[_SecondaryTier] = []


class _SharedStorageExtraConfig(msgspec.Struct):
    """The extra config of SharedStorageConnector."""

    shared_storage_path: str | None = None


_TRANSFER_KEYS = KeySchema(
    dict.fromkeys(_KVTransferConfig.__struct_fields__), _IGNORED_KEYS, others="refuse"
)
_OFFLOADING_KEYS = KeySchema(
    {
        "cpu_bytes_to_use": None,
        "secondary_tiers": KeySchema(dict.fromkeys(_SecondaryTier.__struct_fields__)),
    }
)
_SHARED_STORAGE_KEYS = KeySchema(
    {"shared_storage_path": None}, aliases={"storage_path": "shared_storage_path"}
)
_UCM_KEYS = KeySchema({"UCM_CONFIG_FILE": None})


def build_kv_store_config(
    flags: dict[str, Any], origin: Origin, notices: list[str]
) -> KVStoreConfig | None:
    """Merge the flags, or return None if they ask for no store.

    A plain flag overrides the connector's setting for the same tier.
    """
    store = _from_connector(flags.get("transfer") or {}, origin, notices)
    if store.pending_ucm_file and (flags.get("memory_bytes") or flags.get("directories")):
        store = KVStoreConfig()
        notices.append("Reading UCM_CONFIG_FILE timed out, so only the flags set the KV store.")
    elif store.pending_ucm_file:
        notices.append(
            f"{store.pending_ucm_file} could not be read within {UCM_READ_SECONDS} s. "
            "Serving without the KV store until it can be."
        )
    if memory := flags.get("memory_bytes"):
        store = structs.replace(store, memory_bytes=int(min(memory, 1e9) * GIB))
    if named := flags.get("directories"):
        paths = parse_directories(named)
        capacity = flags.get("capacity_bytes", DEFAULT_CAPACITY_BYTES)
        if not paths:
            raise UsageError("--kv-store names no directory.")
        check_capacity(capacity, paths, "--kv-store-size")
        store = structs.replace(store, directories=paths, capacity_bytes=capacity)
    if (flags.get("transfer") or {}).get("kv_connector") == NIXL_CONNECTOR:
        return add_transfer(store, flags)
    notices += describe_unused_variables(flags)
    if store.memory_bytes or store.directories or store.pending_ucm_file:
        return store
    if (flags.get("transfer") or {}).get("kv_connector") == "OffloadingConnector":
        raise UsageError(
            f"{origin.prefix(_EXTRA)}cpu_bytes_to_use is missing.", "Or pass --kv-offloading-size."
        )
    return None


def _from_connector(content: dict[str, Any], origin: Origin, notices: list[str]) -> KVStoreConfig:
    """Translate --kv-transfer-config into the store's settings."""
    extra_keys = (_UCM_KEYS, _OFFLOADING_KEYS, _SHARED_STORAGE_KEYS, UCM_FILE_KEYS)
    for key in content:
        if any(schema.has_key(key) for schema in extra_keys):
            raise UsageError(
                f"{origin.prefix(key)}{safe_key_name(key)} has no effect here.",
                f"Put it under {_EXTRA}.",
            )
    # The extra config is left to the connector, which checks only the values that it uses.
    notices += check_settings(content | {_EXTRA: None}, _TRANSFER_KEYS, origin)
    parsed = convert_settings(content, _KVTransferConfig, origin)
    extra = parsed.kv_connector_extra_config or {}
    for key in extra:
        if normalize_key(key) in map(normalize_key, _TRANSFER_KEYS.used):
            raise UsageError(
                f"{origin.prefix(_EXTRA, key)}{safe_key_name(key)} has no effect here.",
                f"Move it out of {_EXTRA}.",
            )
    if (name := parsed.kv_connector) is None:
        if extra:
            raise UsageError(f"{origin.prefix()}kv_connector is missing.")
        if parsed.kv_role:
            notices.append(
                f"{origin.prefix('kv_role')}kv_role has no effect without a kv_connector."
            )
        return KVStoreConfig()
    if name not in _CONNECTORS:
        raise UsageError(
            f"{origin.prefix('kv_connector')}the kv_connector {excerpt(name)} is not supported."
            + did_you_mean(name, _CONNECTORS),
            "To offload KV blocks, use --kv-store DIR and --kv-offloading-size GIB. "
            f"For disaggregated prefill, use {NIXL_CONNECTOR}.",
        )
    if parsed.kv_load_failure_policy == "fail":
        notices.append(f"{_FLAG}: a block that cannot be loaded is recomputed, not a failure.")
    store = _CONNECTORS[name](extra, origin.under(_EXTRA), notices)
    if _CONNECTORS[name] is _from_ucm:  # UCM ignores kv_role.
        return store
    role = parsed.kv_role
    return structs.replace(
        store, is_kv_consumer=role != "kv_producer", is_kv_producer=role != "kv_consumer"
    )


def _from_ucm(extra: dict[str, Any], origin: Origin, notices: list[str]) -> KVStoreConfig:
    if not any(map(_UCM_KEYS.has_key, extra)):
        return parse_ucm_settings(extra, origin, notices)
    ignored = check_settings(extra, _UCM_KEYS, origin)
    if not (name := convert_settings(extra, _UcmExtraConfig, origin).UCM_CONFIG_FILE):
        return parse_ucm_settings(extra, origin, notices)
    if key := next(filter(UCM_STORE_KEYS.has_key, extra), None):
        raise UsageError(
            f"{origin.prefix(key)}{safe_key_name(key)} has no effect beside UCM_CONFIG_FILE.",
            "Put it in that file, under ucm_connector_config.",
        )
    notices += ignored
    return read_ucm_file(os.path.expanduser(name), notices)


def _from_nixl(extra: dict[str, Any], origin: Origin, notices: list[str]) -> KVStoreConfig:
    notices += check_settings(extra, KeySchema({}), origin)  # Every key tunes NIXL itself.
    return KVStoreConfig()


def _from_offloading(extra: dict[str, Any], origin: Origin, notices: list[str]) -> KVStoreConfig:
    notices += check_settings(extra, _OFFLOADING_KEYS, origin)
    parsed = convert_settings(extra, _OffloadingExtraConfig, origin)
    paths = parse_directories([tier.root_dir for tier in parsed.secondary_tiers])
    memory = int(parsed.cpu_bytes_to_use or 0)
    return KVStoreConfig(
        memory_bytes=memory, directories=paths, capacity_bytes=DEFAULT_CAPACITY_BYTES
    )


def _from_shared_storage(
    extra: dict[str, Any], origin: Origin, notices: list[str]
) -> KVStoreConfig:
    notices += check_settings(extra, _SHARED_STORAGE_KEYS, origin)
    path = (
        convert_settings(extra, _SharedStorageExtraConfig, origin).shared_storage_path
        or default_directory()
    )
    return KVStoreConfig(
        directories=parse_directories([path]), capacity_bytes=DEFAULT_CAPACITY_BYTES
    )


_CONNECTORS: dict[str, Callable[[dict[str, Any], Origin, list[str]], KVStoreConfig]] = {
    NIXL_CONNECTOR: _from_nixl,
    "UCMConnector": _from_ucm,
    "UnifiedCacheConnectorV1": _from_ucm,
    "OffloadingConnector": _from_offloading,
    "SharedStorageConnector": _from_shared_storage,
    "ExampleConnector": _from_shared_storage,
}

"""Builds the KVTransferConfig from the NixlConnector's role and its environment variables."""

import ipaddress
from contextlib import suppress
from typing import Any

from msgspec import structs

from stoker.config import KVStoreConfig, KVTransferConfig
from stoker.errors import UsageError
from stoker.kv_store.settings import GIB

NIXL_CONNECTOR = "NixlConnector"
# The host memory in which a prefill server keeps blocks, without --kv-offloading-size.
DEFAULT_MEMORY_BYTES = 4 * GIB

# By the field of KVTransferConfig that each sets.
_VARIABLES = {
    "host": "VLLM_NIXL_SIDE_CHANNEL_HOST",
    "port": "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "secret": "STOKER_KV_TRANSFER_SECRET",
}


def add_transfer(store: KVStoreConfig, flags: dict[str, Any]) -> KVStoreConfig:
    """Add KV transfer to a store. The role limits only transfers, and not the flags' tiers."""
    offloads = bool(store.memory_bytes or store.directories)
    transfer = KVTransferConfig(
        sends=store.is_kv_producer,
        receives=store.is_kv_consumer,
        offloads=offloads,
        **_given_settings(flags),
    )
    if transfer.sends:
        _check_host(transfer.host)
    return structs.replace(
        store,
        transfer=transfer,
        memory_bytes=store.memory_bytes or (DEFAULT_MEMORY_BYTES if transfer.sends else 0),
        is_kv_producer=transfer.sends or offloads,
        is_kv_consumer=transfer.receives or offloads,
    )


def describe_unused_variables(flags: dict[str, Any]) -> list[str]:
    return [
        f"{_VARIABLES[field]} has no effect without the {NIXL_CONNECTOR}."
        for field in _given_settings(flags)
    ]


def _given_settings(flags: dict[str, Any]) -> dict[str, Any]:
    values = {field: flags.get(f"transfer_{field}") for field in _VARIABLES}
    return {field: value for field, value in values.items() if value is not None}


def _check_host(host: str) -> None:
    with suppress(ValueError):  # It is a name.
        if ipaddress.ip_address(host).is_unspecified:
            raise UsageError(
                f"{_VARIABLES['host']} is {host}, to which no decode server can connect.",
                "Give this machine's own address.",
            )

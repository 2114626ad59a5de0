"""Prepares a server for KV transfer: binds a prefill server's port, and settles the secrets."""

import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from msgspec import structs

from stoker.config import Config, KVTransferConfig, Secret
from stoker.errors import StokerError, UsageError
from stoker.supervisor.listener import listen_tcp
from stoker.supervisor.transfer_secret import read_or_create_secret, secret_path

log = logging.getLogger(__name__)


@contextmanager
def open_transfer_port(config: Config) -> Iterator[tuple[Config, socket.socket | None]]:
    """Yield the config with its address and secrets filled in, and the listener if there is one.

    The supervisor owns the listener, so the address outlives the KV store's process.
    """
    store = config.kv_store
    if not (store and store.transfer):
        yield config, None
        return
    transfer = store.transfer
    source = "STOKER_KV_TRANSFER_SECRET" if transfer.secret else "the API keys"
    if not (transfer.secret or config.http.api_keys):
        source = str(secret_path())
        transfer = structs.replace(transfer, secret=read_or_create_secret(secret_path()))
    transfer = structs.replace(transfer, port_secret=Secret(secrets.token_hex()))
    with listen_for_transfers(config) as listener:
        if listener:
            host, port = listener.getsockname()[:2]
            transfer = structs.replace(transfer, host=host, port=port)
        log.info("%s", _describe(transfer, source))
        if not transfer.secret and len(set(config.http.api_keys)) == 1:
            log.warning(
                "Whoever has the only API key can work out the KV transfer secret. If clients have "
                "it, and not just the router, set STOKER_KV_TRANSFER_SECRET on every server."
            )
        yield structs.replace(config, kv_store=structs.replace(store, transfer=transfer)), listener


def listen_for_transfers(config: Config) -> AbstractContextManager[socket.socket | None]:
    """Bind the transfer port if this is a prefill server, or raise a StokerError."""
    transfer = config.kv_store.transfer if config.kv_store else None
    if not (transfer and transfer.sends):
        return nullcontext()
    try:
        return listen_tcp(transfer.host, transfer.port)
    except (OSError, UnicodeError) as error:
        raise StokerError(
            f"Cannot listen for KV transfers on {transfer.host}, port {transfer.port}: "
            f"{getattr(error, 'strerror', None) or error}.",
            "VLLM_NIXL_SIDE_CHANNEL_HOST must be an address of this machine, and each server on "
            "it needs its own VLLM_NIXL_SIDE_CHANNEL_PORT.",
        ) from None


def refuse_kv_transfer(config: Config) -> None:
    """Raise if a program that embeds the engine asks for KV transfer, which no router can drive."""
    if config.kv_store and config.kv_store.transfer:
        raise UsageError(
            "The NixlConnector works only with `stoker serve`, behind a router.",
            "Leave out the KV transfer config.",
        )


def _describe(transfer: KVTransferConfig, secret_source: str) -> str:
    where = f" at {transfer.host}, port {transfer.port}," if transfer.sends else ""
    return (
        f"KV transfer is on{where} with the secret from {secret_source}. "
        "Both ends must be Stoker: it does not speak NIXL, and cannot pair with a vLLM."
    )

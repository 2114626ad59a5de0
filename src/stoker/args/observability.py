"""Builds the settings of KV cache events and of tracing."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from stoker.args.error_text import excerpt
from stoker.config import (
    KVEventsConfig,
    OtlpProtocol,
    ReplicaEndpoints,
    TracingConfig,
    ZmqEndpoint,
)
from stoker.errors import UsageError

DEFAULT_EVENTS_PORT = 5557
MAX_PORT = 65535

_TCP_ADDRESS = re.compile(r"tcp://(\*|[\w.-]+|\[[\w:.%]+\]):(\*|[0-9]{1,5})")
_IPC_ADDRESS = re.compile(r"ipc://[^*\0]+")
_Size = Annotated[int, Meta(ge=0, le=10**9)]


class KVEventsKeys(Struct):
    """The keys of --kv-events-config."""

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None
    buffer_steps: _Size = 10_000
    hwm: _Size = 100_000
    max_queue_size: _Size = 100_000
    topic: Annotated[str, Meta(max_length=1000)] = ""


def build_kv_events_config(
    settings: Mapping[str, Any], host: str, num_replicas: int, notices: list[str]
) -> KVEventsConfig | None:
    """Check --kv-events-config, and give each replica its endpoints. `host` is that of --host."""
    try:
        keys = msgspec.convert(settings.get("keys", {}), KVEventsKeys)
    except msgspec.ValidationError as error:
        raise UsageError(f"--kv-events-config: {error}.") from None
    if not keys.enable_kv_cache_events or keys.publisher == "null":
        if keys != KVEventsKeys():
            notices.append(
                "--kv-events-config publishes nothing: that needs enable_kv_cache_events to be "
                'true, and publisher to be "zmq" or left out.'
            )
        return None
    _require_extra("--kv-events-config", "events", {"zmq": "pyzmq"})
    endpoints = []
    for replica in range(num_replicas):
        address = _offset_port("endpoint", keys.endpoint or _default_address(host), replica)
        events = ZmqEndpoint(address, binds=not keys.endpoint or _implies_binding(address))
        replay = None
        if keys.replay_endpoint:
            address = _offset_port("replay_endpoint", keys.replay_endpoint, replica)
            replay = ZmqEndpoint(address, binds=True)
        endpoints.append(ReplicaEndpoints(events, replay))
    _check_no_overlap(endpoints)
    return KVEventsConfig(
        endpoints=tuple(endpoints),
        topic=keys.topic,
        buffer_steps=keys.buffer_steps,
        hwm=keys.hwm,
        max_queue_size=keys.max_queue_size,
        use_int_block_hashes=settings.get("use_int_block_hashes", True),
    )


def build_tracing_config(settings: Mapping[str, Any]) -> TracingConfig | None:
    """Check --otlp-traces-endpoint. No error shows its value, which may hold a password."""
    if not (endpoint := settings.get("endpoint")):
        return None
    protocol = settings.get("protocol", "grpc").strip()
    if protocol not in get_args(OtlpProtocol):
        raise UsageError(
            f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL={excerpt(protocol)} is not supported.",
            "Set it to grpc or http/protobuf.",
        )
    if "@" in endpoint:
        raise UsageError(
            "--otlp-traces-endpoint has a user name or a password, which would reach the log.",
            "Send credentials with OTEL_EXPORTER_OTLP_TRACES_HEADERS.",
        )
    if protocol == "grpc":
        _check_grpc_endpoint(endpoint)
    else:
        endpoint = _complete_http_endpoint(endpoint)
    transport = "grpc" if protocol == "grpc" else "http"
    packages = {
        "opentelemetry.sdk": "the OpenTelemetry SDK",
        f"opentelemetry.exporter.otlp.proto.{transport}": "OpenTelemetry's OTLP exporter",
    }
    _require_extra("--otlp-traces-endpoint", "otel", packages)
    return TracingConfig(endpoint=endpoint, protocol=protocol)


def _require_extra(flag: str, extra: str, names_by_module: Mapping[str, str]) -> None:
    for module, name in names_by_module.items():
        try:
            is_installed = find_spec(module) is not None
        except ModuleNotFoundError:  # A parent package is missing.
            is_installed = False
        if not is_installed:
            raise UsageError(
                f"{flag} needs {name}, which is not installed.",
                f"Run: pip install 'stoker[{extra}]'",
            )


def _default_address(host: str) -> str:
    """Events hold the tokens of prompts, so by default they reach no further than the HTTP port."""
    host = {"": "*", "localhost": "127.0.0.1"}.get(host, host)
    return f"tcp://{f'[{host}]' if ':' in host else host}:{DEFAULT_EVENTS_PORT}"


def _implies_binding(address: str) -> bool:
    """vLLM's rule for telling an address to bind from a subscriber's. Port 0 can only be bound."""
    return any(mark in address for mark in ("*", "::", "ipc://"))


def _offset_port(key: str, address: str, replica: int) -> str:
    """Check an address, and add the replica's index to its port unless the system chooses that."""
    if _IPC_ADDRESS.fullmatch(address):
        if replica:
            raise UsageError(
                f"--kv-events-config: replicas cannot share the ipc:// path of {key}.",
                "Give a tcp:// address, to whose port each replica adds its index.",
            )
        return address
    if not (match := _TCP_ADDRESS.fullmatch(address)):
        raise UsageError(
            f"--kv-events-config: {key} is {excerpt(address)}, which is not an address.",
            "Write tcp://*:PORT, tcp://HOST:PORT or ipc://PATH.",
        )
    host, port = match.groups()
    if port == "*" or not int(port):
        return f"tcp://{host}:*"
    if int(port) + replica > MAX_PORT:
        raise UsageError(
            f"--kv-events-config: {key} needs port {int(port) + replica}.",
            f"The highest is {MAX_PORT}.",
        )
    return f"tcp://{host}:{int(port) + replica}"


def _check_no_overlap(endpoints: list[ReplicaEndpoints]) -> None:
    bound = {events.address for events, _ in endpoints if events.binds}
    for _, replay in endpoints:
        if replay and replay.address in bound and not replay.address.endswith("*"):
            raise UsageError(
                f"--kv-events-config: endpoint and replay_endpoint both need {replay.address}.",
                f"Each replica adds its index to both ports: set them {len(endpoints)} or more "
                "apart.",
            )


def _check_grpc_endpoint(endpoint: str) -> None:
    if endpoint.rstrip("/").endswith("/v1/traces"):
        raise UsageError(
            "--otlp-traces-endpoint has the path of OTLP over HTTP, but the protocol is grpc.",
            "Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, or give the gRPC port.",
        )
    if not endpoint.startswith("unix:"):
        _check_url(endpoint if "://" in endpoint else f"grpc://{endpoint}", "grpc://HOST:4317")


def _complete_http_endpoint(endpoint: str) -> str:
    """Add the standard path to a URL that has none."""
    _check_url(endpoint, "http://HOST:4318/v1/traces", schemes=("http", "https"))
    url = urlsplit(endpoint)
    return endpoint if url.path.strip("/") else url._replace(path="/v1/traces").geturl()


def _check_url(
    text: str, example: str, schemes: tuple[str, ...] = ("grpc", "http", "https")
) -> None:
    try:
        url = urlsplit(text)
        is_valid = url.scheme in schemes and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or " " in text:
        raise UsageError(
            "--otlp-traces-endpoint is not the address of a collector.", f"Write it as {example}."
        )

"""The KV store's settings: checks shared by flags and connectors, and the reader of UCM's file.

UCM (Unified Cache Management) is a KV connector for vLLM, whose settings Stoker translates into a
StoreConfig. Nothing here touches the store's directories.
"""

import os
import re
import subprocess
import sys
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from stoker.config import KVStoreConfig, yaml_file
from stoker.config.validation import KeyPath, KeySchema, Origin, check_settings
from stoker.errors import UsageError
from stoker.kv_store.quota import MIN_CAPACITY_BYTES
from stoker.logs import format_bytes

T = TypeVar("T")

GIB = 1 << 30
MAX_DIRECTORIES = 64
UCM_READ_SECONDS = 3
MAX_UCM_FILE_BYTES = 1 << 20
DEFAULT_MEMORY_GIB = 32

_Gib = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Pipeline = Literal["Cache|Posix", "Posix", "Cache|Empty", "Cache|Ds3fs", "Empty"]
_UNSUPPORTED_KEYS = {
    "ucm_sparse_config": "sparse attention would change answers",
    "hit_ratio": "Stoker does not fake hits",
}
_READER_SCRIPT = f"""
import sys
try:
    sys.stdout.buffer.write(open(sys.argv[1], "rb").read({MAX_UCM_FILE_BYTES + 1}))
except OSError as error:
    sys.exit(error.errno)
"""


class _UcmStore(msgspec.Struct):
    """The keys of `ucm_connector_config` that Stoker uses."""

    store_pipeline: _Pipeline | None = None
    storage_backends: str | list[str] = ""
    io_direct: bool | None = None
    cache_buffer_capacity_gb: _Gib = DEFAULT_MEMORY_GIB
    posix_capacity_gb: _Gib = 0


class _UcmConnector(msgspec.Struct):
    """One item of `ucm_connectors`."""

    ucm_connector_name: Literal["UcmPipelineStore", "UcmNfsStore"]
    ucm_connector_config: _UcmStore


class _UcmFile(msgspec.Struct):
    """The top level of UCM's file."""

    ucm_connectors: Annotated[list[_UcmConnector], msgspec.Meta(min_length=1, max_length=1)]


# Keys that are not listed are ignored too, unless they resemble one that is used.
UCM_STORE_KEYS = KeySchema(
    dict.fromkeys(_UcmStore.__struct_fields__),
    ignored=("store_backend", "storage_capacity"),
    aliases=dict.fromkeys(
        ("capacity", "capacity_gb", "storage_capacity_gb", "disk_capacity_gb"), "posix_capacity_gb"
    ),
)
_CONNECTOR_KEYS = KeySchema({"ucm_connector_name": None, "ucm_connector_config": UCM_STORE_KEYS})
UCM_FILE_KEYS = KeySchema({"ucm_connectors": _CONNECTOR_KEYS})


def convert_settings(content: Any, struct_type: type[T], origin: Origin) -> T:
    """Convert parsed settings to a struct, or raise a UsageError that names the place at fault."""
    try:
        return msgspec.convert(content, struct_type, strict=False)
    except msgspec.ValidationError as error:
        steps = re.findall(r"\w+", str(error).partition(" - at `$")[2])
        place = origin.prefix(*(int(step) if step.isdecimal() else step for step in steps))
        raise UsageError(f"{place}{str(error).replace('`$.', '`')}.") from None


def parse_directories(named: str | list[str]) -> tuple[str, ...]:
    """Turn a list of directories, or "DIR:DIR", into distinct absolute paths."""
    names = [name.strip() for name in (named.split(":") if isinstance(named, str) else named)]
    if len(names) > MAX_DIRECTORIES or not all(name.isprintable() for name in names):
        raise UsageError(f"A KV store takes up to {MAX_DIRECTORIES} directories with plain names.")
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(n)) for n in names if n))


def check_capacity(capacity: int | None, paths: tuple[str, ...], where: str) -> None:
    """Refuse a capacity in bytes that is too small for `paths`. `where` names the setting."""
    if capacity is not None and capacity < MIN_CAPACITY_BYTES * len(paths):
        raise UsageError(
            f"{where} is {format_bytes(capacity)}, and each directory needs "
            f"{format_bytes(MIN_CAPACITY_BYTES)}.",
        )


def read_ucm_file(
    name: str, notices: list[str], *, timeout_seconds: float | None = UCM_READ_SECONDS
) -> KVStoreConfig:
    """Read UCM's YAML file, and add any warnings to `notices`.

    If reading times out, the config holds only the file's name, for the store's process to retry.
    """
    data = _read_in_subprocess(name, timeout_seconds)
    if data is None:
        return KVStoreConfig(pending_ucm_file=name)
    if len(data) > MAX_UCM_FILE_BYTES:
        raise UsageError(f"{name} is larger than 1 MiB. Is it the right file?")
    if not isinstance(root := yaml_file.load(data, name), dict):
        raise UsageError(f"{name} holds no settings.", "It needs a list, ucm_connectors.")
    origin = Origin(locations={(): f"{name}: ", **dict(yaml_file.key_locations(root))})
    return parse_ucm_settings(yaml_file.to_json(root), origin, notices)


def parse_ucm_settings(
    content: dict[str, Any], origin: Origin, notices: list[str]
) -> KVStoreConfig:
    """Translate UCM's settings into a StoreConfig, and add any warnings to `notices`."""
    for key, reason in _UNSUPPORTED_KEYS.items():
        if content.get(key) not in (None, {}):
            raise UsageError(f"{origin.prefix(key)}{key} is not supported: {reason}.", "Remove it.")
    if "ucm_connector_name" in content and "ucm_connectors" not in content:  # As UCM 0.1 had it.
        notices += check_settings(content, _CONNECTOR_KEYS, origin)
        connector = convert_settings(content, _UcmConnector, origin)
        path = KeyPath()
    else:
        notices += check_settings(content, UCM_FILE_KEYS, origin)
        (connector,) = convert_settings(content, _UcmFile, origin).ucm_connectors
        path = ("ucm_connectors", 0)
        content = content["ucm_connectors"][0]
    store = connector.ucm_connector_config
    origin = origin.under(*path, "ucm_connector_config")
    pipeline = "Posix" if connector.ucm_connector_name == "UcmNfsStore" else store.store_pipeline
    if pipeline is None:
        raise UsageError(
            f"{origin.prefix()}store_pipeline is missing.", 'The usual one is "Cache|Posix".'
        )
    has_memory = pipeline.startswith("Cache")
    has_disk = not pipeline.endswith("Empty")
    paths = parse_directories(store.storage_backends) if has_disk else ()
    if has_disk and not paths:
        raise UsageError(f"{origin.prefix('storage_backends')}storage_backends names no directory.")
    capacity = int(store.posix_capacity_gb * GIB) if store.posix_capacity_gb else None
    check_capacity(capacity, paths, f"{origin.prefix('posix_capacity_gb')}posix_capacity_gb")
    has_effect = {
        "store_pipeline": pipeline == store.store_pipeline,
        "cache_buffer_capacity_gb": has_memory,
        **dict.fromkeys(("storage_backends", "posix_capacity_gb", "io_direct"), has_disk),
    }
    notices += [
        f"{origin.prefix(key)}{key} has no effect in the pipeline {pipeline}."
        for key in content["ucm_connector_config"]
        if not has_effect.get(key, True)
    ]
    return KVStoreConfig(
        memory_bytes=int(store.cache_buffer_capacity_gb * GIB) if has_memory else 0,
        directories=paths,
        capacity_bytes=capacity,
        direct_io=store.io_direct,
    )


def _read_in_subprocess(name: str, timeout_seconds: float | None) -> bytes | None:
    """Read a file, or return None on a timeout.

    A subprocess reads it, since a thread that is stuck in a mount would keep ours from exiting.
    """
    if "\0" in name:
        raise UsageError("UCM_CONFIG_FILE holds a NUL character.")
    reader = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _READER_SCRIPT, name],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        data, _ = reader.communicate(timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        reader.kill()
    if reader.returncode:
        raise UsageError(f"Cannot read UCM_CONFIG_FILE {name}: {os.strerror(reader.returncode)}.")
    return data

"""The settings of UCM (Unified Cache Management), as ours."""

import os
import subprocess
import sys
from typing import Annotated, Any, Literal

import msgspec

from stoker import yaml_file
from stoker.config import StoreConfig
from stoker.errors import UsageError
from stoker.setting_checks import KeyPath, Origin, Schema, check_settings
from stoker.store.settings import GIB, check_capacity, directories, shaped

READ_SECONDS = 3
MAX_BYTES = 1 << 20
DEFAULT_MEMORY_GIB = 32

_Gib = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Pipeline = Literal["Cache|Posix", "Posix", "Cache|Empty", "Cache|Ds3fs", "Empty"]
_REFUSED = {
    "ucm_sparse_config": "sparse attention would change answers",
    "hit_ratio": "Stoker does not fake hits",
}
_READER = f"""
import sys
try:
    sys.stdout.buffer.write(open(sys.argv[1], "rb").read({MAX_BYTES + 1}))
except OSError as error:
    sys.exit(error.errno)
"""


class _Store(msgspec.Struct):
    store_pipeline: _Pipeline | None = None
    storage_backends: str | list[str] = ""
    io_direct: bool | None = None
    cache_buffer_capacity_gb: _Gib = DEFAULT_MEMORY_GIB
    posix_capacity_gb: _Gib = 0


class _Connector(msgspec.Struct):
    ucm_connector_name: Literal["UcmPipelineStore", "UcmNfsStore"]
    ucm_connector_config: _Store


class _File(msgspec.Struct):
    ucm_connectors: Annotated[list[_Connector], msgspec.Meta(min_length=1, max_length=1)]


# Keys that are not listed are ignored too, unless they resemble one that is used.
STORE_KEYS = Schema(
    dict.fromkeys(_Store.__struct_fields__),
    ignored=("store_backend", "storage_capacity"),
    aliases=dict.fromkeys(
        ("capacity", "capacity_gb", "storage_capacity_gb", "disk_capacity_gb"), "posix_capacity_gb"
    ),
)
_CONNECTOR_KEYS = Schema({"ucm_connector_name": None, "ucm_connector_config": STORE_KEYS})
FILE_KEYS = Schema({"ucm_connectors": _CONNECTOR_KEYS})


def read(name: str, notices: list[str], *, patient: bool = False) -> StoreConfig:
    """If the file does not answer in time, the settings say so and hold nothing else."""
    data = _fetch(name, patient)
    if data is None:
        return StoreConfig(unread=name)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than 1 MiB. Is it the right file?")
    if not isinstance(root := yaml_file.load(data, name), dict):
        raise UsageError(f"{name} holds no settings.", "It needs a list, ucm_connectors.")
    origin = Origin(places={(): f"{name}: ", **dict(yaml_file.places(root))})
    return settings(yaml_file.to_json(root), origin, notices)


def settings(content: dict[str, Any], origin: Origin, notices: list[str]) -> StoreConfig:
    for key, reason in _REFUSED.items():
        if content.get(key) not in (None, {}):
            raise UsageError(f"{origin.at(key)}{key} is not supported: {reason}.", "Take it out.")
    if "ucm_connector_name" in content and "ucm_connectors" not in content:  # As UCM 0.1 had it.
        notices += check_settings(content, _CONNECTOR_KEYS, origin)
        connector, path = shaped(content, _Connector, origin), KeyPath()
    else:
        notices += check_settings(content, FILE_KEYS, origin)
        (connector,), path = shaped(content, _File, origin).ucm_connectors, ("ucm_connectors", 0)
        content = content["ucm_connectors"][0]
    store, origin = connector.ucm_connector_config, origin.under(*path, "ucm_connector_config")
    pipeline = "Posix" if connector.ucm_connector_name == "UcmNfsStore" else store.store_pipeline
    if pipeline is None:
        raise UsageError(
            f"{origin.at()}store_pipeline is missing.", 'The usual one is "Cache|Posix".'
        )
    has_memory, has_disk = pipeline.startswith("Cache"), not pipeline.endswith("Empty")
    paths = directories(store.storage_backends) if has_disk else ()
    if has_disk and not paths:
        raise UsageError(f"{origin.at('storage_backends')}storage_backends names no directory.")
    capacity = int(store.posix_capacity_gb * GIB) if store.posix_capacity_gb else None
    check_capacity(capacity, paths, f"{origin.at('posix_capacity_gb')}posix_capacity_gb")
    has_effect = {
        "store_pipeline": pipeline == store.store_pipeline,
        "cache_buffer_capacity_gb": has_memory,
        **dict.fromkeys(("storage_backends", "posix_capacity_gb", "io_direct"), has_disk),
    }
    notices += [
        f"{origin.at(key)}{key} has no effect in the pipeline {pipeline}."
        for key in content["ucm_connector_config"]
        if not has_effect.get(key, True)
    ]
    return StoreConfig(
        memory=int(store.cache_buffer_capacity_gb * GIB) if has_memory else 0,
        directories=paths,
        capacity=capacity,
        direct=store.io_direct,
    )


def _fetch(name: str, patient: bool) -> bytes | None:
    """In a process of its own: a thread that is stuck in a mount would keep ours from exiting."""
    if "\0" in name:
        raise UsageError("UCM_CONFIG_FILE holds a NUL character.")
    command, nothing = [sys.executable, "-I", "-S", "-c", _READER, name], subprocess.DEVNULL
    reader = subprocess.Popen(command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)
    try:
        data, _ = reader.communicate(timeout=None if patient else READ_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        reader.kill()
    if reader.returncode:
        raise UsageError(f"Cannot read UCM_CONFIG_FILE {name}: {os.strerror(reader.returncode)}.")
    return data

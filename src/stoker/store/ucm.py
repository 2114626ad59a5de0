"""The settings of UCM (Unified Cache Management), as ours."""

import os
import subprocess
import sys
from typing import Annotated, Any, Literal

import msgspec
import yaml

from stoker.checkpoint.files import encoding_of
from stoker.config import StoreConfig
from stoker.errors import UsageError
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


def read(name: str, *, patient: bool = False) -> StoreConfig:
    """If the file does not answer in time, the settings say so and hold nothing else."""
    data = _fetch(name, patient)
    if data is None:
        return StoreConfig(unread=name)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than 1 MiB. Is it the right file?")
    try:
        text = data.decode(encoding_of(data)).replace("\N{NO-BREAK SPACE}", " ")
        content = yaml.load(text, _Loader)
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab = " YAML takes spaces, not tabs." * (r"'\t'" in (error.problem or ""))
        raise UsageError(f"{name}{line}: not valid YAML.{tab}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise UsageError(f"{name}: not valid YAML, or nested too deeply.") from None
    return settings(content, name)


def settings(content: Any, where: str) -> StoreConfig:
    """Keys that only tune UCM's own threads, queues and eviction are ignored."""
    if not isinstance(content, dict):
        raise UsageError(f"{where} holds no settings.", "It needs a list, ucm_connectors.")
    for key, reason in _REFUSED.items():
        if content.get(key) not in (None, {}):
            raise UsageError(f"{where}: {key} is not supported: {reason}.", "Take it out.")
    if "ucm_connector_name" in content:  # As UCM 0.1 had it.
        content = {"ucm_connectors": [content]}
    (connector,) = shaped(content, _File, where).ucm_connectors
    store = connector.ucm_connector_config
    pipeline = "Posix" if connector.ucm_connector_name == "UcmNfsStore" else store.store_pipeline
    if pipeline is None:
        raise UsageError(f"{where}: store_pipeline is missing.", 'The usual one is "Cache|Posix".')
    paths = () if pipeline.endswith("Empty") else directories(store.storage_backends)
    if not (paths or pipeline.endswith("Empty")):
        raise UsageError(f"{where}: storage_backends names no directory.")
    capacity = int(store.posix_capacity_gb * GIB) or None
    check_capacity(capacity, paths, f"{where}: posix_capacity_gb")
    return StoreConfig(
        memory=int(store.cache_buffer_capacity_gb * GIB) * pipeline.startswith("Cache"),
        directories=paths,
        capacity=capacity,
        direct=store.io_direct,
    )


class _Loader(yaml.SafeLoader):
    """Merges of merges can multiply a few lines into billions."""

    merged = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        self.merged += len(node.value)
        if self.merged > MAX_BYTES // 8:
            raise OverflowError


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

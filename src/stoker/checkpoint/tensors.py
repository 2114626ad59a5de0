"""Where each tensor of a safetensors checkpoint lies, from the headers alone."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.checkpoint.files import LFS_MAGIC, cannot_read, lfs_pointer, read_object
from stoker.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}

_AGAIN = "Download or copy it again."


class Stored(NamedTuple):
    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def shard_names(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there."""
    others = sorted(folder.glob("quant_model_weight*.safetensors.index.json"))
    if index := next((path for path in (*others, folder / INDEX) if path.exists()), None):
        files = read_object(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise CheckpointError(f"{index} has no valid weight_map.", _AGAIN)
        return sorted(set(files.values()))
    if (folder / SINGLE).exists():
        return [SINGLE]
    return sorted(path.name for path in folder.glob("*.safetensors")) or [SINGLE]


def has_shards(folder: Path) -> bool:
    return all((folder / name).exists() for name in shard_names(folder))


def read_headers(folder: Path) -> dict[str, Stored]:
    names = shard_names(folder)
    if names == [SINGLE] and not (folder / SINGLE).exists():
        raise CheckpointError(
            f"{folder} has no *.safetensors file.",
            "Add the weights, converted if they are .bin or GGUF, or pass --load-format dummy.",
        )
    return {key: stored for name in names for key, stored in _read_header(folder / name).items()}


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        actual = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_MAGIC))
            if start == LFS_MAGIC:
                raise lfs_pointer(path)
            length = int.from_bytes(start[:8], "little")
            if length > min(MAX_HEADER_BYTES, actual - 8):
                raise CheckpointError(f"{path} is cut short, or is no safetensors file.", _AGAIN)
            file.seek(8)
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except OSError as error:
        raise cannot_read(path, error, _AGAIN) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"The header of {path} is damaged: {error}.", _AGAIN) from None

    data = 8 + length
    expected = data + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if actual < expected:
        raise CheckpointError(
            f"{path} is cut short: it has {actual:,} of its {expected:,} bytes.", _AGAIN
        )
    for name, entry in entries.items():
        first, last = entry.data_offsets
        width = FLOAT_BYTES.get(entry.dtype)
        if first < 0 or (width and last - first != width * math.prod(entry.shape)):
            raise CheckpointError(f"The header of {path} is damaged at {name}.", _AGAIN)
    return {
        name: Stored(path, entry.dtype, entry.shape, data + entry.data_offsets[0])
        for name, entry in entries.items()
    }

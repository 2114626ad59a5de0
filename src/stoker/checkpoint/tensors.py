"""Where each tensor of a safetensors checkpoint lies, from the headers alone."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Collection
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
_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("C64", "F64", "I64", "U64"), 64),
}


class Stored(NamedTuple):
    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def index_name(folder: Path, files: Collection[str]) -> str | None:
    """As in transformers, a single file wins over an index, which older shards may have left."""
    if named := _named_in_config(folder):
        return named if named.endswith(".index.json") else None
    if others := fnmatch.filter(files, "quant_model_weight*.safetensors.index.json"):
        return min(others)
    return INDEX if INDEX in files and SINGLE not in files else None


def shard_names(folder: Path, files: Collection[str] | None = None) -> list[str]:
    """The files that should hold the weights, whether or not they are there.

    `files` are all that the checkpoint has, if the folder holds only some of them.
    """
    if files is None:
        files = [path.name for path in folder.glob("*.safetensors*")]
    if index := index_name(folder, files):
        shards = read_object(folder / index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(f, str) for f in shards.values()):
            raise CheckpointError(f"{folder / index} has no valid weight_map.", _AGAIN)
        return sorted(set(shards.values()))
    if named := _named_in_config(folder):
        return [named]
    if SINGLE in files:
        return [SINGLE]
    # Quantizers give their files names of their own.
    found = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    return _with_missing_shards(found) or [SINGLE]


def _named_in_config(folder: Path) -> str | None:
    """transformers lets config.json name the weights' file, or their index."""
    named = read_object(folder / "config.json", optional=True).get("transformers_weights")
    if named and (not isinstance(named, str) or Path(named).name != named):
        raise CheckpointError(f"transformers_weights must name a file beside {folder}/config.json.")
    return named or None


def _with_missing_shards(found: list[str]) -> list[str]:
    """A name such as model-00001-of-00003.safetensors says how many there are."""
    series = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, found)):
        series[match[1], len(match[2]), match[3]].add(int(match[2]))
    names = set(found)
    for (stem, digits, count), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for number in range(first, first + int(count)):
            names.add(f"{stem}-{number:0{digits}}-of-{count}.safetensors")
    return sorted(names)


def has_shards(folder: Path) -> bool:
    return all((folder / name).exists() for name in shard_names(folder))


def read_headers(folder: Path) -> dict[str, Stored]:
    names = shard_names(folder)
    if names == [SINGLE] and not (folder / SINGLE).exists():
        raise CheckpointError(
            f"{folder} has no *.safetensors file.",
            "Add the weights, converted if they are .bin files, or pass --load-format dummy.",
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
    if actual > expected:
        raise CheckpointError(
            f"{path} is damaged: it has {actual:,} bytes, and its header covers {expected:,}.",
            _AGAIN,
        )
    _check_ranges(path, entries)
    return {
        name: Stored(path, entry.dtype, entry.shape, data + entry.data_offsets[0])
        for name, entry in entries.items()
    }


def _check_ranges(path: Path, entries: dict[str, _Entry]) -> None:
    """Each tensor has the bytes of its shape, and begins where the one before it ends."""
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        if entry.dtype not in _BITS:
            problem = f"its type {entry.dtype[:20]!r} is not known"
        elif min(entry.shape, default=0) < 0:
            problem = f"its shape is {list(entry.shape)}"
        elif 8 * (last - first) != _BITS[entry.dtype] * math.prod(entry.shape):
            problem = f"{last - first:,} bytes do not fit {entry.dtype} {list(entry.shape)}"
        elif first != end:
            problem = f"it begins at byte {first:,}, and the data before it ends at {end:,}"
        else:
            end = last
            continue
        raise CheckpointError(f"The header of {path} is damaged at {name}: {problem}.", _AGAIN)

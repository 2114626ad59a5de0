"""Finds a checkpoint's safetensors files, and reads and validates their headers."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.checkpoint.files import LFS_MAGIC, lfs_pointer_error, read_error, read_json_object
from stoker.config import Dtype
from stoker.errors import CheckpointError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
FLOAT_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

_REMEDY = "Download or copy it again."
_NUMBERED_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_DTYPE_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("C64", "F64", "I64", "U64"), 64),
}


class StoredTensor(NamedTuple):
    """Where one tensor is in a checkpoint's file, with its dtype and shape."""

    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int  # In bytes, from the start of the file.
    strides: tuple[int, ...] = ()  # In elements, as in torch. Empty if it is contiguous.

    @property
    def element_strides(self) -> tuple[int, ...]:
        return self.strides or contiguous_strides(self.shape)

    def with_strides(self, shape: Sequence[int], strides: Sequence[int]) -> "StoredTensor":
        """The tensor of this shape and these strides that begins at the same byte."""
        axes = zip(shape, strides, contiguous_strides(shape), strict=True)
        is_contiguous = all(size == 1 or stride == usual for size, stride, usual in axes)
        return self._replace(shape=tuple(shape), strides=() if is_contiguous else tuple(strides))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _HeaderEntry(msgspec.Struct):
    """One tensor's entry in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def find_index(directory: Path, files: Collection[str]) -> str | None:
    """The name of the index of the weight files, or None if the checkpoint uses none.

    As in transformers, a single file wins over an index, which may be left from older shards.
    """
    if named := _weights_file_in_config(directory):
        return named if named.endswith(".index.json") else None
    if ascend_indexes := fnmatch.filter(files, "quant_model_weight*.safetensors.index.json"):
        return min(ascend_indexes)
    return INDEX_FILE if INDEX_FILE in files and SINGLE_FILE not in files else None


def shard_names(directory: Path, files: Collection[str] | None = None) -> list[str]:
    """The names of the files that should hold the weights, whether or not they exist.

    `files` lists all of the checkpoint's files, if the directory holds only some of them.
    """
    if files is None:
        files = [path.name for path in directory.glob("*.safetensors*")]
    if index := find_index(directory, files):
        shards = read_json_object(directory / index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(f, str) for f in shards.values()):
            raise CheckpointError(f"{directory / index} has no valid weight_map.", _REMEDY)
        return sorted(set(shards.values()))
    if named := _weights_file_in_config(directory):
        return [named]
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    # Quantizers give their files names of their own.
    found = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    return _with_missing_shards(found) or [SINGLE_FILE]


def _weights_file_in_config(directory: Path) -> str | None:
    """The weight file or index that config.json names in `transformers_weights`, if any."""
    named = read_json_object(directory / "config.json", optional=True).get("transformers_weights")
    if named and (not isinstance(named, str) or Path(named).name != named):
        raise CheckpointError(
            f"transformers_weights must name a file beside {directory}/config.json."
        )
    return named or None


def _with_missing_shards(found: list[str]) -> list[str]:
    """Add the shards that a name such as model-00001-of-00003.safetensors implies."""
    series = defaultdict(set)
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, found)):
        series[match[1], len(match[2]), match[3]].add(int(match[2]))
    names = set(found)
    for (stem, digits, count), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for number in range(first, first + int(count)):
            names.add(f"{stem}-{number:0{digits}}-of-{count}.safetensors")
    return sorted(names)


def has_shards(directory: Path) -> bool:
    """Whether every weight file is in the directory."""
    return all((directory / name).exists() for name in shard_names(directory))


def read_headers(directory: Path) -> dict[str, StoredTensor]:
    """Read and validate the header of every weight file, and return the tensors by name."""
    names = shard_names(directory)
    if names == [SINGLE_FILE] and not (directory / SINGLE_FILE).exists():
        raise CheckpointError(
            f"{directory} has no *.safetensors file.",
            "Add the weights, converted if they are .bin files, or pass --load-format dummy.",
        )
    return {key: stored for name in names for key, stored in _read_header(directory / name).items()}


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_MAGIC))
            if start == LFS_MAGIC:
                raise lfs_pointer_error(path)
            length = int.from_bytes(start[:8], "little")
            if length > min(MAX_HEADER_BYTES, file_bytes - 8):
                raise CheckpointError(
                    f"{path} is cut short, or is not a safetensors file.", _REMEDY
                )
            file.seek(8)
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {
            name: msgspec.json.decode(raw, type=_HeaderEntry) for name, raw in header.items()
        }
    except OSError as error:
        raise read_error(path, error, _REMEDY) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"The header of {path} is damaged: {error}.", _REMEDY) from None

    data_start = 8 + length
    expected_bytes = data_start + max(
        (entry.data_offsets[1] for entry in entries.values()), default=0
    )
    if file_bytes < expected_bytes:
        raise CheckpointError(
            f"{path} is cut short: it has {file_bytes:,} of its {expected_bytes:,} bytes.", _REMEDY
        )
    if file_bytes > expected_bytes:
        raise CheckpointError(
            f"{path} is damaged: it has {file_bytes:,} bytes, "
            f"and its header covers {expected_bytes:,}.",
            _REMEDY,
        )
    _check_ranges(path, entries)
    return {
        name: StoredTensor(path, entry.dtype, entry.shape, data_start + entry.data_offsets[0])
        for name, entry in entries.items()
    }


def _check_ranges(path: Path, entries: dict[str, _HeaderEntry]) -> None:
    """Check that each tensor's bytes fit its shape, and begin where the previous tensor's end."""
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        if entry.dtype not in _DTYPE_BITS:
            problem = f"its type {entry.dtype[:20]!r} is not known"
        elif min(entry.shape, default=0) < 0:
            problem = f"its shape is {list(entry.shape)}"
        elif 8 * (last - first) != _DTYPE_BITS[entry.dtype] * math.prod(entry.shape):
            problem = f"{last - first:,} bytes do not fit {entry.dtype} {list(entry.shape)}"
        elif first != end:
            problem = f"it begins at byte {first:,}, and the data before it ends at {end:,}"
        else:
            end = last
            continue
        raise CheckpointError(f"The header of {path} is damaged at {name}: {problem}.", _REMEDY)

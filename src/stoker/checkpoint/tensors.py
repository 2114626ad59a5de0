"""Finds a checkpoint's weight files, and reads and validates the headers of safetensors files."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.checkpoint.files import LFS_MAGIC, lfs_pointer_error, read_error, read_json_object
from stoker.checkpoint.sentence_transformers import folders_with_weights
from stoker.config import Dtype
from stoker.errors import CheckpointError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PICKLE_INDEX_FILE = "pytorch_model.bin.index.json"
SINGLE_PICKLE_FILE = "pytorch_model.bin"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
FLOAT_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
REMEDY = "Download or copy it again."

_NUMBERED_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
# In order of preference. Quantizers name their files freely, and a trainer saves its state too.
_WEIGHT_FILES = (
    re.compile(r"[^/]*\.safetensors"),
    re.compile(r"(?!adapter|openvino)[^/]*model[^/]*\.bin"),
    re.compile(r"(?!optimizer|scheduler|scaler)[^/]*\.pt"),
)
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

    As in transformers, a single file wins over an index, which may be left from older shards, and
    safetensors win over pickles.
    """
    if named := _weights_file_in_config(directory):
        return named if named.endswith(".index.json") else None
    if ascend_indexes := fnmatch.filter(files, "quant_model_weight*.safetensors.index.json"):
        return min(ascend_indexes)
    if INDEX_FILE in files or any(map(_WEIGHT_FILES[0].fullmatch, files)):
        index, single_file = INDEX_FILE, SINGLE_FILE
    else:
        index, single_file = PICKLE_INDEX_FILE, SINGLE_PICKLE_FILE
    return index if index in files and single_file not in files else None


def shard_names(directory: Path, files: Collection[str] | None = None) -> list[str]:
    """The names of the files that should hold the weights, whether or not they exist.

    `files` lists all of the checkpoint's files, if the directory holds only some of them.
    """
    if files is None:
        files = [path.name for path in directory.glob("*")]
    if index := find_index(directory, files):
        shards = read_json_object(directory / index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(f, str) for f in shards.values()):
            raise CheckpointError(f"{directory / index} has no valid weight_map.", REMEDY)
        return sorted(set(shards.values()))
    if named := _weights_file_in_config(directory):
        return [named]
    found = find_weight_files(files)
    for single_file in (SINGLE_FILE, SINGLE_PICKLE_FILE):
        if single_file in found:
            return [single_file]
    return _with_missing_shards(found) or [SINGLE_FILE]


def module_weight_files(directory: Path, files: Collection[str] | None = None) -> dict[str, str]:
    """The file that should hold the weights of each sentence-transformers module, by its folder."""

    def exists(name: str) -> bool:
        return (directory / name).exists() if files is None else name in files

    names = {}
    for folder in folders_with_weights(directory):
        candidates = [f"{folder}/{file}" for file in (SINGLE_FILE, SINGLE_PICKLE_FILE)]
        names[folder] = next(filter(exists, candidates), candidates[0])
    return names


def all_weight_files(directory: Path, files: Collection[str] | None = None) -> list[str]:
    """The shards, and then the weight files of any sentence-transformers modules."""
    return [*shard_names(directory, files), *module_weight_files(directory, files).values()]


def find_weight_files(files: Collection[str]) -> list[str]:
    """The files that look like weights, in the best of the formats that there are."""
    by_format = (list(filter(pattern.fullmatch, files)) for pattern in _WEIGHT_FILES)
    return next(filter(None, by_format), [])


def is_pickle(name: str) -> bool:
    """Whether a weight file is one that `torch.save` wrote."""
    return name.endswith((".bin", ".pt", ".pth"))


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
        series[match[1], len(match[2]), match[3], match[4]].add(int(match[2]))
    names = set(found)
    for (stem, digits, count, suffix), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for number in range(first, first + int(count)):
            names.add(f"{stem}-{number:0{digits}}-of-{count}{suffix}")
    return sorted(names)


def has_shards(directory: Path) -> bool:
    """Whether every weight file is in the directory."""
    return all((directory / name).exists() for name in all_weight_files(directory))


def read_safetensors_header(path: Path) -> dict[str, StoredTensor]:
    """Read and validate a file's header, and return its tensors by name."""
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_MAGIC))
            if start == LFS_MAGIC:
                raise lfs_pointer_error(path)
            length = int.from_bytes(start[:8], "little")
            if length > min(MAX_HEADER_BYTES, file_bytes - 8):
                raise CheckpointError(f"{path} is cut short, or is not a safetensors file.", REMEDY)
            file.seek(8)
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {
            name: msgspec.json.decode(raw, type=_HeaderEntry) for name, raw in header.items()
        }
    except OSError as error:
        raise read_error(path, error, REMEDY) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"The header of {path} is damaged: {error}.", REMEDY) from None

    data_start = 8 + length
    expected_bytes = data_start + max(
        (entry.data_offsets[1] for entry in entries.values()), default=0
    )
    if file_bytes < expected_bytes:
        raise CheckpointError(
            f"{path} is cut short: it has {file_bytes:,} of its {expected_bytes:,} bytes.", REMEDY
        )
    if file_bytes > expected_bytes:
        raise CheckpointError(
            f"{path} is damaged: it has {file_bytes:,} bytes, "
            f"and its header covers {expected_bytes:,}.",
            REMEDY,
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
        raise CheckpointError(f"The header of {path} is damaged at {name}: {problem}.", REMEDY)

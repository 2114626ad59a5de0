"""Finds the tensors in a file that `torch.save` wrote, such as pytorch_model.bin.

torch's weights-only unpickler builds them on the meta device, so it runs no code from the file and
reads no values. Those lie in the file as plain bytes, and are read like a safetensors file's.
`torch.load` would hold a whole file in memory or map it, and does not say where a tensor is.
"""

import io
import re
import struct
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER

from stoker.checkpoint.files import LFS_MAGIC, lfs_pointer_error, read_error
from stoker.checkpoint.tensors import MAX_HEADER_BYTES, REMEDY, StoredTensor
from stoker.errors import CheckpointError
from stoker.weights.reading import TORCH_DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two further fields.
_LEGACY_COUNT_BYTES = 8  # The number of elements, which precedes each storage.


class _Extent(NamedTuple):
    """Where the bytes of one storage are in the file."""

    offset: int
    num_bytes: int


class _MetaUnpickler(Unpickler):
    """Gives each storage that a pickle names an empty one of the same size, and keeps its key."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, torch.UntypedStorage] = {}
        self.num_bytes: dict[str, int] = {}

    def load(self) -> Any:
        try:
            return super().load()  # type: ignore[no-untyped-call]
        except UnpicklingError:
            if not self.read(1):  # A name that is cut short is not one of torch's either.
                raise EOFError from None
            raise

    def persistent_load(self, saved_id: tuple[Any, ...]) -> torch.TypedStorage:
        _, storage_type, key, _, count, *view = saved_id
        if any(view):
            raise ValueError("it has a view of a storage")
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        num_bytes = self.num_bytes.setdefault(key, count * dtype.itemsize)
        empty = torch.empty(num_bytes, dtype=torch.uint8, device="meta").untyped_storage()
        storage = self.storages.setdefault(key, empty)
        return torch.TypedStorage(  # type: ignore[no-untyped-call]
            wrap_storage=storage, dtype=dtype, _internal=True
        )


def read_pickle_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, in torch's zip format or in the one from before torch 1.6."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_MAGIC))
            if start == LFS_MAGIC:
                raise lfs_pointer_error(path)
            file.seek(0)
            unpickle = _unpickle_zip if start.startswith(_ZIP_MAGIC) else _unpickle_legacy
            state_dict, unpickler, extents = unpickle(file)
        file_bytes = path.stat().st_size
        if any(sum(extent) > file_bytes for extent in extents.values()):
            raise EOFError
        by_storage = {each._cdata: extents[key] for key, each in unpickler.storages.items()}
        if not isinstance(state_dict, dict):
            raise ValueError(f"it holds a {type(state_dict).__name__}")
        tensors = {
            str(name): _locate(path, tensor, by_storage[tensor.untyped_storage()._cdata])
            for name, tensor in state_dict.items()
            if isinstance(tensor, Tensor)
        }
    except CheckpointError:
        raise
    except OSError as error:
        raise read_error(path, error, REMEDY) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise _describe_failure(path, error) from None
    if not tensors:
        raise CheckpointError(
            f"{path} has no tensors at its top level.", "Save the model's state_dict() alone."
        )
    return tensors


def _unpickle_zip(file: IO[bytes]) -> tuple[Any, _MetaUnpickler, dict[str, _Extent]]:
    with zipfile.ZipFile(file) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in entries.values()):
            raise ValueError("its zip archive is compressed")
        if entries["data.pkl"].file_size > MAX_HEADER_BYTES:
            raise ValueError("its pickle is too large")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _MetaUnpickler(io.BytesIO(archive.read(entries["data.pkl"])))
    state_dict = unpickler.load()
    extents = {}
    for key in unpickler.storages:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset)
        field_lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
        extents[key] = _Extent(file.tell() + sum(field_lengths), entry.file_size)
    return state_dict, unpickler, extents


def _unpickle_legacy(file: IO[bytes]) -> tuple[Any, _MetaUnpickler, dict[str, _Extent]]:
    """Read five pickles in a row. The last lists the storages, which follow it in that order."""
    if _MetaUnpickler(file).load() != MAGIC_NUMBER:
        raise ValueError("it does not begin as torch's files do")
    _version, _system = (_MetaUnpickler(file).load() for _ in range(2))
    unpickler = _MetaUnpickler(file)
    state_dict = unpickler.load()
    keys = _MetaUnpickler(file).load()
    extents = {}
    end = file.tell()
    for key in keys:
        extents[key] = _Extent(end + _LEGACY_COUNT_BYTES, unpickler.num_bytes[key])
        end = sum(extents[key])
    return state_dict, unpickler, extents


def _locate(path: Path, tensor: Tensor, storage: _Extent) -> StoredTensor:
    if tensor.dtype not in _DTYPE_NAMES:
        raise ValueError(f"it has a tensor of {tensor.dtype}")
    first = int(tensor.storage_offset())
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = first + sum((size - 1) * stride for size, stride in axes)
    if tensor.numel() and (last + 1) * tensor.itemsize > storage.num_bytes:
        raise ValueError("a tensor is larger than its storage")
    offset = storage.offset + first * tensor.itemsize
    stored = StoredTensor(path, _DTYPE_NAMES[tensor.dtype], (), offset)
    return stored.with_strides(tensor.shape, tensor.stride())


def _describe_failure(path: Path, error: Exception) -> CheckpointError:
    needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, UnpicklingError) else None
    if needed:
        return CheckpointError(
            f"{path} is a pickle that needs the Python code {needed[1][:100]}, and Stoker runs no "
            "code from a checkpoint.",
            "If you trust the file, load it yourself and save its tensors as safetensors.",
        )
    reason = f": {str(error)[:200].rstrip('.')}" if str(error) else ""
    return CheckpointError(
        f"{path} is cut short, or is not a state_dict that torch.save wrote{reason}.", REMEDY
    )

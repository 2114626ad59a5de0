"""Copies a checkpoint's folder into anonymous files, so that no other process needs its disk."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from stoker import system
from stoker.checkpoint.files import read_error
from stoker.checkpoint.hf_config import read_hf_config
from stoker.checkpoint.tensors import (
    is_pickle,
    module_weight_files,
    read_safetensors_header,
    shard_names,
)
from stoker.config import Config
from stoker.errors import CheckpointError, RequestError, Unavailable
from stoker.logs import format_bytes
from stoker.multimodal.fetch.detached_threads import DetachedThreads

T = TypeVar("T")

COPY_BYTES = 8 << 20


class WeightFile(NamedTuple):
    """A file of the folder, as it was when it was listed."""

    path: Path
    name_prefix: str
    inode: int
    num_bytes: int
    changed_at_ns: int


class FolderReader:
    """Reads one folder on threads that nothing waits for, and gives up if the disk stalls."""

    def __init__(self, folder: Path, config: Config, threads: DetachedThreads) -> None:
        self._folder = folder
        self._config = config
        self._threads = threads
        self._progress_time = 0.0

    async def read_config(self) -> bytes:
        """The folder's config.json, with the server's --hf-overrides."""
        return json.dumps(await self._run(self._read_config)).encode()

    async def list_files(self) -> list[WeightFile]:
        return await self._run(self._list_files)

    def require_room(self, files: list[WeightFile]) -> None:
        needed = sum(file.num_bytes for file in files)
        if needed > (available := system.available_memory()):
            raise RequestError(
                f"The weights in {self._folder} take {format_bytes(needed)}, and "
                f"{format_bytes(available)} of memory is available.",
                "Put the server to sleep at level 2 first, or add memory.",
            )

    async def copy(self, file: WeightFile, target: BinaryIO) -> None:
        # The thread has an fd of its own, since it may outlive `target`.
        await self._run(partial(self._copy, file.path, os.fdopen(os.dup(target.fileno()), "wb")))

    def _read_config(self) -> dict[str, object]:
        if not self._folder.is_dir():
            raise CheckpointError(f"{self._folder} is not a folder on the server's machine.")
        if not (self._folder / "config.json").exists():
            raise CheckpointError(
                f"{self._folder} has no config.json.",
                "Save the whole model there. An adapter has to be merged, or loaded as one.",
            )
        return read_hf_config(self._folder, self._config.model)

    def _list_files(self) -> list[WeightFile]:
        prefixes = dict.fromkeys(shard_names(self._folder), "")
        prefixes |= {name: f"{part}/" for part, name in module_weight_files(self._folder).items()}
        files = []
        for name, prefix in prefixes.items():
            path = self._folder / name
            if is_pickle(name):
                raise CheckpointError(
                    f"{path} is a pickle, which an update never reads.", "Save it as safetensors."
                )
            if not path.is_file():
                raise CheckpointError(f"{path} is missing, or is not a regular file.")
            read_safetensors_header(path)
            stat = path.stat()
            files.append(WeightFile(path, prefix, stat.st_ino, stat.st_size, stat.st_ctime_ns))
            self._progress_time = time.monotonic()
        return files

    def _copy(self, path: Path, target: BinaryIO) -> None:
        with target, path.open("rb") as source:
            while os.sendfile(target.fileno(), source.fileno(), None, COPY_BYTES):
                self._progress_time = time.monotonic()

    async def _run(self, work: Callable[[], T]) -> T:
        limit = self._config.stall_timeout_seconds
        self._progress_time = time.monotonic()
        task = asyncio.ensure_future(self._threads.call(work))
        try:
            while not task.done():
                if (remaining := self._progress_time + limit - time.monotonic()) <= 0:
                    raise Unavailable(
                        f"Reading {self._folder} made no progress for {limit:g} s.",
                        "Nothing has changed.",
                    )
                await asyncio.wait([task], timeout=remaining)
            return task.result()
        except CheckpointError as error:
            raise RequestError(str(error)) from None
        except OSError as error:
            raise RequestError(str(read_error(self._folder, error))) from None
        finally:
            task.cancel()

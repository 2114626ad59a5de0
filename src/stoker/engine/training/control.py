"""`TrainingControl`: pauses the whole server, puts it to sleep, and updates its weights."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import BinaryIO, cast, get_args

from stoker import system
from stoker.checkpoint.tensors import read_safetensors_header
from stoker.config import Config
from stoker.engine.supervisor_client import SupervisorClient
from stoker.engine.training.folder_reader import FolderReader
from stoker.engine.training.gate import RequestGate
from stoker.errors import CheckpointError, RequestError, Unavailable
from stoker.ipc import training_messages as calls
from stoker.ipc.training_messages import MemoryTag, PauseMode, ServingState
from stoker.multimodal.fetch.detached_threads import DetachedThreads

MAX_LABEL_CHARACTERS = 256
NO_WEIGHTS = f"{calls.WEIGHTS_DISCARDED} The server is waiting for a weight update."

_MEMORY_TAGS: frozenset[MemoryTag] = frozenset(get_args(MemoryTag))
_SCHEDULING_TAG = "scheduling"  # It wakes no memory, and so only ends a sleep at level 0.


class TrainingControl:
    """An engine's part in a training loop. Use it on the engine's event loop.

    The supervisor carries out each call, which returns once every API server has its effect.
    Cancelling a call does not undo it.
    """

    def __init__(self, config: Config, supervisor: SupervisorClient, instance_id: int) -> None:
        self.gate = RequestGate(self._report_stopped)
        self._config = config
        self._supervisor = supervisor
        self._instance_id = instance_id
        self._threads = DetachedThreads("update")
        self._reports: set[asyncio.Task[None]] = set()
        supervisor.subscribe(ServingState, self._on_announced)

    @property
    def state(self) -> ServingState:
        return self.gate.state

    @property
    def is_paused(self) -> bool:
        return self.state.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self.state.is_sleeping

    @property
    def has_weights(self) -> bool:
        return self.state.has_weights

    @property
    def weight_version(self) -> str:
        return self.state.weight_version

    @property
    def not_ready_reason(self) -> str | None:
        """Why requests cannot run until someone acts, or None if they can."""
        if not self.has_weights:
            return NO_WEIGHTS
        if self.state.sleeping_tags:
            return "The server is asleep."
        return "The server is paused." if self.is_paused else None

    def require_weights(self) -> None:
        """Raise if the weights are gone. In a pause or a sleep, requests wait instead."""
        if not (self.has_weights or self.is_sleeping):
            raise Unavailable(NO_WEIGHTS)

    async def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """Hold new requests, and abort, finish or keep the others, as `mode` says."""
        await self._supervisor.call(calls.Pause(_check_mode(mode), bool(clear_cache)), NoneType)

    async def resume(self) -> None:
        await self._supervisor.call(calls.Resume(), NoneType)

    async def abort_all(self) -> None:
        await self._supervisor.call(calls.AbortAll(), NoneType)

    async def reset_prefix_cache(self) -> None:
        """Change every later request's cache salt. The old blocks stay until they are evicted."""
        await self._supervisor.call(calls.ResetPrefixCache(), NoneType)

    async def sleep(self, level: int = 1, mode: str = "abort") -> int:
        """Pause, and return the bytes given back: at level 1 the KV cache, at 2 the weights too."""
        if level not in (0, 1, 2):
            raise RequestError(f"The level must be 0, 1 or 2, not {level!r:.40}.", param="level")
        if level == 0:
            await self.pause(mode, clear_cache=False)
            return 0
        call = calls.Sleep(_check_mode(mode), _MEMORY_TAGS, discards_weights=level == 2)
        return await self._supervisor.call(call, int)

    async def release_kv_cache_memory(self) -> int:
        """In a pause, free the KV cache until its tag is woken. Returns the bytes given back."""
        if not self.is_paused:
            raise RequestError("The KV cache can be released only in a pause.", "Pause first.")
        return await self._supervisor.call(calls.Sleep(None, frozenset(["kv_cache"])), int)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Wake these tags, or all. Once none sleeps, requests run again and this returns True."""
        names = list(tags or _MEMORY_TAGS)
        for name in names:
            if name not in (*_MEMORY_TAGS, _SCHEDULING_TAG):
                raise RequestError(
                    f"{name!r:.40} is not a tag.",
                    "The tags are weights, kv_cache and scheduling.",
                    param="tags",
                )
        return await self._supervisor.call(calls.WakeUp(_MEMORY_TAGS.intersection(names)), bool)

    async def set_weight_version(self, label: str) -> None:
        """Label the current weights anew. Running requests keep the label that they began under."""
        await self._supervisor.call(calls.SetWeightVersion(_check_label(label)), NoneType)

    async def start_update(self) -> None:
        """Begin an update from tensors, in place of any that was not finished."""
        await self._supervisor.call(calls.StartUpdate(is_complete=False), calls.UpdateStarted)

    def stage_part(self) -> AbstractAsyncContextManager[BinaryIO]:
        """Give a file to write safetensors into. If the block fails, so does `finish_update`."""
        return self._stage_part(None)

    async def finish_update(self, version: str | None = None) -> str:
        """Switch every rank to the staged tensors, or none. Returns the new weights' label."""
        label = None if version is None else _check_label(version)
        return await self._supervisor.call(calls.FinishUpdate(None, label), str)

    async def cancel_update(self) -> None:
        await self._supervisor.call(calls.CancelUpdate(None), NoneType)

    async def update_from_folder(
        self, path: str | os.PathLike[str] | None, version: str | None = None
    ) -> str:
        """Switch to a whole checkpoint, and return its label. None is the folder loaded last."""
        label = None if version is None else _check_label(version)
        if path is not None and not (str(path).isprintable() and str(path)):
            raise RequestError(f"{str(path)!r:.200} is not a usable path.")
        supervisor = self._supervisor
        started = await supervisor.call(calls.StartUpdate(is_complete=True), calls.UpdateStarted)
        update_id = started.update_id
        folder = Path(path or started.last_folder).absolute()
        try:
            await self._stage_folder(folder, update_id)
        except BaseException:
            with suppress(Unavailable):
                await supervisor.call(calls.CancelUpdate(update_id), NoneType)
            raise
        return await supervisor.call(calls.FinishUpdate(update_id, label, str(folder)), str)

    async def _stage_folder(self, folder: Path, update_id: int) -> None:
        reader = FolderReader(folder, self._config, self._threads)
        hf_config = await reader.read_config()
        files = await reader.list_files()
        reader.require_room(files)
        async with self._stage_part(update_id, is_config=True) as target:
            target.write(hf_config)
        for file in files:
            async with self._stage_part(update_id, name_prefix=file.name_prefix) as target:
                await reader.copy(file, target)
        if await reader.list_files() != files:
            raise RequestError(
                f"The weights in {folder} were written while they were read.",
                "Update again once they are saved.",
            )

    @asynccontextmanager
    async def _stage_part(
        self, update_id: int | None, *, is_config: bool = False, name_prefix: str = ""
    ) -> AsyncIterator[BinaryIO]:
        update_id = await self._supervisor.call(calls.BeginPart(update_id), int)
        with os.fdopen(system.create_anonymous_file("stoker-weights"), "w+b") as file:
            yield file
            file.flush()
            if not is_config:
                await self._threads.call(lambda: _check_part(file.fileno()))
            part = calls.StagePart(update_id, is_config, name_prefix)
            await self._supervisor.call(part, NoneType, file.fileno())

    def _on_announced(self, key: str, state: ServingState | None, fd: int | None) -> None:
        assert state
        self.gate.apply(state)

    def _report_stopped(self, serial: int) -> None:
        async def report() -> None:
            with suppress(Unavailable):
                message = calls.RequestsStopped(self._instance_id, serial)
                await self._supervisor.call(message, NoneType)

        task = asyncio.create_task(report())
        self._reports.add(task)
        task.add_done_callback(self._reports.discard)


def _check_part(fd: int) -> None:
    path = system.path_of_fd(fd)
    try:
        read_safetensors_header(path)
    except CheckpointError as error:
        raise RequestError(str(error).replace(str(path), "this part of the update")) from None


def _check_mode(mode: str) -> PauseMode:
    if mode not in get_args(PauseMode):
        raise RequestError(f"The mode must be abort, wait or keep, not {mode!r:.40}.", param="mode")
    return cast(PauseMode, mode)


def _check_label(label: str) -> str:
    is_valid = isinstance(label, str) and 0 < len(label) <= MAX_LABEL_CHARACTERS
    if not (is_valid and label.isprintable()):
        raise RequestError(
            f"A weight version must be a string of 1 to {MAX_LABEL_CHARACTERS} printable "
            "characters.",
            param="weight_version",
        )
    return label

"""vLLM's methods for training loops, as `AsyncLLM` has them."""

import os
from asyncio import to_thread
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from stoker.entrypoints.tensor_stager import NamedTensors
from stoker.entrypoints.training_client import TrainingClient

T = TypeVar("T")


class AsyncTrainingMethods:
    """The methods of `TrainingMethods` as coroutines. Cancelling one does not undo its call."""

    _training: TrainingClient

    async def sleep(self, level: int = 1, mode: str = "abort") -> int:
        return await self._run(self._training.control.sleep(level, mode))

    async def release_kv_cache_memory(self) -> int:
        return await self._run(self._training.control.release_kv_cache_memory())

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        return await self._run(self._training.control.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._training.control.is_sleeping

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool | None = None,
    ) -> None:
        """`wait_for_inflight_requests` is how verl asks for the mode "wait"."""
        mode = "wait" if wait_for_inflight_requests else mode
        await self._run(self._training.control.pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._run(self._training.control.resume())

    async def is_paused(self) -> bool:
        return self._training.control.is_paused

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        await self._run(self._training.control.reset_prefix_cache())
        return True

    async def reset_encoder_cache(self) -> None:
        """Do nothing, since an update drops whatever was computed from the earlier weights."""

    reset_mm_cache = reset_encoder_cache

    async def reload_weights(
        self,
        weights_iterator: NamedTensors | None = None,
        weights_path: str | os.PathLike[str] | None = None,
        is_checkpoint_format: bool = True,
        weight_version: str | None = None,
    ) -> None:
        arguments = weights_iterator, weights_path, is_checkpoint_format, weight_version
        await to_thread(self._training.reload_weights, *arguments)

    async def init_weight_transfer_engine(self, request: object) -> None:
        await to_thread(self._training.init_weight_transfer_engine, request)

    async def shutdown_weight_transfer_engine(self) -> None:
        await self._run(self._training.transfer.disconnect_from_trainer())

    async def start_weight_update(self) -> None:
        await self._run(self._training.control.start_update())

    async def update_weights(self, request: object) -> None:
        await to_thread(self._training.update_weights, request)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await self._run(self._training.control.finish_update(weight_version))

    async def update_weight_version(self, new_version: str) -> None:
        await self._run(self._training.control.set_weight_version(new_version))

    async def get_weight_version(self) -> str:
        return self._training.control.weight_version

    async def collective_rpc(
        self,
        method: object,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        return await to_thread(self._training.collective_rpc, method, args, kwargs)

    async def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await to_thread(self._training.run, coroutine)

"""Carries a training program's calls and tensors from its own threads to the engine's."""

import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from stoker.engine.engine_thread import EngineThread
from stoker.engine.training.weight_transfer import WeightTransfer, require_checkpoint_format
from stoker.entrypoints.tensor_stager import NamedTensors, TensorStager
from stoker.errors import InvalidArgument, as_invalid_argument

T = TypeVar("T")

_LOAD_FAILED = "An earlier call of load_weights failed, so its update was dropped."


class TrainingClient:
    """The blocking calls behind an engine's methods for training loops. Any thread may call."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self.control = engine_thread.context.engine.training
        self.transfer = WeightTransfer(self.control, engine_thread.config.parallel)
        self._engine_thread = engine_thread
        self._update_lock = threading.RLock()
        self._loaded: TensorStager | None = None  # Of the update that `load_weights` has left open.
        self._has_load_failed = False
        self._pausing_thread: threading.Thread | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a call on the engine's loop, after installing what `load_weights` has staged."""
        try:
            self.install_loaded_weights()
        except BaseException:
            coroutine.close()
            raise
        return self._wait_for(coroutine)

    def run_pausing(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a call that stops generation, and note which thread made it."""
        result = self.run(coroutine)
        self._pausing_thread = threading.current_thread()
        return result

    def prepare_to_generate(self) -> None:
        """Install what `load_weights` has staged, and raise if this thread would wait for ever."""
        self.install_loaded_weights()
        if self._pausing_thread is threading.current_thread() and self.control.is_sleeping:
            raise InvalidArgument(
                "The engine is asleep or paused.", "Call wake_up() or resume_generation() first."
            )

    def reload_weights(
        self,
        weights_iterator: NamedTensors | None = None,
        weights_path: str | os.PathLike[str] | None = None,
        is_checkpoint_format: bool = True,
        weight_version: str | None = None,
    ) -> None:
        if weights_iterator is None:
            path = None if weights_path is None else os.path.abspath(weights_path)
            self.run(self.transfer.load_folder(path, is_checkpoint_format, weight_version))
            return
        if weights_path is not None or isinstance(weights_iterator, str | os.PathLike):
            raise InvalidArgument(
                "reload_weights takes either tensors, or a folder as the keyword weights_path."
            )
        with as_invalid_argument():
            require_checkpoint_format(is_checkpoint_format)
        with self._update_lock:
            self.run(self.control.start_update())
            self._stage_tensors(weights_iterator)
            self.run(self.control.finish_update(weight_version))

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """Stage tensors, and return their names.

        Trainers call this for one tensor at a time. So that they make one update, they are
        installed by the next request or other call.
        """
        with self._update_lock:
            if self._has_load_failed:
                raise InvalidArgument(_LOAD_FAILED, "Call reset_prefix_cache(), and begin again.")
            if self._loaded is None:
                self._wait_for(self.control.start_update())
                self._loaded = TensorStager(self.control, self._wait_for)
            self._has_load_failed = True  # Unless the next line returns.
            names = self._loaded.add(weights)
            self._has_load_failed = False
            return names

    def install_loaded_weights(self) -> None:
        if self._loaded is None:
            return
        with self._update_lock:
            loaded, self._loaded = self._loaded, None
            if self._has_load_failed:
                self._has_load_failed = False
                raise InvalidArgument(_LOAD_FAILED, "The weights are as they were.")
            if loaded:
                loaded.flush()
                self._wait_for(self.control.finish_update())

    def init_weight_transfer_engine(self, request: object) -> None:
        self.run(self.transfer.connect_to_trainer(_get_field(request, "init_info")))

    def update_weights(self, request: object) -> None:
        try:
            update_info = _get_field(request, "update_info")
        except InvalidArgument:
            self._wait_for(self.control.cancel_update())
            raise
        if isinstance(update_info, Mapping) and "tensors" in update_info:
            self._stage_tensors(update_info["tensors"])
        else:
            self.run(self.transfer.receive_tensors(update_info))

    def collective_rpc(
        self, method: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> list[None]:
        if method == "reload_weights":  # Here it takes tensors too.
            self.reload_weights(*args, **kwargs or {})
            return [None] * self._engine_thread.config.parallel.world_size
        return self.run(self.transfer.collective_rpc(method, args, kwargs or {}))

    def _stage_tensors(self, tensors: NamedTensors) -> None:
        stager = TensorStager(self.control, self._wait_for)
        stager.add(tensors)
        stager.flush()

    def _wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._engine_thread.submit(coroutine)
        try:
            with as_invalid_argument():
                return future.result()
        finally:
            future.cancel()


def _get_field(request: object, name: str) -> object:
    """The one field of a weight transfer request, which is a dict or one of vLLM's classes."""
    value = request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)
    if value is None:
        raise InvalidArgument(f"The request has no {name}.")
    return value

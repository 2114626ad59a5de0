"""vLLM's methods for training loops, as `LLM` and `LLMEngine` have them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from stoker.entrypoints.tensor_stager import NamedTensors
from stoker.entrypoints.training_client import TrainingClient
from stoker.errors import ExplainsMissingAttributes


class TrainingMethods:
    """Sleep, pauses and weight updates, for a program that calls them and waits."""

    _training: TrainingClient

    def sleep(self, level: int = 1, mode: str = "abort") -> int:
        """Pause, and give back the KV cache (level 1) and the weights (2). Return the bytes."""
        return self._training.run_pausing(self._training.control.sleep(level, mode))

    def release_kv_cache_memory(self) -> int:
        return self._training.run_pausing(self._training.control.release_kv_cache_memory())

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Wake "weights", "kv_cache" or by default both. Return whether the engine is all awake."""
        return self._training.run(self._training.control.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._training.control.is_sleeping

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stop generating. `mode` is what to do with running requests: abort, wait or keep."""
        self._training.run_pausing(self._training.control.pause(mode, clear_cache))

    def resume_generation(self) -> None:
        self._training.run(self._training.control.resume())

    def is_paused(self) -> bool:
        return self._training.control.is_paused

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Keep later requests from hitting anything that is cached now. It always succeeds."""
        self._training.run(self._training.control.reset_prefix_cache())
        return True

    def reset_encoder_cache(self) -> None:
        """Do nothing, since an update drops whatever was computed from the earlier weights."""

    reset_mm_cache = reset_encoder_cache

    def reload_weights(
        self,
        weights_iterator: NamedTensors | None = None,
        weights_path: str | os.PathLike[str] | None = None,
        is_checkpoint_format: bool = True,
        weight_version: str | None = None,
    ) -> None:
        """Make one update from named tensors, a folder, or the folder that was loaded last."""
        self._training.reload_weights(
            weights_iterator, weights_path, is_checkpoint_format, weight_version
        )

    def init_weight_transfer_engine(self, request: object) -> None:
        """Connect to the trainer at `request`'s `init_info`, which will send tensors."""
        self._training.init_weight_transfer_engine(request)

    def shutdown_weight_transfer_engine(self) -> None:
        self._training.run(self._training.transfer.disconnect_from_trainer())

    def start_weight_update(self) -> None:
        self._training.run(self._training.control.start_update())

    def update_weights(self, request: object) -> None:
        """Add to the update the `tensors` of `request`'s `update_info`, or those that it lists."""
        self._training.update_weights(request)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._training.run(self._training.control.finish_update(weight_version))

    def update_weight_version(self, new_version: str) -> None:
        self._training.run(self._training.control.set_weight_version(new_version))

    set_weight_version = update_weight_version

    def get_weight_version(self) -> str:
        self._training.install_loaded_weights()
        return self._training.control.weight_version

    def collective_rpc(
        self,
        method: object,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Call "reload_weights" or a weight transfer method by its name. `timeout` is ignored."""
        return self._training.collective_rpc(method, args, kwargs)


class ModelExecutor(ExplainsMissingAttributes):
    """What trainers find at `llm_engine.model_executor.driver_worker.model_runner.model`.

    The real objects are in other processes, so this one stands for each step of that path.
    """

    def __init__(self, training: TrainingClient) -> None:
        self.reload_weights = training.reload_weights
        self.load_weights = training.load_weights

    def get_model(self) -> Self:
        return self

    driver_worker = worker = model_runner = model = property(get_model)

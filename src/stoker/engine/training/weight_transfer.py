"""vLLM's weight transfer calls and `collective_rpc`, for both the routes and the Python API."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

from msgspec import Meta

from stoker.checks import short_repr
from stoker.config import ParallelConfig
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.training.control import TrainingControl
from stoker.engine.training.weight_receiver import WeightReceiver
from stoker.errors import RequestError
from stoker.ipc.weight_stream import TensorHeader

_OTHER_WAYS = "Send safetensors to /update_weights, or give reload_weights a folder or tensors."
# The keys of vLLM's other transfer back ends, with what each is refused as.
_REFUSED_KEYS = {
    "ipc_handles": "CUDA IPC handles are not supported",
    "ipc_handles_pickled": "Stoker unpickles nothing",
    "nccl_unique_id_b64": "NCCL is not supported",
    "num_updates_list": "Sparse updates are not supported",
}


class InitInfo(ClientInput):
    """Where a trainer listens. The settings of NCCL's buffers are ignored."""

    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: int  # The trainer, and the ranks that receive.


class UpdateInfo(ClientInput):
    """The tensors that a trainer is about to send, in order."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class WeightTransfer:
    """Turns vLLM's ways to send weights into an engine's updates. Use it on the engine's loop."""

    def __init__(self, control: TrainingControl, parallel: ParallelConfig) -> None:
        self._control = control
        self._parallel = parallel
        self._receiver: WeightReceiver | None = None
        self._receiving = asyncio.Lock()

    async def connect_to_trainer(self, init_info: object) -> None:
        """Connect to the trainer that will send tensors, in place of any earlier one."""
        _refuse_other_back_ends(init_info)
        info = convert(init_info, InitInfo, "init_info")
        if self._parallel.api_server_count > 1:
            raise RequestError(
                "A trainer's connection belongs to one API server, and --api-server-count is "
                f"{self._parallel.api_server_count}.",
                _OTHER_WAYS,
            )
        if info.world_size != (world_size := self._parallel.world_size_across_dp + 1):
            raise RequestError(
                f"world_size is {info.world_size}, and the trainer and this server make "
                f"{world_size}.",
                "Give each server a group of its own.",
            )
        receiver = await WeightReceiver.connect(info.master_address, info.master_port)
        await self.disconnect_from_trainer()
        self._receiver = receiver

    async def disconnect_from_trainer(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()

    async def receive_tensors(self, update_info: object) -> None:
        """Add the tensors that the trainer sends to the open update."""
        async with self._receiving, self.failing_update_on_error():
            expected = deque(_list_tensors(update_info))
            if (receiver := self._receiver) is None:
                raise RequestError(
                    "No trainer is connected.", "Call init_weight_transfer_engine first."
                )
            has_more = True
            while has_more:
                async with self._control.stage_part() as file:
                    await receiver.read_part(file, expected)
                has_more = bool(expected)

    @asynccontextmanager
    async def failing_update_on_error(self) -> AsyncIterator[None]:
        """Drop the open update if the block fails, and the trainer, whose stream is then unread.

        Trainers finish an update even after an error, which must not install only some of it.
        """
        receiver = self._receiver
        try:
            yield
        except BaseException:
            # If a new trainer has cut this one off, the part that was being read fails its update.
            if self._receiver in (receiver, None):
                await self.disconnect_from_trainer()
                await self._control.cancel_update()
            raise

    async def load_folder(
        self,
        weights_path: object = None,
        is_checkpoint_format: object = True,
        weight_version: object = None,
    ) -> None:
        """Replace all weights with those of a folder, by default the one that was loaded last."""
        require_checkpoint_format(is_checkpoint_format)
        await self._control.update_from_folder(
            convert(weights_path, str | None, "weights_path"),  # type: ignore[arg-type]
            convert(weight_version, str | None, "weight_version"),  # type: ignore[arg-type]
        )

    async def collective_rpc(
        self, method: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[None]:
        """Do what a method of vLLM's workers does, once, and return a None for each rank."""
        control = self._control
        methods: dict[str, Callable[..., Awaitable[object]]] = {
            "reload_weights": self.load_folder,
            "init_weight_transfer_engine": self.connect_to_trainer,
            "shutdown_weight_transfer_engine": self.disconnect_from_trainer,
            "start_weight_update": control.start_update,
            "update_weights": self.receive_tensors,
            "finish_weight_update": lambda: control.finish_update(),
        }
        if not isinstance(method, str) or method not in methods:
            raise RequestError(
                f"collective_rpc has no method {short_repr(method)}: Stoker runs no code that a "
                "client names.",
                f"It has {', '.join(methods)}.",
                param="method",
            )
        try:
            inspect.signature(methods[method]).bind(*args, **kwargs)
        except TypeError as error:
            if method == "update_weights":
                await control.cancel_update()
            raise RequestError(f"Invalid arguments for {method}: {str(error)[:200]}.") from None
        await methods[method](*args, **kwargs)
        return [None] * self._parallel.world_size


def require_checkpoint_format(is_checkpoint_format: object) -> None:
    if is_checkpoint_format is not True:
        raise RequestError(
            "is_checkpoint_format must be true: Stoker does not lay out weights as vLLM does.",
            "Send the tensors with the names and shapes that they have in the checkpoint.",
            param="is_checkpoint_format",
        )


def _refuse_other_back_ends(info: object) -> None:
    for key, problem in _REFUSED_KEYS.items():
        if isinstance(info, Mapping) and info.get(key) is not None:
            raise RequestError(f"{problem}, so {key} is refused.", _OTHER_WAYS, param=key)


def _list_tensors(update_info: object) -> list[TensorHeader]:
    _refuse_other_back_ends(update_info)
    info = convert(update_info, UpdateInfo, "update_info")
    if not len(info.names) == len(info.dtype_names) == len(info.shapes):
        raise RequestError("names, dtype_names and shapes differ in length.", param="update_info")
    columns = zip(info.names, info.dtype_names, info.shapes, strict=True)
    return [TensorHeader(name, dtype, tuple(shape)) for name, dtype, shape in columns]

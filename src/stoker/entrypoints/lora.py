"""`lora_request` in the Python API, and the engines' methods that manage adapters."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from stoker.args.keywords import as_keywords
from stoker.engine.engine_thread import EngineThread
from stoker.engine.lora.adapter import Adapter
from stoker.engine.lora.requested import RequestedAdapters
from stoker.errors import InvalidArgument, RequestError, Unavailable
from stoker.lora.request import LoRARequest

T = TypeVar("T")

LoraRequests = LoRARequest | Sequence[LoRARequest | None] | None


class ResolvedLora(NamedTuple):
    """A program's `LoRARequest`, and the adapter that it meant when it was passed."""

    request: LoRARequest
    adapter: Adapter


class LoraResolver:
    """Calls `RequestedAdapters` on the engine's thread, from any thread or event loop."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self._engine_thread = engine_thread
        self.adapters = RequestedAdapters(engine_thread.context.engine.adapters.loader)

    def resolve_all(self, given: object, count: int) -> list[ResolvedLora | None]:
        """Resolve one request for all of `count` prompts, or a list with None for the base."""
        if not isinstance(given, list | tuple):
            return [self.resolve(given)] * count
        if len(given) != count:
            raise InvalidArgument(f"There are {count} prompts, but lora_request has {len(given)}.")
        requests = [_checked_copy(each) for each in given if each is not None]
        adapters = iter(self.run(self.adapters.resolve(requests)) if requests else ())
        return [None if each is None else ResolvedLora(each, next(adapters)) for each in given]

    def resolve(self, given: Any) -> ResolvedLora | None:
        return None if given is None else self.resolve_all([given], 1)[0]

    async def resolve_async(self, given: Any) -> ResolvedLora | None:
        if given is None:
            return None
        (adapter,) = await self.run_async(self.adapters.resolve([_checked_copy(given)]))
        return ResolvedLora(given, adapter)

    def run(self, call: Coroutine[Any, Any, T]) -> T:
        with self._submit(call) as future:
            return future.result()

    async def run_async(self, call: Coroutine[Any, Any, T]) -> T:
        with self._submit(call) as future:
            return await asyncio.wrap_future(future)

    @contextmanager
    def _submit(self, call: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        future = self._engine_thread.submit(call)
        try:
            yield future
        except Unavailable:
            raise
        except RequestError as error:
            raise InvalidArgument(as_keywords(str(error))) from None
        finally:
            future.cancel()


class LoraMethods:
    """The methods of `LLMEngine` that manage adapters."""

    _lora: LoraResolver

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load an adapter ahead of its first request. A bad one raises a ValueError."""
        return self._lora.resolve(lora_request) is not None

    def remove_lora(self, lora_id: int) -> bool:
        """Drop an adapter, and return whether there was one. Running requests keep it."""
        return self._lora.run(self._lora.adapters.remove(lora_id))

    def list_loras(self) -> set[int]:
        return self._lora.run(self._lora.adapters.list_ids())

    def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter in host memory even when others need the room."""
        self._lora.run(self._lora.adapters.pin(lora_id))
        return True


class AsyncLoraMethods:
    """`LoraMethods`, for `AsyncLLM`."""

    _lora: LoraResolver

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await self._lora.resolve_async(lora_request) is not None

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._lora.run_async(self._lora.adapters.remove(lora_id))

    async def list_loras(self) -> set[int]:
        return await self._lora.run_async(self._lora.adapters.list_ids())

    async def pin_lora(self, lora_id: int) -> bool:
        await self._lora.run_async(self._lora.adapters.pin(lora_id))
        return True


def refuse_lora(lora_request: object) -> None:
    """Raise if a pooling call asks for an adapter. There may be a list, with None for the base."""
    requests = lora_request if isinstance(lora_request, list | tuple) else [lora_request]
    if any(requests):
        raise InvalidArgument(
            "lora_request is not supported for pooling.",
            "Merge the adapter into the model and serve the result.",
        )


def _checked_copy(given: object) -> LoRARequest:
    """A copy that the program cannot change while the engine's thread reads it."""
    if not isinstance(given, LoRARequest):
        raise InvalidArgument(f"lora_request must be a LoRARequest, not {type(given).__name__}.")
    return LoRARequest(
        given.lora_name, given.lora_int_id, given.lora_path, load_inplace=given.load_inplace
    )

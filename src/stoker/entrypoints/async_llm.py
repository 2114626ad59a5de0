"""`AsyncLLM`: streams of outputs, for a program with an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from stoker.entrypoints.embedded import Embedded, ModelConfig, refuse_adapter
from stoker.errors import Unavailable
from stoker.offline.call import Call
from stoker.offline.outputs import RequestOutput
from stoker.offline.params import PromptType, SamplingParams, as_arguments


class AsyncLLM(Embedded):
    """It is tied to no loop: make it anywhere, and use it from any number of them."""

    def __init__(self, *model: Any, **keywords: Any) -> None:
        super().__init__(*model, **keywords)
        # For each stream of a request id, what ends it. An abort can come before there is a call.
        self._stops: dict[str, set[Future[None]]] = {}
        self._lock = threading.Lock()

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: object = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """A reader that falls behind gets several tokens at once. One that leaves aborts."""
        refuse_adapter(lora_request)
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Call) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        with self._stoppable(request_id) as stop:
            with as_arguments():
                options = self._intake.options(sampling_params, tokenization_kwargs)
                admit = partial(self._intake.text, request_id, prompt, options, priority)
                call = await self._host.service.engine.off_loop(admit)
            call.start(options.output_kind, wake)
            stop.add_done_callback(lambda _: call.abort())
            while not call.finished:
                await woken.wait()
                woken.clear()
                if output := call.take():
                    yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Every stream with such an id ends with the finish reason "abort"."""
        names = [request_id] if isinstance(request_id, str) else list(request_id)
        with self._lock:
            stops = [stop for name in names for stop in self._stops.get(name, ())]
        for stop in stops:
            stop.cancel()

    async def check_health(self) -> None:
        """Raises once the engine has stopped for good. Replacing a worker is not that."""
        self._host.check()

    async def get_tokenizer(self) -> Any:
        return await asyncio.to_thread(lambda: self._tokenizer)

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def reset_prefix_cache(self) -> bool:
        self._intake.forget_prefixes()
        return True

    @property
    def errored(self) -> bool:
        try:
            self._host.check()
        except Unavailable:
            return True
        return False

    @property
    def is_running(self) -> bool:
        return not self.errored

    @contextmanager
    def _stoppable(self, request_id: str) -> Iterator[Future[None]]:
        stop: Future[None] = Future()
        with self._lock:
            self._stops.setdefault(request_id, set()).add(stop)
        try:
            yield stop
        finally:
            stop.cancel()
            with self._lock:
                self._stops[request_id].remove(stop)
                if not self._stops[request_id]:
                    del self._stops[request_id]


AsyncLLMEngine = AsyncLLM

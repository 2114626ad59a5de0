"""`AsyncLLM`: streams of outputs, for a program with an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from stoker.engine.model_config import LoadedModelConfig
from stoker.engine.tracing import called_by
from stoker.entrypoints.async_training_methods import AsyncTrainingMethods
from stoker.entrypoints.base_engine import BaseEngine
from stoker.entrypoints.lora import AsyncLoraMethods, refuse_lora
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.entrypoints.pooling_outputs import build_tensors
from stoker.entrypoints.pooling_parser import CallOptions
from stoker.entrypoints.pooling_runner import submit_request
from stoker.errors import Unavailable, as_invalid_argument
from stoker.inputs import PromptType
from stoker.lora.request import LoRARequest
from stoker.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from stoker.pooling_params import PoolingParams
from stoker.sampling_params import SamplingParams


class AsyncLLM(AsyncLoraMethods, AsyncTrainingMethods, BaseEngine):
    """An engine for asyncio programs. It is tied to no event loop, and several may share it."""

    def __init__(self, *model: Any, **keywords: Any) -> None:
        super().__init__(*model, **keywords)
        # By request id, a future for each stream, which is cancelled to abort the stream. It exists
        # before the collector does, since an abort can come while the prompt is being tokenized.
        self._abort_signals: dict[str, set[Future[None]]] = {}
        self._lock = threading.Lock()

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Run a prompt and yield its outputs.

        A reader that falls behind gets several tokens at once. Closing the generator aborts.
        """
        loop = asyncio.get_running_loop()
        notified = asyncio.Event()

        def notify(_: RequestOutputCollector) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(notified.set)

        with self._register_abort_signal(request_id) as abort_signal:
            lora = await self._lora.resolve_async(lora_request)
            with as_invalid_argument():
                parser = self._prompt_parser
                parsed = parser.parse_params(sampling_params, tokenization_kwargs)
                process = partial(parser.process_prompt, request_id, prompt, parsed, priority, lora)
                collector = await self._engine_thread.context.engine.run_in_thread(process)
            with called_by(request_id, trace_headers):
                collector.start(parsed.output_kind, notify)
            abort_signal.add_done_callback(lambda _: collector.abort())
            while not collector.is_finished:
                await notified.wait()
                notified.clear()
                if output := collector.poll():
                    yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: object = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Run a prompt on a pooling model and yield its one output, or none if it is aborted."""
        refuse_lora(lora_request)
        engine = self._engine_thread.context.engine
        options = CallOptions("encode", tokenization_kwargs=tokenization_kwargs, priority=priority)
        with self._register_abort_signal(request_id) as abort_signal:
            (request,) = await engine.run_in_thread(
                partial(self._pooling_parser.process_prompts, [prompt], pooling_params, options)
            )
            with called_by(request_id, trace_headers):
                future = submit_request(self._engine_thread, request)
            abort_signal.add_done_callback(lambda _: future.cancel())
            finished = asyncio.wrap_future(future)
            await asyncio.wait(
                [finished]
            )  # Awaiting it directly would turn an abort into a cancel.
        if finished.cancelled():
            self._engine_thread.check_alive()
            return
        # In a thread, since the first call imports torch.
        (output,) = await asyncio.to_thread(build_tensors, finished.result(), iter([request_id]))
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End every stream that has one of these ids. A completion's finish reason is "abort"."""
        ids = [request_id] if isinstance(request_id, str) else list(request_id)
        with self._lock:
            signals = [signal for each in ids for signal in self._abort_signals.get(each, ())]
        for signal in signals:
            signal.cancel()

    async def check_health(self) -> None:
        """Raise if the engine has stopped for good. It is healthy while a worker is replaced."""
        self._engine_thread.check_alive()

    async def get_tokenizer(self) -> Any:
        return await asyncio.to_thread(lambda: self._hf_tokenizer)

    async def get_model_config(self) -> LoadedModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self._supported_tasks

    @property
    def errored(self) -> bool:
        """Whether the engine has stopped for good."""
        try:
            self._engine_thread.check_alive()
        except Unavailable:
            return True
        return False

    @property
    def is_running(self) -> bool:
        return not self.errored

    @contextmanager
    def _register_abort_signal(self, request_id: str) -> Iterator[Future[None]]:
        """A future that `abort` cancels, and that is also cancelled on leaving the block."""
        signal: Future[None] = Future()
        with self._lock:
            self._abort_signals.setdefault(request_id, set()).add(signal)
        try:
            yield signal
        finally:
            signal.cancel()
            with self._lock:
                self._abort_signals[request_id].remove(signal)
                if not self._abort_signals[request_id]:
                    del self._abort_signals[request_id]


AsyncLLMEngine = AsyncLLM

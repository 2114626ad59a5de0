"""`LLMEngine`: add requests, and collect their outputs step by step."""

from collections.abc import Iterable, Mapping
from queue import SimpleQueue
from typing import Any

from stoker.engine.metrics import EngineMetrics
from stoker.entrypoints.base_engine import BaseEngine
from stoker.entrypoints.lora import LoraMethods
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.entrypoints.training_methods import ModelExecutor, TrainingMethods
from stoker.errors import InvalidArgument, Unavailable, as_invalid_argument
from stoker.inputs import PromptType
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.sampling_params import SamplingParams
from stoker.v1.metrics.reader import Metric, read_metrics


class LLMEngine(LoraMethods, TrainingMethods, BaseEngine):
    """An engine for a program that calls `add_request` and `step` in a loop of its own.

    The model keeps running between calls of `step`, so one call may bring several tokens.
    """

    def __init__(self, *model: Any, **keywords: Any) -> None:
        super().__init__(*model, **keywords)
        self.model_executor = ModelExecutor(self._training)
        self._collectors: dict[str, RequestOutputCollector] = {}  # By request id.
        self._notified: SimpleQueue[RequestOutputCollector] = SimpleQueue()
        self._ready: list[RequestOutput] = []  # Polled, and not yet returned by `step`.

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> None:
        """Check a request and start it. `arrival_time` is ignored."""
        if request_id in self._collectors:
            raise InvalidArgument(f"The request {request_id!r} is already running.")
        lora = self._lora.resolve(lora_request)
        with as_invalid_argument():
            parsed = self._prompt_parser.parse_params(params, tokenization_kwargs)
            collector = self._prompt_parser.process_prompt(
                request_id, prompt, parsed, priority, lora
            )
        self._training.install_loaded_weights()
        collector.start(parsed.output_kind, self._notified.put)
        self._collectors[request_id] = collector

    def step(self) -> list[RequestOutput]:
        """Wait until some request has a new output, unless none is running, and return them all.

        If Ctrl-C interrupts a step, its outputs come with the next. If the engine has stopped, the
        requests that had finished are returned before the error is raised.
        """
        try:
            while self._collectors and not self._ready:
                self._poll_notified()
        except BaseException:
            for collector in self._collectors.values():  # Their notifications may have been lost.
                self._notified.put(collector)
            raise
        outputs, self._ready = self._ready, []
        return outputs

    def _poll_notified(self) -> None:
        """Wait for a notification, and poll every collector that has sent one."""
        if self._notified.empty():
            self._training.prepare_to_generate()
        notified = [self._notified.get()]
        notified += [self._notified.get() for _ in range(self._notified.qsize())]
        failure = None
        for collector in dict.fromkeys(notified):
            if self._collectors.get(collector.request_id) is not collector:
                continue
            try:
                output = collector.poll_catching_errors()
            except Unavailable as error:
                failure = error
                self._notified.put(collector)
                continue
            if output:
                self._ready.append(output)
                if output.finished:
                    del self._collectors[collector.request_id]
        if failure and not self._ready:
            raise failure

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Abort requests, and drop their outputs that `step` has not returned yet."""
        ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        self._ready = [output for output in self._ready if output.request_id not in ids]
        for request_id in ids:
            if collector := self._collectors.pop(request_id, None):
                collector.abort()

    def has_unfinished_requests(self) -> bool:
        return bool(self._collectors or self._ready)

    def get_num_unfinished_requests(self) -> int:
        """How many requests `step` has not yet returned the last output of."""
        return len(self._collectors) + sum(1 for output in self._ready if output.finished)

    def get_metrics(self) -> list[Metric]:
        """The engine's metrics, as a server has them at /metrics."""
        thread = self._engine_thread
        metrics = EngineMetrics(thread.config, thread.context.engine)
        return thread.submit(read_metrics(metrics)).result()

    def get_tokenizer(self) -> Any:
        return self._hf_tokenizer

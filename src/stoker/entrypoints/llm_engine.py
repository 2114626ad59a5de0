"""`LLMEngine`: add requests, and collect their outputs step by step."""

from collections.abc import Iterable, Mapping
from queue import SimpleQueue
from typing import Any

from stoker.entrypoints.embedded import Embedded, refuse_adapter
from stoker.errors import Unavailable
from stoker.offline.call import Call
from stoker.offline.outputs import RequestOutput
from stoker.offline.params import InvalidArgument, PromptType, SamplingParams, as_arguments


class LLMEngine(Embedded):
    """The model runs on between steps, so one step may bring several tokens."""

    def __init__(self, *model: Any, **keywords: Any) -> None:
        super().__init__(*model, **keywords)
        self._calls: dict[str, Call] = {}
        self._woken: SimpleQueue[Call] = SimpleQueue()
        self._ready: list[RequestOutput] = []  # Taken from their calls, and not yet returned.

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> None:
        refuse_adapter(lora_request)
        if request_id in self._calls:
            raise InvalidArgument(f"The request {request_id!r} is already running.")
        with as_arguments():
            options = self._intake.options(params, tokenization_kwargs)
            call = self._intake.text(request_id, prompt, options, priority)
        call.start(options.output_kind, self._woken.put)
        self._calls[request_id] = call

    def step(self) -> list[RequestOutput]:
        """Waits until some request has a new output, unless none is running.

        Outputs that Ctrl-C kept a step from returning come with the next. If the engine has
        stopped, the requests that had finished are returned before the error is raised.
        """
        try:
            while self._calls and not self._ready:
                self._collect()
        except BaseException:
            for call in self._calls.values():  # Their wake-ups may have left the queue.
                self._woken.put(call)
            raise
        outputs, self._ready = self._ready, []
        return outputs

    def _collect(self) -> None:
        woken = [self._woken.get(), *(self._woken.get() for _ in range(self._woken.qsize()))]
        failure = None
        for call in dict.fromkeys(woken):
            if self._calls.get(call.request_id) is not call:
                continue
            try:
                output = call.take_or_mark()
            except Unavailable as error:
                failure = error
                self._woken.put(call)
                continue
            if output:
                self._ready.append(output)
                if output.finished:
                    del self._calls[call.request_id]
        if failure and not self._ready:
            raise failure

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        names = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        self._ready = [output for output in self._ready if output.request_id not in names]
        for name in names:
            if call := self._calls.pop(name, None):
                call.abort()

    def has_unfinished_requests(self) -> bool:
        return bool(self._calls or self._ready)

    def get_num_unfinished_requests(self) -> int:
        return len(self._calls) + sum(output.finished for output in self._ready)

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def reset_prefix_cache(self) -> bool:
        self._intake.forget_prefixes()
        return True

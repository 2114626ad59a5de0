"""`LLMEngine`: add requests, and collect their outputs step by step."""

from collections.abc import Iterable, Mapping
from queue import SimpleQueue
from typing import Any

from stoker.entrypoints.embedded import Embedded, refuse_adapter
from stoker.offline.call import Call
from stoker.offline.outputs import RequestOutput
from stoker.offline.params import InvalidArgument, PromptType, SamplingParams, as_arguments


class LLMEngine(Embedded):
    """The model runs on between steps, so one step may bring several tokens."""

    def __init__(self, *model: Any, **keywords: Any) -> None:
        super().__init__(*model, **keywords)
        self._calls: dict[str, Call] = {}
        self._woken: SimpleQueue[Call] = SimpleQueue()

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
        """Waits until some request has a new output, unless none is running."""
        outputs: list[RequestOutput] = []
        while self._calls and not outputs:
            woken = [self._woken.get(), *(self._woken.get() for _ in range(self._woken.qsize()))]
            self._host.check()
            for call in dict.fromkeys(woken):
                if self._calls.get(call.request_id) is call and (output := call.take_or_mark()):
                    outputs.append(output)
                    if output.finished:
                        del self._calls[call.request_id]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            if call := self._calls.pop(name, None):
                call.abort()

    def has_unfinished_requests(self) -> bool:
        return bool(self._calls)

    def get_num_unfinished_requests(self) -> int:
        return len(self._calls)

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def reset_prefix_cache(self) -> bool:
        self._intake.forget_prefixes()
        return True

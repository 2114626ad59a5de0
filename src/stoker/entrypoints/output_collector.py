"""Runs one prompt for the Python API, and turns its deltas into `RequestOutput`s."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from stoker.engine.engine_thread import EngineThread
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.entrypoints.lora import ResolvedLora
from stoker.errors import RequestError, Unavailable
from stoker.ipc.engine_messages import Logprobs
from stoker.logprobs import Logprob, PromptLogprobs
from stoker.outputs import CompletionOutput, RequestOutput
from stoker.sampling_params import RequestOutputKind

log = logging.getLogger(__name__)

Notify = Callable[["RequestOutputCollector"], object]


class RequestOutputCollector:
    """Hands a request's results from the engine's thread to the caller's.

    The engine's thread only queues deltas. The caller's thread builds outputs from them in `poll`.
    """

    def __init__(
        self,
        engine_thread: EngineThread,
        request_id: str,
        prompt_text: str | None,
        request: ProcessedRequest,
        detokenize: bool,
        lora: ResolvedLora | None = None,
    ) -> None:
        self.request_id = request_id
        self.request = request
        self.is_finished = False  # Whether its last output has been built.
        self._engine_thread = engine_thread
        self._prompt_text = prompt_text
        self._lora_request = lora.request if lora else None
        self._tokenizer = engine_thread.context.engine.tokenizer if detokenize else None
        self._output_kind = RequestOutputKind.FINAL_ONLY
        self._future: Future[None] | None = None
        self._inbox: deque[ChoiceDelta] = deque()
        self._num_cached_tokens = 0
        self._prompt_logprobs: PromptLogprobs | None = None
        self._completions: dict[int, CompletionOutput] = {}

    def start(self, output_kind: RequestOutputKind, notify: Notify) -> None:
        """Submit the request. `notify` is called, from any thread, when it is worth polling."""
        self._output_kind = output_kind
        self._future = self._engine_thread.submit(self._run(notify))
        self._future.add_done_callback(lambda _: notify(self))

    def abort(self) -> None:
        if self._future:
            self._future.cancel()

    def poll(self) -> RequestOutput | None:
        """The next output, if one is ready. If the request failed, this raises its error."""
        assert self._future
        is_done = self._future.done()  # Read before the inbox, or the last deltas could be lost.
        is_streaming = self._output_kind is not RequestOutputKind.FINAL_ONLY
        if self.is_finished or not (is_done or (is_streaming and self._inbox)):
            return None
        if is_done and self._future.cancelled():
            self._engine_thread.check_alive()
            return self._finish_early("abort")
        if is_done and (error := self._future.exception()):
            raise error
        return self._build_output(self._apply_deltas())

    def poll_catching_errors(self) -> RequestOutput | None:
        """Like `poll`, but a failed request gives an output with the finish reason "error".

        So one failure does not cost the other requests their results. `Unavailable` is raised.
        """
        try:
            return self.poll()
        except Unavailable as error:
            # Raise a copy: the caller attaches its outputs, and other threads may get this error.
            raise Unavailable(str(error)) from None
        except RequestError as error:
            log.error('Request %s ends with the finish reason "error": %s', self.request_id, error)
            return self._finish_early("error")

    def get_completed_output(self) -> RequestOutput | None:
        """The output of a FINAL_ONLY request that succeeded, even if Ctrl-C interrupted `poll`."""
        future = self._future
        if future is None or not future.done() or future.cancelled() or future.exception():
            return None
        return self._build_output(self._apply_deltas())

    def release(self) -> None:
        """Free the deltas of a FINAL_ONLY request, once its output is stored."""
        self._inbox.clear()

    async def _run(self, notify: Notify) -> None:
        with self._engine_thread.context.engine.add_request(self.request) as stream:
            while not stream.is_finished:
                deltas = await stream.read()
                self._num_cached_tokens = stream.num_cached_tokens
                self._inbox += deltas
                if self._output_kind is not RequestOutputKind.FINAL_ONLY:
                    notify(self)

    def _finish_early(self, finish_reason: str) -> RequestOutput:
        changed = self._apply_deltas()
        for index in range(self.request.n):
            completion = self._get_completion(index)
            if not completion.finished():
                completion.finish_reason = finish_reason
                changed.add(index)
        return self._build_output(changed)

    def _apply_deltas(self) -> set[int]:
        """Add the queued deltas to the completions, and return the indexes of those changed."""
        if self._output_kind is RequestOutputKind.FINAL_ONLY:
            # Start afresh and keep the deltas, so that this can be repeated after Ctrl-C.
            self._completions = {}
            deltas = list(self._inbox)
        else:
            deltas = [self._inbox.popleft() for _ in range(len(self._inbox))]
        # Logprobs that were asked for by token id are not the top ones, so their rank is unknown.
        is_ranked = not self.request.sampling_per_prompt[0].logprob_token_ids
        texts: dict[int, list[str]] = {}
        for delta in deltas:
            completion = self._get_completion(delta.index)
            texts.setdefault(delta.index, []).append(delta.text)
            completion.finish_reason = delta.finish_reason
            completion.stop_reason = delta.stop_reason
            completion.weight_versions = delta.weight_versions
            if delta.token is not None:
                completion.token_ids.append(delta.token)
                if delta.logprobs and completion.logprobs is not None:
                    position = self._convert_logprobs(delta.token, delta.logprobs, is_ranked)
                    completion.logprobs.append(position)
                    so_far = completion.cumulative_logprob or 0
                    completion.cumulative_logprob = so_far + delta.logprobs.logprob
            if delta.prompt_logprobs is not None and self._prompt_logprobs is None:
                prompt = self.request.prompts[0]
                positions = map(self._convert_logprobs, prompt[1:], delta.prompt_logprobs)
                self._prompt_logprobs = [None, *positions]
        if self._tokenizer:
            for index, pieces in texts.items():
                self._completions[index].text += "".join(pieces)
        return set(texts)

    def _get_completion(self, index: int) -> CompletionOutput:
        if index not in self._completions:
            wants_logprobs = self.request.sampling_per_prompt[0].logprobs is not None
            self._completions[index] = CompletionOutput(
                index,
                text="",
                token_ids=[],
                cumulative_logprob=0.0 if wants_logprobs else None,
                logprobs=[] if wants_logprobs else None,
                lora_request=self._lora_request,
            )
        return self._completions[index]

    def _build_output(self, changed: set[int]) -> RequestOutput:
        completions = [self._get_completion(index) for index in range(self.request.n)]
        self.is_finished = all(completion.finished() for completion in completions)
        if self._output_kind is RequestOutputKind.DELTA:
            completions = [each for each in completions if each.index in changed]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt_text,
            prompt_token_ids=self.request.prompts[0],
            prompt_logprobs=self._prompt_logprobs,
            outputs=list(map(self._snapshot, completions)),
            finished=self.is_finished,
            num_cached_tokens=self._num_cached_tokens,
            lora_request=self._lora_request,
        )

    def _snapshot(self, completion: CompletionOutput) -> CompletionOutput:
        """A copy that the caller may keep. For DELTA outputs, the original is then emptied."""
        logprobs = None if completion.logprobs is None else list(completion.logprobs)
        copy = replace(completion, token_ids=list(completion.token_ids), logprobs=logprobs)
        if self._output_kind is RequestOutputKind.DELTA:
            completion.text = ""
            completion.token_ids = []
            completion.logprobs = None if logprobs is None else []
        return copy

    def _convert_logprobs(
        self, token: int, logprobs: Logprobs, is_ranked: bool = True
    ) -> dict[int, Logprob]:
        """One position's logprobs by token id, beginning with the token at that position."""
        to_text = self._tokenizer.token_text if self._tokenizer else None
        text = to_text(token) if to_text else None
        position = {token: Logprob(logprobs.logprob, logprobs.rank, text)}
        for index, other in enumerate(logprobs.top_token_ids):
            if other not in position:
                rank = index + 1 if is_ranked else None
                text = to_text(other) if to_text else None
                position[other] = Logprob(logprobs.top_logprobs[index], rank, text)
        return position

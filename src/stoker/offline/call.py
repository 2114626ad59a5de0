"""One prompt on its way: the engine's thread gathers deltas, and the caller's makes outputs."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from stoker.engine.request import Delta, Job
from stoker.errors import RequestError, Unavailable
from stoker.messages import Logprobs
from stoker.offline.host import Host
from stoker.offline.outputs import CompletionOutput, Logprob, PromptLogprobs, RequestOutput
from stoker.offline.params import RequestOutputKind

log = logging.getLogger(__name__)

Wake = Callable[["Call"], object]


class Call:
    def __init__(
        self, host: Host, request_id: str, prompt: str | None, job: Job, detokenize: bool
    ) -> None:
        self.request_id, self.job = request_id, job
        self.finished = False  # Whether its last output has been taken.
        self._host, self._prompt = host, prompt
        self._tokenizer = host.service.engine.tokenizer if detokenize else None
        self._kind = RequestOutputKind.FINAL_ONLY
        self._future: Future[None] | None = None
        self._inbox: deque[Delta] = deque()
        self._cached = 0
        self._prompt_logprobs: PromptLogprobs | None = None
        self._choices: dict[int, CompletionOutput] = {}

    def start(self, kind: RequestOutputKind, wake: Wake) -> None:
        """`wake` is called, from any thread, when there may be something to take."""
        self._kind = kind
        self._future = self._host.submit(self._run(wake))
        self._future.add_done_callback(lambda _: wake(self))

    def abort(self) -> None:
        if self._future:
            self._future.cancel()

    def take(self) -> RequestOutput | None:
        """The next output, if one is due. A failure is raised."""
        assert self._future
        done = self._future.done()  # Before the inbox is read, or its last deltas could be lost.
        streams = self._kind is not RequestOutputKind.FINAL_ONLY
        if self.finished or not (done or (streams and self._inbox)):
            return None
        if done and self._future.cancelled():
            self._host.check()
            return self._cut_short("abort")
        if done and (error := self._future.exception()):
            raise error
        return self._output(self._gather())

    def take_or_mark(self) -> RequestOutput | None:
        """For one call among many, whose failure must not cost the others their results."""
        try:
            return self.take()
        except Unavailable as error:
            # A copy, as the caller puts its outputs on it and other threads may get the same one.
            raise Unavailable(str(error)) from None
        except RequestError as error:
            log.error('Request %s ends with the finish reason "error": %s', self.request_id, error)
            return self._cut_short("error")

    def completed_output(self) -> RequestOutput | None:
        """Of a FINAL_ONLY call that ran to its end, even if Ctrl-C interrupted `take`."""
        future = self._future
        if future is None or not future.done() or future.cancelled() or future.exception():
            return None
        return self._output(self._gather())

    def release(self) -> None:
        """Frees the deltas of a FINAL_ONLY call, once its output is stored."""
        self._inbox.clear()

    def _cut_short(self, reason: str) -> RequestOutput:
        changed = self._gather()
        for index in range(self.job.options.n):
            if not (choice := self._choice(index)).finished():
                choice.finish_reason = reason
                changed.add(index)
        return self._output(changed)

    async def _run(self, wake: Wake) -> None:
        with self._host.service.engine.start(self.job) as generation:
            while not generation.finished:
                deltas = await generation.read()
                self._cached = generation.choices[0].cached or 0
                self._inbox += deltas
                if self._kind is not RequestOutputKind.FINAL_ONLY:
                    wake(self)

    def _gather(self) -> set[int]:
        """Add what has arrived to the choices, and say which those were."""
        texts: dict[int, list[str]] = {}
        if self._kind is RequestOutputKind.FINAL_ONLY:
            self._choices, deltas = {}, list(self._inbox)  # So that it can be done again.
        else:
            deltas = [self._inbox.popleft() for _ in range(len(self._inbox))]
        for delta in deltas:
            choice = self._choice(delta.index)
            texts.setdefault(delta.index, []).append(delta.text)
            choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
            if delta.token is not None:
                choice.token_ids.append(delta.token)
                if delta.logprobs and choice.logprobs is not None:
                    named = bool(self.job.options.logprob_token_ids)
                    choice.logprobs.append(self._position(delta.token, delta.logprobs, named))
                    so_far = choice.cumulative_logprob or 0
                    choice.cumulative_logprob = so_far + delta.logprobs.value
            if delta.prompt_logprobs is not None and self._prompt_logprobs is None:
                scores = map(self._position, self.job.prompts[0][1:], delta.prompt_logprobs)
                self._prompt_logprobs = [None, *scores]
        for index, pieces in texts.items():
            self._choices[index].text += "".join(pieces) if self._tokenizer else ""
        return set(texts)

    def _choice(self, index: int) -> CompletionOutput:
        if index not in self._choices:
            scored = self.job.samplings[0].logprobs is not None
            total = 0.0 if scored else None
            self._choices[index] = CompletionOutput(index, "", [], total, [] if scored else None)
        return self._choices[index]

    def _output(self, changed: set[int]) -> RequestOutput:
        choices = [self._choice(index) for index in range(self.job.options.n)]
        self.finished = all(choice.finished() for choice in choices)
        if self._kind is RequestOutputKind.DELTA:
            choices = [choice for choice in choices if choice.index in changed]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self.job.prompts[0],
            prompt_logprobs=self._prompt_logprobs,
            outputs=list(map(self._hand_over, choices)),
            finished=self.finished,
            num_cached_tokens=self._cached,
        )

    def _hand_over(self, choice: CompletionOutput) -> CompletionOutput:
        """A copy, so that an output which the caller keeps does not change."""
        logprobs = None if choice.logprobs is None else list(choice.logprobs)
        copy = replace(choice, token_ids=list(choice.token_ids), logprobs=logprobs)
        if self._kind is RequestOutputKind.DELTA:
            choice.text, choice.token_ids = "", []
            choice.logprobs = None if logprobs is None else []
        return copy

    def _position(self, token: int, score: Logprobs, named: bool = False) -> dict[int, Logprob]:
        """The token that stands there comes first. Those asked for by name have no rank."""
        position = {token: Logprob(score.value, score.rank, self._text(token))}
        for rank, (other, value) in enumerate(zip(score.ids, score.values, strict=True), 1):
            position.setdefault(other, Logprob(value, None if named else rank, self._text(other)))
        return position

    def _text(self, token: int) -> str | None:
        return self._tokenizer.piece(token).decode(errors="replace") if self._tokenizer else None

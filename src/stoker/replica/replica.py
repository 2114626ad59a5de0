"""The step: plan, launch, sample and commit."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, cast

from torch import Tensor

from stoker.config import Config
from stoker.messages import Abort, Logprobs, MemoryPlan, Output, Sampling, Submit, ToReplica, Work
from stoker.models.decoder import Decoder
from stoker.ops.interface import ALL_MASKED, Ask, Draw
from stoker.pulse import Phase, Pulse
from stoker.replica.drafters import MAX_GUESSES, Drafter, worth_guessing
from stoker.replica.encoder import Encoder
from stoker.replica.guides import Guides
from stoker.replica.offload import Offload
from stoker.replica.plan import SCORED_ROWS
from stoker.replica.request import Request
from stoker.replica.runner import Runner
from stoker.replica.sampler import Sampler
from stoker.replica.transfers import Transfers
from stoker.scheduler.budget import Pace
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Span


class _Flight(NamedTuple):
    spans: list[Span]
    known: list[int]  # Each sequence's tokens, before any guess.
    phase: Phase
    began: float
    finish: Callable[[], list[Output]]


class Replica:
    def __init__(
        self,
        config: Config,
        model: Decoder,
        runner: Runner,
        plan: MemoryPlan,
        pace: Pace,
        pulse: Pulse,
        drafter: Drafter | None,
        transfers: Transfers | None,
    ) -> None:
        self._pulse, self._drafter, self._pace = pulse, drafter, pace
        self._most_guesses = config.speculation.tokens if config.speculation else 0
        self._step_tokens = plan.step_tokens
        self.scheduler = Scheduler(
            config.scheduler,
            config.cache,
            pools=plan.pools,
            step_tokens=plan.step_tokens,
            pace=pace if config.scheduler.chunked_prefill else None,
            whole_pictures=bool(model.vision and model.vision.whole),
            depth=runner.depth,
            store=config.store if transfers else None,
        )
        self.offload: Offload | None = None
        if transfers and config.store:
            saves = config.store.saves
            self.offload = Offload(transfers, self.scheduler, pace, plan.block_size, saves)
        self._stalled = False  # The last plan was empty.
        self._encoder = Encoder(model.vision) if model.vision else None
        self._runner = runner
        self._flights: deque[_Flight] = deque()
        self._aborted: set[int] = set()  # While they were in flight.
        self._sampler = Sampler(model.ops, config.sampling.logprobs_mode)
        self._guides = Guides()
        self._vocab_size = model.vocab_size
        self._requests: dict[int, Request] = {}
        self._work = Work()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def rest(self) -> float:
        """Seconds for which it has nothing to do, unless a message comes."""
        if self._stalled and self.offload and self.offload.loads:
            return self.offload.loads.patience
        return 0 if self.busy else math.inf

    @property
    def numbers(self) -> list[int]:
        return list(self._requests)

    def take(self, message: ToReplica) -> None:
        if isinstance(message, Abort):
            for number in message.ids:
                request = self._requests.get(number)  # It may have just ended.
                if request and request.flying:
                    self._aborted.add(number)
                elif request:
                    self._remove(number)
        else:
            self._pulse.enter(Phase.SCHEDULING, [(message.id, 0, len(message.tokens))])
            self._requests[message.id] = Request(message)
            self.scheduler.add(self._requests[message.id])

    def warm_up(self) -> None:
        """One token, so that a model that cannot run fails at the start and not on a request."""
        request = Request(Submit(-1, [0], 1, Sampling(max_tokens=1)))
        self.scheduler.add(request)
        spans = self.scheduler.plan()
        self.scheduler.begin(spans)
        began = time.perf_counter()
        self._start(spans, alone=False)()
        self._pace.token_seconds = time.perf_counter() - began
        self.scheduler.commit(spans, 0)
        self.scheduler.remove(request)

    def step(self) -> Iterator[list[Output]]:
        """One plan. Each suspect in it runs by itself, so that a death can be laid at its door."""
        if self._encoder:
            self._encode(self._encoder)
        self._show(Phase.SCHEDULING)
        spans = self.scheduler.plan()
        self._stalled = not (spans or self._flights or self.scheduler.running)
        if not (spans or self._flights or self.scheduler.is_awaiting):
            raise RuntimeError(f"{len(self._requests)} requests wait, and none can advance.")
        spans, failed = self._guides.prepare(spans)
        for request in failed:
            self._remove(request.number)
            yield [Output(request.number, ending="grammar_failed")]
        suspects = [[span] for span in spans if cast(Request, span.sequence).alone]
        others = [span for span in spans if not cast(Request, span.sequence).alone]
        for group in filter(None, (others, *suspects)):
            alone = group is not others
            while alone and self._flights:
                yield self._land()
            self._launch(group, alone=alone)
            if alone:
                yield self._land()
        if self._flights and (len(self._flights) == self._runner.depth or not spans):
            yield self._land()
        if not spans:
            self.lend()

    def lend(self) -> None:
        self._runner.lend()

    def report(self) -> Work:
        work, self._work, scheduler = self._work, Work(), self.scheduler
        work.running = len(scheduler.running)
        work.waiting = len(scheduler) - work.running
        work.cache_usage = scheduler.usage
        work.preemptions, scheduler.preemptions = scheduler.preemptions, 0
        return work

    def _encode(self, encoder: Encoder) -> None:
        running = self.scheduler.running
        if waiting := encoder.next_picture(running):
            sequence, picture = waiting
            self._pulse.enter(Phase.PREFILL, [(sequence.number, picture.start, picture.stop)])
            encoder.work_on(sequence, picture, streaming=any(s.pending == 1 for s in running))

    def _show(self, phase: Phase, launching: list[Span] | None = None) -> None:
        spans = [span for flight in self._flights for span in flight.spans] + (launching or [])
        self._pulse.enter(phase, [(each.number, start, stop) for each, start, stop in spans])

    def _launch(self, spans: list[Span], *, alone: bool) -> None:
        began = time.perf_counter()
        phase = Phase.PREFILL if any(span.sequence.pending > 1 for span in spans) else Phase.DECODE
        self._show(phase, spans)
        known = [len(span.sequence.tokens) for span in spans]
        self.scheduler.begin(spans)
        self._flights.append(_Flight(spans, known, phase, began, self._start(spans, alone=alone)))

    def _land(self) -> list[Output]:
        spans, known, phase, began, finish = self._flights[0]
        self._show(phase)
        outputs = finish()
        self._flights.popleft()
        self._show(Phase.SCHEDULING)
        # Each token after a sequence's first is one that was guessed, and so is computed too.
        spans = [
            Span(sequence, start, stop + max(0, len(sequence.tokens) - before - 1))
            for (sequence, start, stop), before in zip(spans, known, strict=True)
        ]
        seconds = time.perf_counter() - began
        self.scheduler.commit(spans, seconds)
        self._work.tokens += sum(stop - start for _, start, stop in spans)
        self._work.seconds += seconds
        started = [sequence for sequence, start, _ in spans if start == sequence.cached]
        self._work.started += [sequence.number for sequence in started]
        for output in outputs:
            if output.ending:
                self._remove(output.id, sound=output.ending != "not_finite")
        if self.offload:
            self.offload.stepped(started)
        if aborted := list(self._aborted):
            self._aborted.clear()
            self.take(Abort(aborted))
        return outputs

    def _remove(self, number: int, *, sound: bool = True) -> None:
        request = self._requests.pop(number)
        if self.offload:
            self.offload.drop(request, sound=sound)
        self.scheduler.remove(request, sound=sound)
        self._guides.release(request)

    def _start(self, spans: list[Span], *, alone: bool) -> Callable[[], list[Output]]:
        requests = [cast(Request, span.sequence) for span in spans]
        if all(r.pending == 1 and r.sampling.max_tokens for r in requests):
            return self._start_decoding(requests, alone)
        if self._drafter:
            self._drafter.follow(spans)
        features = self._encoder.features(spans) if self._encoder else ()
        hidden = self._runner.launch(spans, features, alone=alone)
        return lambda: self._after_prompts(requests, spans, hidden())

    def _after_prompts(
        self, requests: list[Request], spans: list[Span], hidden: Tensor
    ) -> list[Output]:
        outputs: list[Output] = []
        sampled: dict[Request, int] = {}
        row = 0
        for request, (_, start, stop) in zip(requests, spans, strict=True):
            scores = self._score_prompt(request, hidden, row - start, stop)
            row += stop - start
            output = request.output()
            output.prompt_logprobs = scores
            if any(math.isnan(score.value) for score in scores):
                output = Output(request.number, ending="not_finite")
            elif stop == len(request.tokens) and request.sampling.max_tokens:
                sampled[request] = row - 1
            elif stop == len(request.tokens):
                output.ending = "length"
            if scores or output.ending:
                outputs.append(output)
        if sampled:
            logits = self._runner.logits(hidden, list(sampled.values()))
            choices = self._sampler.sample(logits, list(sampled), [r.draw() for r in sampled])
            outputs += [
                self._accept(r, *choice) for r, choice in zip(sampled, choices, strict=True)
            ]
        return outputs

    def _start_decoding(self, requests: list[Request], alone: bool) -> Callable[[], list[Output]]:
        """A row for each request's last token, and one for each guess at what follows it."""
        guesses = self._guess(requests)
        owners: list[Request] = []
        draws: list[Draw] = []
        for request in requests:
            draws.append(request.draw())
            for guess in guesses.get(request, ()):
                request.tokens.append(guess)
                draws.append(request.draw())
            owners += [request] * request.pending
        spans = [Span(r, r.computed, len(r.tokens)) for r in requests]
        logits = self._runner.launch(spans, decode=True, alone=alone)
        return lambda: self._verify(
            requests, guesses, self._sampler.sample(logits(), owners, draws)
        )

    def _verify(
        self,
        requests: list[Request],
        guesses: dict[Request, list[int]],
        sampled: list[tuple[int, Logprobs | None]],
    ) -> list[Output]:
        choices = iter(sampled)
        outputs = []
        for request in requests:
            guessed = guesses.get(request, [])
            request.drop_last(len(guessed))
            rows = list(islice(choices, len(guessed) + 1))
            for right, (token, logprobs) in enumerate(rows):
                outputs.append(self._accept(request, token, logprobs))
                if outputs[-1].ending or guessed[right : right + 1] != [token]:
                    request.learn(right, len(guessed))
                    self._work.guesses += [(len(guessed), right)] * bool(guessed)
                    break
        return outputs

    def _guess(self, requests: list[Request]) -> dict[Request, list[int]]:
        if self._drafter is None:
            return {}
        room, wanted = min(MAX_GUESSES, self._step_tokens - len(requests)), {}
        for request in requests:
            most = min(self._most_guesses, room, request.sampling.max_tokens - request.produced - 1)
            count = worth_guessing(request.acceptance, len(requests), self._drafter.cost, most)
            if count := self.scheduler.reserve(request, count):
                wanted[request] = count
                room -= count
        return self._guides.vet(self._drafter.guess(wanted))

    def _accept(self, request: Request, token: int, logprobs: Logprobs | None) -> Output:
        output = request.output()
        if 0 <= token < self._vocab_size:
            output.token, output.logprobs = token, logprobs
            output.ending = request.append(token)
        else:
            output.ending = "all_masked" if token == ALL_MASKED else "not_finite"
        return output

    def _score_prompt(
        self, request: Request, hidden: Tensor, origin: int, stop: int
    ) -> list[Logprobs]:
        """Score the prompt tokens that follow these positions. Position p is row `origin + p`."""
        first, count = request.wants_logits_from, request.sampling.prompt_logprobs or 0
        if first is None or first >= stop:
            return []
        stop = min(stop, request.prompt_length - 1)
        scores = []
        # In slices: a long prompt times a large vocabulary would not fit.
        for start in range(first, stop, SCORED_ROWS):
            positions = range(start, min(stop, start + SCORED_ROWS))
            asks = [Ask(p - start, request.tokens[p + 1], count) for p in positions]
            rows = [origin + p for p in positions]
            scores += self._sampler.score(self._runner.logits(hidden, rows), asks)
        request.scored_up_to(stop)
        return scores

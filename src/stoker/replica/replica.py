"""The step: plan, run, sample and commit."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import cast

from torch import Tensor

from stoker.config import Config
from stoker.messages import Abort, Logprobs, MemoryPlan, Output, Sampling, Submit, ToReplica, Work
from stoker.models.decoder import Decoder
from stoker.ops.interface import ALL_MASKED, Ask, Draw
from stoker.pulse import Phase, Pulse
from stoker.replica.drafters import MAX_GUESSES, Drafter, worth_guessing
from stoker.replica.encoder import Encoder
from stoker.replica.guides import Guides
from stoker.replica.plan import SCORED_ROWS
from stoker.replica.request import Request
from stoker.replica.runner import Runner
from stoker.replica.sampler import Sampler
from stoker.scheduler.budget import Pace
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Span


class Replica:
    def __init__(
        self,
        config: Config,
        model: Decoder,
        plan: MemoryPlan,
        pace: Pace,
        pulse: Pulse,
        drafter: Drafter | None,
    ) -> None:
        self._pulse, self._drafter = pulse, drafter
        self._most_guesses = config.speculation.tokens if config.speculation else 0
        self._step_tokens = plan.step_tokens
        self.scheduler = Scheduler(
            config.scheduler,
            config.cache,
            pools=plan.pools,
            step_tokens=plan.step_tokens,
            pace=pace if config.scheduler.chunked_prefill else None,
            whole_pictures=bool(model.vision and model.vision.whole),
        )
        self._encoder = Encoder(model.vision) if model.vision else None
        self._runner = Runner(model, plan, config.scheduler.max_seqs, config.device.eager)
        self._sampler = Sampler(model.ops, config.sampling.logprobs_mode)
        self._guides = Guides()
        self._vocab_size = model.vocab_size
        self._requests: dict[int, Request] = {}
        self._work = Work()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def take(self, message: ToReplica) -> None:
        if isinstance(message, Abort):
            for number in message.ids:
                if number in self._requests:  # It may have just ended.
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
        self._run(spans)
        self.scheduler.remove(request)

    def step(self) -> Iterator[list[Output]]:
        """One plan. Each suspect in it runs by itself, so that a death can be laid at its door."""
        if self._encoder:
            self._encode(self._encoder)
        self._pulse.enter(Phase.SCHEDULING)
        spans = self.scheduler.plan()
        if not spans and not any(s.awaited(s.computed) for s in self.scheduler.running):
            raise RuntimeError(f"{len(self._requests)} requests wait, and none can advance.")
        spans, failed = self._guides.prepare(spans)
        for request in failed:
            self._remove(request.number)
            yield [Output(request.number, ending="grammar_failed")]
        suspects = [[span] for span in spans if cast(Request, span.sequence).alone]
        others = [span for span in spans if not cast(Request, span.sequence).alone]
        for group in filter(None, [others, *suspects]):
            yield self._advance(group)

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

    def _advance(self, spans: list[Span]) -> list[Output]:
        began = time.perf_counter()
        phase = Phase.PREFILL if any(span.sequence.pending > 1 for span in spans) else Phase.DECODE
        self._pulse.enter(
            phase, [(sequence.number, start, stop) for sequence, start, stop in spans]
        )
        known = [len(span.sequence.tokens) for span in spans]
        self.scheduler.begin(spans)
        outputs = self._run(spans)
        self._pulse.enter(Phase.SCHEDULING)
        # Each token after a sequence's first is one that was guessed, and so is computed too.
        spans = [
            Span(sequence, start, stop + max(0, len(sequence.tokens) - before - 1))
            for (sequence, start, stop), before in zip(spans, known, strict=True)
        ]
        seconds = time.perf_counter() - began
        self.scheduler.commit(spans, seconds)
        self._work.tokens += sum(stop - start for _, start, stop in spans)
        self._work.seconds += seconds
        self._work.started += [s.number for s, start, _ in spans if start == s.cached]
        for output in outputs:
            if output.ending:
                self._remove(output.id, sound=output.ending != "not_finite")
        return outputs

    def _remove(self, number: int, *, sound: bool = True) -> None:
        request = self._requests.pop(number)
        self.scheduler.remove(request, sound=sound)
        self._guides.release(request)

    def _run(self, spans: list[Span]) -> list[Output]:
        requests = [cast(Request, span.sequence) for span in spans]
        if all(r.pending == 1 and r.sampling.max_tokens for r in requests):
            return self._decode(requests)

        if self._drafter:
            self._drafter.follow(spans)
        hidden = self._runner.hidden(spans, self._encoder.features(spans) if self._encoder else ())
        outputs: list[Output] = []
        sampled: dict[Request, int] = {}
        row = 0
        for request, (_, start, stop) in zip(requests, spans, strict=True):
            scores = self._score_prompt(request, hidden, row - start, stop)
            row += stop - start
            output = Output(request.number, prompt_logprobs=scores, cached=request.cached or 0)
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

    def _decode(self, requests: list[Request]) -> list[Output]:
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
        logits = self._runner.decode([Span(r, r.computed, len(r.tokens)) for r in requests])
        choices = iter(self._sampler.sample(logits, owners, draws))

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
        output = Output(request.number, cached=request.cached or 0)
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

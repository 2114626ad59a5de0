"""The order of things: plan a step, launch it, draw its tokens, collect them and commit.

With overlap, a step is committed as soon as its draw is queued, with a stand-in for each token. The
next is planned and launched before those are collected, and reads them on the device. Its own draw
comes after that, so masks and penalties see real tokens. The device does all in order, so a block
may be shared or freed while work on it is still queued.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from stoker.config import Config
from stoker.messages import Abort, MemoryPlan, Output, Prefill, Sampling, Submit, ToReplica, Work
from stoker.pulse import Phase, Pulse
from stoker.replica.drafters import MAX_GUESSES, Drafter, worth_guessing
from stoker.replica.encoder import Encoder
from stoker.replica.guides import Guides
from stoker.replica.offload import Offload
from stoker.replica.plan import least_step
from stoker.replica.request import Request, unpack
from stoker.replica.runner import Runner
from stoker.replica.steps import Guesses, Step, Steps
from stoker.replica.transfers import Transfers
from stoker.replica.watchdog import Watchdog
from stoker.scheduler.budget import Pace
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence, Span

log = logging.getLogger(__name__)

BLOCKED_REST_SECONDS = 0.02  # Between plans that find nothing to do. A message ends it early.


class _Flight(NamedTuple):
    step: Step
    phase: Phase
    began: float


class _Attempt:
    broke_off = False


class Replica:
    def __init__(
        self,
        config: Config,
        runner: Runner,
        plan: MemoryPlan,
        pace: Pace,
        pulse: Pulse,
        drafter: Drafter | None,
        transfers: Transfers | None,
    ) -> None:
        self._pulse, self._drafter, self._pace, model = pulse, drafter, pace, runner.model
        self._most_guesses = config.speculation.tokens if config.speculation else 0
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
        wanted = config.scheduler.overlap
        # Guesses are made from real tokens, and the others' ranks have waits of their own.
        possible = not (drafter or runner.depth > 1 or model.share.lockstep)
        self._overlap = possible and (not model.ops.card.is_host if wanted is None else wanted)
        self._only_rank = config.parallel.replica_ranks == 1 and not model.share.lockstep
        self._empty_plans = 0  # In a row, with nothing else to do either.
        self._watchdog = Watchdog()
        self._preemptions = 0  # Those that were reported.
        self._encoder = Encoder(model.vision) if model.vision else None
        self._runner, self._steps = runner, Steps(config, runner, drafter)
        self._flights: deque[_Flight] = deque()  # Launched.
        self._ahead: _Flight | None = None  # Committed, and not collected.
        self._collected = 0.0
        self._aborted: set[int] = set()  # While they were in flight.
        self._guides = Guides()
        self._requests: dict[int, Request] = {}
        self._work = Work()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def rest(self) -> float:
        """Seconds for which it has nothing to do, unless a message comes."""
        if self._empty_plans and self.offload and self.offload.loads and not self.scheduler.running:
            return self.offload.loads.patience
        if self._empty_plans > 1 and self.busy:
            return BLOCKED_REST_SECONDS
        return 0 if self.busy or self._runner.unrecorded else math.inf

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
            for each in unpack(message):
                self._requests[each.number] = each
                self.scheduler.add(each)

    def warm_up(self) -> None:
        """One token, so that a model that cannot run fails at the start and not on a request."""
        request = Request(Submit(-1, [0], 1, Sampling(max_tokens=1)))
        self.scheduler.add(request)
        spans = self.scheduler.plan()
        self.scheduler.begin(spans)
        began = time.perf_counter()
        self._steps.draw(step := self._start(spans, alone=False))
        self._steps.collect(step, Work())
        self._pace.token_seconds = time.perf_counter() - began
        self.scheduler.commit(spans)
        self.scheduler.remove(request)

    def shrink(self, tokens: int) -> bool:
        """Hold steps to about this many. False if that is no fewer."""
        before = self.scheduler.step_tokens
        self.scheduler.step_tokens = min(before, max(tokens, least_step(self._runner.model)))
        return self.scheduler.step_tokens < before

    def step(self) -> Iterator[list[Output]]:
        """One plan. Each suspect in it runs by itself, so that a death can be laid at its door."""
        if self._encoder:
            self._encode(self._encoder)
        # A token whose mask comes late is computed again, and a state cannot take one back.
        if self._ahead and any(r.slots and r.sampling.guidance for r in self._ahead.step.sampled):
            yield from self._catch_up()
        self._show(Phase.SCHEDULING)
        spans = self.scheduler.plan()
        encoding = self._encoder.waiting if self._encoder else []
        working = bool(spans or self._flights or self._ahead or encoding)
        self._empty_plans = 0 if working else self._empty_plans + 1
        self._watchdog.reset([*self.scheduler.passed_over, *encoding])
        stalled = self._watchdog.stalled(self.scheduler.due)
        if not (working or self.scheduler.is_awaiting):
            stalled = list(self.scheduler.due)  # Nothing is under way that could change that.
        if stalled:
            yield [self._end_stalled(sequence) for sequence in stalled]
            spans = self._live(spans)
        spans, failures = self._guided(spans)
        yield from [failures] * bool(failures)
        suspects = [[span] for span in spans if cast(Request, span.sequence).alone]
        others = [span for span in spans if not cast(Request, span.sequence).alone]
        for group in filter(None, (others, *suspects)):
            alone = group is not others
            yield from self._drain() if alone else ()
            self._launch(group, alone=alone)
            yield from self._drain() if alone else ()
        if self._flights and (len(self._flights) == self._runner.depth or not spans):
            yield from self._land()
        if not spans:
            yield from self._catch_up()
            self._runner.lend()

    def idle(self) -> None:
        self._runner.lend()
        if self._runner.unrecorded:
            self._pulse.enter(Phase.WARMING_UP)
            self._runner.rehearse()

    def report(self) -> Work:
        work, self._work, scheduler = self._work, Work(), self.scheduler
        work.running = len(scheduler.running)
        work.waiting = len(scheduler) - work.running
        work.cache_usage = scheduler.usage
        work.preemptions = scheduler.preemptions - self._preemptions
        self._preemptions = scheduler.preemptions
        return work

    def _encode(self, encoder: Encoder) -> None:
        running = self.scheduler.running
        if waiting := encoder.next_picture(running):
            sequence, picture = waiting
            self._pulse.enter(Phase.PREFILL, [(sequence.number, picture.start, picture.stop)])
            encoder.work_on(sequence, picture, streaming=any(s.pending == 1 for s in running))

    def _show(self, phase: Phase, launching: list[Span] | None = None) -> None:
        flights = [self._ahead, *self._flights] if self._ahead else self._flights
        spans = [span for flight in flights for span in flight.step.spans] + (launching or [])
        self._pulse.enter(phase, [(each.number, start, stop) for each, start, stop in spans])

    def _end_stalled(self, sequence: Sequence) -> Output:
        log.error(
            "A request made no progress at token %d of %d%s, and was ended. Please report this.",
            sequence.computed,
            len(sequence.tokens),
            ", waiting for an image" if sequence.awaited(sequence.computed) else "",
        )
        self._remove(sequence.number, sound=False)
        return Output(sequence.number, ending="stalled")

    def _guided(self, planned: list[Span]) -> tuple[list[Span], list[Output]]:
        spans, failed = self._guides.prepare(planned)
        if len(spans) < len(planned):  # A mask has a deadline of its own.
            kept = {span.sequence for span in spans}
            self._watchdog.reset(span.sequence for span in planned if span.sequence not in kept)
        for request in failed:
            self._remove(request.number)
        return spans, [Output(request.number, ending="grammar_failed") for request in failed]

    def _launch(self, spans: list[Span], *, alone: bool) -> None:
        began = time.perf_counter()
        phase = Phase.PREFILL if any(span.sequence.pending > 1 for span in spans) else Phase.DECODE
        self._show(phase, spans)
        self.scheduler.begin(spans)
        with self._retreating(spans):
            self._flights.append(_Flight(self._start(spans, alone=alone), phase, began))

    def _start(self, spans: list[Span], *, alone: bool) -> Step:
        features = self._encoder.features(spans) if self._encoder else ()
        before = self._ahead.step if self._ahead else None
        return self._steps.launch(spans, self._guess, features, before, alone=alone)

    def _drain(self) -> Iterator[list[Output]]:
        while self._flights:
            yield from self._land()
        yield from self._catch_up()

    def _land(self) -> Iterator[list[Output]]:
        flight = self._flights[0]
        step = flight.step
        if self._ahead:
            yield from self._catch_up()
            planned = self._live(step.spans)  # One that has ended ran a step too many.
            step.spans, failures = self._guided(planned)
            yield from [failures] * bool(failures)
            kept = {span.sequence for span in step.spans}
            self.scheduler.retreat([s for s in self._live(planned) if s.sequence not in kept])
        self._show(flight.phase)
        self._flights.popleft()
        with self._retreating(step.spans) as attempt:
            self._steps.draw(step)
        if attempt.broke_off:
            return
        if not self._overlap:
            yield self._collect(flight)
        elif step.spans:
            self._steps.stand_in(step)
            self.scheduler.commit(step.spans)
            self._ahead = flight
            if self.offload:
                self.offload.stepped([])  # Before the next plan gives any of its blocks away.

    def _catch_up(self) -> Iterator[list[Output]]:
        if flight := self._ahead:
            self._show(flight.phase)
            self._ahead = None
            yield self._collect(flight)

    def _collect(self, flight: _Flight) -> list[Output]:
        spans, known = flight.step.spans, [len(span.sequence.tokens) for span in flight.step.spans]
        outputs = self._steps.collect(flight.step, self._work)
        live = {span.sequence.number for span in self._live(spans)}  # Or it has been aborted.
        outputs = [output for output in outputs if output.id in live]
        self._show(Phase.SCHEDULING)
        if not self._overlap:
            # Each token after a sequence's first is one that was guessed, and so is computed too.
            spans = [
                Span(sequence, start, stop + max(0, len(sequence.tokens) - before - 1))
                for (sequence, start, stop), before in zip(spans, known, strict=True)
            ]
            self.scheduler.commit(spans)
        began = max(flight.began, self._collected * self._overlap)
        self._collected = time.perf_counter()
        self.scheduler.timed(spans, self._collected - began)
        self._work.tokens += sum(stop - start for _, start, stop in spans)
        self._work.iteration_tokens += sum(output.token is not None for output in outputs)
        self._count_prefills(spans)
        self._work.seconds += self._collected - began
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

    def _count_prefills(self, spans: list[Span]) -> None:
        for sequence, start, stop in spans:
            request = cast(Request, sequence)
            if start < request.prompt_length:
                stop = min(stop, request.prompt_length)
                self._work.prefills.append(Prefill(request.number, start, stop, request.loaded))
                self._work.iteration_tokens += max(0, stop - max(start, request.counted))
                request.counted = max(request.counted, stop)

    @contextmanager
    def _retreating(self, spans: list[Span]) -> Iterator[_Attempt]:
        """A step that finds no memory is planned again, smaller. Other ranks would not know."""
        known = [len(span.sequence.tokens) for span in spans]
        try:
            yield (attempt := _Attempt())
        except Exception as error:
            tokens = sum(stop - start for _, start, stop in spans)
            short = self._only_rank and self._runner.model.ops.card.is_out_of_memory(error)
            if not (short and self.shrink(tokens // 2)):
                raise
            for span, count in zip(spans, known, strict=True):
                del span.sequence.tokens[count:]  # Guesses.
            self.scheduler.retreat(spans)
            attempt.broke_off = True
            log.warning(
                "A step of %d tokens ran out of device memory, so steps now take at most %d. "
                "Lower --gpu-memory-utilization to leave them more.",
                *(tokens, self.scheduler.step_tokens),
            )

    def _live(self, spans: list[Span]) -> list[Span]:
        return [span for span in spans if self._requests.get(span.sequence.number) is span.sequence]

    def _remove(self, number: int, *, sound: bool = True) -> None:
        request = self._requests.pop(number)
        if self.offload:
            self.offload.drop(request, sound=sound)
        self.scheduler.remove(request, sound=sound)
        self._guides.release(request)
        self._watchdog.reset([request])
        if self._ahead and not self._requests:
            self._count_prefills(self._ahead.step.spans)
            self._ahead = None

    def _guess(self, requests: list[Request]) -> Guesses:
        if self._drafter is None:
            return {}
        room, wanted = min(MAX_GUESSES, self.scheduler.step_tokens - len(requests)), {}
        for request in requests:
            most = min(self._most_guesses, room, request.sampling.max_tokens - request.produced - 1)
            count = worth_guessing(request.acceptance, len(requests), self._drafter.cost, most)
            if count := self.scheduler.reserve(request, count):
                wanted[request] = count
                room -= count
        return self._guides.vet(self._drafter.guess(wanted))

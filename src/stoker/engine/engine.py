"""The engine as a protocol sees it: a request goes in, and a generation comes out."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from stoker.config import Config, Limits
from stoker.control import Attach, Judged, Lost
from stoker.engine import threads
from stoker.engine.admission import Admission
from stoker.engine.commons import Commons
from stoker.engine.defaults import Defaults
from stoker.engine.final_check import FinalCheck, validations_of
from stoker.engine.generation import Generation
from stoker.engine.history import History
from stoker.engine.incidents import Incidents
from stoker.engine.journal import Journal
from stoker.engine.metrics import Load
from stoker.engine.request import Job
from stoker.engine.seeds import Seeds
from stoker.errors import GenerationFailed, RequestError, Unavailable
from stoker.text.tokenizer import Tokenizer

T = TypeVar("T")

LOADING_PATIENCE_SECONDS = 30
TEXT_THREADS = 4
REJECTIONS = TOO_MANY_REQUESTS, TOO_MANY_TOKENS = "max_num_queued_reqs", "max_num_queued_tokens"
# As a limit on the queue, it means that one program is the only client. Its choices then run in
# the order given, which is the fastest, and requests do not share the engine fairly.
UNLIMITED = 2**62
# A request's choices after its first have a queue of their own, this many times the usual limits.
EXTRA_QUEUE_FACTOR = 8

_POISON = "killed the model's worker repeatedly while it ran alone."


class Engine:
    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        defaults: Defaults,
        commons: Commons,
        serial: int,
    ) -> None:
        self.tokenizer, self.commons = tokenizer, commons
        self._config, self._defaults = config, defaults
        self._journal = Journal(self._convict, config.parallel, commons, serial)
        self.metrics, self.incidents = self._journal.metrics, Incidents()
        self.history = History(self.metrics, lambda: self.load, logged=config.log.stats)
        self._seeds = Seeds(config.sampling.seed, serial)
        self._admission: Admission | None = None
        self._loaded = asyncio.Event()
        self._live: set[Generation] = set()
        self._idle = asyncio.Event()
        self._closing: str | None = None
        self._threads = ThreadPoolExecutor(TEXT_THREADS, "text")

    @property
    def healthy(self) -> bool:
        """Also during a recovery: a liveness probe that failed would lose every stream."""
        return self._admission is not None and self._closing is None

    @property
    def live(self) -> int:
        return len(self._live)

    @property
    def load(self) -> Load:
        return self._journal.load

    @property
    def replicas_up(self) -> list[int]:
        return self._journal.up

    @property
    def attached(self) -> bool:
        return bool(self._journal.up)

    @property
    def ready(self) -> bool:
        return self.healthy and self.attached

    async def detach(self, lost: Lost) -> Judged:
        judged = await self._journal.detach(lost)
        self.incidents.lost(lost, judged)
        return judged

    async def attach(self, message: Attach, replica: socket.socket) -> None:
        facts = message.facts
        await self._journal.attach(message.replica, replica)
        self.incidents.attached(message)
        if self._admission is None or self._admission.facts != facts:
            self._admission = Admission(
                self._config, facts, self.tokenizer, self._defaults, self._seeds
            )
        self._loaded.set()

    async def admission(self) -> Admission:
        """Requests that come while the model loads wait a while for it."""
        if not self._loaded.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._loaded.wait(), LOADING_PATIENCE_SECONDS)
        if self._closing or self._admission is None:
            raise Unavailable(self._closing or "The model is still loading.")
        return self._admission

    async def off_loop(self, work: Callable[[], T]) -> T:
        """For work that grows with a request, and would otherwise hold up every stream."""
        return await threads.run(self._threads, work)

    def start(self, job: Job) -> Generation:
        if self._closing:
            raise Unavailable(self._closing)
        if any(map(self._journal.suspects.is_refused, job.digests)):
            raise RequestError(f"This request is refused: it {_POISON}", "Change it.")
        self.check_room()
        self._check_room_for_extra_choices(job)
        fair = self._config.limits.queued_requests < UNLIMITED
        generation = Generation(
            job, self._journal, self.tokenizer, self._closed, self._final_check(job), fair=fair
        )
        self._live.add(generation)
        self._idle.clear()
        self.history.wake()
        return generation

    async def drain(self, seconds: float, reason: str) -> None:
        self._closing = reason
        self._loaded.set()
        if self._live:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)
        for generation in self._live:
            generation.fail(Unavailable(reason))

    def release(self) -> None:
        """For a program that outlives its engine. Admission's own processes end with it."""
        self._admission = None

    def _final_check(self, job: Job) -> FinalCheck | None:
        if (validations := validations_of(job)) is None:
            return None
        if self._admission is None:
            raise Unavailable("The engine has been shut down.")
        assert self.tokenizer  # Admission takes no constraint without one.
        return FinalCheck(job, validations, self._admission.guider, self.tokenizer, self.off_loop)

    def _closed(self, generation: Generation) -> None:
        self._live.discard(generation)
        if not self._live:
            self._idle.set()

    def _convict(self, digest: bytes) -> None:
        for generation in self._live:
            if digest in generation.job.digests:
                generation.fail(GenerationFailed(f"This request {_POISON}"))

    def check_room(self) -> None:
        """A request counts once, with its first prompt, however many choices it has."""
        limits, (live, tokens) = self._config.limits, self.commons.held
        if not live:
            return
        if live >= limits.queued_requests:
            self.metrics.rejections[TOO_MANY_REQUESTS] += 1
            raise Unavailable(
                f"The server holds {live:,} requests, and its limit is {limits.queued_requests:,}.",
                "Try again later.",
            )
        if tokens >= limits.queued_tokens:
            self.metrics.rejections[TOO_MANY_TOKENS] += 1
            raise Unavailable(
                f"{tokens:,} prompt tokens are waiting, and the limit is {limits.queued_tokens:,}.",
                "Try again later.",
            )

    def _check_room_for_extra_choices(self, job: Job) -> None:
        """A request may take half of the room that is left, so the largest are refused first."""
        held_choices, held_tokens = self.commons.held_extra
        choices = len(job.prompts) * job.options.n - 1
        if not (choices and held_choices):
            return
        tokens = job.options.n * sum(map(len, job.prompts)) - len(job.prompts[0])
        given, usual = self._config.limits, Limits()
        most_choices = EXTRA_QUEUE_FACTOR * max(given.queued_requests, usual.queued_requests)
        most_tokens = EXTRA_QUEUE_FACTOR * max(given.queued_tokens, usual.queued_tokens)
        for reason, what, held, wanted, limit in (
            (TOO_MANY_REQUESTS, "choices", held_choices, choices, most_choices),
            (TOO_MANY_TOKENS, "prompt tokens", held_tokens, tokens, most_tokens),
        ):
            if held + 2 * wanted > limit:
                self.metrics.rejections[reason] += 1
                raise Unavailable(
                    f"Requests with several choices hold {held:,} {what}, which leaves no room "
                    f"for {wanted:,} more.",
                    "Try again later, or with a smaller n or fewer prompts.",
                )

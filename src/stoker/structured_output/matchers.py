"""Which helper holds each sequence's matcher, and what follows when a helper is lost.

Sequences share a few helpers. A matcher follows from its sequence's tokens, so those of a lost
helper are opened again, and no mask changes. A sequence that may have caused the loss goes on for a
while in one more helper, which holds one sequence at a time. Only there can its grammar be blamed.
"""

import itertools
import logging
import sys
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stoker import system
from stoker.ipc.engine_messages import StructuredOutputSpec
from stoker.structured_output.pool import CannotStart, Helper, Pool
from stoker.structured_output.protocol import Advance, Answer, Exit, Open, Release

log = logging.getLogger(__name__)

# CPU seconds for a token, so that a busy machine refuses nothing that an idle one serves.
SHARED_SECONDS = 2.0
ISOLATED_SECONDS = 5.0
TURN_SECONDS = 0.5  # In the isolated helper, once it has answered, if others wait for it.
ISOLATION_GROWTH = (
    16  # A suspect is isolated for one token, and each time for this many times more.
)
CRASHES = 2  # At one token and in isolation, after which the grammar fails.
KILLS = 8  # Likewise from outside. A grammar may use up a container's memory before its own limit.
RETRY_SECONDS = 0.5  # After a helper could not be started.


@dataclass(eq=False)
class Matcher:
    """One sequence's matcher, wherever it is."""

    guidance: StructuredOutputSpec
    start: int  # Where the output begins among the tokens.
    failed: bool = False
    may_guess: bool = True
    guessing: bool = False  # The last question had guesses.
    seconds: float = 0.0  # The CPU time of its last mask.
    told: int = 0  # How many tokens it had with the last question.
    helper: Helper | None = None
    number: int = 0  # In that helper.
    isolated_until: int = 0  # A count of tokens.
    isolation_tokens: int = 1  # How long its next isolation lasts.
    suspicion: float = 0.0  # CPU seconds as a suspect. The one with the fewest goes first.
    crashes: int = 0
    kills: int = 0

    @property
    def owing(self) -> bool:
        return self.helper is not None and self.number in self.helper.owed


class Matchers:
    def __init__(self) -> None:
        self._pool, self._numbers = Pool(), itertools.count(1)
        self._size = min(max(len(system.allowed_cores()) // 2, 2), 4)
        self._shared: list[Helper] = []
        self._isolated: Helper | None = None
        self._turn_began: float | None = None
        self._known: set[Matcher] = set()
        self._placed: dict[int, Matcher] = {}  # By number.
        self._retry_at = 0.0
        self._trouble: str | None = None  # The last that was logged.

    def add(self, guidance: StructuredOutputSpec, start: int) -> Matcher:
        self._known.add(matcher := Matcher(guidance, start))
        return matcher

    def ask(self, wanted: Iterable[tuple[Matcher, "array[int]"]]) -> None:
        """For the mask after these tokens. One for which there is no helper now owes nothing."""
        suspects = []
        for matcher, tokens in wanted:
            if len(tokens) > matcher.told:
                matcher.crashes = matcher.kills = 0
            if len(tokens) < matcher.isolated_until:
                suspects.append((matcher, tokens))
            elif matcher.helper and matcher.helper is not self._isolated:
                self.advance(matcher, tokens)
            else:
                self._unplace(matcher)
                self._open(matcher, tokens, self._shared_helper(matcher), SHARED_SECONDS)
        if suspects:
            self._ask_suspects(suspects)

    def advance(self, matcher: Matcher, tokens: "array[int]", guesses: Sequence[int] = ()) -> None:
        assert matcher.helper
        matcher.helper.ask(Advance(matcher.number, tokens[matcher.told :].tolist(), list(guesses)))
        matcher.told, matcher.guessing = len(tokens), bool(guesses)

    def release(self, matcher: Matcher) -> None:
        self._known.remove(matcher)
        self._unplace(matcher)
        self.flush()

    def flush(self) -> None:
        self._pool.flush()

    def poll(self, seconds: float) -> list[tuple[Matcher, Answer]]:
        answers = []
        for helper, event in self._pool.poll(seconds):
            if isinstance(event, Exit):
                self._lose(helper, event)
            elif matcher := self._placed.get(event.sequence):
                self._note(matcher, event)
                answers.append((matcher, event))
        return answers

    def _ask_suspects(self, suspects: list[tuple[Matcher, "array[int]"]]) -> None:
        waiting = [(matcher, tokens) for matcher, tokens in suspects if not matcher.helper]
        numbers = self._isolated.sequences if self._isolated else ()
        if occupant := next((self._placed[number] for number in numbers), None):
            began = self._turn_began
            turn_over = began is not None and time.monotonic() - began > TURN_SECONDS
            if occupant.owing or not (waiting and turn_over):
                for matcher, tokens in suspects:
                    if matcher is occupant:
                        self.advance(matcher, tokens)
                return
            self._unplace(occupant)
        matcher, tokens = min(waiting, key=lambda each: each[0].suspicion)
        self._isolated = self._isolated or self._start(matcher)
        if self._isolated and self._isolated.channel:
            self._turn_began = None
            self._open(matcher, tokens, self._isolated, ISOLATED_SECONDS)

    def _shared_helper(self, matcher: Matcher) -> Helper | None:
        wanted = len(self._shared) < self._size and all(h.sequences for h in self._shared)
        if wanted and (helper := self._start(matcher)):
            self._shared.append(helper)
        live = [helper for helper in self._shared if helper.channel]
        return min(live, key=lambda helper: len(helper.sequences), default=None)

    def _start(self, matcher: Matcher) -> Helper | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            return self._pool.start(matcher.guidance.vocabulary)
        except CannotStart as error:
            self._retry_later(str(error))
            return None

    def _retry_later(self, cause: str) -> None:
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if cause != self._trouble:
            self._trouble = cause
            log.warning("A grammar helper cannot start, and will be tried again: %s", cause)

    def _open(
        self, matcher: Matcher, tokens: "array[int]", helper: Helper | None, limit: float
    ) -> None:
        matcher.told, matcher.guessing = len(tokens), False
        if helper:
            matcher.helper, matcher.number = helper, next(self._numbers)
            self._placed[matcher.number] = matcher
            output = tokens[matcher.start :].tolist()
            helper.ask(Open(matcher.number, matcher.guidance, limit, output))

    def _unplace(self, matcher: Matcher) -> None:
        if helper := matcher.helper:
            if matcher.owing and helper is self._isolated:  # The next must be alone there.
                self._pool.stop(helper)
            helper.ask(Release(matcher.number))
            del self._placed[matcher.number]
            matcher.helper = None

    def _note(self, matcher: Matcher, answer: Answer) -> None:
        matcher.seconds = answer.seconds
        if answer.refusal is not None:
            matcher.failed = True
        if matcher.helper is self._isolated:
            matcher.suspicion += answer.seconds
            self._turn_began = self._turn_began or time.monotonic()
            if answer.blocking:  # Replaying it anywhere else would block again.
                matcher.isolated_until = sys.maxsize
        elif answer.blocking:
            self._isolate_grammar(matcher, answer.seconds)

    def _lose(self, helper: Helper, report: Exit) -> None:
        isolated, held = helper is self._isolated, [self._placed[n] for n in helper.sequences]
        if isolated:
            self._isolated = None
        else:
            self._shared.remove(helper)
        if helper.answered:
            self._trouble = None
        elif helper.owed and not report.running:
            self._retry_later(report.cause)
        for matcher in held:
            self._unplace(matcher)
        for matcher in held:
            if (seconds := report.running.get(matcher.number)) is None:
                continue
            overran = report.overran == matcher.number
            if matcher.guessing:  # The sequence may never go that way.
                matcher.may_guess = False
            elif isolated:
                self._blame(matcher, report, seconds)
            elif overran:
                self._isolate_grammar(matcher, seconds)
            else:
                self._isolate(matcher, seconds)

    def _blame(self, matcher: Matcher, report: Exit, seconds: float) -> None:
        matcher.suspicion += seconds
        if report.crashed:
            matcher.crashes += 1
        else:
            matcher.kills += 1
        matcher.failed = bool(
            report.overran or matcher.crashes >= CRASHES or matcher.kills >= KILLS
        )
        if report.overran or report.crashed:
            self._isolate_siblings(matcher, seconds)

    def _isolate_grammar(self, matcher: Matcher, seconds: float) -> None:
        self._isolate(matcher, seconds)
        self._isolate_siblings(matcher, seconds)

    def _isolate_siblings(self, matcher: Matcher, seconds: float) -> None:
        """Each choice of a request would otherwise do the same to the shared helpers."""
        for other in self._known:
            shared = other.told >= other.isolated_until
            if shared and other.guidance.grammar == matcher.guidance.grammar:
                self._isolate(other, seconds)

    def _isolate(self, matcher: Matcher, seconds: float) -> None:
        if matcher.told >= matcher.isolated_until:
            self._unplace(matcher)
            matcher.isolated_until = matcher.told + 1 + matcher.isolation_tokens
            matcher.isolation_tokens *= ISOLATION_GROWTH
            matcher.suspicion = seconds

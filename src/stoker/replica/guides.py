"""Masks for the sequences that have a grammar. One whose mask is late sits the step out."""

import time
from collections.abc import Collection
from typing import cast

from stoker.grammar.matchers import Matcher, Matchers
from stoker.replica.request import Request
from stoker.scheduler.sequence import Span

PATIENCE_MS = 10  # For any of the masks just asked for. Most take a hundredth of this.
MAX_WAIT_MS = 50  # For all of them, since the other sequences wait too.
IDLE_MS = 20  # When nothing else can run. New messages wait for as long.


class Guides:
    def __init__(self) -> None:
        self._matchers = Matchers()
        self._guides: dict[Request, Matcher] = {}
        self._requests: dict[Matcher, Request] = {}

    def prepare(self, spans: list[Span]) -> tuple[list[Span], list[Request]]:
        """The spans, short of any token whose mask is missing, and the requests that failed."""
        due = {cast(Request, s.sequence): matcher for s in spans if (matcher := self._due(s))}
        if not due:
            return spans, []
        if not all(matcher.helper and not matcher.owing for matcher in due.values()):
            self._receive(0)
        asked = {m: r.tokens for r, m in due.items() if not (m.owing or m.failed or _ready(r))}
        self._matchers.ask(asked.items())
        self._wait(asked)
        runnable = []
        for sequence, start, stop in spans:
            request = cast(Request, sequence)
            if request in due and due[request].failed:
                continue
            if request in due and not _ready(request):
                stop -= 1
            if stop > start:
                runnable.append(Span(sequence, start, stop))
        failed = [request for request, matcher in due.items() if matcher.failed]
        if not runnable and not failed:
            self._receive(IDLE_MS / 1000)
        return runnable, failed

    def vet(self, guesses: dict[Request, list[int]]) -> dict[Request, list[int]]:
        """The guesses, as far as there is a mask to follow each."""
        guided = {
            r: self._guides[r] for r, tokens in guesses.items() if tokens and r in self._guides
        }
        asked = set()
        for request, matcher in guided.items():
            if matcher.may_guess and matcher.helper and not (matcher.owing or matcher.failed):
                self._matchers.advance(matcher, request.tokens, guesses[request])
                asked.add(matcher)
        if asked:
            self._wait(asked, guessing=asked)
        return guesses | {r: guesses[r][: len(r.masks) - 1] for r in guided}

    def release(self, request: Request) -> None:
        if matcher := self._guides.pop(request, None):
            del self._requests[matcher]
            self._matchers.release(matcher)

    def _due(self, span: Span) -> Matcher | None:
        """Only a sequence that is about to sample has a matcher: thousands may be waiting."""
        request = cast(Request, span.sequence)
        guidance = request.sampling.guidance
        if guidance is None or span.stop < len(request.tokens) or not request.sampling.max_tokens:
            return None
        if request.unsettled:  # Its mask is not needed until the step has been launched.
            return None
        if request not in self._guides:
            matcher = self._matchers.add(guidance, request.prompt_length)
            self._guides[request], self._requests[matcher] = matcher, request
        return self._guides[request]

    def _wait(self, asked: Collection[Matcher], guessing: Collection[Matcher] = ()) -> None:
        """Take answers for as long as they keep coming. Nobody waits for a slow grammar's."""
        self._matchers.flush()
        patience, longest = PATIENCE_MS / 1000, MAX_WAIT_MS / 1000
        awaited = {m for m in asked if m.owing and m.seconds < patience}
        began = heard = time.monotonic()
        while awaited:
            left = min(heard + patience, began + longest) - time.monotonic()
            answered = self._receive(max(left, 0), guessing)
            if left <= 0:
                return
            if not awaited.isdisjoint(answered):
                awaited.difference_update(answered)
                heard = time.monotonic()

    def _receive(self, seconds: float, guessing: Collection[Matcher] = ()) -> list[Matcher]:
        """Masks after guesses count only for `guessing`: other steps went ahead without them."""
        answers = self._matchers.poll(seconds)
        for matcher, answer in answers:
            if answer.masks and (not matcher.guessing or matcher in guessing):
                self._requests[matcher].masks = dict(enumerate(answer.masks, matcher.told))
        return [matcher for matcher, _ in answers]


def _ready(request: Request) -> bool:
    return len(request.tokens) in request.masks

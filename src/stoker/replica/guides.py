"""Masks for the sequences that have a grammar. One whose mask is late sits the step out."""

import select
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

from stoker.channel import Closed
from stoker.grammar.pool import Matcher, Pool
from stoker.grammar.protocol import Advance, Masks, Opening
from stoker.messages import Guidance
from stoker.replica.request import Request
from stoker.scheduler.sequence import Span

PATIENCE_MS = 10  # For any of the masks just asked for. Most take a hundredth of this.
IDLE_MS = 20  # When nothing else can run. New messages wait for as long.
KEPT_MATCHERS = 32


class _Guide:
    """One sequence's matcher. If that dies, another is begun from the tokens."""

    def __init__(self, pool: Pool, request: Request, guidance: Guidance) -> None:
        self.request, self.failed, self.may_guess = request, False, True
        self.owing: Matcher | None = None  # The matcher, while it has a question.
        self._pool, self._guidance = pool, guidance
        self._matcher: Matcher | None = None
        self._told = 0  # How many tokens the matcher knows.
        self._guessing = False
        self._died_at = -1

    @property
    def ready(self) -> bool:
        return len(self.request.tokens) in self.request.masks

    def ask(self, guesses: Iterable[int] = ()) -> None:
        request, guesses = self.request, list(guesses)
        told, self._told, self._guessing = self._told, len(request.tokens), bool(guesses)
        if self._matcher:
            with suppress(Closed):  # Listening finds that out too.
                self._matcher.send(Advance(request.tokens[told:].tolist(), guesses))
        else:
            output = request.tokens[request.prompt_length :].tolist()
            try:
                self._matcher = self._pool.begin(Opening(self._guidance, output))
            except OSError:
                self._lose()
        self.owing = self._matcher

    def listen(self, *, in_time: bool) -> None:
        assert self.owing
        try:
            replies = self.owing.pending()
        except Closed:
            self._lose()
            return
        for reply in replies:
            self.owing = None
            if not isinstance(reply, Masks):
                self.failed = True
            elif in_time or not self._guessing:  # Or the step has gone ahead without the guesses.
                self.request.masks = dict(enumerate(reply.masks, self._told))

    def close(self) -> None:
        if self._matcher and (self.owing or self.failed):
            self._matcher.close()
        elif self._matcher:
            self._pool.keep(self._matcher, self._guidance.grammar)

    def _lose(self) -> None:
        """A second death at one place is the grammar's doing, unless a guess led it astray."""
        if self._matcher:
            self._matcher.close()
        self._matcher = self.owing = None
        if self._guessing:
            self.may_guess = False
        else:
            self.failed, self._died_at = self._died_at == self._told, self._told


class Guides:
    def __init__(self) -> None:
        self._pool = Pool(KEPT_MATCHERS)
        self._guides: dict[Request, _Guide] = {}

    def prepare(self, spans: list[Span]) -> tuple[list[Span], list[Request]]:
        """The spans, short of any token whose mask is missing, and the requests that failed."""
        due = {span.sequence: guide for span in spans if (guide := self._due(span))}
        if not due:
            return spans, []
        _listen(due.values(), 0)
        asked = [g for g in due.values() if not (g.owing or g.ready or g.failed)]
        for guide in asked:
            guide.ask()
        _listen(asked, PATIENCE_MS)
        runnable = []
        for sequence, start, stop in spans:
            if guide := due.get(sequence):
                stop = start if guide.failed else stop - (not guide.ready)
            if stop > start:
                runnable.append(Span(sequence, start, stop))
        if not runnable:
            _poll(due.values(), IDLE_MS)
        return runnable, [guide.request for guide in due.values() if guide.failed]

    def vet(self, guesses: dict[Request, list[int]]) -> dict[Request, list[int]]:
        """The guesses, as far as there is a mask to follow each."""
        guides = [self._guides[r] for r, tokens in guesses.items() if tokens and r in self._guides]
        asked = [guide for guide in guides if guide.may_guess and not guide.owing]
        for guide in asked:
            guide.ask(guesses[guide.request])
        _listen(asked, PATIENCE_MS, in_time=True)
        return guesses | {g.request: guesses[g.request][: len(g.request.masks) - 1] for g in guides}

    def release(self, request: Request) -> None:
        if guide := self._guides.pop(request, None):
            guide.close()

    def _due(self, span: Span) -> _Guide | None:
        """Only a sequence that is about to sample has a matcher: thousands may be waiting."""
        request = cast(Request, span.sequence)
        guidance = request.sampling.guidance
        if guidance is None or span.stop < len(request.tokens) or not request.sampling.max_tokens:
            return None
        if request.unsettled:  # Its mask is not needed until the step has been launched.
            return None
        if request not in self._guides:
            self._guides[request] = _Guide(self._pool, request, guidance)
        return self._guides[request]


def _listen(guides: Iterable[_Guide], patience_ms: int, *, in_time: bool = False) -> None:
    """Take replies for as long as they keep coming."""
    while heard := _poll(guides, patience_ms):
        for guide in heard:
            guide.listen(in_time=in_time)


def _poll(guides: Iterable[_Guide], milliseconds: int) -> list[_Guide]:
    owing = {guide.owing.fileno(): guide for guide in guides if guide.owing}
    poller = select.poll()
    for descriptor in owing:
        poller.register(descriptor, select.POLLIN)
    return [owing[descriptor] for descriptor, _ in poller.poll(milliseconds)] if owing else []

"""Routes each sequence's matcher to a helper process, and recovers when a helper exits.

Sequences share a few helpers. A matcher's state depends only on its sequence's tokens, so the
matchers of a lost helper are rebuilt by replay, and no bitmask changes. A suspect, which is a
sequence that may have caused the exit, continues for a while in an extra helper that holds one
matcher at a time. Only an exit of that isolated helper can fail a request.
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
from stoker.structured_output.pool import HelperHandle, HelperStartError, MatcherPool
from stoker.structured_output.protocol import (
    AcceptTokens,
    HelperExit,
    HelperResponse,
    MatcherInit,
    ReleaseMatcher,
)

log = logging.getLogger(__name__)

# CPU time limits for one token, so that a busy machine refuses nothing that an idle one serves.
SHARED_SECONDS = 2.0
ISOLATED_SECONDS = 5.0
# A suspect's time slice in the isolated helper, from its first response, while others wait.
TURN_SECONDS = 0.5
# A suspect's first isolation lasts one token, and each later one this many times longer.
ISOLATION_GROWTH = 16
MAX_CRASHES = 2  # Crashes in isolation at one token, after which the request fails.
# The same for kills from outside. A grammar may exhaust a container's memory before it reaches its
# own limit.
MAX_KILLS = 8
RETRY_SECONDS = 0.5  # The delay after a helper fails to start.


@dataclass(eq=False)
class MatcherHandle:
    """The worker's handle on one sequence's matcher, which lives in a helper process."""

    spec: StructuredOutputSpec
    num_prompt_tokens: int
    has_failed: bool = False
    allows_drafts: bool = True
    has_drafts: bool = False  # The last request had draft tokens.
    last_cpu_seconds: float = 0.0  # The CPU time of its last bitmask.
    num_tokens_sent: int = 0  # The sequence's length at the last request.
    helper: HelperHandle | None = None
    matcher_id: int = 0  # Assigned anew each time it is placed on a helper.
    isolated_until: int = 0  # It stays isolated until the sequence has this many tokens.
    isolation_tokens: int = 1  # The length of its next isolation.
    suspect_cpu_seconds: float = 0.0  # The suspect that has used the least goes first.
    num_crashes: int = 0
    num_kills: int = 0

    @property
    def is_pending(self) -> bool:
        """Whether a request for this matcher has yet to be answered."""
        return self.helper is not None and self.matcher_id in self.helper.pending_ids


class MatcherRouter:
    """Places a worker's matchers on helper processes, and requests their bitmasks."""

    def __init__(self) -> None:
        self._pool = MatcherPool()
        self._matcher_ids = itertools.count(1)
        self._max_shared_helpers = min(max(len(system.allowed_cores()) // 2, 2), 4)
        self._shared: list[HelperHandle] = []
        self._isolated: HelperHandle | None = None
        self._turn_start_time: float | None = None
        self._known: set[MatcherHandle] = set()
        self._placed: dict[int, MatcherHandle] = {}  # By matcher id.
        self._retry_at = 0.0
        self._last_start_error: str | None = None  # Kept so that each cause is logged once.

    def add(self, spec: StructuredOutputSpec, num_prompt_tokens: int) -> MatcherHandle:
        """Register a sequence. Its matcher is created when a bitmask is first requested."""
        matcher = MatcherHandle(spec, num_prompt_tokens)
        self._known.add(matcher)
        return matcher

    def request_bitmasks(
        self, matchers_and_tokens: Iterable[tuple[MatcherHandle, "array[int]"]]
    ) -> None:
        """Request each matcher's bitmask after the given tokens, which include the prompt.

        A matcher for which no helper is available is skipped, and must be requested again.
        """
        suspects = []
        for matcher, tokens in matchers_and_tokens:
            if len(tokens) > matcher.num_tokens_sent:
                matcher.num_crashes = matcher.num_kills = 0
            if len(tokens) < matcher.isolated_until:
                suspects.append((matcher, tokens))
            elif matcher.helper and matcher.helper is not self._isolated:
                self.accept_tokens(matcher, tokens)
            else:
                self._unplace(matcher)
                helper = self._choose_shared_helper(matcher)
                self._init_on_helper(matcher, tokens, helper, SHARED_SECONDS)
        if suspects:
            self._request_in_isolation(suspects)

    def accept_tokens(
        self, matcher: MatcherHandle, tokens: "array[int]", draft_tokens: Sequence[int] = ()
    ) -> None:
        """Send a placed matcher its new tokens, and request bitmasks for any draft tokens too."""
        assert matcher.helper
        matcher.helper.send(
            AcceptTokens(
                matcher.matcher_id, tokens[matcher.num_tokens_sent :].tolist(), list(draft_tokens)
            )
        )
        matcher.num_tokens_sent = len(tokens)
        matcher.has_drafts = bool(draft_tokens)

    def release(self, matcher: MatcherHandle) -> None:
        """Free a finished sequence's matcher."""
        self._known.remove(matcher)
        self._unplace(matcher)
        self.flush()

    def flush(self) -> None:
        self._pool.flush()

    def poll(self, timeout: float) -> list[tuple[MatcherHandle, HelperResponse]]:
        """Wait up to `timeout` seconds for responses, and handle the exits of helpers."""
        responses = []
        for helper, event in self._pool.poll(timeout):
            if isinstance(event, HelperExit):
                self._handle_helper_exit(helper, event)
            elif matcher := self._placed.get(event.matcher_id):
                self._record_response(matcher, event)
                responses.append((matcher, event))
        return responses

    def _request_in_isolation(self, suspects: list[tuple[MatcherHandle, "array[int]"]]) -> None:
        """Advance the isolated helper's matcher, or give the helper to the next suspect."""
        waiting = [(matcher, tokens) for matcher, tokens in suspects if not matcher.helper]
        matcher_ids = self._isolated.matcher_ids if self._isolated else ()
        if occupant := next((self._placed[matcher_id] for matcher_id in matcher_ids), None):
            start_time = self._turn_start_time
            is_turn_over = start_time is not None and time.monotonic() - start_time > TURN_SECONDS
            if occupant.is_pending or not (waiting and is_turn_over):
                for matcher, tokens in suspects:
                    if matcher is occupant:
                        self.accept_tokens(matcher, tokens)
                return
            self._unplace(occupant)
        matcher, tokens = min(waiting, key=lambda each: each[0].suspect_cpu_seconds)
        self._isolated = self._isolated or self._start_helper(matcher)
        if self._isolated and self._isolated.channel:
            self._turn_start_time = None
            self._init_on_helper(matcher, tokens, self._isolated, ISOLATED_SECONDS)

    def _choose_shared_helper(self, matcher: MatcherHandle) -> HelperHandle | None:
        """Return the least loaded shared helper, after starting one more if all are in use."""
        are_all_in_use = all(helper.matcher_ids for helper in self._shared)
        needs_helper = are_all_in_use and len(self._shared) < self._max_shared_helpers
        if needs_helper and (helper := self._start_helper(matcher)):
            self._shared.append(helper)
        live = [helper for helper in self._shared if helper.channel]
        return min(live, key=lambda helper: len(helper.matcher_ids), default=None)

    def _start_helper(self, matcher: MatcherHandle) -> HelperHandle | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            return self._pool.start(matcher.spec.vocabulary)
        except HelperStartError as error:
            self._retry_later(str(error))
            return None

    def _retry_later(self, cause: str) -> None:
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if cause != self._last_start_error:
            self._last_start_error = cause
            log.warning("A grammar helper cannot start, and will be tried again: %s", cause)

    def _init_on_helper(
        self,
        matcher: MatcherHandle,
        tokens: "array[int]",
        helper: HelperHandle | None,
        cpu_limit_seconds: float,
    ) -> None:
        """Create a matcher on a helper, if there is one, by replaying the output so far."""
        matcher.num_tokens_sent = len(tokens)
        matcher.has_drafts = False
        if helper:
            matcher.helper = helper
            matcher.matcher_id = next(self._matcher_ids)
            self._placed[matcher.matcher_id] = matcher
            output = tokens[matcher.num_prompt_tokens :].tolist()
            helper.send(MatcherInit(matcher.matcher_id, matcher.spec, cpu_limit_seconds, output))

    def _unplace(self, matcher: MatcherHandle) -> None:
        """Remove a matcher from its helper, if it has one."""
        if helper := matcher.helper:
            if matcher.is_pending and helper is self._isolated:  # The next suspect must run alone.
                self._pool.stop(helper)
            helper.send(ReleaseMatcher(matcher.matcher_id))
            del self._placed[matcher.matcher_id]
            matcher.helper = None

    def _record_response(self, matcher: MatcherHandle, response: HelperResponse) -> None:
        matcher.last_cpu_seconds = response.cpu_seconds
        if response.error_message is not None:
            matcher.has_failed = True
        if matcher.helper is self._isolated:
            matcher.suspect_cpu_seconds += response.cpu_seconds
            self._turn_start_time = self._turn_start_time or time.monotonic()
            if response.is_blocking:  # Replaying it in a shared helper would block that one too.
                matcher.isolated_until = sys.maxsize
        elif response.is_blocking:
            self._isolate_grammar(matcher, response.cpu_seconds)

    def _handle_helper_exit(self, helper: HelperHandle, report: HelperExit) -> None:
        """Unplace an exited helper's matchers, and isolate or fail those that were running."""
        was_isolated = helper is self._isolated
        held = [self._placed[n] for n in helper.matcher_ids]
        if was_isolated:
            self._isolated = None
        else:
            self._shared.remove(helper)
        if helper.has_responded:
            self._last_start_error = None
        elif helper.pending_ids and not report.running:
            self._retry_later(report.cause)
        for matcher in held:
            self._unplace(matcher)
        for matcher in held:
            if (seconds := report.running.get(matcher.matcher_id)) is None:
                continue
            has_timed_out = report.timed_out_id == matcher.matcher_id
            if matcher.has_drafts:  # A draft token may be the cause, and may never be sampled.
                matcher.allows_drafts = False
            elif was_isolated:
                self._record_isolated_failure(matcher, report, seconds)
            elif has_timed_out:
                self._isolate_grammar(matcher, seconds)
            else:
                self._isolate(matcher, seconds)

    def _record_isolated_failure(
        self, matcher: MatcherHandle, report: HelperExit, seconds: float
    ) -> None:
        """Count an exit of the isolated helper against its matcher, which may then fail."""
        matcher.suspect_cpu_seconds += seconds
        if report.has_crashed:
            matcher.num_crashes += 1
        else:
            matcher.num_kills += 1
        matcher.has_failed = bool(
            report.timed_out_id
            or matcher.num_crashes >= MAX_CRASHES
            or matcher.num_kills >= MAX_KILLS
        )
        if report.timed_out_id or report.has_crashed:
            self._isolate_others_with_grammar(matcher, seconds)

    def _isolate_grammar(self, matcher: MatcherHandle, seconds: float) -> None:
        """Isolate a matcher, and every other one with its grammar."""
        self._isolate(matcher, seconds)
        self._isolate_others_with_grammar(matcher, seconds)

    def _isolate_others_with_grammar(self, matcher: MatcherHandle, seconds: float) -> None:
        """Isolate every matcher with the same grammar.

        Otherwise each of a request's `n` sequences would bring down a shared helper in turn.
        """
        for other in self._known:
            is_shared = other.num_tokens_sent >= other.isolated_until
            if is_shared and other.spec.grammar == matcher.spec.grammar:
                self._isolate(other, seconds)

    def _isolate(self, matcher: MatcherHandle, seconds: float) -> None:
        """Move a matcher out of its shared helper, for longer each time that it is suspected."""
        if matcher.num_tokens_sent >= matcher.isolated_until:
            self._unplace(matcher)
            matcher.isolated_until = matcher.num_tokens_sent + 1 + matcher.isolation_tokens
            matcher.isolation_tokens *= ISOLATION_GROWTH
            matcher.suspect_cpu_seconds = seconds

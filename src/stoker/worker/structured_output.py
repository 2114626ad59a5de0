"""Token masks (grammar bitmasks) for the requests that use structured output."""

import time
from collections.abc import Collection, Iterable

from stoker.scheduler.output import MaskRequest
from stoker.structured_output.matchers import MatcherHandle, MatcherRouter
from stoker.worker.request_state import Masks, RequestState

NEXT_MASK_WAIT_SECONDS = 0.01  # For any of the masks just asked for. Most take a hundredth of this.
ALL_MASKS_WAIT_SECONDS = 0.05  # For all of them, since the other sequences wait too.
IDLE_WAIT_SECONDS = 0.02  # When nothing else can run. New messages wait for as long.


class StructuredOutputManager:
    """Gets masks from the grammar helper processes. A request with a late mask skips the step.

    A request gets its grammar state only when it is about to sample, as thousands may be waiting.
    """

    def __init__(self) -> None:
        # By request id: the mask for the next token, and those that follow its draft tokens.
        self.masks: dict[int, Masks] = {}
        # By request id: the next tokens, where the grammar leaves no choice.
        self.forced_tokens: dict[int, list[int]] = {}
        self._matchers = MatcherRouter()
        self._matcher_by_request: dict[int, MatcherHandle] = {}
        self._request_by_matcher: dict[MatcherHandle, int] = {}

    def prepare_masks(
        self, requests: list[MaskRequest], *, has_other_work: bool
    ) -> tuple[set[int], set[int]]:
        """Compute the mask for each request's next token, waiting only briefly.

        Returns the ids of the requests whose masks are late, and of those whose grammars failed.
        """
        due = {self._get_matcher(request): request for request in requests}
        if not all(matcher.helper and not matcher.is_pending for matcher in due):
            self._receive(0)
        asked = {
            matcher: request.token_ids
            for matcher, request in due.items()
            if not (matcher.is_pending or matcher.has_failed or self._has_next_mask(request))
        }
        self._matchers.request_bitmasks(asked.items())
        self._wait(asked)
        late, failed = set(), set()
        for matcher, request in due.items():
            if matcher.has_failed:
                failed.add(request.request_id)
            elif not self._has_next_mask(request):
                late.add(request.request_id)
        if len(late) == len(requests) and not has_other_work:
            self._receive(IDLE_WAIT_SECONDS)
        return late, failed

    def validate_drafts(
        self, drafts: dict[int, list[int]], states: list[RequestState]
    ) -> dict[int, list[int]]:
        """Cut each row's draft tokens to those that its grammar allows and has a mask to follow."""
        constrained = {
            row: matcher
            for row, draft_ids in drafts.items()
            if draft_ids and (matcher := self._matcher_by_request.get(states[row].request_id))
        }
        asked = set()
        for row, matcher in constrained.items():
            if (
                matcher.allows_drafts
                and matcher.helper
                and not (matcher.is_pending or matcher.has_failed)
            ):
                self._matchers.accept_tokens(matcher, states[row].token_ids, drafts[row])
                asked.add(matcher)
        if asked:
            self._wait(asked, with_drafts=asked)
        valid = dict(drafts)
        for row in constrained:
            num_masks = len(self.masks[states[row].request_id])
            valid[row] = drafts[row][: num_masks - 1]
        return valid

    def discard_masks(self, request_ids: Iterable[int]) -> None:
        """Forget the masks of requests that have sampled. Some may follow rejected draft tokens."""
        if self.masks:
            for request_id in request_ids:
                self.masks.pop(request_id, None)
                self.forced_tokens.pop(request_id, None)

    def release(self, request_id: int) -> None:
        """Free the grammar state of a finished request, if it has one."""
        if matcher := self._matcher_by_request.pop(request_id, None):
            del self._request_by_matcher[matcher]
            self.discard_masks([request_id])
            self._matchers.release(matcher)

    def _get_matcher(self, request: MaskRequest) -> MatcherHandle:
        if request.request_id not in self._matcher_by_request:
            matcher = self._matchers.add(request.spec, request.num_prompt_tokens)
            self._matcher_by_request[request.request_id] = matcher
            self._request_by_matcher[matcher] = request.request_id
        return self._matcher_by_request[request.request_id]

    def _has_next_mask(self, request: MaskRequest) -> bool:
        return len(request.token_ids) in self.masks.get(request.request_id, ())

    def _wait(
        self, asked: Collection[MatcherHandle], with_drafts: Collection[MatcherHandle] = ()
    ) -> None:
        """Receive masks for as long as they keep coming. A grammar known to be slow is skipped."""
        self._matchers.flush()
        awaited = {m for m in asked if m.is_pending and m.last_cpu_seconds < NEXT_MASK_WAIT_SECONDS}
        last_answer_time = time.monotonic()
        deadline = last_answer_time + ALL_MASKS_WAIT_SECONDS
        while awaited:
            timeout = min(last_answer_time + NEXT_MASK_WAIT_SECONDS, deadline) - time.monotonic()
            answered = self._receive(max(timeout, 0), with_drafts)
            if timeout <= 0:
                return
            if not awaited.isdisjoint(answered):
                awaited.difference_update(answered)
                last_answer_time = time.monotonic()

    def _receive(
        self, timeout: float, with_drafts: Collection[MatcherHandle] = ()
    ) -> list[MatcherHandle]:
        """Store the masks that have arrived, and return the matchers that answered.

        Masks after draft tokens are kept only for `with_drafts`. Any others belong to a step that
        went ahead without them.
        """
        answers = self._matchers.poll(timeout)
        for matcher, answer in answers:
            if answer.masks and (not matcher.has_drafts or matcher in with_drafts):
                request_id = self._request_by_matcher[matcher]
                self.masks[request_id] = dict(enumerate(answer.masks, matcher.num_tokens_sent))
                self.forced_tokens[request_id] = answer.forced_tokens
        return [matcher for matcher, _ in answers]

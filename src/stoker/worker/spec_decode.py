"""Speculative decoding: the proposers of draft tokens, and the rejection sampler.

A draft token is accepted only if it is the token that the seeded sampler picks at its position
anyway. Speculation therefore changes speed, and never output.
"""

from array import array
from collections.abc import Mapping
from typing import Protocol

from stoker.config import SpeculativeConfig
from stoker.ops.interface import SampledToken
from stoker.scheduler.budget import MAX_DRAFT_TOKENS
from stoker.scheduler.output import TokenBatch
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.ngram_index import Match, NgramIndex
from stoker.worker.request_state import Masks, RequestState

# How many tokens a draft model that has fallen behind may compute before it proposes.
MAX_CATCH_UP_TOKENS = 256


def append_drafts(batch: TokenBatch, drafts: dict[int, list[int]]) -> TokenBatch:
    """Extend the rows of a decode batch by their draft tokens, so that one pass verifies them."""
    token_ids = array("i")
    stops = []
    for row, (token_id, stop) in enumerate(zip(batch.token_ids, batch.stops, strict=True)):
        draft_ids = drafts.get(row, ())
        token_ids.append(token_id)
        token_ids.extend(draft_ids)
        stops.append(stop + len(draft_ids))
    return batch.with_rows(list(range(len(stops))), batch.starts, stops, token_ids)


def rejection_sample(
    rows: list[int], sampled: list[SampledToken], drafts: dict[int, list[int]]
) -> tuple[list[int], list[SampledToken]]:
    """Verify draft tokens against what the target model sampled at their positions.

    For each of `rows`, `sampled` has a token at each draft token's position and one after the last.
    A row keeps its accepted draft tokens and one token more: the replacement of the first rejected
    one, or the bonus token. Returns the row of each kept token, and the kept tokens.
    """
    kept_rows: list[int] = []
    kept: list[SampledToken] = []
    first = 0
    for row in rows:
        draft_ids = drafts.get(row, ())
        num_accepted = 0
        for draft_id in draft_ids:
            token_id, _ = sampled[first + num_accepted]
            if token_id != draft_id:
                break
            num_accepted += 1
        kept_rows += [row] * (num_accepted + 1)
        kept += sampled[first : first + num_accepted + 1]
        first += len(draft_ids) + 1
    return kept_rows, kept


class Proposer(Protocol):
    """Proposes draft tokens. In each method, `states` are those of a batch's rows."""

    cost: float  # Of proposing one draft token, in steps of the target model.

    def prefill(self, batch: TokenBatch, states: list[RequestState]) -> None:
        """Follow a batch of prompts that the target model is about to compute."""

    def max_draft_tokens(self, state: RequestState) -> int:
        """The most tokens that `propose` would give for this request."""

    def propose(
        self,
        batch: TokenBatch,
        states: list[RequestState],
        num_draft_slots: dict[int, int],
        masks: Mapping[int, Masks],
    ) -> dict[int, list[int]]:
        """Propose up to `num_draft_slots[row]` tokens for rows of a decode batch."""

    def discard_rejected(self, states: list[RequestState]) -> None:
        """Forget the draft tokens that the last decode batch did not accept."""


class NgramProposer:
    """Prompt lookup: proposes what followed when the latest tokens last appeared."""

    cost = 0.0

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config

    def prefill(self, batch: TokenBatch, states: list[RequestState]) -> None:
        pass

    def max_draft_tokens(self, state: RequestState) -> int:
        """A short match is often chance, and a long one a copy that will go on."""
        match = self._find(state)
        return max(1, match.length - 1) if match else 0

    def propose(
        self,
        batch: TokenBatch,
        states: list[RequestState],
        num_draft_slots: dict[int, int],
        masks: Mapping[int, Masks],
    ) -> dict[int, list[int]]:
        return {row: self.look_up(states[row], count) for row, count in num_draft_slots.items()}

    def discard_rejected(self, states: list[RequestState]) -> None:
        pass

    def look_up(self, state: RequestState, count: int) -> list[int]:
        """The `count` tokens that followed the longest matching n-gram, or none without a match."""
        match = self._find(state)
        if match is None:
            return []
        following = state.token_ids[match.end : match.end + count]
        # A match that runs into the end of the sequence is a loop, and repeats.
        return [following[index % len(following)] for index in range(count)]

    def _find(self, state: RequestState) -> Match | None:
        if state.ngram_index is None:
            state.ngram_index = NgramIndex(
                self._config.prompt_lookup_min, self._config.prompt_lookup_max
            )
        return state.ngram_index.find(state.token_ids)


class DraftModelProposer:
    """Proposes with a smaller model, which samples with the same noise as the target model.

    Its KV cache uses the same block ids as the target model's.
    """

    def __init__(self, forward: ForwardRunner, max_num_batched_tokens: int, cost: float) -> None:
        self.cost = cost
        self._forward = forward
        self._max_catch_up_tokens = min(max_num_batched_tokens, MAX_CATCH_UP_TOKENS)

    def prefill(self, batch: TokenBatch, states: list[RequestState]) -> None:
        # Decoding rows catch up when they next propose. A gap would only make drafts worse.
        rows = [row for row, s in enumerate(states) if len(s.token_ids) - batch.starts[row] > 1]
        if rows:
            starts = [batch.starts[row] for row in rows]
            stops = [batch.stops[row] for row in rows]
            self._forward.launch(_select(batch, states, rows, starts, stops))()
        for row in rows:
            states[row].num_draft_model_tokens = batch.stops[row]

    def max_draft_tokens(self, state: RequestState) -> int:
        return MAX_DRAFT_TOKENS

    def propose(
        self,
        batch: TokenBatch,
        states: list[RequestState],
        num_draft_slots: dict[int, int],
        masks: Mapping[int, Masks],
    ) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {row: [] for row in num_draft_slots}
        rows = list(drafts)
        max_tokens_per_row = max(1, self._max_catch_up_tokens // max(len(rows), 1))
        try:
            while rows:
                token_ids = self._sample_next(batch, states, rows, max_tokens_per_row, masks)
                unfinished = []
                for row, token_id in zip(rows, token_ids, strict=True):
                    if token_id >= 0:
                        drafts[row].append(token_id)
                        states[row].token_ids.append(token_id)
                        if len(drafts[row]) < num_draft_slots[row]:
                            unfinished.append(row)
                rows = unfinished
        finally:  # The step may run out of memory, and be scheduled again.
            for row in drafts:
                states[row].drop_drafts()
        return drafts

    def discard_rejected(self, states: list[RequestState]) -> None:
        for state in states:
            last = len(state.token_ids) - 1
            state.num_draft_model_tokens = min(state.num_draft_model_tokens, last)

    def _sample_next(
        self,
        batch: TokenBatch,
        states: list[RequestState],
        rows: list[int],
        max_tokens_per_row: int,
        masks: Mapping[int, Masks],
    ) -> list[int]:
        """Run the draft model over what it has not computed of these rows, and sample from each."""
        starts, stops = [], []
        for row in rows:
            state = states[row]
            stop = len(state.token_ids)
            first_uncomputed = min(state.num_draft_model_tokens, stop - 1)
            starts.append(max(first_uncomputed, stop - max_tokens_per_row))
            stops.append(stop)
            state.num_draft_model_tokens = stop
        logits = self._forward.last_token_logits(_select(batch, states, rows, starts, stops))
        metadata = [states[r].sampling_metadata(masks.get(states[r].request_id)) for r in rows]
        return self._forward.model.ops.sample(logits, metadata)


def _select(
    batch: TokenBatch,
    states: list[RequestState],
    rows: list[int],
    starts: list[int],
    stops: list[int],
) -> TokenBatch:
    """The draft model's batch for these positions of some of the target batch's rows."""
    token_ids = array("i")
    for row, start, stop in zip(rows, starts, stops, strict=True):
        token_ids += states[row].token_ids[start:stop]
    return batch.with_rows(rows, starts, stops, token_ids)

"""The model runner: from a `SchedulerOutput` to sampled tokens and their logprobs."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from torch import Tensor

from stoker.config import LogprobsMode
from stoker.ipc.engine_messages import Logprobs
from stoker.ops.interface import (
    ALL_MASKED,
    LogprobRequest,
    SampledToken,
    SamplerOutput,
    SamplingMetadata,
)
from stoker.scheduler.output import ModelRunnerOutput, SchedulerOutput
from stoker.worker.encoder import EncoderRunner
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.mrope import MRopePositions
from stoker.worker.request_state import RequestState
from stoker.worker.spec_decode import Proposer, append_drafts, rejection_sample
from stoker.worker.structured_output import StructuredOutputManager

# Prompt logprobs are computed for this many positions at a time. The logits of a long prompt over a
# large vocabulary would not fit in memory at once.
PROMPT_LOGPROBS_CHUNK = 64


@dataclass(eq=False, slots=True)
class PendingStep:
    """A batch between `execute_model` and `get_output`."""

    batch: SchedulerOutput
    states: list[RequestState]  # By row.
    drafts: dict[int, list[int]]  # By row.
    # Finishes the forward pass. It gives each token's logits in a decode batch, and otherwise each
    # token's hidden states.
    finish_forward: Callable[[], Tensor]
    # `sample_tokens` fills these in.
    sampled_rows: list[int] = field(default_factory=list)
    sampler_output: SamplerOutput | None = None
    output: ModelRunnerOutput = field(default_factory=ModelRunnerOutput)


class ModelRunner:
    """Computes the scheduler's batches on a replica's driver rank.

    A batch takes three calls: `execute_model`, `sample_tokens` and `get_output`. With async
    scheduling, the next batch's `execute_model` comes before this one's `get_output`. The runner
    never sees the scheduler's sequences; it keeps its own copy of each request's tokens, by id.
    """

    def __init__(
        self,
        forward: ForwardRunner,
        proposer: Proposer | None,
        structured_output: StructuredOutputManager,
        logprobs_mode: LogprobsMode,
    ) -> None:
        self.forward = forward
        self.model = forward.model
        self.encoder = EncoderRunner(self.model.mm_encoder) if self.model.mm_encoder else None
        self._proposer = proposer
        self._structured_output = structured_output
        self._reports_processed_logits = logprobs_mode.startswith("processed")
        self._normalizes_logprobs = logprobs_mode.endswith("logprobs")
        self._states: dict[int, RequestState] = {}  # By request id.

    def execute_model(
        self, batch: SchedulerOutput, previous: PendingStep | None = None
    ) -> PendingStep:
        """Propose any draft tokens, and launch the forward pass.

        `previous` is the step whose sampled tokens the batch's placeholders stand for.
        """
        self._update_states(batch)
        states = [self._states[request_id] for request_id in batch.request_ids]
        drafts = self._propose_draft_tokens(batch, states)
        prev_sampled_ids = None
        if previous and previous.sampler_output:
            prev_sampled_ids = previous.sampler_output.token_ids
        finish_forward = self.forward.launch(
            append_drafts(batch.tokens, drafts) if drafts else batch.tokens,
            self.encoder.gather(batch.encoder_inputs) if self.encoder else (),
            mrope=_mrope_by_row(states) if self.forward.uses_mrope else None,
            is_decode=batch.is_decode,
            is_isolated=batch.is_isolated,
            prev_sampled_ids=prev_sampled_ids,
            sampled_seqs=self._sampled_seqs(batch, states),
        )
        return PendingStep(batch, states, drafts, finish_forward)

    def sample_tokens(self, step: PendingStep, stops: list[int]) -> None:
        """Compute any prompt logprobs, and queue sampling for the rows that reach their last token.

        `get_output` must have been called for all earlier steps. `stops` are the batch's own, or
        those to which the scheduler has since trimmed it.
        """
        batch = step.batch
        result = step.finish_forward()
        # One entry for each token to sample. A row has one more for each of its draft tokens.
        indices: list[int] = []
        states: list[RequestState] = []
        metadata: list[SamplingMetadata] = []
        if batch.prompt_logits_from:
            self._compute_prompt_logprobs(step, result, stops)
        next_index = 0
        rows = zip(step.states, batch.tokens.starts, batch.tokens.stops, stops, strict=True)
        for row, (state, start, launched_stop, stop) in enumerate(rows):
            drafts = step.drafts.get(row, ())
            offset = next_index - start  # Position p is at `result[offset + p]`.
            next_index += launched_stop - start + len(drafts)
            if stop == start or row in step.output.failures:
                continue
            if stop < len(state.token_ids) or not state.sampling.max_tokens:
                continue
            step.sampled_rows.append(row)
            masks = self._structured_output.masks.get(state.request_id)
            if masks:
                unfinished = (position for position, mask in masks.items() if mask.is_unfinished)
                step.output.mid_grammar.update((row, position) for position in unfinished)
            indices.append(offset + stop - 1)
            states.append(state)
            metadata.append(state.sampling_metadata(masks))
            if drafts:
                indices += range(offset + stop, offset + stop + len(drafts))
                states += [state] * len(drafts)
                metadata += state.sampling_metadata_after(drafts, masks)
        if not indices:
            return
        if not batch.is_decode:
            result = self.forward.compute_logits(result, indices)
        elif len(indices) < len(result):
            result = self.forward.index_select(result, indices)
        step.sampler_output = self._sample(result, states, metadata)
        # Last, since a step that runs out of memory is run again with the same masks.
        self._structured_output.discard_masks(state.request_id for state in states)

    def get_output(self, step: PendingStep) -> ModelRunnerOutput:
        """Wait for the step's tokens to reach the host, and verify its draft tokens."""
        output = step.output
        if step.sampler_output is None:
            return output
        rows = step.sampled_rows
        sampled: list[SampledToken] = step.sampler_output.wait()
        if step.drafts:
            rows, sampled = rejection_sample(rows, sampled, step.drafts)
            output.num_draft_tokens = {row: len(drafts) for row, drafts in step.drafts.items()}
        vocab_size = self.model.vocab_size
        for row, (token_id, logprobs) in zip(rows, sampled, strict=True):
            if 0 <= token_id < vocab_size:
                output.rows.append(row)
                output.token_ids.append(token_id)
                output.logprobs.append(logprobs)
                step.states[row].append_token(token_id)
            else:
                output.failures[row] = "all_masked" if token_id == ALL_MASKED else "not_finite"
        if self._proposer and step.batch.is_decode:
            self._proposer.discard_rejected(step.states)
        return output

    def num_draft_tokens(self, request_id: int, max_guesses: int) -> int:
        """How many draft tokens the request has: all that its grammar dictates, or some guesses."""
        if forced := self._structured_output.forced_tokens.get(request_id):
            return len(forced)
        state = self._states.get(request_id)
        if not (max_guesses and state and self._proposer):
            return 0
        return min(max_guesses, self._proposer.max_draft_tokens(state))

    def release(self, request_id: int) -> None:
        """Forget a finished request, which may never have been scheduled."""
        self._states.pop(request_id, None)

    def _update_states(self, batch: SchedulerOutput) -> None:
        for request_id in batch.suspended_ids:
            if state := self._states.get(request_id):
                state.free_tables()
        for request in batch.new_requests:
            self._states[request.request_id] = RequestState(request, self.model.vocab_size)

    def _sampled_seqs(self, batch: SchedulerOutput, states: list[RequestState]) -> list[int] | None:
        """The rows that reach their last token, or None if other tokens' logits are wanted too."""
        if batch.is_decode or batch.prompt_logits_from:
            return None
        stops = batch.tokens.stops
        return [row for row, state in enumerate(states) if stops[row] >= len(state.token_ids)]

    def _propose_draft_tokens(
        self, batch: SchedulerOutput, states: list[RequestState]
    ) -> dict[int, list[int]]:
        """The draft tokens to verify in this step, for the rows that have any."""
        if self._proposer is None:
            return {}
        if not batch.is_decode:
            self._proposer.prefill(batch.tokens, states)
            return {}
        masks = self._structured_output.masks
        drafts, num_guesses = {}, {}
        for row, count in batch.num_draft_slots.items():
            if forced := self._structured_output.forced_tokens.get(states[row].request_id):
                drafts[row] = forced[:count]
            else:
                num_guesses[row] = count
        drafts |= self._proposer.propose(batch.tokens, states, num_guesses, masks)
        drafts = self._structured_output.validate_drafts(drafts, states)
        return {row: token_ids for row, token_ids in drafts.items() if token_ids}

    def _sample(
        self, logits: Tensor, states: list[RequestState], metadata: list[SamplingMetadata]
    ) -> SamplerOutput:
        """Sample a token from each row of logits. An id outside the vocabulary is an error code."""
        logprob_requests = [
            LogprobRequest(index, 0, state.sampling.logprobs, state.sampling.logprob_token_ids)
            for index, state in enumerate(states)
            if state.sampling.logprobs is not None
        ]
        return self.model.ops.sample_with_logprobs(
            logits,
            metadata,
            logprob_requests,
            self._reports_processed_logits,
            self._normalizes_logprobs,
        )

    def _compute_prompt_logprobs(self, step: PendingStep, hidden: Tensor, stops: list[int]) -> None:
        """Add to the step's output the logprobs of the prompt tokens that follow each row's chunk.

        Rows share the passes through the LM head, since after a cache hit each has few positions.
        """
        tokens = step.batch.tokens
        row_ends = list(accumulate(map(operator.sub, tokens.stops, tokens.starts)))
        indices: list[int] = []
        requests: list[LogprobRequest] = []
        spans: dict[int, slice] = {}  # Of the requests, by row.
        for row, start in step.batch.prompt_logits_from.items():
            if stops[row] == tokens.starts[row]:
                continue
            state = step.states[row]
            num_top = state.sampling.prompt_logprobs or 0
            offset = row_ends[row] - tokens.stops[row]  # Position p is at `hidden[offset + p]`.
            first = len(requests)
            for position in range(start, min(stops[row], state.num_prompt_tokens - 1)):
                logits_row = len(requests) % PROMPT_LOGPROBS_CHUNK
                requests.append(LogprobRequest(logits_row, state.token_ids[position + 1], num_top))
                indices.append(offset + position)
            spans[row] = slice(first, len(requests))
        results: list[Logprobs] = []
        for first in range(0, len(requests), PROMPT_LOGPROBS_CHUNK):
            chunk = slice(first, first + PROMPT_LOGPROBS_CHUNK)
            logits = self.forward.compute_logits(hidden, indices[chunk])
            results += self.model.ops.compute_logprobs(
                logits, requests[chunk], self._normalizes_logprobs
            )
        for row, span in spans.items():
            if any(math.isnan(each.logprob) for each in results[span]):
                step.output.failures[row] = "not_finite"
            elif results[span]:
                step.output.prompt_logprobs[row] = results[span]


def _mrope_by_row(states: list[RequestState]) -> dict[int, MRopePositions]:
    return {row: state.mrope for row, state in enumerate(states) if state.mrope}

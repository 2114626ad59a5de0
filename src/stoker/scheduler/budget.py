"""How much one step may compute: its budget of tokens, of time and of draft tokens.

A count of tokens alone cannot keep decoding requests moving: the same 2,048 take 20 ms on one
machine and 20 s on another. So a step is also limited by time, estimated from the speed of recent
steps. Chunked prefill changes no result, so the clock decides nothing but latency.
"""

import math
from dataclasses import dataclass

# The target length of a step while decoding requests wait for it.
DECODE_STEP_SECONDS = 0.4
# The target length otherwise, so that new requests and aborts are still noticed.
PREFILL_STEP_SECONDS = 1.0
# A prefill chunk of fewer tokens leaves the arithmetic units waiting for memory.
MIN_CHUNK_TOKENS = 32

# The target length of a pooling model's step, which is how long a query may have to wait.
POOLING_STEP_SECONDS = 0.025
# With fewer tokens in a step than these, the kernels lose much of their speed.
EFFICIENT_TOKENS_PER_THREAD = 200
ACCELERATOR_EFFICIENT_TOKENS = 2048

# A memory-bound step takes about as long as the arithmetic for this many tokens.
CPU_MEMORY_BOUND_TOKENS = 3.5
ACCELERATOR_MEMORY_BOUND_TOKENS = 6
MAX_DRAFT_TOKENS = 32  # In one step, for all sequences. No memory-bound batch can use more.
PRIOR_ACCEPTANCE_RATE = 0.7


def target_step_seconds(*, has_decodes: bool) -> float:
    return DECODE_STEP_SECONDS if has_decodes else PREFILL_STEP_SECONDS


class StepTimeModel:
    """Estimates how long tokens take to compute, from the steps that have run.

    The unit of work is one token at position 0. Attention makes later tokens dearer: one at
    position `break_even_context` costs two units.
    """

    def __init__(self, break_even_context: float) -> None:
        self.break_even_context = break_even_context
        self._work_per_second: float | None = None
        # The time of a one-token step, which gives an estimate until a rate has been measured.
        self.one_token_seconds = PREFILL_STEP_SECONDS

    def work(self, start: int, num_tokens: int) -> float:
        """The work of computing `num_tokens` tokens from position `start` on."""
        return num_tokens * (1 + (start + num_tokens / 2) / self.break_even_context)

    def tokens_for(self, work: float, start: int) -> int:
        """How many tokens from position `start` on take this much work: the inverse of `work`."""
        base = self.break_even_context + start
        return int(math.sqrt(base * base + 2 * max(work, 0) * self.break_even_context) - base)

    def seconds(self, start: int, num_tokens: int) -> float:
        rate = self._work_per_second or MIN_CHUNK_TOKENS / self.one_token_seconds
        return self.work(start, num_tokens) / rate

    def work_per_step(self, *, has_decodes: bool) -> float:
        if self._work_per_second is None:
            return MIN_CHUNK_TOKENS
        return self._work_per_second * target_step_seconds(has_decodes=has_decodes)

    def observe(self, num_tokens: int, work: float, seconds: float) -> None:
        """Learn from a finished step. The rate falls at once, and rises gradually."""
        # A small step is memory-bound, and says little about the speed of a large one.
        if num_tokens >= MIN_CHUNK_TOKENS and seconds > 0:
            rate = work / seconds
            previous = self._work_per_second or rate
            self._work_per_second = min(rate, (rate + previous) / 2)


class PoolingTimeModel(StepTimeModel):
    """Aims at short steps, but not at so few tokens that a bulk job would take longer in all."""

    def __init__(self, break_even_context: float, num_threads: int | None) -> None:
        """`num_threads` are those of a CPU's kernels, or None on an accelerator."""
        super().__init__(break_even_context)
        self._efficient_tokens = (
            EFFICIENT_TOKENS_PER_THREAD * num_threads
            if num_threads
            else ACCELERATOR_EFFICIENT_TOKENS
        )

    def work_per_step(self, *, has_decodes: bool) -> float:
        if self._work_per_second is None:
            return self._efficient_tokens
        wanted = max(self._work_per_second * POOLING_STEP_SECONDS, self._efficient_tokens)
        return max(1, min(wanted, self._work_per_second * PREFILL_STEP_SECONDS))


class TokenBudget:
    """The tokens and the time that are left in the step being scheduled."""

    def __init__(
        self, max_tokens: int, time_model: StepTimeModel | None, *, has_decodes: bool
    ) -> None:
        self.max_tokens = max_tokens
        self.remaining = max_tokens
        self.num_prefill_tokens = 0
        self._time_model = time_model
        self._work = time_model.work_per_step(has_decodes=has_decodes) if time_model else math.inf

    def affordable(self, start: int, wanted: int) -> int:
        """How many of `wanted` tokens from position `start` on fit in the step.

        The time limit never refuses a single token, nor a step's first MIN_CHUNK_TOKENS of prefill.
        """
        num_tokens = min(wanted, self.remaining)
        if self._time_model and wanted > 1:
            in_time = self._time_model.tokens_for(self._work, start)
            num_tokens = min(num_tokens, max(in_time, MIN_CHUNK_TOKENS - self.num_prefill_tokens))
        return num_tokens

    def spend(self, start: int, num_tokens: int, *, is_prefill: bool) -> None:
        self.remaining -= num_tokens
        if is_prefill:
            self.num_prefill_tokens += num_tokens
        if self._time_model:
            self._work -= self._time_model.work(start, num_tokens)

    def refund(self, start: int, num_tokens: int, *, is_prefill: bool) -> None:
        self.remaining += num_tokens
        if is_prefill:
            self.num_prefill_tokens -= num_tokens
        if self._time_model:
            self._work += self._time_model.work(start, num_tokens)


@dataclass
class DraftBudget:
    """Decides how many draft tokens speculative decoding may propose for a sequence."""

    num_speculative_tokens: int  # The most for one sequence in one step.
    cost: float  # Of proposing one draft token, in steps of the target model.
    memory_bound_tokens: float = CPU_MEMORY_BOUND_TOKENS
    # The share of a step's weights that each token reads for itself: its own experts.
    unshared_weights: float = 0.0
    break_even_context: float = math.inf  # As in StepTimeModel.

    def num_worth_proposing(self, acceptance_rate: float, batch_size: int, position: int) -> int:
        """How many draft tokens at this position should save more time than they cost the batch."""
        work = batch_size * (1 + position / self.break_even_context)
        price = max(work / (work + self.memory_bound_tokens), self.unshared_weights) + self.cost
        count = 0
        while count < self.num_speculative_tokens and acceptance_rate ** (count + 1) > price:
            count += 1
        return count


def update_acceptance(rate: float, num_accepted: int, num_drafts: int) -> float:
    """A sequence's estimated acceptance rate after one more step.

    Without draft tokens a low rate drifts back to the prior, so that drafts are tried again.
    """
    for _ in range(num_accepted):
        rate += (1 - rate) / 8
    if num_accepted < num_drafts:
        rate -= rate / 8
    if not num_drafts and rate < PRIOR_ACCEPTANCE_RATE:
        rate += (PRIOR_ACCEPTANCE_RATE - rate) / 256
    return rate

"""The scheduler's part in speculative decoding: slots for draft tokens, and their acceptance."""

from collections import Counter

from stoker.ipc.engine_messages import EngineCoreOutput
from stoker.scheduler.budget import MAX_DRAFT_TOKENS, DraftBudget, update_acceptance
from stoker.scheduler.kv_cache_manager import CacheManager
from stoker.scheduler.output import DraftProvider
from stoker.scheduler.sequence import ScheduledSeq, Sequence


class DraftPlanner:
    """Divides a decode step's spare tokens among the sequences whose drafts are worth verifying."""

    def __init__(
        self,
        budget: DraftBudget,
        provider: DraftProvider | None,
        managers: list[CacheManager],
        long_sequence_threshold: int | None,
    ) -> None:
        self._budget = budget
        self._provider = provider
        self._managers = managers
        self._long_threshold = long_sequence_threshold

    def allocate_slots(self, sequences: list[Sequence], max_step_tokens: int) -> dict[int, int]:
        """Make room for draft tokens without preempting, and return their number by row."""
        room = min(MAX_DRAFT_TOKENS, max_step_tokens - len(sequences))
        num_draft_slots = {}
        for row, sequence in enumerate(sequences):
            if count := self._count_slots(sequence, len(sequences), room):
                for manager in self._managers:
                    manager.allocate_draft_slots(sequence, count)
                num_draft_slots[row] = count
                room -= count
        return num_draft_slots

    def _count_slots(self, sequence: Sequence, batch_size: int, room: int) -> int:
        length = len(sequence.token_ids)
        count = self._budget.num_worth_proposing(sequence.acceptance_rate, batch_size, length)
        if self._provider:
            count = self._provider.num_draft_tokens(sequence.request_id, count)
        num_tokens_left = sequence.sampling.max_tokens - sequence.num_output_tokens
        count = min(count, self._budget.num_speculative_tokens, room, num_tokens_left - 1)
        if self._long_threshold and not sequence.is_long:
            count = min(count, self._long_threshold - length)
        if count:
            count = min(count, *(each.max_draft_tokens(sequence) for each in self._managers))
        return count


def record_acceptance(
    scheduled: list[ScheduledSeq], num_draft_tokens: dict[int, int], outputs: list[EngineCoreOutput]
) -> list[tuple[int, int]]:
    """Update the acceptance rates, and extend `scheduled` over the accepted draft tokens.

    Returns how many draft tokens were proposed and accepted, for each sequence that had any.
    """
    num_outputs = Counter(output.request_id for output in outputs)
    counts = []
    # Speculation excludes async scheduling, so no row has been dropped.
    for row, (sequence, start, stop) in enumerate(scheduled):
        if sequence.request_id not in num_outputs:
            continue
        num_drafts = num_draft_tokens.get(row, 0)
        num_accepted = num_outputs[sequence.request_id] - 1
        sequence.acceptance_rate = update_acceptance(
            sequence.acceptance_rate, num_accepted, num_drafts
        )
        if num_drafts:
            counts.append((num_drafts, num_accepted))
            scheduled[row] = ScheduledSeq(sequence, start, max(stop, len(sequence.token_ids) - 1))
    return counts

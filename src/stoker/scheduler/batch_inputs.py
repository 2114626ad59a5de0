"""Copies what the model runner needs of a batch out of the scheduler's sequences."""

from array import array

from stoker.scheduler.encoder_cache import encoder_cache_key
from stoker.scheduler.output import BlockTables, EncoderInput, NewRequestData, TokenBatch
from stoker.scheduler.sequence import ScheduledSeq, Sequence


def describe_new(sequence: Sequence) -> NewRequestData:
    return NewRequestData(
        sequence.request_id,
        array("i", sequence.token_ids),
        sequence.num_prompt_tokens,
        sequence.sampling,
        tuple(sequence.mm_items),
        sequence.pooling,
    )


def make_token_batch(scheduled: list[ScheduledSeq]) -> TokenBatch:
    """Copy the tokens, block tables and state slots of a batch out of its sequences."""
    batch = TokenBatch(starts=[], stops=[], token_ids=array("i"), block_tables={})
    for sequence, start, stop in scheduled:
        batch.starts.append(start)
        batch.stops.append(stop)
        batch.token_ids += sequence.token_ids[start:stop]
        if slots := sequence.state_slots:
            batch.state_sources.append(slots.source)
            batch.state_writes.append(slots.writes.copy())
    for group_id in scheduled[0].sequence.block_tables:
        block_ids, offsets = array("i"), []
        for sequence, _, _ in scheduled:
            offsets.append(len(block_ids))
            block_ids += sequence.block_tables[group_id].block_ids
        batch.block_tables[group_id] = BlockTables(block_ids, offsets)
    return batch


def find_encoder_inputs(scheduled: list[ScheduledSeq]) -> list[EncoderInput]:
    inputs = []
    token_index = 0
    for sequence, start, stop in scheduled:
        if sequence.mm_items:
            for item in sequence.mm_items_in(start, stop):
                key = encoder_cache_key(sequence, item)
                num_earlier = 0  # The embeddings of the item's earlier runs.
                for run in item.placeholder_runs:
                    first, last = max(start, run.start), min(stop, run.stop)
                    if first < last:
                        offset = num_earlier - run.start
                        embeddings = slice(first + offset, last + offset)
                        inputs.append(EncoderInput(key, embeddings, token_index + first - start))
                    num_earlier += len(run)
        token_index += stop - start
    return inputs

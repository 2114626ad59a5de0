"""A scheduler with small blocks, and a stand-in for the model runner."""

import zlib

from stoker.config import CacheConfig, SchedulerConfig
from stoker.ipc.engine_messages import EngineCoreRequest, Logprobs, ResolvedSampling
from stoker.ipc.model_info import KVCacheGroupPlan
from stoker.scheduler.output import ModelRunnerOutput, SchedulerOutput
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence

BLOCK_SIZE = 4


def paged_group(num_blocks, window=0, blocks_per_request=None, is_chunked=False):
    blocks_per_request = blocks_per_request or num_blocks
    return KVCacheGroupPlan(
        sliding_window=window,
        is_chunked=is_chunked,
        block_bytes=1,
        num_blocks=num_blocks,
        blocks_per_request=blocks_per_request,
    )


def recurrent_group(num_slots):
    return KVCacheGroupPlan(
        is_recurrent=True, block_bytes=1, num_blocks=num_slots, blocks_per_request=2
    )


def make_scheduler(
    *,
    num_blocks=1000,
    groups=None,
    token_budget=1000,
    max_num_seqs=128,
    prefix_caching=True,
    policy="fcfs",
    long_prefill_threshold=0,
    **options,
) -> Scheduler:
    return Scheduler(
        SchedulerConfig(
            max_num_seqs=max_num_seqs,
            policy=policy,
            long_prefill_token_threshold=long_prefill_threshold,
        ),
        CacheConfig(block_size=BLOCK_SIZE, enable_prefix_caching=prefix_caching),
        kv_cache_groups=groups or [paged_group(num_blocks)],
        max_num_batched_tokens=token_budget,
        **options,
    )


def add_request(
    scheduler: Scheduler,
    request_id,
    prompt,
    *,
    max_tokens=10**6,
    priority=0,
    group=None,
    salt=None,
    images=(),
    structured_output=None,
    prompt_logprobs=None,
    num_logprobs_sent=0,
) -> Sequence:
    sampling = ResolvedSampling(
        max_tokens=max_tokens, structured_output=structured_output, prompt_logprobs=prompt_logprobs
    )
    prompt = list(prompt)
    request = EngineCoreRequest(
        request_id,
        prompt,
        len(prompt),
        sampling,
        salt,
        priority,
        num_logprobs_sent,
        mm_items=[*images],
        group_id=group,
    )
    scheduler.add_request(request)
    return scheduler.sequences[request_id]


def rows_of(batch: SchedulerOutput | None):
    """The request id, start and stop of each row."""
    if batch is None:
        return []
    return list(zip(batch.request_ids, batch.tokens.starts, batch.tokens.stops, strict=True))


def true_logprobs(sequence: Sequence, start=0, stop=None):
    """The prompt logprobs from these positions. Each depends on all that a real one does."""
    last = sequence.num_prompt_tokens - 1
    logprobs = []
    for position in range(start, last if stop is None else min(stop, last)):
        images = [(item.start, item.digest) for item in sequence.mm_items if item.start <= position]
        origin = sequence.salt_hash, sequence.is_long, sequence.token_ids[: position + 1], images
        seed = zlib.crc32(repr(origin).encode())
        top = range(seed, seed + sequence.num_top_prompt_logprobs)
        token_id = sequence.token_ids[position + 1]
        logprobs.append(Logprobs(-seed / 7, token_id, tuple(top), tuple(-each / 3 for each in top)))
    return logprobs


def compute_prompt_logprobs(scheduler: Scheduler, batch: SchedulerOutput):
    """The prompt logprobs that a model runner would return for a batch."""
    by_row = {}
    for row, start in batch.prompt_logits_from.items():
        assert start >= batch.tokens.starts[row]
        sequence = scheduler.sequences[batch.request_ids[row]]
        if logprobs := true_logprobs(sequence, start, batch.tokens.stops[row]):
            by_row[row] = logprobs
    return by_row


def apply_output(scheduler: Scheduler, batch: SchedulerOutput, result, seconds=1.0):
    """Update the scheduler as the engine core does, and return the outputs."""
    outputs = scheduler.update_from_output(batch, result, seconds).outputs
    for output in outputs:
        if output.finish_reason:
            scheduler.finish_request(output.request_id)
    return outputs


def make_result(scheduler: Scheduler, batch: SchedulerOutput):
    """The results of a model whose every token is the request id."""
    result = ModelRunnerOutput(prompt_logprobs=compute_prompt_logprobs(scheduler, batch))
    for row, (request_id, _, stop) in enumerate(rows_of(batch)):
        sequence = scheduler.sequences[request_id]
        if stop == len(sequence.token_ids) and sequence.sampling.max_tokens:
            result.rows.append(row)
            result.token_ids.append(request_id)
            result.logprobs.append(None)
    return result


def run_batch(scheduler: Scheduler, batch: SchedulerOutput | None, seconds=1.0):
    """Run a batch, and return the ids that finished."""
    if batch is None:
        return []
    outputs = apply_output(scheduler, batch, make_result(scheduler, batch), seconds)
    return [output.request_id for output in outputs if output.finish_reason]


def step(scheduler: Scheduler):
    """Schedule and run one batch, and return its rows."""
    batch = scheduler.schedule()
    run_batch(scheduler, batch)
    return rows_of(batch)

"""The memory plan: arithmetic on what the model declares, with no trial run."""

import math

from stoker.config import Config, Dtype
from stoker.errors import UsageError, WillNotFit
from stoker.logs import size
from stoker.messages import MemoryPlan
from stoker.weights.blueprint import Blueprint

DEFAULT_STEP_TOKENS = 2048
MIN_STEP_TOKENS = 64
SCORED_ROWS = 64  # Prompt positions whose logits exist at once.
RUNTIME_BYTES = 400 << 20  # The interpreters, torch and the tokenizer.
# By default the pool is modest, since a CPU's memory is shared with everything else on the machine.
DEFAULT_CACHE_SHARE = 0.25
DEVICE_UTILIZATION = 0.92  # An accelerator has no other users.


def plan_memory(
    config: Config, blueprints: list[Blueprint], model_len: int, vocab: int, memory: int
) -> MemoryPlan:
    """The first blueprint is the served model's, and a second is its draft's."""
    blueprint, dtype = blueprints[0], blueprints[0].dtype
    cache, scheduler = config.cache, config.scheduler
    max_len = _wanted_length(config, model_len)
    cache_dtype = cache.dtype or dtype
    token_bytes = sum(
        blueprint.ops.cache_bytes(c.kind, cache_dtype) for each in blueprints for c in each.caches
    )
    block_bytes = token_bytes * cache.block_size
    full_request = math.ceil(max_len / cache.block_size)
    exact = cache.blocks or (cache.size_bytes and cache.size_bytes // block_bytes)
    share = cache.memory_utilization or (DEVICE_UTILIZATION if config.device.memory else None)
    total, memory = memory, int(memory * share) if share and exact is None else memory

    weights = sum(each.weight_bytes for each in blueprints)
    room = memory - weights - RUNTIME_BYTES
    needed = (full_request if exact is None else exact) * block_bytes
    # The token budget is a ceiling, so it gives way before the context does.
    step = scheduler.max_batched_tokens or DEFAULT_STEP_TOKENS
    step = step if scheduler.chunked_prefill else max(step, max_len)
    step = min(step, max_len * scheduler.max_seqs)
    while step > MIN_STEP_TOKENS and _activations(config, blueprint, step, vocab) > room - needed:
        step = max(MIN_STEP_TOKENS, step // 2)
    activations = _activations(config, blueprint, step, vocab)
    room -= activations

    sums = (
        f"weights {size(weights)}, activations {size(activations)} and "
        f"the runtime's {size(RUNTIME_BYTES)}"
    )
    if room < block_bytes:
        raise WillNotFit(
            f"The model needs {size(memory - room)} ({sums}), but it may use {size(memory)}.",
            _more_memory(config, dtype),
        )
    if exact is None:
        blocks = room // block_bytes
        if not share:
            modest = min(int(blocks * DEFAULT_CACHE_SHARE), full_request * scheduler.max_seqs)
            blocks = min(blocks, max(modest, full_request))
    elif needed > room:
        raise WillNotFit(
            f"A KV cache of {size(needed)} does not fit: {sums} leave {size(room)} "
            f"of {size(memory)}.",
            f"Pass --kv-cache-memory-bytes {room >> 20}M or less.",
        )
    else:
        blocks = exact

    tokens = blocks * cache.block_size
    if config.model.max_len == "auto" and tokens:
        max_len = min(max_len, tokens)
    if max_len > tokens:
        raise WillNotFit(
            f"One request of {max_len:,} tokens needs {size(full_request * block_bytes)} of KV "
            f"cache, but the cache has {size(blocks * block_bytes)}, which holds {tokens:,}.",
            f"Pass --max-model-len {tokens} (or auto), or give the cache more memory."
            if tokens
            else "Raise --kv-cache-memory-bytes.",
        )
    return MemoryPlan(
        device=blueprint.ops.description,
        dtype=dtype,
        quantization=blueprint.quantization,
        cache_dtype=cache_dtype,
        parameters=blueprint.parameters,
        memory=total,
        weights=weights,
        activations=activations,
        runtime=RUNTIME_BYTES,
        block_bytes=block_bytes,
        block_size=cache.block_size,
        blocks=blocks,
        max_len=max_len,
        step_tokens=step,
    )


def _wanted_length(config: Config, model_len: int) -> int:
    wanted = config.model.max_len
    if not isinstance(wanted, int):
        return model_len
    if wanted > model_len and not config.model.allow_long_max_len:
        raise UsageError(
            f"--max-model-len is {wanted:,}, but the model was made for {model_len:,} tokens.",
            f"Pass --max-model-len {model_len} or less. To go past it at the cost of quality, "
            "set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
        )
    return wanted


def _activations(config: Config, blueprint: Blueprint, step: int, vocab: int) -> int:
    shapes = {weight.shape for weight in blueprint.matrices if not weight.table}
    # The widest product's input and output, and a few copies of the residual stream.
    row = max(map(sum, shapes), default=0) + 4 * blueprint.matrices[0].shape[1]
    logit_rows = min(step, config.scheduler.max_seqs) + SCORED_ROWS
    # Buffers come in powers of two, and those of smaller steps are kept.
    return 2 * 4 * (step * row + logit_rows * vocab)


def _more_memory(config: Config, dtype: Dtype) -> str:
    ways = ["Give the server more memory"]
    ways += ["raise --gpu-memory-utilization"] * bool(config.cache.memory_utilization)
    ways += ["pass --dtype bfloat16"] * (dtype == "float32")
    ways += ["try --quantization w4a8"] * (config.model.quantization != "w4a8")
    return f"{', '.join(ways)}, or choose a smaller model."

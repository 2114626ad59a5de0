"""The memory plan: arithmetic on what the model declares, with no trial run."""

from collections.abc import Callable

from stoker.config import Config, Dtype
from stoker.errors import UsageError, WillNotFit
from stoker.logs import size
from stoker.messages import MemoryPlan
from stoker.models.interfaces import Model
from stoker.replica.encoder import cache_bytes
from stoker.replica.pools import Pools, total
from stoker.scheduler.budget import QUIET_SECONDS
from stoker.weights.blueprint import Blueprint

DEFAULT_STEP_TOKENS = 2048
DEVICE_STEP_TOKENS = 8192
MIN_STEP_TOKENS = 64
CORE_PRODUCTS = 100e9  # Multiply-adds a second, on a fast core.
SCORED_ROWS = 64  # Prompt positions whose logits exist at once.
# By default the pool is modest, since a CPU's memory is shared with everything else on the machine.
DEFAULT_CACHE_SHARE = 0.25
DEVICE_UTILIZATION = 0.92  # An accelerator has no other users.


def plan_memory(
    config: Config, model: Model, blueprints: list[Blueprint], memory: int
) -> MemoryPlan:
    """The first blueprint is the served model's, and a second is its draft's."""
    blueprint, dtype = blueprints[0], blueprints[0].dtype
    cache, scheduler = config.cache, config.scheduler
    max_len, cache_dtype = _wanted_length(config, model), cache.dtype or dtype
    picture = model.vision.tokens if model.vision and model.vision.whole else 0
    kinds = Pools(blueprints, cache_dtype, cache.block_size, max_len, picture)
    exact = total(kinds.with_units(cache.blocks, max_len)) if cache.blocks else cache.size_bytes
    card = blueprint.ops.card
    runtime, own_device = card.runtime_bytes, bool(config.device.memory) or not card.is_host
    share = cache.memory_utilization or (DEVICE_UTILIZATION if own_device else None)
    installed, memory = memory, int(memory * share) if share and not exact else memory

    weights = sum(each.weight_bytes for each in blueprints)
    room, least = memory - weights - runtime, kinds.least_bytes(max_len)
    # The token budget is a ceiling, so it gives way before the context does.
    step = scheduler.max_batched_tokens or _default_step(config, model)
    step = step if scheduler.chunked_prefill else max(step, max_len)
    step = max(min(step, max_len * scheduler.max_seqs), picture)
    activations_of, floor = _activations(config, model, blueprint), least_step(model)
    while step > floor and activations_of(step) > room - (exact or least):
        step = max(floor, step // 2)
    activations = activations_of(step)
    room -= activations

    sums = (
        f"weights {size(weights)}, activations {size(activations)} and "
        f"the runtime's {size(runtime)}"
    )
    if room < kinds.least_bytes(1):
        raise WillNotFit(
            f"The model needs {size(memory - room + kinds.least_bytes(1))} ({sums}), "
            f"but it may use {size(memory)}.",
            _more_memory(config, dtype, blueprint.stored_as or blueprint.quantization, own_device),
        )
    if exact and exact > room:
        raise WillNotFit(
            f"A KV cache of {size(exact)} does not fit: {sums} leave {size(room)} "
            f"of {size(memory)}.",
            f"Pass --kv-cache-memory-bytes {room >> 20}M or less.",
        )
    budget = exact or room
    if not (exact or share):
        ample = kinds.ample_bytes(max_len, scheduler.max_seqs)
        budget = min(room, max(min(int(room * DEFAULT_CACHE_SHARE), ample), least))

    tokens = kinds.longest(max_len, budget)
    if cache.blocks and cache.blocks < kinds.with_units(1, max_len)[0].request_units:
        tokens = cache.blocks * cache.block_size
    if config.model.max_len == "auto" and tokens:
        max_len = tokens
    if max_len > tokens:
        raise WillNotFit(
            f"One request of {max_len:,} tokens needs {size(least)} of KV "
            f"cache, but the cache has {size(budget)}, which holds {tokens:,}.",
            f"Pass --max-model-len {tokens} (or auto), or give the cache more memory."
            if tokens
            else "Raise --kv-cache-memory-bytes.",
        )
    pools = (
        kinds.with_units(cache.blocks, max_len) if cache.blocks else kinds.within(budget, max_len)
    )
    return MemoryPlan(
        device=blueprint.ops.description,
        dtype=dtype,
        quantization=blueprint.stored_as or blueprint.quantization,
        cache_dtype=cache_dtype,
        parameters=blueprint.parameters,
        memory=installed,
        weights=weights,
        activations=activations,
        runtime=runtime,
        block_size=cache.block_size,
        pools=pools,
        max_len=max_len,
        step_tokens=step,
    )


def least_step(model: Model) -> int:
    return max(MIN_STEP_TOKENS, model.vision.tokens if model.vision and model.vision.whole else 0)


def _default_step(config: Config, model: Model) -> int:
    if not model.ops.card.is_host:
        return DEVICE_STEP_TOKENS
    if config.device.memory:  # Not this machine's cores.
        return DEFAULT_STEP_TOKENS
    # Steps are cut by time, so room for more than the cores can reach would never be used.
    products = model.active_parameters / config.parallel.pipeline
    reach = int(model.ops.threads * CORE_PRODUCTS * QUIET_SECONDS / products)
    wanted = config.scheduler.max_seqs + max(reach, least_step(model))
    return min(DEFAULT_STEP_TOKENS, -(-wanted // MIN_STEP_TOKENS) * MIN_STEP_TOKENS)


def _wanted_length(config: Config, model: Model) -> int:
    wanted, model_len = config.model.max_len, model.max_len
    if not isinstance(wanted, int):
        return model_len
    if wanted > model_len and model.has_dynamic_rope:
        raise UsageError(
            f"--max-model-len is {wanted:,}, and Stoker lacks the dynamic rope scaling that the "
            f"model has past {model_len:,} tokens.",
            f"Pass --max-model-len {model_len} or less, or --rope-scaling with the rope_type yarn.",
        )
    if wanted > model_len and not config.model.allow_long_max_len:
        raise UsageError(
            f"--max-model-len is {wanted:,}, but the model was made for {model_len:,} tokens.",
            f"Pass --max-model-len {model_len} or less. To go past it at the cost of quality, "
            "set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
        )
    return wanted


def _activations(config: Config, model: Model, blueprint: Blueprint) -> Callable[[int], int]:
    """Bytes, by the tokens in a step."""
    products = max((sum(weight.shape) for weight in model.use), default=0)
    mixing = max(3 * cache.query_width for cache in blueprint.caches)
    # The widest operation's inputs and outputs, and a few copies of the residual stream.
    row = max(products, mixing) + 4 * model.width
    if model.share.lockstep:  # Every replica's rows, as sent, gathered, computed and summed.
        row += 4 * model.width * config.parallel.data
    vision = (
        model.vision.activation_bytes + cache_bytes(model.vision, model.width)
        if model.vision
        else 0
    )
    # A running sequence may have a table of counts and one of biases, which a device keeps.
    tables = 0 if model.ops.card.is_host else 2 * 4 * config.scheduler.max_seqs * model.vocab_size

    def for_step(step: int) -> int:
        logit_rows = min(step, config.scheduler.max_seqs) + SCORED_ROWS
        # Buffers come in powers of two, and those of smaller steps are kept.
        return 2 * 4 * (step * row + logit_rows * model.vocab_size) + vision + tables

    return for_step


def _more_memory(config: Config, dtype: Dtype, quantization: str | None, own_device: bool) -> str:
    ways = ["Give the server more memory"]
    ways += ["raise --gpu-memory-utilization"] * bool(config.cache.memory_utilization)
    ways += ["pass --dtype bfloat16"] * (dtype == "float32")
    ways += ["use more devices with --tensor-parallel-size"] * own_device
    ways += ["try --quantization w4a8"] * (quantization in (None, "w8a8"))
    return f"{', '.join(ways)}, or choose a smaller model."

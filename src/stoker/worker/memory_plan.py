"""Plans a rank's memory, and sizes the KV cache, by arithmetic alone: there is no profiling run."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from stoker.config import CacheDtype, Config, Dtype
from stoker.errors import CheckpointError, UsageError, WillNotFit
from stoker.intmath import ceil_div, round_up
from stoker.ipc.model_info import KVCacheGroupPlan, MemoryPlan
from stoker.logs import format_bytes
from stoker.models.interfaces import Model
from stoker.models.pooling.encoder import Encoder
from stoker.ops.interface import KVSpec, StateSpec
from stoker.scheduler.budget import PREFILL_STEP_SECONDS
from stoker.scheduler.encoder_cache import ENCODER_CACHE_TOKENS
from stoker.scheduler.prompt_logprobs import MAX_CACHED_LOGPROBS_BYTES
from stoker.weights.spec import LayerCache, ModelSpec
from stoker.worker.model_runner import PROMPT_LOGPROBS_CHUNK

# Defaults for --max-num-batched-tokens, and the least to which it is ever lowered.
CPU_BATCHED_TOKENS = 2048
ACCELERATOR_BATCHED_TOKENS = 8192
MIN_BATCHED_TOKENS = 64
CORE_MULTIPLY_ADDS_PER_SECOND = 100e9  # On a fast CPU core.
# On a CPU the KV cache is modest by default, as everything else on the machine shares its memory.
DEFAULT_CPU_CACHE_FRACTION = 0.25
DEFAULT_GPU_MEMORY_UTILIZATION = 0.92  # An accelerator has no other users.

# KV cache groups are sized in the proportions that requests of this length need. Much longer or
# shorter ones leave some group partly unused, or rather full of cached prefixes.
TYPICAL_REQUEST_TOKENS = 8192
TYPICAL_STATE_SLOTS = 3  # A state, and snapshots at the end of the prompt and of the reply.
MIN_STATE_SLOTS = 2  # A cache hit reads one and writes another.
MIN_WINDOW_CHUNK_TOKENS = 256  # A sliding-window group always has room for these beside the window.

_FLOAT32_BYTES = 4


class _Kind(NamedTuple):
    """What the layers of a KV cache group have in common. Groups are sorted by it."""

    is_recurrent: bool = False
    window: int = 0
    is_chunked: bool = False


_FULL_ATTENTION = _Kind()
_RECURRENT = _Kind(is_recurrent=True)


def plan_memory(
    config: Config, model: Model, specs: list[ModelSpec], memory: int, extra_host_bytes: int = 0
) -> MemoryPlan:
    """Divide `memory` bytes among the weights, the activations and the KV cache.

    `specs` are the served model's and any draft model's. `extra_host_bytes` is what the server's
    processes take beyond the usual, which counts only on a CPU.
    """
    spec = specs[0]
    cache = config.cache
    device = spec.ops.device
    quantization = spec.checkpoint_quantization or spec.online_quantization
    max_len = resolve_max_model_len(config, model)
    cache_dtype = cache.cache_dtype or spec.dtype
    item_tokens = bidirectional_item_tokens(model)
    planner = KVCachePlanner(specs, cache_dtype, cache.block_size, max_len, item_tokens)
    fixed_cache_bytes = cache.kv_cache_memory_bytes
    if cache.num_gpu_blocks_override:
        fixed_cache_bytes = _total_bytes(
            planner.groups_with_blocks(cache.num_gpu_blocks_override, max_len)
        )
    is_accelerator = bool(config.device.memory_bytes) or not device.is_host
    utilization = cache.gpu_memory_utilization
    if not utilization and is_accelerator:
        utilization = DEFAULT_GPU_MEMORY_UTILIZATION
    usable = int(memory * utilization) if utilization and not fixed_cache_bytes else memory

    weights = sum(each.weight_bytes for each in specs)
    if cache.enable_prefix_caching:
        host_bytes = extra_host_bytes + MAX_CACHED_LOGPROBS_BYTES
    else:
        host_bytes = extra_host_bytes
    runtime = device.runtime_bytes + (0 if is_accelerator else host_bytes)
    lora = spec.lora.num_bytes if spec.lora else 0
    room = usable - weights - lora - runtime
    request_bytes = planner.min_bytes(max_len)
    num_tokens = _wanted_batched_tokens(config, model, max_len)
    # The token budget is only a ceiling, so it gives way before the context length does.
    activation_room = room - (fixed_cache_bytes or request_bytes)
    floor = min_batched_tokens(model)
    activations = _activation_bytes(config, model, num_tokens)
    while num_tokens > floor and activations > activation_room:
        num_tokens = max(floor, num_tokens // 2)
        activations = _activation_bytes(config, model, num_tokens)
    room -= activations

    lora_slots = f"LoRA slots {format_bytes(lora)}, " if lora else ""
    breakdown = (
        f"weights {format_bytes(weights)}, {lora_slots}activations {format_bytes(activations)} and "
        f"the runtime's {format_bytes(runtime)}"
    )
    if room < planner.min_bytes(1):
        raise WillNotFit(
            f"The model needs {format_bytes(usable - room + planner.min_bytes(1))} ({breakdown}), "
            f"but it may use {format_bytes(usable)}.",
            _out_of_memory_remedy(config, model, spec.dtype, quantization, is_accelerator),
        )
    if fixed_cache_bytes and fixed_cache_bytes > room:
        raise WillNotFit(
            f"A KV cache of {format_bytes(fixed_cache_bytes)} does not fit: {breakdown} leave "
            f"{format_bytes(room)} "
            f"of {format_bytes(usable)}.",
            f"Pass --kv-cache-memory-bytes {room >> 20}M or less.",
        )
    cache_bytes = fixed_cache_bytes or room
    if not (fixed_cache_bytes or utilization):
        ample = planner.ample_bytes(max_len, config.scheduler.max_num_seqs)
        modest = min(int(room * DEFAULT_CPU_CACHE_FRACTION), ample)
        cache_bytes = min(room, max(modest, request_bytes))

    longest = planner.longest_request(max_len, cache_bytes)
    if (
        cache.num_gpu_blocks_override
        and cache.num_gpu_blocks_override
        < planner.groups_with_blocks(1, max_len)[0].blocks_per_request
    ):
        longest = cache.num_gpu_blocks_override * cache.block_size
    if config.model.max_model_len == "auto" and longest:
        max_len = longest
    threshold = model.long_sequence_threshold
    if config.model.max_model_len is None and threshold and threshold <= longest < max_len:
        # The model was trained on its short context, so that is a sound default too.
        short = replace(config, model=replace(config.model, max_model_len=threshold))
        return plan_memory(short, model, specs, memory, extra_host_bytes)
    if max_len > longest:
        raise WillNotFit(
            f"One request of {max_len:,} tokens needs {format_bytes(request_bytes)} of KV "
            f"cache, but the cache has {format_bytes(cache_bytes)}, which holds {longest:,}.",
            f"Pass --max-model-len {longest} (or auto), or give the cache more memory."
            if longest
            else "Raise --kv-cache-memory-bytes.",
        )
    if cache.num_gpu_blocks_override:
        groups = planner.groups_with_blocks(cache.num_gpu_blocks_override, max_len)
    else:
        groups = planner.groups_within(cache_bytes, max_len)
    return MemoryPlan(
        device=spec.ops.description,
        dtype=spec.dtype,
        quantization=quantization,
        cache_dtype=cache_dtype,
        num_parameters=spec.num_parameters,
        memory_bytes=memory,
        weight_bytes=weights,
        lora_bytes=lora,
        activation_bytes=activations,
        runtime_bytes=runtime,
        block_size=cache.block_size,
        kv_cache_groups=groups,
        max_model_len=max_len,
        max_num_batched_tokens=num_tokens,
    )


def bidirectional_item_tokens(model: Model) -> int:
    """The most tokens of an image, if they attend to each other and so need one step. Else 0."""
    return (
        model.mm_encoder.max_item_tokens
        if model.mm_encoder and model.mm_encoder.bidirectional
        else 0
    )


def min_batched_tokens(model: Model) -> int:
    """The least to which the token budget of a step may be lowered."""
    return max(MIN_BATCHED_TOKENS, bidirectional_item_tokens(model))


class KVCachePlanner:
    """Assigns each layer to a KV cache group, and divides memory among the groups.

    A draft model's layers always join the full-attention group, so that it can catch up.
    """

    def __init__(
        self,
        specs: list[ModelSpec],
        dtype: CacheDtype,
        block_size: int,
        max_len: int,
        item_tokens: int,
    ) -> None:
        self._block_size = block_size
        self._chunk_tokens = max(MIN_WINDOW_CHUNK_TOKENS, item_tokens)
        target, *drafts = specs
        layers_by_kind: dict[_Kind, list[LayerCache]] = defaultdict(list)
        for layer in target.caches:
            layers_by_kind[self._kind_of(layer, max_len)].append(layer)
        for layer in (layer for draft in drafts for layer in draft.caches):
            if isinstance(layer.spec, StateSpec):
                raise CheckpointError(
                    "The draft model has recurrent layers, which cannot roll back a draft token.",
                    "Choose another draft model, or the method ngram.",
                )
            layers_by_kind[_FULL_ATTENTION].append(layer)
        self._block_bytes: dict[_Kind, int] = {}  # By kind, in the order of the groups.
        for group_id, (kind, layers) in enumerate(sorted(layers_by_kind.items())):
            bytes_by_stage = Counter[int]()
            for layer in layers:
                layer.group_id = group_id
                bytes_by_stage[layer.pp_rank] += target.ops.cache_bytes(layer.spec, dtype)
            # All pipeline stages have the same number of blocks, so the fullest decides.
            num_bytes = max(bytes_by_stage.values())
            self._block_bytes[kind] = num_bytes if kind == _RECURRENT else num_bytes * block_size

    def min_bytes(self, length: int) -> int:
        """The KV cache that one request of this length needs."""
        groups = self._block_bytes.items()
        return sum(self._min_blocks(kind, length) * block_bytes for kind, block_bytes in groups)

    def ample_bytes(self, length: int, num_requests: int) -> int:
        """The KV cache for this many requests of this length, with their usual snapshots."""
        snapshots = self._block_bytes.get(_RECURRENT, 0) * (TYPICAL_STATE_SLOTS - MIN_STATE_SLOTS)
        return num_requests * (self.min_bytes(length) + snapshots)

    def longest_request(self, max_len: int, num_bytes: int) -> int:
        """The longest request, up to `max_len`, that a KV cache of this size holds."""
        return _largest_within(max_len, self.min_bytes, num_bytes)

    def groups_with_blocks(self, num_blocks: int, max_len: int) -> list[KVCacheGroupPlan]:
        """The groups, with this many blocks in the first and the others in proportion."""
        typical = {kind: self._typical_blocks(kind, max_len) for kind in self._block_bytes}
        first_kind = next(iter(typical))
        groups = []
        for kind, block_bytes in self._block_bytes.items():
            min_blocks = self._min_blocks(kind, max_len)
            proportional = num_blocks * typical[kind] // typical[first_kind]
            groups.append(
                KVCacheGroupPlan(
                    sliding_window=kind.window,
                    is_chunked=kind.is_chunked,
                    is_recurrent=kind.is_recurrent,
                    block_bytes=block_bytes,
                    num_blocks=num_blocks if kind == first_kind else max(min_blocks, proportional),
                    blocks_per_request=min_blocks,
                )
            )
        return groups

    def groups_within(self, num_bytes: int, max_len: int) -> list[KVCacheGroupPlan]:
        """The largest groups that fit in `num_bytes`, which must be at least `min_bytes`."""

        def groups(num_blocks: int) -> list[KVCacheGroupPlan]:
            return self.groups_with_blocks(num_blocks, max_len)

        kind, block_bytes = next(iter(self._block_bytes.items()))
        min_blocks = self._min_blocks(kind, max_len)
        most = num_bytes // block_bytes
        num_blocks = _largest_within(most, lambda n: _total_bytes(groups(n)), num_bytes)
        if num_blocks >= min_blocks:
            return groups(num_blocks)
        # The first group needs more than its proportion, so the others shrink.
        first = groups(min_blocks)[0]
        rest = num_bytes - _total_bytes([first])
        num_blocks = _largest_within(num_blocks + 1, lambda n: _total_bytes(groups(n)[1:]), rest)
        return [first, *groups(num_blocks)[1:]]

    def _kind_of(self, layer: LayerCache, max_len: int) -> _Kind:
        """A window that would save no block counts as full attention."""
        if isinstance(layer.spec, StateSpec):
            return _RECURRENT
        if isinstance(layer.spec, KVSpec) and layer.spec.sliding_window:
            kind = _Kind(window=layer.spec.sliding_window, is_chunked=layer.spec.is_chunked)
            if self._min_blocks(kind, max_len) < self._min_blocks(_FULL_ATTENTION, max_len):
                return kind
        return _FULL_ATTENTION

    def _typical_blocks(self, kind: _Kind, max_len: int) -> int:
        if kind == _RECURRENT:
            return TYPICAL_STATE_SLOTS
        # Few requests at a time have a whole image in their step, so that is not typical.
        length = min(max_len, TYPICAL_REQUEST_TOKENS)
        return self._blocks_for(kind, length, MIN_WINDOW_CHUNK_TOKENS)

    def _min_blocks(self, kind: _Kind, length: int) -> int:
        """The fewest blocks of a group with which a request of this length can run."""
        if kind == _RECURRENT:
            return MIN_STATE_SLOTS
        return self._blocks_for(kind, length, self._chunk_tokens)

    def _blocks_for(self, kind: _Kind, length: int, chunk_tokens: int) -> int:
        """The blocks of an attention group that a request holds, with a step of `chunk_tokens`."""
        num_blocks = ceil_div(length, self._block_size)
        if kind == _FULL_ATTENTION:
            return num_blocks
        # One more, since a window may start anywhere in a block.
        return min(num_blocks, ceil_div(kind.window - 1 + chunk_tokens, self._block_size) + 1)


def _total_bytes(groups: list[KVCacheGroupPlan]) -> int:
    return sum(group.num_blocks * group.block_bytes for group in groups)


def _largest_within(limit: int, cost: Callable[[int], int], budget: int) -> int:
    """The largest number up to `limit` whose cost is within the budget, or 0."""
    return bisect_right(range(1, limit + 1), budget, key=cost)


def _wanted_batched_tokens(config: Config, model: Model, max_len: int) -> int:
    """The token budget of a step, before it is lowered to fit in memory."""
    scheduler = config.scheduler
    num_tokens = scheduler.max_num_batched_tokens or _default_batched_tokens(config, model)
    if not scheduler.enable_chunked_prefill:
        num_tokens = max(num_tokens, max_len)
    num_tokens = min(num_tokens, max_len * scheduler.max_num_seqs)
    return max(num_tokens, bidirectional_item_tokens(model))


def _default_batched_tokens(config: Config, model: Model) -> int:
    if not model.ops.device.is_host:
        return ACCELERATOR_BATCHED_TOKENS
    if config.device.memory_bytes:  # The plan is for another machine, so these cores say nothing.
        return CPU_BATCHED_TOKENS
    # Steps are limited by time, so room for more than the cores can compute would never be used.
    multiply_adds = model.ops.num_threads * CORE_MULTIPLY_ADDS_PER_SECOND * PREFILL_STEP_SECONDS
    reachable = int(
        multiply_adds / (model.active_parameters / config.parallel.pipeline_parallel_size)
    )
    wanted = config.scheduler.max_num_seqs + max(reachable, min_batched_tokens(model))
    return min(CPU_BATCHED_TOKENS, round_up(wanted, MIN_BATCHED_TOKENS))


def resolve_max_model_len(config: Config, model: Model | Encoder) -> int:
    """--max-model-len if the model allows it, or else the model's own length."""
    wanted = config.model.max_model_len
    model_len = model.max_model_len
    if not isinstance(wanted, int):
        return model_len
    if (limit := model.context_limit) and wanted > limit.num_tokens:
        alternative = f", or {limit.alternative}" if limit.alternative else ""
        raise UsageError(
            f"--max-model-len is {wanted:,}, and {limit.reason} past {limit.num_tokens:,} tokens.",
            f"Pass --max-model-len {limit.num_tokens} or less{alternative}.",
        )
    if wanted > model_len and not config.model.allow_long_max_model_len:
        raise UsageError(
            f"--max-model-len is {wanted:,}, but the model was made for {model_len:,} tokens.",
            f"Pass --max-model-len {model_len} or less. To go past it at the cost of quality, "
            "set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
        )
    return wanted


def _activation_bytes(config: Config, model: Model, num_tokens: int) -> int:
    """The peak memory of a step of this many tokens, beside the weights and the KV cache."""
    max_num_seqs = config.scheduler.max_num_seqs
    floats_per_token = model.activation_width
    if (
        model.parallel_state.uses_dp_with_ep
    ):  # Every replica's tokens, as sent, gathered, computed and summed.
        floats_per_token += 4 * model.hidden_size * config.parallel.data_parallel_size
    num_logits = (min(num_tokens, max_num_seqs) + PROMPT_LOGPROBS_CHUNK) * model.vocab_size
    # Twice, since buffers come in powers of two, and those of smaller steps are kept.
    total = 2 * _FLOAT32_BYTES * (num_tokens * floats_per_token + num_logits)
    if encoder := model.mm_encoder:
        # Twice, for the cached embeddings and the pinned ones.
        num_embeddings = 2 * max(ENCODER_CACHE_TOKENS, encoder.max_item_tokens)
        width = (1 + encoder.num_deepstack_levels) * model.hidden_size
        total += encoder.activation_bytes + num_embeddings * width * _FLOAT32_BYTES
    if not model.ops.device.is_host:
        # The device keeps a table of counts and one of biases for each running sequence.
        total += 2 * _FLOAT32_BYTES * max_num_seqs * model.vocab_size
    return total


def _out_of_memory_remedy(
    config: Config, model: Model, dtype: Dtype, quantization: str | None, is_accelerator: bool
) -> str:
    remedies = ["Give the server more memory"]
    if config.cache.gpu_memory_utilization:
        remedies.append("raise --gpu-memory-utilization")
    if model.mm_encoder:
        remedies.append("do without images with --language-model-only")
    if config.lora:
        remedies.append("lower --max-loras or --max-lora-rank")
    if dtype == "float32":
        remedies.append("pass --dtype bfloat16")
    if is_accelerator:
        remedies.append("use more devices with --tensor-parallel-size")
    if quantization in (None, "w8a8"):
        remedies.append("try --quantization w4a8")
    return f"{', '.join(remedies)}, or choose a smaller model."

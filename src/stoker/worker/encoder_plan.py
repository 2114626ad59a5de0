"""Plans the memory of a text encoder, which has weights and activations but no KV cache."""

from stoker.config import Config
from stoker.errors import WillNotFit
from stoker.ipc.model_info import MemoryPlan
from stoker.logs import format_bytes
from stoker.models.pooling.encoder import Encoder
from stoker.weights.spec import ModelSpec
from stoker.worker.memory_plan import (
    ACCELERATOR_BATCHED_TOKENS,
    CPU_BATCHED_TOKENS,
    resolve_max_model_len,
)

# Twice float32's, since buffers come in powers of two, and those of smaller steps are kept.
_BYTES_PER_ACTIVATION = 8


def plan_encoder_memory(config: Config, model: Encoder, spec: ModelSpec, memory: int) -> MemoryPlan:
    """Fit a step into `memory` bytes. It takes an input whole, so it has room for the longest."""
    device = spec.ops.device
    max_len = resolve_max_model_len(config, model)
    usable = int(memory * (config.cache.gpu_memory_utilization or 1))
    room = usable - spec.weight_bytes - device.runtime_bytes
    token_bytes = _BYTES_PER_ACTIVATION * model.activation_width
    default_tokens = CPU_BATCHED_TOKENS if device.is_host else ACCELERATOR_BATCHED_TOKENS
    wanted = config.scheduler.max_num_batched_tokens or default_tokens
    num_tokens = max(max_len, min(wanted, room // token_bytes))
    activations = num_tokens * token_bytes
    if activations > room:
        shorter = f", pass --max-model-len {room // token_bytes}" if room >= token_bytes else ""
        raise WillNotFit(
            f"The model needs {format_bytes(usable - room + activations)} (weights "
            f"{format_bytes(spec.weight_bytes)}, activations {format_bytes(activations)} and the "
            f"runtime's {format_bytes(device.runtime_bytes)}), but it may use "
            f"{format_bytes(usable)}.",
            f"Give the server more memory{shorter}, or choose a smaller model.",
        )
    return MemoryPlan(
        device=spec.ops.description,
        dtype=spec.dtype,
        quantization=spec.checkpoint_quantization or spec.online_quantization,
        cache_dtype=spec.dtype,
        num_parameters=spec.num_parameters,
        memory_bytes=memory,
        weight_bytes=spec.weight_bytes,
        activation_bytes=activations,
        runtime_bytes=device.runtime_bytes,
        block_size=config.cache.block_size,
        kv_cache_groups=[],
        max_model_len=max_len,
        max_num_batched_tokens=num_tokens,
    )

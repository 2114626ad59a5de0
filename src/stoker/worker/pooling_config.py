"""Adapts the server's settings to a pooling model, and refuses those that it cannot follow."""

from msgspec import structs

from stoker.checkpoint.pooling import PoolingSpec
from stoker.config import Config
from stoker.errors import UsageError


def adapt_to_pooling(config: Config, pooling: PoolingSpec) -> Config:
    """Return the settings without the defaults that only a model which generates has."""
    name = config.model.name
    if config.speculative and not config.speculative.is_default:
        raise UsageError(
            f"{name} is a pooling model, and generates no tokens to speculate on.",
            "Leave out --speculative-config and its shorthands.",
        )
    if config.lora:
        raise UsageError(
            f"{name} is a pooling model, and LoRA is built only for models that generate.",
            "Leave out --enable-lora, and serve the model with the adapter merged into it.",
        )
    if pooling.is_encoder and config.parallel.world_size > 1:
        raise UsageError(
            f"{name} is an encoder, which --tensor-parallel-size and --pipeline-parallel-size "
            "cannot divide.",
            "Use --data-parallel-size, which gives each rank a whole copy.",
        )
    if pooling.is_encoder and config.kv_store:
        raise UsageError(
            f"{name} is an encoder, and has no KV cache to store.",
            "Leave out --kv-store, --kv-offloading-size and --kv-transfer-config.",
        )
    multimodal = structs.replace(config.multimodal, language_model_only=True)
    return structs.replace(config, speculative=None, multimodal=multimodal)


def with_default_length(config: Config, pooling: PoolingSpec, model_len: int) -> Config:
    """Limit inputs to the length that the model was trained to pool, unless a flag gives one."""
    length = pooling.max_seq_length
    if isinstance(config.model.max_model_len, int) or not length or length >= model_len:
        return config
    return structs.replace(config, model=structs.replace(config.model, max_model_len=length))
